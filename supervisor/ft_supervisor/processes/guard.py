"""Makes sure that no process of the job outlives the launcher, even after SIGKILL.

Nothing can clean up after its own SIGKILL, so the launcher is two processes. The one that the user started stays
behind as the guard, and passes signals on to its child, which does the work. Both adopt orphans, and whichever
outlives the other ends all its descendants. The child has a session and a name of its own, so neither a signal to a
process group nor `killall` can take both.
"""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NoReturn

import psutil

from ft_supervisor.processes import linux, tree

_KILL_TIMEOUT = 10.0


@dataclass(frozen=True)
class Guard:
    pid: int
    signals_fd: int  # a byte for each signal that the guard has received

    def is_suspended(self) -> bool:
        return linux.state_of(self.pid).is_stopped

    def is_signalled_within(self, seconds: float) -> bool:
        """Wait for a signal, in a launcher that has no event loop yet."""
        return bool(self.take_signals(seconds))

    def take_signals(self, timeout: float = 0.0) -> set[int]:
        """Return the signals to stop that have come. Call it only while no event loop reads them."""
        is_readable = select.select([self.signals_fd], [], [], timeout)[0]
        return set(os.read(self.signals_fd, 4096)) - {signal.SIGCONT} if is_readable else set()


def split(signals: Collection[int], clean_up: Callable[[], None]) -> Guard:
    """Return in the child, with `signals` blocked. The calling process never returns, and exits as the child does."""
    relayed = {*signals, signal.SIGCONT}
    awaited = relayed | {signal.SIGCHLD}
    if signal.getsignal(signal.SIGTSTP) is not signal.SIG_IGN:
        awaited.add(signal.SIGTSTP)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # where it is ignored, exit codes are thrown away
    signal.pthread_sigmask(signal.SIG_SETMASK, awaited)
    foreign_sessions = set(tree.sessions().values())  # not the job's, as in `sidecar & exec ft_launcher`
    guard, (reader, writer) = os.getpid(), os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    linux.adopt_orphans()
    if child := os.fork():
        _run_guard(child, awaited, writer, foreign_sessions, clean_up)
    os.close(writer)
    os.setsid()
    linux.rename("ft_supervisor")
    linux.adopt_orphans()

    def leave_if_orphaned(*_: object) -> None:
        if os.getppid() != guard:
            tree.end_all(_KILL_TIMEOUT)
            clean_up()
            os._exit(128 + signal.SIGKILL)

    # SIGCONT, because it also wakes a launcher that was suspended when its guard died.
    signal.signal(signal.SIGCONT, leave_if_orphaned)
    linux.signal_on_parent_death(signal.SIGCONT)
    leave_if_orphaned()
    signal.pthread_sigmask(signal.SIG_SETMASK, signals)
    return Guard(guard, reader)


def _run_guard(
    child: int, awaited: set[int], writer: int, foreign_sessions: set[int], clean_up: Callable[[], None]
) -> NoReturn:
    while True:
        number = signal.sigwait(awaited)
        if number == signal.SIGTSTP:
            _suspend(child)
        elif number != signal.SIGCHLD:
            with contextlib.suppress(BlockingIOError):
                os.write(writer, bytes([number]))
        elif (status := dict(tree.exited_children()).get(child)) is not None:
            if status < 0:
                tree.end_all(_KILL_TIMEOUT, foreign_sessions)
                with contextlib.suppress(OSError):
                    print(f"ft: the launcher was ended by signal {-status}, and the job with it.", file=sys.stderr)
            clean_up()
            os._exit(status if status >= 0 else 128 - status)


def _suspend(child: int) -> None:
    """Ctrl-Z reaches only the guard, and should suspend the whole job."""
    launcher = psutil.Process(child)
    tree.send_to_each([launcher], signal.SIGSTOP)
    descendants = launcher.children(recursive=True)
    tree.send_to_each(descendants, signal.SIGSTOP)
    os.kill(os.getpid(), signal.SIGSTOP)
    tree.send_to_each([*descendants, launcher], signal.SIGCONT)
