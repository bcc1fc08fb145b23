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

import torch

from ft_worker.snapshot.contents import RankSnapshot, pack_opaque
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.header import FORMAT, Header, read_header
from ft_worker.snapshot.room import allocate_private
from ft_worker.snapshot.unchanged import Copier
from ft_worker.state.placement import Layout, leading_bytes, pieces_in

_EMPTY = Header()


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
    def __init__(self, fd: int, allocate: Callable[[int, int], None] = allocate_private) -> None:
        self.is_held = False  # a checkpoint is being written from it
        self.fd, self._allocate = fd, allocate
        self._memory = self._sequence = memoryview(b"")
        self._unpin: Callable[[], object] | None = None
        self._growing = threading.Lock()
        self._layout: Layout | None = None
        self._copier: Copier | None = None
        self._header: Header | None = None

    @property
    def header(self) -> Header:
        """As this process last saw it. Use `reread` for a buffer that another writes."""
        return self._header or self.reread()

    @property
    def size(self) -> int:
        return len(self._memory)

    def reread(self) -> Header:
        self._header = read_header(self.fd)
        return self._header

    def clear(self) -> None:
        os.pwrite(self.fd, bytes(8), 0)
        self._header = _EMPTY

    def mark_as_saved(self) -> None:
        os.pwrite(self.fd, bytes(8), 8 * Header._fields.index("is_for_disk"))

    def reserve(self, size: int) -> None:
        """Have `size` bytes allocated and mapped, or raise NoRoom. For an empty buffer, any thread may call it."""
        with self._growing:
            if size > len(self._memory):
                self._allocate(self.fd, size)
                self._unmap()
                self._memory = _map(self.fd, mmap.MAP_POPULATE)

    def is_ready_for(self, layout: Layout) -> bool:
        return self._unpin is not None and len(self._memory) >= layout.nbytes

    def make_room_for(self, capture: Capture, layout: Layout, device: Device, opaque_bytes: int = 0) -> None:
        """It pins the memory too. On a side thread that would break a CUDA graph which the script is capturing."""
        rest = len(capture.data) + len(layout.table) + opaque_bytes
        if FORMAT.size + layout.nbytes + rest > len(self._memory):
            self.reserve(FORMAT.size + layout.nbytes + 2 * rest)
        with self._growing:
            if self._unpin is None:
                self._unpin = device.pin(torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr(), self.size)

    def free(self, claim: int = 0) -> None:
        """Give the memory back. No view of it may be in use. `claim` tells the other ranks what this one would need."""
        with self._growing:
            self._unmap()
            os.ftruncate(self.fd, 0)
            os.ftruncate(self.fd, claim)
            self._header = _EMPTY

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
            if layout is not self._layout or self._copier is None:
                self._copier = Copier(pieces_in(memory[FORMAT.size :], table), layout.frozen_pieces)
                self._layout, self._sequence = layout, memory[:8].cast("q")
            is_intact, self._sequence[0], self._header = self._sequence[0] != 0, 0, _EMPTY
            self._copier.copy(layout.sources(capture.tensors), device, is_intact)
            memory[start:middle], memory[middle:end] = data, table + opaque
            header = Header._make((*capture.header[:4], layout.nbytes, len(data), len(table), len(opaque)))
            FORMAT.pack_into(memory, 0, 0, *header[1:])
            if not is_valid():
                return False
            self._sequence[0], self._header = header[0], header
            return True

    def write_unmapped(self, capture: Capture, layout: Layout, device: Device, is_valid: Callable[[], bool]) -> bool:
        """Do as `write` for a buffer that this process writes only once, and a layout with no opaque tensors.

        The kernel fills new pages in two thirds of the time that it takes to clear and map them. And nothing is pinned,
        which would wait for a device that may be stuck in a collective.
        """
        header = Header._make((*capture.header[:4], layout.nbytes, len(capture.data), len(layout.table), 0))
        self._allocate(self.fd, header.size)
        self.clear()
        for position, source in zip(layout.positions, layout.sources(capture.tensors), strict=True):
            _write_at(self.fd, _bytes_of(source, device), FORMAT.size + position)
        _write_at(self.fd, memoryview(capture.data + layout.table), FORMAT.size + layout.nbytes)
        os.pwrite(self.fd, FORMAT.pack(0, *header[1:]), 0)
        if not is_valid():
            return False
        os.pwrite(self.fd, FORMAT.pack(*header)[:8], 0)
        self._header = header
        return True

    def read(self) -> RankSnapshot:
        header, at = self.header, FORMAT.size + self.header.tensor_bytes
        memory = self._memory if len(self._memory) == os.fstat(self.fd).st_size else _map(self.fd)
        data, table, opaque = (memory[at : (at := at + size)] for size in header[5:])
        return RankSnapshot(bytes(data), bytes(table), opaque, pieces_in(memory[FORMAT.size :], bytes(table)))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        # The file is opened again, because ranks that were handed one descriptor would all hold its lock.
        with open(f"/proc/self/fd/{self.fd}", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def close(self) -> None:
        with self._growing:
            self._unmap()
            os.close(self.fd)
            self.fd = -1

    def _unmap(self) -> None:
        if self._unpin is not None:
            self._unpin()
        self._unpin = self._layout = self._copier = None
        self._memory = self._sequence = memoryview(b"")


def _bytes_of(tensor: torch.Tensor, device: Device) -> memoryview:
    if device.runs_ahead or not (tensor.is_cpu and tensor.is_contiguous()):
        device.copy([copy := torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")], [tensor])
        tensor = copy
    return leading_bytes(tensor, tensor.numel()).numpy().data


def _write_at(fd: int, data: memoryview, position: int) -> None:
    while data:
        count = os.pwrite(fd, data, position)
        data, position = data[count:], position + count


def _map(fd: int, flags: int = 0) -> memoryview:
    """A core dump would include the file, since it has no name, and the restart would wait for that."""
    memory = mmap.mmap(fd, 0, mmap.MAP_SHARED | flags)
    memory.madvise(mmap.MADV_DONTDUMP)
    return memoryview(memory)
