"""What Linux offers for watching processes and Python's standard library does not."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_PF_EXITING = 0x4
_prctl = ctypes.CDLL(None, use_errno=True).prctl


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent dies, so that none can leave this tree."""
    _set(_PR_SET_CHILD_SUBREAPER, 1)


def signal_on_parent_death(number: int) -> None:
    _set(_PR_SET_PDEATHSIG, number)


def rename(name: str) -> None:
    """Set the name by which `killall` and `pkill` know this process. Linux keeps 15 bytes of it."""
    text = ctypes.create_string_buffer(name.encode())
    _set(_PR_SET_NAME, ctypes.addressof(text))


@contextlib.contextmanager
def first_for_oom_killer() -> Iterator[None]:
    """Have the kernel kill this process before any other when memory runs out. A fork that leaves the block is not."""
    before = _read(os.getpid(), "oom_score_adj")
    _write_oom_score("1000")
    yield
    _write_oom_score(before)


def _write_oom_score(text: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write(text)


def anonymous_bytes() -> int:
    """Return how much memory this process has that no file backs."""
    return int(_status_field(os.getpid(), "RssAnon")) * 1024


def _set(option: int, value: int) -> None:
    if _prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@dataclass(frozen=True)
class ProcessState:
    letter: str = "X"  # as in ps
    dying_status: int | None = None  # of a process that is exiting, which can take seconds with a GPU

    @property
    def is_stopped(self) -> bool:
        return self.letter == "T"  # a debugger's stop is "t"

    @property
    def is_stopped_or_traced(self) -> bool:
        return self.letter in "Tt"

    @property
    def has_ended(self) -> bool:
        return self.letter in "XZ"


def state_of(pid: int) -> ProcessState:
    fields = _read(pid, "stat").rpartition(")")[2].split()
    try:
        is_exiting = int(fields[6]) & _PF_EXITING
        return ProcessState(fields[0], os.waitstatus_to_exitcode(int(fields[49])) if is_exiting else None)
    except (IndexError, ValueError):
        return ProcessState()


def caught_signals(pid: int) -> set[int]:
    mask = int(_status_field(pid, "SigCgt"), 16)
    return {bit + 1 for bit in range(64) if mask >> bit & 1}


def is_traced(pid: int) -> bool:
    return _status_field(pid, "TracerPid") != "0"


def is_in_timed_sleep(pid: int) -> bool:
    """Say whether its main thread is in `time.sleep`, which is a `select` before Python 3.11."""
    names = ("nanosleep",) if sys.version_info >= (3, 11) else ("nanosleep", "select", "poll_schedule_timeout")
    return any(name in _read(pid, "wchan") for name in names)


def time_queued(pid: int) -> float:
    """Return the seconds for which its main thread has been ready to run and had no CPU, or 0 if that is unknown."""
    fields = _read(pid, "schedstat").split()
    return int(fields[1]) / 1e9 if fields else 0.0


def is_runnable(pid: int) -> bool:
    """Say whether any of its threads is on a CPU, or waits for one."""
    with contextlib.suppress(OSError):
        return any(state_of(int(thread)).letter == "R" for thread in os.listdir(f"/proc/{pid}/task"))
    return False


def socket_inodes(pid: int) -> Iterator[int]:
    return (int(target[8:-1]) for target in _open_files(pid) if target.startswith("socket:["))


def used_files(pid: int) -> Iterator[str]:
    """Yield the paths that it has open or mapped. psutil would call `stat` on each, which hangs with a file server."""
    yield from _open_files(pid)
    yield from (line.split(maxsplit=5)[-1] for line in _read(pid, "maps").split("\n") if line)


def _open_files(pid: int) -> Iterator[str]:
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{fd}")


def _status_field(pid: int, name: str) -> str:
    return next((line.split()[1] for line in _read(pid, "status").split("\n") if line.startswith(f"{name}:")), "0")


def _read(pid: int, name: str) -> str:
    """Return nothing for a process that has gone, or a file that this kernel does not have."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
    return ""
