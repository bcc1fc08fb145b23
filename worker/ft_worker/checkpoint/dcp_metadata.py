"""Writes DCP's `.metadata`, with the work divided among the ranks.

The file is one pickle with three objects for every piece of every tensor: millions, if 1,024 ranks shard a large model.
Making them all on rank 0 would take gigabytes, and the GIL for a minute. But a pickle is a program, and this one begins
by making empty containers. Each rank pickles the instructions that add its own entries to those, and rank 0 only copies
these parts one after the other. They travel at the end of the data files, since anyone may write to the store.
"""

import functools
import io
import pickle
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties

from ft_worker import torch_private
from ft_worker.checkpoint import disk
from ft_worker.checkpoint.manifest import data_file
from ft_worker.state import tree

DcpPath = tuple[str | int, ...]  # an int is a place in a list, and every key of a dict is a string

# It is the last in which a memo entry is given its number, so that one part can use the numbers of another again.
_PROTOCOL = 3
_DCP_VERSION = "1.0.0"


class Place(NamedTuple):
    """Where a checkpoint has the archive of a piece or a value. Several may have the same."""

    file: str
    span: range


class _Containers:
    """Every rank pickles the same ones first. Its pickler then refers to them by the same numbers."""

    def __init__(self, key_count: int) -> None:
        self.metadata = dcp.Metadata({}, {}, {}, StorageMeta(), _DCP_VERSION)
        self.chunks: list[list[dcp.ChunkStorageMetadata]] = [[] for _ in range(key_count)]
        self._file = io.BytesIO()
        self._pickler = pickle.Pickler(self._file, _PROTOCOL)
        dicts = self.metadata.state_dict_metadata, self.metadata.planner_data, self.metadata.storage_data
        self.opening = self.instructions_for((*dicts, *self.chunks)) + pickle.POP

    def instructions_for(self, value: object) -> bytes:
        """Return those that put it on the unpickler's stack."""
        self._file.truncate(self._file.seek(0))
        self._pickler.dump(value)
        return self._file.getvalue()[2:-1]  # without the protocol and the stop


class MetadataPart:
    """One rank's entries. A tensor's `number` is the same on all ranks, and one of them adds the tensor itself."""

    def __init__(self, key_count: int) -> None:
        self._containers = _Containers(key_count)
        self._metadata, self._instructions = self._containers.metadata, bytearray()

    def add_tensor(self, key: str, number: int, path: DcpPath, info: tree.TensorInfo) -> None:
        properties, chunks = TensorProperties(tree.dtype_named(info["dtype"])), self._containers.chunks[number]
        self._add_entry(key, path, dcp.TensorStorageMetadata(properties, torch.Size(info["shape"]), chunks))

    def add_piece(self, key: str, number: int, offsets: tuple[int, ...], shape: torch.Size, place: Place) -> None:
        chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), shape)
        self._add(pickle.APPEND, self._containers.chunks[number], chunk)
        self._add_place(MetadataIndex(key, offsets), place)

    def add_value(self, key: str, path: DcpPath, place: Place) -> None:
        self._add_entry(key, path, dcp.BytesStorageMetadata())
        self._add_place(MetadataIndex(key), place)

    def compressed(self) -> bytes:
        return zlib.compress(self._instructions, 1)

    def _add_entry(self, key: str, path: DcpPath, entry: object) -> None:
        self._add(pickle.SETITEM, self._metadata.state_dict_metadata, key, entry)
        self._add(pickle.SETITEM, self._metadata.planner_data, key, path)

    def _add_place(self, index: MetadataIndex, place: Place) -> None:
        stored = torch_private.dcp_place(place.file, place.span.start, len(place.span))
        self._add(pickle.SETITEM, self._metadata.storage_data, index, stored)

    def _add(self, operation: bytes, *operands: object) -> None:
        self._instructions += b"".join(map(self._containers.instructions_for, operands)) + operation + pickle.POP


def join(file: BinaryIO, checkpoint: Path, key_count: int, starts: Sequence[int]) -> None:
    """`starts` says, by rank, where in its data file its part begins."""
    containers = _Containers(key_count)
    file.write(pickle.PROTO + bytes([_PROTOCOL]) + containers.opening)
    for rank, start in enumerate(starts):
        path = checkpoint / data_file(rank)
        file.write(zlib.decompress(disk.retry(path, functools.partial(_read_from, path, start))))
    file.write(containers.instructions_for(containers.metadata) + pickle.STOP)


def _read_from(path: Path, start: int) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read()
