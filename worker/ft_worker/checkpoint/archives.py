"""Reads what `torch.save` has written, but leaves plain tensors in the file until there is memory to read them into.

No file is mapped, since an I/O error would then be a SIGBUS, which cannot be retried.
"""

import collections
import contextlib
import ctypes
import io
import math
import os
import pickle
import struct
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ft_worker import torch_private
from ft_worker.checkpoint import disk, parallel_read
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.state import tree
from ft_worker.state.placement import is_plain
from ft_worker.state.saved import part_of

_STAGING_BYTES = 8 << 20  # the most that is held on the way to a device, or to another dtype or layout
_MOST_OPEN = 32
_ZIP_ENTRY = struct.Struct("<26x2H")  # the header before an entry's name, its extra field and its content


class Files:
    """Those of one checkpoint. The last few stay open until `close`, since opening is slow on a shared disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[str, int] = {}

    def read(self, name: str, position: int, memory: memoryview) -> None:
        while memory:
            count = disk.retry(self.folder / name, lambda: self._read_some(name, position, memory))  # noqa: B023
            if not count:
                raise DamagedCheckpoint(f"{self.folder / name} ends too soon")
            position, memory = position + count, memory[count:]

    def close(self) -> None:
        while self._open:
            with contextlib.suppress(OSError):  # nothing has been written
                os.close(self._open.popitem()[1])

    def _read_some(self, name: str, position: int, memory: memoryview) -> int:
        if name not in self._open:
            if len(self._open) == _MOST_OPEN:
                self.close()
            self._open[name] = os.open(self.folder / name, os.O_RDONLY)
        try:
            return parallel_read.read_at(self._open[name], memory, position)
        except OSError:
            self.close()  # a stale handle stays so
            raise


@dataclass(frozen=True)
class FileTensor:
    """A contiguous tensor in a file."""

    files: Files
    name: str
    position: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def read_into(self, target: torch.Tensor, starts: Sequence[int]) -> None:
        """Fill `target` with the elements from `starts` on."""
        rows = self._rows(starts[0], len(target)) if self.shape else self
        starts = [0, *starts[1:]][: len(starts)]
        is_alike = (target.shape, target.dtype) == (rows.shape, rows.dtype) and is_plain(target)
        if is_alike and target.is_cpu and target.is_contiguous():
            # Not by `numpy`, after which the tensor could not be resized.
            memory = (ctypes.c_char * target.nbytes).from_address(target.data_ptr())
            self.files.read(self.name, rows.position, memoryview(memory).cast("B"))
            torch.autograd.graph.increment_version(target)
        elif math.prod(rows.shape) * self.dtype.itemsize <= _STAGING_BYTES:
            rows.read_into(staged := torch.empty(rows.shape, dtype=self.dtype, device="cpu"), [0] * len(starts))
            target.copy_(part_of(staged, starts, target.shape))
        elif half := len(target) // 2:
            rows.read_into(target[:half], starts)
            rows.read_into(target[half:], [half, *starts[1:]])
        else:
            replace(rows, shape=rows.shape[1:]).read_into(target[0], starts[1:])

    def _rows(self, start: int, count: int) -> "FileTensor":
        position = self.position + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return FileTensor(self.files, self.name, position, self.dtype, (count, *self.shape[1:]))


def load(files: Files, name: str, start: int, length: int) -> Any:
    """Return the content of the archive there, with a `FileTensor` for each tensor.

    An archive that holds anything else, such as a sparse tensor, is loaded whole, by torch.
    """
    archive = _Archive(files, name, start, length)
    try:
        with contextlib.suppress(Exception):  # if it is damaged, torch says so
            return _Unpickler(archive).load()
        archive.seek(0)
        return torch.load(io.BufferedReader(archive), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{files.folder / name} holds objects other than tensors") from error
    finally:
        if archive.error:  # zipfile and torch would take it for damage
            raise archive.error


def load_file(files: Files, name: str) -> Any:
    """Do the same for a file that is one archive, and leave no file open."""
    with contextlib.closing(files):
        return load(files, name, 0, disk.retry(files.folder / name, (files.folder / name).stat).st_size)


class _Archive(io.RawIOBase):
    """A range of a file, as a file."""

    def __init__(self, files: Files, name: str, start: int, length: int) -> None:
        self.files, self.name, self.start = files, name, start
        self.error: OSError | None = None
        self._length, self._position = length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._length)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        memory = memoryview(buffer)[: max(self._length - self._position, 0)]
        try:
            if not self.error:
                self.files.read(self.name, self.start + self._position, memory)
                self._position += len(memory)
                return len(memory)
        except OSError as error:
            self.error = error
        return 0


class _Unpickler(pickle.Unpickler):
    """It knows no class or function but those of a plain tensor, and runs none of them."""

    def __init__(self, archive: _Archive) -> None:
        self._archive = archive
        self._entries = {each.filename.partition("/")[2]: each for each in zipfile.ZipFile(archive).infolist()}
        if self._content("byteorder") != sys.byteorder.encode():
            raise pickle.UnpicklingError
        super().__init__(io.BytesIO(self._content("data.pkl")))

    def find_class(self, module: str, name: str) -> object:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if f"{module}.{name}" in torch_private.TENSOR_BUILDERS:
            return self._tensor
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return torch.uint8
        if module != "torch":
            raise pickle.UnpicklingError
        return torch.serialization.StorageType(name).dtype if name.endswith("Storage") else tree.dtype_named(name)

    def persistent_load(self, storage: Any) -> object:
        _, dtype, key, *_ = storage
        return dtype, f"data/{key}"

    def _tensor(
        self,
        storage: tuple[torch.dtype, str],
        offset: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        _requires_grad: bool,
        _hooks: object,
        own_dtype: object = None,  # one that has no class of storage
    ) -> FileTensor:
        dtype, entry = own_dtype or storage[0], storage[1]
        is_contiguous = all(size <= 1 or strides[at] == math.prod(shape[at + 1 :]) for at, size in enumerate(shape))
        if not isinstance(dtype, torch.dtype) or offset or not (is_contiguous or 0 in shape):
            raise pickle.UnpicklingError
        if math.prod(shape) * dtype.itemsize > self._entries[entry].file_size:
            raise pickle.UnpicklingError
        archive = self._archive
        return FileTensor(archive.files, archive.name, archive.start + self._seek(entry), dtype, tuple(shape))

    def _content(self, entry: str) -> bytes:
        self._seek(entry)
        return self._archive.read(self._entries[entry].file_size)

    def _seek(self, entry: str) -> int:
        if self._entries[entry].compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError
        self._archive.seek(self._entries[entry].header_offset)
        return self._archive.seek(sum(_ZIP_ENTRY.unpack(self._archive.read(_ZIP_ENTRY.size))), os.SEEK_CUR)
