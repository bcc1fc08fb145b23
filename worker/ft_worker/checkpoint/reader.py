"""Reads a checkpoint without unpickling anything but tensors and DCP's own metadata classes."""

import json
import os
import pickle
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import folder, retention
from ft_worker.checkpoint.manifest import Manifest, rank_file
from ft_worker.errors import CheckpointError, DamagedCheckpoint
from ft_worker.snapshot.contents import OwnPiece, put
from ft_worker.state import divergence, restore, tree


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
        found = retention.members(retention.choose(Path(path), found), found)
    for checkpoint in (each.path for each in (retention.by_metric(found, best) if best else found)):
        try:
            (manifest := Manifest.read(checkpoint)).verify(checkpoint)
        except DamagedCheckpoint as error:
            damage.append(f"{checkpoint} is damaged: {error}")
            continue
        for line in damage:
            warnings.warn(f"{line}. Reading {checkpoint.name} instead.", stacklevel=2)
        return _read(CheckpointReader(checkpoint, manifest.world_size), rank)
    raise CheckpointError("; ".join(damage) or f"{path} holds no checkpoint{' with a metric' * bool(best)}")


def _read(source: "CheckpointReader", rank: int | None) -> dict[str, Any]:
    ranks = f"from 0 to {source.world_size - 1}"
    if rank is None and (key := source.split_weight()):
        raise CheckpointError(
            f"in {source.path} the ranks hold different parts of a model, as a pipeline's stages do: {key!r} is not "
            f"rank 0's. Take one part at a time, with `ftctl export --rank N` or `load_checkpoint(rank=N)`, N {ranks}"
        )
    if rank is not None and not 0 <= rank < source.world_size:
        raise CheckpointError(f"{source.path} has no rank {rank}, but only those {ranks}")
    state = restore.read_state(source, source.read_rank_file(rank or 0), restore.on_cpu, lambda _, tensor: tensor)
    if isinstance(about := state.get("about"), dict) and {"model", "numbers"} <= about.keys():
        about.pop("command", None)  # an adapter's, in format 2. Arguments may hold secrets
    return state


@dataclass
class CheckpointReader:
    """A checkpoint that has been verified."""

    path: Path
    world_size: int

    def split_weight(self) -> str | None:
        """Return the key of a module's tensor that rank 0 lacks, or of a weight that is another rank's own."""
        first: dict[str, Any] = {}
        for rank in range(self.world_size):
            own = self.read_rank_file(rank, is_lazy=True)
            parts = [each for _, each in json.loads(own["state"])["dict"] if isinstance(each, dict)]
            specs = {spec["key"]: spec for each in parts if "module_state" in each for spec in tree.specs_in(each)}
            first = first if rank else specs
            apart = own.get("own_weights")
            if apart is None:  # format 2 has only DDP's buckets to go by
                has_ddp = restore.progress_in(own).get("buckets", True)
                apart = [key for key in own["tensors"] if not has_ddp and specs.get(key, {}).get("requires_grad")]
            if key := next((key for key in specs if key not in first), next(iter(apart), None) if rank else None):
                return str(key)
        return None

    def flaw(self, weights: divergence.Weights, share: int, shares: int) -> str:
        """Say which weight or optimizer state is not finite, or return "". Ranks split the work by taking a share."""
        for rank in range(share, self.world_size, shares):
            own = self.read_rank_file(rank)
            if flaw := divergence.flaw_among(own["tensors"].items(), weights.limits_in(json.loads(own["state"]))):
                return flaw
        own = self.read_rank_file(0, is_lazy=True)
        limits = weights.limits_in(outline := json.loads(own["state"]))
        specs = [each for each in tree.specs_in(outline) if each["key"] in limits and each["key"] not in own["tensors"]]
        self.read_shared(tensors := {spec["key"]: restore.on_cpu(spec) for spec in specs[share::shares]})
        return divergence.flaw_among(tensors.items(), limits)

    def read_rank_file(self, rank: int, *, is_lazy: bool = False) -> dict[str, Any]:
        path = self.path / rank_file(rank)
        try:
            own: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=is_lazy)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{path} holds objects other than tensors") from error
        return own

    def read_shared(self, targets: dict[str, Any], own_pieces: Sequence[OwnPiece] = ()) -> None:
        with open(self.path / ".metadata", "rb") as file:
            metadata = _MetadataUnpickler(file).load()
        for key in targets:
            # DCP would unpickle an entry that is not a tensor.
            if not isinstance(metadata.state_dict_metadata.get(key), dcp.TensorStorageMetadata):
                raise CheckpointError(f"{self.path} has no tensor {key!r}")
        # DCP's steps for one rank. `dcp.load` would read the metadata with plain pickle.
        reader, planner = dcp.FileSystemReader(self.path), dcp.DefaultLoadPlanner(flatten_state_dict=False)
        reader.set_up_storage_reader(metadata, is_coordinator=True)
        planner.set_up_planner(targets, metadata, is_coordinator=True)
        try:
            reader.read_data(planner.create_local_plan(), planner).wait()
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{self.path} holds objects other than tensors") from error
        with torch.no_grad():
            for key, corner, piece in own_pieces:
                if isinstance(target := targets[key], DTensor):
                    target.to_local().copy_(piece)
                else:
                    put(target, corner, piece)


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in torch_private.DCP_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise CheckpointError(f"the checkpoint's .metadata asks for {module}.{name}, which is not part of DCP's format")
