"""Reads a checkpoint without unpickling anything but tensors and DCP's own metadata classes."""

import contextlib
import functools
import io
import json
import os
import pickle
import warnings
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.optim.optimizer import StateDict

from ft_worker import torch_private
from ft_worker.checkpoint import archives, disk, folder, retention
from ft_worker.checkpoint.manifest import Manifest, rank_file
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.state import restore, tree
from ft_worker.state.divergence import FiniteLimits, find_non_finite
from ft_worker.state.saved import Offsets, Values, copy_values
from ft_worker.state.state import ATTRIBUTES


def load_checkpoint(
    path: str | os.PathLike[str], *, best: Literal["min", "max"] | None = None, rank: int | None = None
) -> dict[str, Any]:
    """Return the state dicts in a checkpoint, by their names in `Run`'s state. It needs no process group.

    `path` is a checkpoint, or a folder of them, of which the newest valid one is read, or with `best` the one with the
    lowest or highest metric. Tensors are whole and on the CPU. Where ranks differed, as BatchNorm's buffers do, the
    values are those of `rank`, or of rank 0. Where each had its own part of a model, `rank` is needed.
    """
    return open_checkpoint(path, best).read_state(rank)


def open_checkpoint(path: str | os.PathLike[str], best: Literal["min", "max"] | None) -> "CheckpointReader":
    """Verify the checkpoint that `load_checkpoint` describes."""
    if best not in (None, "min", "max"):
        raise ValueError(f'best is {best!r}, and must be "min" or "max"')
    damage, found = [], folder.locate(Path(path))
    if len(found) > 1:
        found = retention.resumable(retention.choose_lineage(Path(path), found), found)
    for checkpoint in (each.path for each in (retention.by_metric(found, best) if best else found)):
        try:
            (manifest := Manifest.read(checkpoint)).verify(checkpoint)
        except DamagedCheckpoint as error:
            damage.append(f"{checkpoint} is damaged: {error}")
            continue
        for line in damage:
            warnings.warn(f"{line}. Reading {checkpoint.name} instead.", stacklevel=3)
        return CheckpointReader(checkpoint, manifest.world_size)
    raise CheckpointError("; ".join(damage) or f"{path} holds no checkpoint{' with a metric' * bool(best)}")


class CheckpointReader:
    """A checkpoint that has been verified."""

    def __init__(self, path: Path, world_size: int) -> None:
        self.path, self.world_size = path, world_size
        self._files = archives.Files(path)

    def read_state(self, rank: int | None, keys: Container[str] | None = None) -> dict[str, StateDict]:
        """If `keys` are given, None stands for every other tensor."""
        ranks = f"from 0 to {self.world_size - 1}"
        if rank is None and (key := self._weight_of_another_rank()):
            raise CheckpointError(
                f"in {self.path} the ranks hold different parts of a model, as a pipeline's stages do: {key!r} is not "
                "rank 0's. Take one part at a time, with `ftctl export --rank N` or `load_checkpoint(rank=N)`, "
                f"N {ranks}"
            )
        if rank is not None and not 0 <= rank < self.world_size:
            raise CheckpointError(f"{self.path} has no rank {rank}, but only those {ranks}")
        parts = tree.items_in(json.loads((own := self.read_rank_file(rank or 0))["state"]))
        outline = {"dict": [[name, each] for name, each in parts.items() if name != ATTRIBUTES]}
        saved = restore.saved_tensors(self, own, tree.specs_in(outline))
        with contextlib.closing(self):
            tensors = {key: each.read() for key, each in saved.items() if keys is None or key in keys}
        state: dict[str, StateDict] = tree.join(outline, lambda spec: tensors.get(spec["key"]))
        if isinstance(about := state.get("about"), dict) and {"model", "numbers"} <= about.keys():
            about.pop("command", None)  # an adapter stored it in format 2, and its arguments may hold secrets
        return state

    def find_non_finite(self, limits: FiniteLimits, share: int, shares: int) -> str:
        """Say which weight or optimizer state is not finite, or return "". Ranks split the work by taking a share."""

        def look_at(rank: int, is_own: bool, some: slice) -> str:
            outline = json.loads((own := self.read_rank_file(rank))["state"])
            levels = limits.for_outline(outline)
            specs = [each for each in tree.specs_in(outline) if each["key"] in levels]
            specs = [each for each in specs if (each["key"] in own["tensors"]) == is_own][some]
            saved = restore.saved_tensors(self, own, specs)
            with contextlib.closing(self):
                return find_non_finite(((key, each.read()) for key, each in saved.items()), levels)

        problems = (look_at(rank, True, slice(None)) for rank in range(share, self.world_size, shares))
        return next(filter(None, problems), "") or look_at(0, False, slice(share, None, shares))

    def read_rank_file(self, rank: int) -> restore.RankFile:
        content: restore.RankFile = archives.load_file(self._files, rank_file(rank))
        return content

    def pieces_of(self, key: str) -> dict[Offsets, Values]:
        if not isinstance(entry := self._metadata.state_dict_metadata.get(key), dcp.TensorStorageMetadata):
            raise CheckpointError(f"{self.path} has no tensor {key!r}")
        places = self._metadata.storage_data
        return {tuple(each.offsets): _Chunk(self._files, places, key, each) for each in entry.chunks}

    def pieces_in(self, name: str) -> list[tuple[str, Offsets, torch.Size]]:
        """Return the key, the offsets and the shape of each piece in a data file, in the file's order."""
        found = [
            (place.offset, key, tuple(chunk.offsets), chunk.sizes)
            for key, entry in self._metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
            for chunk in entry.chunks
            if (place := self._metadata.storage_data[MetadataIndex(key, chunk.offsets)]).relative_path == name
        ]
        return [each[1:] for each in sorted(found)]

    def close(self) -> None:
        self._files.close()

    @functools.cached_property
    def _metadata(self) -> dcp.Metadata:
        """`dcp.load` would read it with plain pickle."""
        path = self.path / ".metadata"
        metadata: dcp.Metadata = _MetadataUnpickler(io.BytesIO(disk.retry(path, path.read_bytes))).load()
        return metadata

    def _weight_of_another_rank(self) -> str | None:
        """Return the key of a module's tensor that rank 0 lacks, or of a weight that is another rank's own."""
        first: dict[str, tree.TensorSpec] = {}
        for rank in range(self.world_size):
            own = self.read_rank_file(rank)
            specs = {spec["key"]: spec for spec in tree.specs_in_modules(json.loads(own["state"]))}
            first = first if rank else specs
            unshared = own.get("own_weights")
            if unshared is None:  # format 2 has only DDP's buckets to go by
                has_ddp = restore.progress_in(own).get("buckets", True)
                unshared = [
                    key for key in own["tensors"] if not has_ddp and key in specs and specs[key]["requires_grad"]
                ]
            if key := next((key for key in specs if key not in first), next(iter(unshared), None) if rank else None):
                return key
        return None


@dataclass
class _Chunk:
    """A piece of a tensor in DCP's files. Its archive is opened only if some of it is wanted."""

    files: archives.Files
    places: Any  # the metadata's `storage_data`
    key: str
    about: dcp.ChunkStorageMetadata

    @property
    def shape(self) -> torch.Size:
        return self.about.sizes

    def read_into(self, target: torch.Tensor, starts: Sequence[int]) -> None:
        place = self.places[MetadataIndex(self.key, self.about.offsets)]
        piece = archives.load(self.files, place.relative_path, place.offset, place.length)
        if not isinstance(piece, torch.Tensor | archives.FileTensor) or piece.shape != self.shape:
            raise CheckpointError(f"{self.files.folder / place.relative_path} lacks a piece of {self.key!r}")
        copy_values(target, piece, starts)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in torch_private.DCP_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise CheckpointError(f"the checkpoint's .metadata asks for {module}.{name}, which is not part of DCP's format")
