"""Refuses, when `Run` is entered, the parallel layouts whose state a checkpoint could not hold whole."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ft_worker import collectives, torch_private
from ft_worker.checkpoint.manifest import CheckpointError

_INSTEAD = "and run the script without Run: `ft_launcher --max-restarts 10` then restarts it after a fault"
_WITH_DCP = f"Save and load the state with torch.distributed.checkpoint, {_INSTEAD}"


def check_owner(name: str, owner: Any) -> None:
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
    partitioned = (hasattr(each, "ds_id") for module in modules for each in module.parameters(recurse=False))
    if any(map(_is_deepspeeds, {type(owner), *map(type, modules)})) or any(partitioned):
        raise CheckpointError(
            f"state[{name!r}] belongs to DeepSpeed's engine, whose state_dict() lacks the optimizer's partitions and "
            f"the step count. Write `engine.save_checkpoint(folder)` and `engine.load_checkpoint(folder)`, {_INSTEAD}"
        )
    for size in map(torch_private.fsdp1_size, modules):
        if size not in (None, collectives.world_size()):
            raise CheckpointError(_on_some_ranks(f"state[{name!r}]", size))


def check_tensor(key: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, DTensor):
        return
    if (size := tensor.device_mesh.size()) != collectives.world_size():
        raise CheckpointError(_on_some_ranks(f"state {key!r}", size))
    if any(each.is_partial() for each in tensor.placements):
        raise CheckpointError(
            f"state {key!r} is a DTensor that has yet to be reduced over the ranks. Keep `tensor.full_tensor()` instead"
        )


def _on_some_ranks(what: str, size: int) -> str:
    return (
        f"{what} is on a sub-mesh, with {size} of the job's {collectives.world_size()} ranks, as a pipeline's stage "
        f"is. Run can keep only what is sharded or replicated over all ranks. {_WITH_DCP}"
    )


def _is_deepspeeds(kind: type) -> bool:
    """Its plain optimizers, such as FusedAdam, and its schedulers give all of their state."""
    names = {each.__name__ for each in kind.__mro__ if each.__module__.startswith("deepspeed.")}
    return not names.isdisjoint({"DeepSpeedEngine", "DeepSpeedOptimizer"})
