"""Reads a checkpoint without unpickling anything but tensors and DCP's own metadata classes."""

import json
import os
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import StateDict

from ft_worker.checkpoint import dcp_files, folder, retention
from ft_worker.checkpoint.manifest import Manifest, rank_file
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.state import restore, tree
from ft_worker.state.divergence import FiniteLimits, find_non_finite


def load_checkpoint(
    path: str | os.PathLike[str], *, best: Literal["min", "max"] | None = None, rank: int | None = None
) -> dict[str, Any]:
    """Return the state dicts in a checkpoint, by their names in `Run`'s state. It needs no process group.

    `path` is a checkpoint, or a folder of them, of which the newest valid one is read, or with `best` the one with the
    lowest or highest metric. Tensors are whole and on the CPU. Where ranks differed, as BatchNorm's buffers do, the
    values are those of `rank`, or of rank 0. Where each had its own part of a model, `rank` is needed.
    """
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
            warnings.warn(f"{line}. Reading {checkpoint.name} instead.", stacklevel=2)
        return CheckpointReader(checkpoint, manifest.world_size).read_state(rank)
    raise CheckpointError("; ".join(damage) or f"{path} holds no checkpoint{' with a metric' * bool(best)}")


@dataclass
class CheckpointReader:
    """A checkpoint that has been verified."""

    path: Path
    world_size: int

    def read_state(self, rank: int | None) -> dict[str, StateDict]:
        ranks = f"from 0 to {self.world_size - 1}"
        if rank is None and (key := self._weight_of_another_rank()):
            raise CheckpointError(
                f"in {self.path} the ranks hold different parts of a model, as a pipeline's stages do: {key!r} is not "
                "rank 0's. Take one part at a time, with `ftctl export --rank N` or `load_checkpoint(rank=N)`, "
                f"N {ranks}"
            )
        if rank is not None and not 0 <= rank < self.world_size:
            raise CheckpointError(f"{self.path} has no rank {rank}, but only those {ranks}")
        state = restore.read_state(self, self.read_rank_file(rank or 0), restore.on_cpu, lambda _, tensor: tensor)
        if isinstance(about := state.get("about"), dict) and {"model", "numbers"} <= about.keys():
            about.pop("command", None)  # an adapter stored it in format 2, and its arguments may hold secrets
        return state

    def find_non_finite(self, limits: FiniteLimits, share: int, shares: int) -> str:
        """Say which weight or optimizer state is not finite, or return "". Ranks split the work by taking a share."""
        for rank in range(share, self.world_size, shares):
            own = self.read_rank_file(rank)
            if problem := find_non_finite(own["tensors"].items(), limits.for_outline(json.loads(own["state"]))):
                return problem
        own = self.read_rank_file(0, is_lazy=True)
        levels = limits.for_outline(outline := json.loads(own["state"]))
        specs = [each for each in tree.specs_in(outline) if each["key"] in levels and each["key"] not in own["tensors"]]
        self.read_shared(tensors := {spec["key"]: restore.on_cpu(spec) for spec in specs[share::shares]})
        return find_non_finite(tensors.items(), levels)

    def read_rank_file(self, rank: int, *, is_lazy: bool = False) -> restore.RankFile:
        path = self.path / rank_file(rank)
        try:
            content: restore.RankFile = torch.load(path, map_location="cpu", weights_only=True, mmap=is_lazy)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{path} holds objects other than tensors") from error
        return content

    def read_shared(self, targets: dict[str, torch.Tensor], own_pieces: Sequence[restore.OwnPiece] = ()) -> None:
        dcp_files.read_tensors(self.path, targets)
        with torch.no_grad():
            for key, offsets, piece in own_pieces:
                if isinstance(target := targets[key], DTensor):
                    target.to_local().copy_(piece)
                else:
                    restore.copy_piece(target, offsets, piece)

    def _weight_of_another_rank(self) -> str | None:
        """Return the key of a module's tensor that rank 0 lacks, or of a weight that is another rank's own."""
        first: dict[str, tree.TensorSpec] = {}
        for rank in range(self.world_size):
            own = self.read_rank_file(rank, is_lazy=True)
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
