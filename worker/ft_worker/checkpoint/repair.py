"""Makes a damaged frozen file again from the live weights, since the older checkpoints share it and are no way out.

A script that has just loaded its pretrained model still has those weights. The result counts only if it has the
checksum that the manifest gives, so other weights can do no harm.
"""

import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import folder, frozen_files
from ft_worker.checkpoint.dcp_files import write_tensor
from ft_worker.checkpoint.manifest import FROZEN_FILE, FileRecord, Manifest, record_of
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client
from ft_worker.state.placement import is_plain
from ft_worker.state.saved import part_of


def repair(checkpoint: Path, live: Mapping[str, torch.Tensor], rank: int, size: int) -> None:
    """Each rank tries the files that it has written, since it holds their shards. One that it cannot repair stays."""
    with contextlib.suppress(OSError, CheckpointError):
        files = (manifest := Manifest.read(checkpoint)).files
        own = [name for name in files if (match := FROZEN_FILE.fullmatch(name)) and int(match[1]) % size == rank]
        if not _is_whole(checkpoint / ".metadata", files[".metadata"]):
            return
        reader = CheckpointReader(checkpoint, manifest.world_size)
        for name in own:
            if not _is_whole(path := checkpoint / name, files[name]):
                found = (_piece_of(live.get(key), offsets, shape) for key, offsets, shape in reader.pieces_in(name))
                if _make_again(path, files[name], [each for each in found if each is not None]):
                    client.warn(f"{path} was damaged, and has been repaired from the weights that the script has now.")


def _make_again(path: Path, record: FileRecord, pieces: list[torch.Tensor]) -> bool:
    """A patch needs the file's index. A new file needs every piece, also those that have changed since step 0."""
    tensors = {frozen_files.digest_in_index(each): each for each in pieces}
    (scratch := folder.scratch_path(path.parent.parent)).mkdir()
    trial = scratch / path.name
    try:
        if index := frozen_files.read_index(path, record.size):
            with open(shutil.copyfile(path, trial), "r+b") as file:
                for digest in index.keys() & tensors.keys():
                    file.seek(index[digest].start)
                    write_tensor(file, tensors[digest])
                file.truncate(record.size)
        if not _is_whole(trial, record):
            frozen_files.write(trial, tensors, bool)
            if not _is_whole(trial, record):
                return False
        # In place, which also repairs every other checkpoint that has a link to it.
        with open(trial, "rb") as source, open(path, "r+b" if path.exists() else "wb") as target:
            shutil.copyfileobj(source, target)
            target.truncate()
            os.fsync(target.fileno())
        return True
    finally:
        folder.remove_files(scratch, [trial.name])


def _piece_of(tensor: torch.Tensor | None, offsets: Sequence[int], shape: Sequence[int]) -> torch.Tensor | None:
    if isinstance(tensor, DTensor):
        is_here = torch_private.shard_offsets(tensor) == [list(offsets)]
        return torch_private.local_shards(tensor)[0] if is_here else None
    if tensor is None or not is_plain(tensor) or tensor.dim() != len(shape):
        return None
    return part_of(tensor.detach(), offsets, shape)


def _is_whole(path: Path, record: FileRecord) -> bool:
    try:
        return record_of(path) == record
    except FileNotFoundError:
        return False
