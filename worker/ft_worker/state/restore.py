"""Puts saved state, from disk or from memory, back into the script's objects, whatever number of ranks saved it."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypedDict

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import StateDict

from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.placement import is_plain
from ft_worker.state.state import State, sharding_of
from ft_worker.state.tree import TensorSpec

OwnPiece = tuple[str, tuple[int, ...], torch.Tensor]  # a rank's shard, with its key and offsets
Check = Callable[[dict[str, Any]], None]  # of a rank's progress


class _RankFileOfFormat1(TypedDict):
    state: str  # the outline, as JSON
    progress: str  # the outline of what is saved beside the state, such as the step and the loops' position
    tensors: dict[str, torch.Tensor]  # those that are the rank's own


class RankFile(_RankFileOfFormat1, total=False):
    """The content of a rank's file in a checkpoint."""

    pieces: list[OwnPiece]
    own_weights: list[str]  # the keys of weights in which it differs from rank 0
    lineage: str


class Source(Protocol):
    """A checkpoint, or a snapshot."""

    world_size: int

    def read_rank_file(self, rank: int) -> RankFile: ...

    def read_shared(self, targets: dict[str, torch.Tensor], own_pieces: Sequence[OwnPiece] = ()) -> None:
        """Fill the tensors that are in no rank's file. A rank's own pieces go before any other rank's."""


def restore(source: Source, rank: int, size: int, state: State, check: Check | None = None) -> dict[str, Any]:
    """Return this rank's progress. A rank that the saving job did not have starts from the last one's.

    `check` may raise CheckpointError, before anything is loaded.
    """
    own = source.read_rank_file(min(rank, source.world_size - 1))
    progress = progress_in(own)
    if check is not None:
        check(progress)
    parts = tree.items_in(json.loads(own["state"]))
    state.check(parts)
    owners = {spec["key"]: state.parts[name] for name, outline in parts.items() for spec in tree.specs_in(outline)}
    if source.world_size != size:
        own = own | {"pieces": []}
    if source.world_size not in (1, size):
        for key in source.read_rank_file(1)["tensors"]:
            if key not in owners or isinstance(owners[key].owner, torch.optim.Optimizer):
                raise CheckpointError(
                    f"its {key!r} is one rank's part of a whole, so it needs the {source.world_size} ranks that saved "
                    f"it, and this job has {size}"
                )
    live = state.live_tensors()
    by_shape: dict[tuple[int, ...], dict[str | None, torch.Tensor]] = {}  # and then by sharding
    for each in live.values():
        if isinstance(each, DTensor):
            by_shape.setdefault(tuple(each.shape), {}).setdefault(sharding_of(each), each)
    storages = Counter(each.untyped_storage().data_ptr() for each in live.values() if is_plain(each))
    accelerator = next((each.device for each in live.values() if not (each.is_cpu or each.is_meta)), None)

    def allocate(spec: TensorSpec) -> torch.Tensor:
        if spec["sharding"] is None or owners[spec["key"]].is_gathered:
            return on_cpu(spec)
        alike = by_shape.get(tuple(spec["shape"]), {}).values()
        template = _template(spec, live.get(spec["key"]), alike, source.world_size == size)
        return torch.empty_like(template, dtype=tree.dtype_named(spec["dtype"]))

    def place(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
        current, owner = live.get(spec["key"]), owners[spec["key"]].owner
        if isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
            if isinstance(current, DTensor) and not isinstance(tensor, DTensor) and not owners[spec["key"]].is_gathered:
                raise CheckpointError(
                    f"its {spec['key']!r} is a plain tensor, and this job's is {sharding_of(current)}"
                )
            return tensor  # they move it to its device themselves. Moving it first would need twice the memory
        if spec["sharding"] is None and spec["device"] != "cpu" and torch.accelerator.is_available():
            device = current.device if current is not None and not current.is_cpu else accelerator
            tensor = tensor.to(device or spec["device"])
        if current is not None and _can_copy_into(current, tensor, storages):
            with torch.no_grad():  # in place, since the script or an optimizer may hold this very tensor
                return current.copy_(tensor)
        return tensor.requires_grad_(spec["requires_grad"])

    state.restore(read_state(source, own, allocate, place))
    return progress


def progress_in(own: RankFile) -> dict[str, Any]:
    progress: dict[str, Any] = tree.join(json.loads(own["progress"]))
    return progress


def read_state(
    source: Source,
    own: RankFile,
    allocate: Callable[[TensorSpec], torch.Tensor],
    place: Callable[[TensorSpec, torch.Tensor], torch.Tensor],
) -> dict[str, StateDict]:
    outline = json.loads(own["state"])
    shared = {spec["key"]: allocate(spec) for spec in tree.specs_in(outline) if spec["key"] not in own["tensors"]}
    source.read_shared(shared, own.get("pieces", ()))
    tensors = shared | own["tensors"]
    state: dict[str, StateDict] = tree.join(outline, lambda spec: place(spec, tensors[spec["key"]]))
    return state


def on_cpu(spec: TensorSpec) -> torch.Tensor:
    return torch.empty(spec["shape"], dtype=tree.dtype_named(spec["dtype"]), device="cpu")


def copy_piece(whole: torch.Tensor, offsets: Sequence[int], piece: torch.Tensor) -> None:
    whole[tuple(slice(start, start + size) for start, size in zip(offsets, piece.shape, strict=True))].copy_(piece)


def _template(
    spec: TensorSpec, current: torch.Tensor | None, alike: Iterable[torch.Tensor], is_same_size: bool
) -> torch.Tensor:
    """Return a live DTensor that is laid out as `spec` says. For a new optimizer's moments, a parameter serves."""
    if current is not None and list(current.shape) != spec["shape"]:
        raise CheckpointError(
            f"its {spec['key']!r} has shape {spec['shape']}, and this job's has {list(current.shape)}"
        )
    placements = str(spec["sharding"]).partition("] ")[2]
    for each in alike if current is None else (current, *alike):
        found = sharding_of(each) or ""
        if found == spec["sharding"] or (found.endswith(placements) and not is_same_size):
            return each.detach()
    raise CheckpointError(f"its {spec['key']!r} has shape {spec['shape']} on mesh {spec['sharding']}, unlike any here")


def _can_copy_into(current: torch.Tensor, saved: torch.Tensor, storages: Counter[int]) -> bool:
    if (type(current) is DTensor) != (type(saved) is DTensor) or not current.is_leaf or current.is_inference():
        return False
    if (current.shape, current.dtype, current.device) != (saved.shape, saved.dtype, saved.device):
        return False
    # Two keys may start out as one tensor, such as the best weights so far and the weights.
    is_alone = is_plain(current) and storages[current.untyped_storage().data_ptr()] == 1 and 0 not in current.stride()
    return current.requires_grad or (is_alone and is_plain(saved))
