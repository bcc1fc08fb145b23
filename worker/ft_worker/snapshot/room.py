"""Gives a node's buffers their memory. Together they may fill half of /dev/shm, and half of the free memory.

To find the limits by using the memory would end in SIGBUS, or call the OOM killer. All ranks ask at once, and one
may be frozen, so they take no lock. A rank first *claims* memory by setting its file's size, which costs nothing, and
then adds up the sizes of all files. Of two ranks that race, at least one sees the other's claim.
"""

import math
import os
from collections.abc import Callable

import psutil

from ft_worker import cgroup
from ft_worker.snapshot.header import FIRST_RECORD_SLOT

_SMALL = 1 << 24  # bytes, up to which the free memory is not looked at
_BLOCK = 512  # the unit of `st_blocks`


class NoRoom(Exception):
    """There is too little memory for a buffer. The text says which kind is short."""


class Room:
    def __init__(self, list_files: Callable[[], list[list[int]]]) -> None:
        """`list_files` returns the descriptors of the buffers of each rank on this node."""
        self._list_files = list_files

    def allocate(self, fd: int, size: int) -> None:
        """Give the file `size` bytes of real memory, or raise NoRoom."""
        before = os.fstat(fd)
        if before.st_size >= size and before.st_blocks * _BLOCK >= before.st_size:
            return
        self.claim(fd, size)
        try:
            _fill(fd, max(size, before.st_size))
        except NoRoom:
            os.ftruncate(fd, before.st_size)
            raise

    def claim(self, fd: int, size: int) -> None:
        """Have `size` bytes count as the file's, or raise NoRoom."""
        before = os.fstat(fd).st_size
        self.check(fd, size)  # or a hopeless claim could make another rank's fail
        try:
            os.ftruncate(fd, max(size, before))
            self.check(fd)
        except NoRoom:
            os.ftruncate(fd, before)
            raise

    def check(self, fd: int, size: int = 0) -> None:
        """Raise NoRoom unless all claims fit, if that of `fd` is at least `size`.

        A snapshot is of use only if all ranks have it. So each rank counts as having as many buffers for snapshots as
        the owner of `fd` has.
        """
        files = self._list_files()
        found = {each: os.fstat(each) for some in files for each in some}
        disk = os.fstatvfs(fd)  # afterwards, so that what another rank takes meanwhile is not counted as free
        sizes = {each: about.st_size for each, about in found.items()} | {fd: max(size, found[fd].st_size)}
        sizes = {each: size + -size % disk.f_frsize for each, size in sizes.items()}  # a file takes whole pages
        snapshots = [[sizes[each] for each in some[:FIRST_RECORD_SLOT]] for some in files]
        own = next(theirs for theirs, some in zip(snapshots, files, strict=True) if fd in some)
        count = sum(map(bool, own))
        if_unknown = max(own) if count > 1 else 0  # a rank that has claimed nothing yet
        wanted = sum(max(sum(each), count * (max(each) or if_unknown)) for each in snapshots)
        wanted += sum(sizes[each] for some in files for each in some[FIRST_RECORD_SLOT:])
        held = sum(each.st_blocks * _BLOCK for each in found.values())
        total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
        if total and free + held - wanted < total / 2:
            raise NoRoom(f"/dev/shm is too small: it has {total >> 20} MB, of which snapshots may fill half")
        _check_memory(wanted, held)


def allocate_private(fd: int, size: int) -> None:
    """Do as `Room.allocate` for a file that no other rank can see. All on the node are taken to want as much."""
    ranks, held = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), os.fstat(fd).st_size
    if size > held:
        _check_memory(ranks * size, ranks * held)
        _fill(fd, size)


def _check_memory(wanted: int, held: int) -> None:
    free = min(psutil.virtual_memory().available, cgroup.free_bytes()) if wanted > _SMALL else math.inf
    if wanted > (free + held) / 2:
        raise NoRoom("this job has too little free memory")


def _fill(fd: int, size: int) -> None:
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        raise NoRoom(f"shared memory cannot be had: {error.strerror}") from error
