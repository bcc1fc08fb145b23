"""Turns the signals that mean "stop" into a request, for as long as a `Run` lasts."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any


class StopSignals:
    def __init__(self, on_stop: Callable[[int], None]) -> None:
        self.received = 0
        self._on_stop = on_stop
        self._was_interrupted = False
        self._previous: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                if signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._handle)
        _installed.append(self)

    @property
    def numbers(self) -> set[int]:
        return set(self._previous)

    def restore(self) -> None:
        _installed.remove(self)
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def ignore_from_now_on(self) -> None:
        """The rank has saved and is leaving. A second copy of the signal must not cut its clean-up short."""
        self._previous |= {number: signal.SIG_IGN for number in self._previous if number != signal.SIGINT}

    def _handle(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True
        if not self.received:
            self.received = number
            self._on_stop(number)


def stop_signals() -> set[signal.Signals]:
    forwarded = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").replace(" ", "").split(",")
    named = {signal.Signals[name] for name in forwarded if name in signal.Signals.__members__}
    return ({signal.SIGTERM, signal.SIGUSR1, signal.SIGINT} | named) - {signal.SIGKILL, signal.SIGSTOP}


def _restore_in_child() -> None:
    # A forked helper must still die of SIGTERM: `multiprocessing.Pool` ends its workers that way.
    for signals in reversed(_installed.copy()):
        signals.restore()


_installed: list[StopSignals] = []
os.register_at_fork(after_in_child=_restore_in_child)
