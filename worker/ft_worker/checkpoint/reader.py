"""Reads a checkpoint without unpickling anything but tensors and DCP's own metadata classes."""

import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch
import torch.distributed.checkpoint as dcp

from ft_worker import torch_private
from ft_worker.checkpoint import folder, restore, retention
from ft_worker.checkpoint.manifest import CheckpointError, DamagedCheckpoint, Manifest, rank_file


def load_checkpoint(path: str | os.PathLike[str], *, best: Literal["min", "max"] | None = None) -> dict[str, Any]:
    """Return the state dicts in a checkpoint, by their names in `Run`'s state. It needs no process group.

    `path` is a checkpoint, or a folder of them, of which the newest valid one is read, or with `best` the one with the
    lowest or highest metric. Tensors are whole and on the CPU. Where ranks differed, as BatchNorm's buffers do, the
    values are rank 0's.
    """
    if best not in (None, "min", "max"):
        raise ValueError(f'best is {best!r}, and must be "min" or "max"')
    damage, found = [], folder.locate(Path(path))
    for checkpoint in retention.by_metric(found, best) if best else found:
        try:
            (manifest := Manifest.read(checkpoint)).verify(checkpoint)
        except DamagedCheckpoint as error:
            damage.append(f"{checkpoint} is damaged: {error}")
            continue
        for line in damage:
            warnings.warn(f"{line}. Reading {checkpoint.name} instead.", stacklevel=2)
        source = OnDisk(checkpoint, manifest.world_size)
        return restore.read_state(source, source.read_own(0), restore.on_cpu, lambda _, tensor: tensor)
    raise CheckpointError("; ".join(damage) or f"{path} holds no checkpoint{' with a metric' * bool(best)}")


@dataclass
class OnDisk:
    """A checkpoint that has been verified."""

    path: Path
    world_size: int

    def read_own(self, rank: int) -> dict[str, Any]:
        try:
            own: dict[str, Any] = torch.load(self.path / rank_file(rank), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"{self.path / rank_file(rank)} holds objects other than tensors") from error
        return own

    def read_shared(self, targets: dict[str, Any]) -> None:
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


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in torch_private.DCP_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise CheckpointError(f"the checkpoint's .metadata asks for {module}.{name}, which is not part of DCP's format")
