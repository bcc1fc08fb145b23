"""A file in memory that holds one snapshot or record, in the format that `header` describes.

The sequence number is cleared first and set last, in one store each, so a buffer whose writer was killed is empty.
"""

import contextlib
import fcntl
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch

from ft_worker import cgroup
from ft_worker.snapshot.contents import RankSnapshot, pack_opaque
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.header import FORMAT, Header, read_header
from ft_worker.state.placement import Layout, pieces_in

_EMPTY = Header()
_SMALL_GROWTH = 1 << 24  # bytes, up to which the free memory is not looked at


class NoRoom(Exception):
    """There is too little memory for a buffer. The text says which kind is short."""


class Capture(NamedTuple):
    """The state at a boundary: serialized, but for its tensors, which are still the live ones."""

    header: Header
    data: bytes
    tensors: list[torch.Tensor]
    unreplicated: list[object]  # the states whose tensors come last, and are never replicas

    def without_copy(self, layout: Layout) -> RankSnapshot:
        opaque = pack_opaque(self.tensors, layout.opaque_indices)
        return RankSnapshot(self.data, layout.table, opaque, layout.sources(self.tensors))


class Buffer:
    def __init__(self, fd: int) -> None:
        self.is_held = False  # a checkpoint is being written from it
        self._fd = fd
        self._memory = self._sequence = memoryview(b"")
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
        self._header = _EMPTY

    def mark_as_saved(self) -> None:
        os.pwrite(self._fd, bytes(8), 8 * Header._fields.index("is_for_disk"))

    def reserve(self, size: int, device: Device) -> None:
        """Have `size` bytes allocated, mapped and pinned, or raise NoRoom. Any thread may call it."""
        with self._growing:
            if size <= len(self._memory):
                return
            _allocate(self._fd, size)
            self._unpin()
            self._memory = memoryview(mmap.mmap(self._fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            self._unpin = device.pin(torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr(), len(self._memory))
            self._layout = None

    def make_room_for(self, capture: Capture, layout: Layout, device: Device, opaque_bytes: int = 0) -> None:
        rest = len(capture.data) + len(layout.table) + opaque_bytes
        if FORMAT.size + layout.nbytes + rest > len(self._memory):
            self.reserve(FORMAT.size + layout.nbytes + 2 * rest, device)

    def write(self, capture: Capture, layout: Layout, device: Device, is_valid: Callable[[], bool]) -> bool:
        """Copy `capture`, which the device must have reached. The copy counts only if `is_valid` afterwards."""
        opaque = pack_opaque(capture.tensors, layout.opaque_indices) if layout.opaque_indices else b""
        data, table, start = capture.data, layout.table, FORMAT.size + layout.nbytes
        middle = start + len(data)
        end = middle + len(table) + len(opaque)
        if end > len(self._memory):
            self.make_room_for(capture, layout, device, len(opaque))
        with self._growing:
            memory = self._memory
            if layout is not self._layout:
                self._layout, self._targets = layout, pieces_in(memory[FORMAT.size :], table)
                self._sequence = memory[:8].cast("q")
            self._sequence[0], self._header = 0, _EMPTY
            if self._targets:
                device.copy(self._targets, layout.sources(capture.tensors))
            memory[start:middle], memory[middle:end] = data, table + opaque
            header = Header._make((*capture.header[:4], layout.nbytes, len(data), len(table), len(opaque)))
            FORMAT.pack_into(memory, 0, 0, *header[1:])
            if not is_valid():
                return False
            self._sequence[0], self._header = header[0], header
            return True

    def read(self) -> RankSnapshot:
        header, at = self.header, FORMAT.size + self.header.tensor_bytes
        memory = self._memory if len(self._memory) == os.fstat(self._fd).st_size else memoryview(mmap.mmap(self._fd, 0))
        data, table, opaque = (bytes(memory[at : (at := at + size)]) for size in header[5:])
        return RankSnapshot(data, table, opaque, pieces_in(memory[FORMAT.size :], table))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        # The file is opened again, because ranks that were handed one descriptor would all hold its lock.
        with open(f"/proc/self/fd/{self._fd}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def close(self) -> None:
        with self._growing:
            self._unpin()
            os.close(self._fd)
            self._fd, self._targets, self._unpin = -1, [], lambda: None
            self._memory = self._sequence = memoryview(b"")


def _allocate(fd: int, size: int) -> None:
    """Give the file `size` bytes of real memory, or raise NoRoom. Half of what there is stays for the script.

    To find out by using the memory would end in SIGBUS, or call the OOM killer.
    """
    growth, disk = size - os.fstat(fd).st_size, os.fstatvfs(fd)
    if growth <= 0:
        return
    total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    if total and free - growth < total / 2:
        raise NoRoom(f"/dev/shm is too small: it has {total >> 20} MB, of which snapshots may fill half")
    on_node = growth * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if growth > _SMALL_GROWTH and on_node > min(psutil.virtual_memory().available, cgroup.free_bytes()) / 2:
        raise NoRoom("this job has too little free memory")
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        raise NoRoom(f"shared memory cannot be had: {error.strerror}") from error
