"""Keeps a rank's frozen pieces in data files of their own, which the next checkpoint takes over by hard links.

Each file ends with an index: the digest and the place of each piece. A file is linked only if the digests show that
most of it is still wanted, and only once it has been read back and has matched its checksum. Whatever no linked file
holds is written. So nothing rests on a weight being frozen, and the writer needs no memory of earlier saves.
"""

import contextlib
import os
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash

from ft_worker.checkpoint.dcp_files import write_tensor
from ft_worker.checkpoint.dcp_metadata import Place
from ft_worker.checkpoint.division import Division, digest_of
from ft_worker.checkpoint.manifest import FileRecord, frozen_file, record_of
from ft_worker.checkpoint.synced_file import OnProgress, synced
from ft_worker.protocol import client
from ft_worker.snapshot.contents import RankSnapshot

_ROW, _COUNT = struct.Struct("<16s2Q"), struct.Struct("<Q")  # of the index: a digest, a start and a stop; how many rows
# Damage to a shared file costs every checkpoint that has it. Less than this is not worth that risk.
_LEAST_BYTES, _LEAST_SHARE = 1 << 14, 0.05
_LEAST_WANTED = 0.75  # of a file's bytes. If fewer are, the rest is written again, without the pieces that change
_MOST_LINKED = 16

_Index = dict[bytes, range]


class Stored(NamedTuple):
    places: dict[int, Place]  # by the id of a piece's tensor
    files: dict[str, FileRecord]


def store(
    scratch: Path,
    rank: int,
    snapshot: RankSnapshot,
    division: Division,
    earlier: Mapping[Path, FileRecord],
    on_progress: OnProgress,
) -> Stored:
    """`earlier` has the rank's frozen files in the last checkpoint. A piece with no place is left to the data file."""
    tensors = {id(piece.tensor): (key, piece.tensor) for key, _, piece in division.pieces}
    frozen = {at: (key, tensor) for at, (key, tensor) in tensors.items() if key in snapshot.frozen}
    least = max(_LEAST_BYTES, _LEAST_SHARE * sum(tensor.nbytes for _, tensor in tensors.values()))
    if sum(tensor.nbytes for _, tensor in frozen.values()) < least:
        return Stored({}, {})
    digests = {at: digest_in_index(tensor) for at, (_, tensor) in frozen.items()}
    missing = {digests[at]: each for at, each in frozen.items()}
    places: dict[bytes, Place] = {}
    files, seen = dict[str, FileRecord](), set[bytes]()
    for path in sorted(earlier, key=lambda each: -earlier[each].size):
        index = read_index(path, earlier[path].size)
        seen.update(index)
        wanted = {digest: span for digest, span in index.items() if digest in missing}
        is_worth_it = bool(wanted) and _size_of(wanted) >= _LEAST_WANTED * _size_of(index) and len(files) < _MOST_LINKED
        if is_worth_it and _link(path, scratch / path.name, earlier[path], on_progress):
            files[path.name] = earlier[path]
            for digest, span in wanted.items():
                places[digest] = Place(path.name, span)
                del missing[digest]
    # What has stayed the same once is kept apart from what may change at each step, as is one model from another.
    groups: dict[object, dict[bytes, torch.Tensor]] = defaultdict(dict)
    for digest, (key, tensor) in missing.items():
        groups[digest in seen, snapshot.paths[key][0]][digest] = tensor
    for group in groups.values():
        if sum(each.nbytes for each in group.values()) >= _LEAST_BYTES:
            name = frozen_file(rank, xxhash.xxh3_64_hexdigest(b"".join(group)))
            places |= {digest: Place(name, span) for digest, span in write(scratch / name, group, on_progress).items()}
            files[name] = record_of(scratch / name)
    return Stored({at: places[digest] for at, digest in digests.items() if digest in places}, files)


def digest_in_index(tensor: torch.Tensor) -> bytes:
    return digest_of(tensor).to_bytes(16, "little")


def write(path: Path, tensors: dict[bytes, torch.Tensor], on_progress: OnProgress) -> _Index:
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_nlink > 1:  # a save that was cut off has linked it. To write to it would change a checkpoint
            path.unlink()
    with synced(path, on_progress) as file:
        index = {digest: write_tensor(file, tensor) for digest, tensor in tensors.items()}
        file.write(b"".join(_ROW.pack(digest, span.start, span.stop) for digest, span in index.items()))
        file.write(_COUNT.pack(len(index)))
    return index


def read_index(path: Path, size: int) -> _Index:
    """It has not been compared with the checksum yet. A file that cannot be read has no pieces."""
    try:
        with open(path, "rb") as file:
            file.seek(size - _COUNT.size)
            length = min(_ROW.size * _COUNT.unpack(file.read(_COUNT.size))[0], size)
            file.seek(size - _COUNT.size - length)
            rows = _ROW.iter_unpack(file.read(length))
            return {digest: range(start, stop) for digest, start, stop in rows if start < stop <= size}
    except (OSError, struct.error):
        return {}


def _link(source: Path, target: Path, record: FileRecord, on_progress: OnProgress) -> bool:
    """Return whether `target` is now that file, and is whole. Not every file system has hard links."""
    with contextlib.suppress(OSError):
        target.unlink(missing_ok=True)
        os.link(source, target)
        with open(target, "rb") as file:  # the page cache would hide what the disk has lost
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if record_of(target, on_progress=on_progress) == record:
            return True
        client.warn(
            f"{source} does not match its checksum, so the checkpoints that share it are damaged. It is written anew."
        )
    target.unlink(missing_ok=True)
    return False


def _size_of(index: _Index) -> int:
    return sum(map(len, index.values()))
