"""Writes the data files of torch's DCP format, with no process group."""

import collections
import functools
import io
import json
import math
import pickle
import random
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

import torch

from ft_worker import torch_private
from ft_worker.checkpoint.dcp_metadata import DcpPath, MetadataPart, Place
from ft_worker.checkpoint.division import Division, compact
from ft_worker.checkpoint.manifest import data_file
from ft_worker.snapshot.contents import RankSnapshot
from ft_worker.state import tree
from ft_worker.state.placement import leading_bytes

_SMALL_BYTES = 4096
_SHORT_OUTLINE = 1024  # characters


def write_data(
    file: BinaryIO, snapshot: RankSnapshot, rank: int, division: Division, stored: Mapping[int, Place]
) -> int:
    """Write a rank's data file, and return where its part of `.metadata` begins, with which it ends.

    `stored` has the places of the pieces that are in other files, by the ids of their tensors.
    """
    metadata, places, name = MetadataPart(division.key_count), dict(stored), data_file(rank)
    for key, number in division.first_keys.items():
        metadata.add_tensor(key, number, _as_dcp_path(snapshot.values, snapshot.paths[key]), snapshot.infos[key])
    for key, number, (offsets, tensor) in division.pieces:
        if id(tensor) not in places:  # the pieces of tied weights are one tensor
            places[id(tensor)] = Place(name, write_tensor(file, tensor))
        metadata.add_piece(key, number, offsets, tensor.shape, places[id(tensor)])
    # The values that are no tensors are only for torch's tools: our reader takes them from the outline.
    values: dict[bytes, Place] = {}
    for path, value in _leaves(snapshot.values) if rank == 0 else ():
        if (key := tree.key_of(path)) not in snapshot.infos:
            if (archive := _value_archive(value)) not in values:
                values[archive] = Place(name, range(start := file.tell(), start + file.write(archive)))
            metadata.add_value(key, path, values[archive])
    start = file.tell()
    file.write(metadata.compressed())
    return start


def write_tensor(file: BinaryIO, tensor: torch.Tensor) -> range:
    """Return where in the file its archive is."""
    start = file.tell()
    if tensor.nbytes <= _SMALL_BYTES and (archive := small_archive(tensor.detach().cpu().contiguous())):
        file.write(archive)
    else:
        torch.save(compact(tensor), file)
    return range(start, file.tell())


def shrink(archive: bytes, *, may_deflate: bool) -> bytes:
    """Return one of `torch.save`'s archives without its padding and its optional entries, which take a kilobyte."""
    with zipfile.ZipFile(io.BytesIO(archive)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for entry in old.namelist():
            if not (name := entry.partition("/")[2]).startswith("."):
                method = zipfile.ZIP_DEFLATED if may_deflate and name == "data.pkl" else zipfile.ZIP_STORED
                new.writestr(zipfile.ZipInfo(f"a/{name}"), old.read(entry), method)
    return file.getvalue()


def small_archive(contiguous: torch.Tensor) -> bytes | None:
    """Return a small tensor's archive in a twentieth of `torch.save`'s time, so that a stop can save 50,000.

    The archives of two tensors of one dtype and shape differ only in the values and their checksum. Return None if
    those of this release of torch are not as expected.
    """
    if (template := _archive_template(contiguous.dtype, contiguous.shape)) is None:
        return None
    values = leading_bytes(contiguous, contiguous.numel()).numpy().tobytes()
    crc = _crc(values)
    return crc.join(template[0]) + values + crc.join(template[1])


@functools.lru_cache(maxsize=256)
def _archive_template(dtype: torch.dtype, shape: torch.Size) -> list[list[bytes]] | None:
    """Return what comes before such a tensor's values in its archive and what after, each cut at their checksum."""
    values = random.Random(0).randbytes(math.prod(shape) * dtype.itemsize)
    if len(values) < 4 or dtype == torch.bool:  # too few bytes to be found again, or random bytes are no valid values
        return None
    torch.save(torch.frombuffer(bytearray(values), dtype=dtype).view(shape).clone(), file := io.BytesIO())
    parts = [each.split(_crc(values)) for each in shrink(file.getvalue(), may_deflate=False).split(values)]
    return parts if list(map(len, parts)) == [2, 2] else None


def _crc(values: bytes) -> bytes:
    return zlib.crc32(values).to_bytes(4, "little")


def _value_archive(value: object) -> bytes:
    is_short = len(outline := json.dumps(tree.outline(value))) <= _SHORT_OUTLINE
    return (_remembered_archive if is_short else _archive_of)(outline)


def _archive_of(outline: str) -> bytes:
    """`torch.save` calls Python code for each object, which a long value with no tensors in it can do without."""
    devices = collections.defaultdict[str, str](lambda: "cpu")
    value, file = tree.join(json.loads(outline), place=devices.__getitem__), io.BytesIO()
    if devices:  # it has packed tensors, and torch cannot read every dtype back from its older format
        torch.save(value, file)
    elif len(outline) <= _SHORT_OUTLINE:
        torch_private.save_as_pickle(value, file)
    else:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(
                zipfile.ZipInfo("archive/data.pkl"), pickle.dumps(value, torch.serialization.DEFAULT_PROTOCOL)
            )
            archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")
    return file.getvalue()


_remembered_archive = functools.lru_cache(maxsize=256)(_archive_of)


def _leaves(value: object, path: DcpPath = ()) -> Iterator[tuple[DcpPath, object]]:
    """Walk state as DCP does, into dicts and into lists that hold dicts or tensors, and yield what holds no tensor."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | torch.Tensor) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        tensors: list[torch.Tensor] = []
        tree.outline(value, lambda _, tensor: tensors.append(tensor))
        if not tensors:
            yield path, value


def _as_dcp_path(value: object, path: tree.Path) -> DcpPath:
    steps: list[str | int] = []
    for step in path:
        if isinstance(value, dict):
            steps.append(str(step))
            value = value[step]
        else:
            assert isinstance(step, int) and isinstance(value, Iterable)
            steps.append(step)
            value = (value if isinstance(value, list | tuple) else list(value))[step]
    return tuple(steps)
