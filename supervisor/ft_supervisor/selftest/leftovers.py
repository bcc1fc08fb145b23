"""Finds what a launch's attempts leave behind on this node: files in /dev/shm, and GPU memory.

Others use both at the same time. So a file counts only if it is new and a process of the job was seen to hold it, and
memory does not count if NVML names a process outside the job for it.
"""

import concurrent.futures
import contextlib
import os
import time

import psutil
from msgspec import Struct

from ft_supervisor.processes import linux
from ft_supervisor.ranks import gpu_memory, gpus
from ft_supervisor.snapshot_store.cache import SHARED_MEMORY

_MB = 1 << 20
_TOLERANCE = 256 * _MB  # on each GPU, of memory that NVML books to no process
_DRIVERS_OWN = 1536 * _MB  # a GPU that has more in use for no process has a user whom NVML hides
_TIME_TO_ANSWER = 10.0
_POLL = 0.1


class Left(Struct):
    """What one attempt has left behind."""

    files: dict[str, int]  # their sizes, by path
    gpu_megabytes: int | None  # None if that cannot be told


class Leftovers:
    def __init__(self, uses_gpus: bool) -> None:
        """Make it before the launch starts."""
        self._files_before = set(_own_files())
        self._held: set[str] = set()  # by the job, at some time since the last attempt ended
        self._files: list[dict[str, int]] = []  # by attempt, as the next list is
        self._gpu_growths: list[int | None] = []
        self._pids: set[int] = set()
        self._gpus_before = _ask_driver() if uses_gpus else {}

    def watch(self, living: set[int]) -> None:
        """Call it often, with the pids of the job."""
        self._pids |= living
        if unknown := _own_files().keys() - self._files_before - self._held:
            self._held |= _held_by(living) & unknown

    def note_restart(self, living: set[int]) -> None:
        """Call it when an attempt other than the first has started."""
        self._note_files(living)
        self._gpu_growths.append(self._gpu_growth(living))

    def after_exit(self, patience: float) -> list[Left]:
        """Return what each attempt has left. The driver may take `patience` seconds to give memory back."""
        self._note_files(set())
        deadline = time.monotonic() + patience
        while (last := self._gpu_growth(set())) and time.monotonic() < deadline:
            time.sleep(_POLL)
        growths, left, counted = [*self._gpu_growths, last], [], 0
        for attempt, files in enumerate(self._files):
            # Memory that has come back since was not lost, and may have been the next attempt's.
            lost = min((each for each in growths[attempt:] if each is not None), default=0)
            left.append(Left(files, None if last is None else (lost - counted) // _MB))
            counted = lost
        return left

    def remove_files(self) -> None:
        """Call it once the job's processes are gone."""
        for path in self._held.union(*self._files):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _note_files(self, living: set[int]) -> None:
        abandoned = self._held - _held_by(living) if self._held else set()
        self._files.append({path: size for path, size in _own_files().items() if path in abandoned})
        self._held -= abandoned

    def _gpu_growth(self, living: set[int]) -> int | None:
        if not self._gpus_before:
            return None
        now, total = _ask_driver(), 0
        for gpu, before in self._gpus_before.items():
            if gpu not in now:
                return None
            unowned_before = before.total - sum(before.by_pid.values())
            unowned = now[gpu].total - sum(now[gpu].by_pid.values()) - unowned_before
            if unowned > _TOLERANCE and unowned_before > _DRIVERS_OWN:
                return None
            total += unowned * (unowned > _TOLERANCE)
            total += sum(used for pid, used in now[gpu].by_pid.items() if pid in self._pids - living)
        return total


def descendants_of(pid: int) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {each.pid for each in psutil.Process(pid).children(recursive=True)}
    return set()


def _own_files() -> dict[str, int]:
    """Return the size of each of this user's files, by its path with no link in it, as /proc has it."""
    sizes = {}
    with contextlib.suppress(OSError), os.scandir(os.path.realpath(SHARED_MEMORY)) as entries:
        for each in entries:
            with contextlib.suppress(OSError):
                if each.is_file(follow_symlinks=False) and (about := each.stat()).st_uid == os.geteuid():
                    sizes[each.path] = about.st_size
    return sizes


def _held_by(pids: set[int]) -> set[str]:
    return {path for pid in pids for path in linux.used_files(pid)}


def _ask_driver() -> dict[int, gpu_memory.Usage]:
    with contextlib.suppress(concurrent.futures.TimeoutError):
        return gpus.call_nvml(gpu_memory.measure).result(_TIME_TO_ANSWER)
    return {}
