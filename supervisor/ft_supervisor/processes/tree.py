"""Ends this process's descendants, and nothing else.

This process adopts orphans, so killing its children again and again reaches every descendant. Only children are
signalled, because a child's pid cannot pass to another process before it is reaped here.
"""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator

import psutil


def children() -> list[int]:
    return [child.pid for child in psutil.Process().children()]


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def send_to_group(leader: int, number: int) -> bool:
    """Return whether the group has a member."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exited_children() -> Iterator[tuple[int, int]]:
    """Yield each dead child with its exit code, or minus its signal. It keeps its pid until the next is asked for."""
    while True:
        try:
            found = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return
        if found is None:
            return
        yield found.si_pid, found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
        with contextlib.suppress(ChildProcessError):
            os.waitpid(found.si_pid, 0)


def end_all(patience: float, spared: Collection[int] = ()) -> None:
    """Kill and reap every descendant, for at most `patience` seconds. For a process that is on its way out."""
    deadline = time.monotonic() + patience
    while (doomed := [pid for pid in children() if pid not in spared]) and time.monotonic() < deadline:
        for pid in doomed:
            send(pid, signal.SIGKILL)
        time.sleep(0.005)
        for _ in exited_children():
            pass
