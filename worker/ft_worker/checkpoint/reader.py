"""Reads a checkpoint without unpickling anything but tensors and DCP's own metadata classes."""

import json
import os
import pickle
import warnings
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import folder, tree
from ft_worker.checkpoint.manifest import CheckpointError, DamagedCheckpoint, Manifest, rank_file
from ft_worker.checkpoint.state import State, sharding_of

Spec = dict[str, Any]  # a tensor's entry in the outline


def load_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the state dicts in a checkpoint, by their names in `Run`'s state. It needs no process group.

    `path` is a checkpoint, or a folder of them, of which the newest valid one is read. Tensors are whole and on the
    CPU. Where ranks differed, as BatchNorm's buffers do, the values are rank 0's.
    """
    damage = []
    for checkpoint in folder.locate(Path(path)):
        try:
            Manifest.read(checkpoint).verify(checkpoint)
        except DamagedCheckpoint as error:
            damage.append(f"{checkpoint} is damaged: {error}")
            continue
        for line in damage:
            warnings.warn(f"{line}. Reading {checkpoint.name} instead.", stacklevel=2)
        own = _read_own(checkpoint, 0)
        return _read_state(checkpoint, own, _on_cpu, lambda _, tensor: tensor)
    raise CheckpointError("; ".join(damage) or f"{path} holds no checkpoint")


def restore(checkpoint: Path, rank: int, state: State) -> dict[str, Any]:
    """Load a verified checkpoint into `state`, and return this rank's progress."""
    own = _read_own(checkpoint, rank)
    owners: dict[str, str] = {}
    parts = dict(json.loads(own["state"])["dict"])
    for name, outline in parts.items():
        tree.join(outline, lambda spec, name=name: owners.setdefault(spec["key"], name))  # type: ignore[misc]
    state.check(parts)
    live = state.capture().tensors

    def allocate(spec: Spec) -> torch.Tensor:
        if spec["sharding"] is None:
            return _on_cpu(spec)
        # A new optimizer has no moments yet, but they are laid out like a parameter.
        for model in (live.get(spec["key"]), *live.values()):
            if isinstance(model, DTensor) and (list(model.shape), sharding_of(model)) == (
                spec["shape"],
                spec["sharding"],
            ):
                return torch.empty_like(model.detach(), dtype=tree.dtype_named(spec["dtype"]))
        raise CheckpointError(
            f"its {spec['key']!r} has shape {spec['shape']} on mesh {spec['sharding']}, unlike any here"
        )

    def place(spec: Spec, tensor: torch.Tensor) -> torch.Tensor:
        if state.places_own_tensors(owners[spec["key"]]):
            return tensor
        current = live.get(spec["key"])
        if spec["sharding"] is None and spec["device"] != "cpu":
            # Without an index, "cuda" is this rank's current device.
            has_home = current is not None and (current.device.type != "cpu" or not torch.accelerator.is_available())
            tensor = tensor.to(current.device if current is not None and has_home else _available(spec["device"]))
        if current is not None and _can_take(current, tensor):
            with torch.no_grad():  # in place, since the script or an optimizer may hold this very tensor
                return current.copy_(tensor)
        return tensor.requires_grad_(spec["requires_grad"])

    state.restore(_read_state(checkpoint, own, allocate, place))
    progress: dict[str, Any] = tree.join(json.loads(own["progress"]), lambda _: None)
    return progress


def _available(device: str) -> str:
    return device if torch.accelerator.is_available() else "cpu"


def _can_take(current: torch.Tensor, saved: torch.Tensor) -> bool:
    """Say whether `current` is something that an optimizer may train, and so must stay the same object."""
    alike = (current.shape, current.dtype, current.device) == (saved.shape, saved.dtype, saved.device)
    return alike and current.requires_grad and current.is_leaf


def _on_cpu(spec: Spec) -> torch.Tensor:
    return torch.empty(spec["shape"], dtype=tree.dtype_named(spec["dtype"]), device="cpu")


def _read_own(checkpoint: Path, rank: int) -> dict[str, Any]:
    try:
        own: dict[str, Any] = torch.load(checkpoint / rank_file(rank), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{checkpoint / rank_file(rank)} holds objects other than tensors") from error
    return own


def _read_state(
    checkpoint: Path,
    own: dict[str, Any],
    allocate: Callable[[Spec], torch.Tensor],
    place: Callable[[Spec, torch.Tensor], torch.Tensor],
) -> dict[str, Any]:
    outline, specs = json.loads(own["state"]), list[Spec]()
    tree.join(outline, specs.append)
    shared = {spec["key"]: allocate(spec) for spec in specs if spec["key"] not in own["tensors"]}
    _read_shared(checkpoint, shared)
    tensors = shared | own["tensors"]
    state: dict[str, Any] = tree.join(outline, lambda spec: place(spec, tensors[spec["key"]]))
    return state


def _read_shared(checkpoint: Path, targets: dict[str, Any]) -> None:
    with open(checkpoint / ".metadata", "rb") as file:
        metadata = _MetadataUnpickler(file).load()
    for key in targets:
        # DCP would unpickle an entry that is not a tensor.
        if not isinstance(metadata.state_dict_metadata.get(key), dcp.TensorStorageMetadata):
            raise CheckpointError(f"{checkpoint} has no tensor {key!r}")
    # DCP's steps for one rank. `dcp.load` would read the metadata with plain pickle.
    reader, planner = dcp.FileSystemReader(checkpoint), dcp.DefaultLoadPlanner(flatten_state_dict=False)
    reader.set_up_storage_reader(metadata, is_coordinator=True)
    planner.set_up_planner(targets, metadata, is_coordinator=True)
    try:
        reader.read_data(planner.create_local_plan(), planner).wait()
    except pickle.UnpicklingError as error:
        raise CheckpointError(f"{checkpoint} holds objects other than tensors") from error


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":
            return PurePosixPath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in torch_private.DCP_METADATA_NAMES.get(module, ()):
            return super().find_class(module, name)
        raise CheckpointError(f"the checkpoint's .metadata asks for {module}.{name}, which is not part of DCP's format")
