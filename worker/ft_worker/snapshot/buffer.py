"""A file in memory that holds one image: a header, the tensors' pieces, and then the rest.

The stamp is cleared first and set last, in one store each, so a buffer whose writer was killed is empty.
"""

import contextlib
import fcntl
import math
import mmap
import os
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from ft_worker.snapshot.contents import RankSnapshot, pack_odd
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.header import FORMAT, Header
from ft_worker.snapshot.header import read as read_header
from ft_worker.state.placement import Holds, Layout, is_plain, pieces_in
from ft_worker.state.serialize import serialize

_EMPTY = Header()


@dataclass
class Moment:
    """The live state at a boundary."""

    header: Header
    frozen: bytes
    tensors: list[torch.Tensor]
    loose: list[Any]  # the parts whose tensors come last, and are never replicas

    def layout(self, replicas: Collection[int], rank: int, size: int, holds: Holds) -> Layout:
        """`replicas` has the addresses of the tensors that are the same on all `size` ranks."""
        candidates = self.tensors[: len(self.tensors) - len(serialize(self.loose)[1])]
        found = {index for index, each in enumerate(candidates) if is_plain(each) and each.data_ptr() in replicas}
        return Layout(self.tensors, found, rank, size, holds)

    def as_image(self, layout: Layout) -> RankSnapshot:
        return RankSnapshot(
            self.frozen, layout.table, pack_odd(self.tensors, layout.odd_indices), layout.sources(self.tensors)
        )


class Buffer:
    def __init__(self, fd: int) -> None:
        self.is_held = False  # for a checkpoint that is being written from it
        self._fd = fd
        self._memory = self._stamp = memoryview(b"")
        self._unpin: Callable[[], object] = lambda: None
        self._growing = threading.Lock()
        self._layout: Layout | None = None
        self._targets: list[torch.Tensor] = []
        self._header: Header | None = None

    @property
    def header(self) -> Header:
        """As this process last saw it. Use `reread` for a buffer that another writes."""
        return self._header or self.reread()

    @property
    def size(self) -> int:
        return len(self._memory)

    def reread(self) -> Header:
        self._header = read_header(self._fd)
        return self._header

    def clear(self) -> None:
        os.pwrite(self._fd, bytes(8), 0)
        self._header = Header()

    def mark_as_saved(self) -> None:
        os.pwrite(self._fd, bytes(8), 8 * Header._fields.index("is_for_disk"))

    def reserve(self, size: int, device: Device) -> None:
        """Have `size` bytes allocated, mapped and pinned, or raise NoRoom. Any thread may call it."""
        with self._growing:
            if size <= len(self._memory):
                return
            grow(self._fd, size)
            self._unpin()
            self._memory = memoryview(mmap.mmap(self._fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            self._unpin = device.pin(torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr(), len(self._memory))
            self._layout = None

    def make_room_for(self, moment: Moment, layout: Layout, device: Device, odd_bytes: int = 0) -> None:
        rest = len(moment.frozen) + len(layout.table) + odd_bytes
        if FORMAT.size + layout.nbytes + rest > len(self._memory):
            self.reserve(FORMAT.size + layout.nbytes + 2 * rest, device)

    def write(self, moment: Moment, layout: Layout, device: Device, is_valid: Callable[[], bool]) -> bool:
        """Copy `moment`, which the device must have reached. It counts only if `is_valid` afterwards."""
        odd = pack_odd(moment.tensors, layout.odd_indices) if layout.odd_indices else b""
        frozen, table, start = moment.frozen, layout.table, FORMAT.size + layout.nbytes
        middle = start + len(frozen)
        end = middle + len(table) + len(odd)
        if end > len(self._memory):
            self.make_room_for(moment, layout, device, len(odd))
        with self._growing:
            memory = self._memory
            if layout is not self._layout:
                self._layout, self._targets = layout, pieces_in(memory[FORMAT.size :], table)
                self._stamp = memory[:8].cast("q")
            self._stamp[0], self._header = 0, _EMPTY
            if self._targets:
                device.copy(self._targets, layout.sources(moment.tensors))
            memory[start:middle], memory[middle:end] = frozen, table + odd
            header = Header._make((*moment.header[:4], layout.nbytes, len(frozen), len(table), len(odd)))
            FORMAT.pack_into(memory, 0, 0, *header[1:])
            if not is_valid():
                return False
            self._stamp[0], self._header = header[0], header
            return True

    def image(self) -> RankSnapshot:
        header, at = self.header, FORMAT.size + self.header.tensor_bytes
        memory = self._memory if len(self._memory) == os.fstat(self._fd).st_size else memoryview(mmap.mmap(self._fd, 0))
        frozen, table, odd = (bytes(memory[at : (at := at + size)]) for size in header[5:])
        return RankSnapshot(frozen, table, odd, pieces_in(memory[FORMAT.size :], table))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        # Opened anew, because ranks that were handed one descriptor would all hold its lock.
        with open(f"/proc/self/fd/{self._fd}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def close(self) -> None:
        with self._growing:
            self._unpin()
            os.close(self._fd)
            self._fd, self._targets, self._unpin = -1, [], lambda: None
            self._memory = self._stamp = memoryview(b"")


# Whether there is room for a buffer. To find out by using the memory would be a SIGBUS, or the OOM killer.


# Where cgroups of version 2 and 1 keep the limit and the use, and their name for cache that can be dropped.
_CGROUPS = [
    ("", "", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_TRIFLE = 1 << 24


class NoRoom(Exception):
    """The text says what is short."""


def grow(fd: int, size: int) -> None:
    """Give the file `size` bytes of real memory, or raise NoRoom. Half of what there is stays for the script."""
    growth, disk = size - os.fstat(fd).st_size, os.fstatvfs(fd)
    if growth <= 0:
        return
    total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    if total and free - growth < total / 2:
        raise NoRoom(f"/dev/shm is too small: it has {total >> 20} MB, of which snapshots may fill half")
    if growth > _TRIFLE and growth * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > _available() / 2:
        raise NoRoom("this job has too little free memory")
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        raise NoRoom(f"shared memory cannot be had: {error.strerror}") from error


def _available() -> float:
    least: float = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, mount, *files in _CGROUPS:
            group = Path(groups.get(controller, "/"))
            folders = (Path("/sys/fs/cgroup", mount, *each.parts[1:]) for each in (group, *group.parents))
            least = min(least, *(_left_in(folder, *files) for folder in folders))
    return least


def _left_in(folder: Path, limit: str, used: str, cache: str) -> float:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(statistics.get(cache, 0))
    except (OSError, ValueError):  # no such group, or the limit is "max"
        return math.inf
