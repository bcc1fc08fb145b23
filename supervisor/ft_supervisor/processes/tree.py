"""Ends this process's descendants, and nothing else, and removes the files that they leave.

This process adopts orphans, so no descendant can leave its tree, and killing what is in the tree again and again
empties it. psutil checks a process's start time before it signals, so a reused pid is safe.
"""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Collection, Iterator

import psutil

from ft_supervisor.processes import linux
from ft_supervisor.processes.nccl_segments import NcclSegments

# These cleaners exit by themselves once their clients are dead, after removing the shared memory that the clients left.
_TRACKER = re.compile(r"\b(multiprocessing|multiprocess|loky\.backend)\.resource_tracker\b")  # loky's is joblib's
_SHM_MANAGER = "torch_shm_manager"
_CLEANERS_TIME = 3.0
_OWN_FOLDER = r"/\S*/(?:pymp-[^/\s]+|wandb-\d+-\d+-\d+)/[^/\s]+"
_LISTENER = re.compile(rf" (\d+) ({_OWN_FOLDER}|/\S*/wandb_\w+-[\d-]+\.sock)$", re.MULTILINE)  # in /proc/net/unix
_SEGMENT = re.compile(r"torch_(\d+)_\d+_\d+")


def send(pid: int, number: int) -> None:
    """Signal a child that has not been reaped."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def send_to_each(processes: Collection[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def send_to_group(leader: int, number: int) -> bool:
    """Return whether the group has a member."""
    try:
        os.killpg(leader, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def exited_children() -> Iterator[tuple[int, int]]:
    """Yield each dead child with its exit code, or minus its signal. Each is reaped when the next is asked for."""
    with contextlib.suppress(ChildProcessError):  # there is no child left
        while found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            yield found.si_pid, found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
            with contextlib.suppress(ChildProcessError):
                os.waitpid(found.si_pid, 0)


def sessions() -> dict[psutil.Process, int]:
    """Return each descendant with its session."""
    found = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(ProcessLookupError):
            found[process] = os.getsid(process.pid)
    return found


def descendants(spared_sessions: Collection[object]) -> list[psutil.Process]:
    return [process for process, session in sessions().items() if session not in spared_sessions]


class Killer:
    """Kills descendants, and removes the files that they would have removed on a clean exit.

    Those are the listening socket of a loader worker or wandb service, and the batches that a worker has shared.
    """

    def __init__(self, timeout: float = math.inf) -> None:
        self._pids: set[int] = set()
        self._sockets: set[str] = set()
        self._cleaners_deadline = time.monotonic() + min(_CLEANERS_TIME, timeout * 0.85)

    def kill(self, processes: Collection[psutil.Process]) -> list[int]:
        """Return the pids that a restart must wait for. torch_shm_manager stays for 2 s, and holds nothing up."""
        awaited, targets = [], []
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                command = _command_of(process) if time.monotonic() < self._cleaners_deadline else ""
                if _SHM_MANAGER in command:
                    continue
                awaited.append(process.pid)
                if not _TRACKER.search(command):
                    targets.append(process)
                    with contextlib.suppress(psutil.AccessDenied):
                        process.suspend()  # so that it makes no file between the search for its files and the kill
        self._find_sockets({process.pid for process in targets} - self._pids)
        send_to_each(targets, signal.SIGKILL)
        return awaited

    def remove_leftovers(self, others: Collection[int] = ()) -> None:
        """Call it once the processes are dead. `others` are the pids of those that died without `kill`."""
        for path in self._sockets:
            with contextlib.suppress(OSError):
                os.unlink(path)
                if re.fullmatch(_OWN_FOLDER, path):
                    os.rmdir(os.path.dirname(path))
        self._pids.update(others)
        with contextlib.suppress(OSError):
            for name in os.listdir("/dev/shm"):
                if (match := _SEGMENT.fullmatch(name)) and int(match[1]) in self._pids:
                    os.unlink(f"/dev/shm/{name}")

    def _find_sockets(self, pids: set[int]) -> None:
        self._pids |= pids
        if pids:
            with contextlib.suppress(OSError), open("/proc/net/unix", errors="surrogateescape") as table:
                if paths := {int(inode): path for inode, path in _LISTENER.findall(table.read())}:
                    self._sockets.update(paths[n] for pid in pids for n in linux.socket_inodes(pid) if n in paths)


def end_all(timeout: float, spared_sessions: Collection[int] = ()) -> None:
    """Kill and reap every descendant, for at most `timeout` seconds. For a process that is on its way out."""
    killer, segments, deadline = Killer(timeout), NcclSegments(), time.monotonic() + timeout
    segments.note(lambda: descendants(spared_sessions))
    while targets := descendants(spared_sessions):
        killer.kill(targets)
        if time.monotonic() > deadline:
            break
        time.sleep(0.005)
        for _ in exited_children():
            pass
    killer.remove_leftovers()
    segments.remove()


def _command_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except (psutil.AccessDenied, psutil.ZombieProcess):
        return ""
