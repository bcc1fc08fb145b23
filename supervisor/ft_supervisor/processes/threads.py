"""Threads beside the event loop."""

import signal
import threading
from collections.abc import Callable


def in_background(name: str, work: Callable[[], object]) -> None:
    """Run it on a thread that takes no signal, and does not keep the launcher from exiting."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        threading.Thread(target=work, name=f"ft-{name}", daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
