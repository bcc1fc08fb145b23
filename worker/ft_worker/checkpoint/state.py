"""The user's state: taking it from its objects, describing it, and putting it back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.parts import OptimizerPart, parts_of

Spec = dict[str, Any]  # a tensor's entry in an outline


@dataclass
class Description:
    outline: Any
    tensors: dict[str, torch.Tensor]
    paths: dict[str, tree.Path]


def describe(values: dict[str, Any], spec: Callable[[torch.Tensor], Spec]) -> Description:
    """Give each tensor a key. Raise CheckpointError, with the key, for what cannot be saved."""
    found = Description(None, {}, {})

    def note(path: tree.Path, tensor: torch.Tensor) -> Spec:
        key = tree.key_of(path)
        if torch.nn.parameter.is_lazy(tensor) or (tensor.is_meta and not isinstance(tensor, torch_private.Shards)):
            raise CheckpointError(f"state {key!r} has no values yet, since it is lazy or on the meta device")
        while key in found.tensors:  # {"a.b": x, "a": {"b": y}}, or the keys 1 and "1"
            key += "'"
        found.tensors[key], found.paths[key] = tensor, path
        return {"key": key, **spec(tensor)}

    found.outline = tree.outline(values, note)
    return found


def spec_of(tensor: torch.Tensor) -> Spec:
    return {
        "shape": list(tensor.shape),
        "dtype": tree.dtype_name(tensor.dtype),
        "device": tensor.device.type,
        "sharding": sharding_of(tensor),
        "requires_grad": tensor.requires_grad,
    }


def sharding_of(tensor: torch.Tensor) -> str | None:
    """Describe how a DTensor is laid out over ranks. Any other tensor gives None."""
    if not isinstance(tensor, DTensor):
        return None
    return f"{list(tensor.device_mesh.shape)} {', '.join(map(str, tensor.placements))}"


def _has_other_dtypes(owner: Any, saved: Any) -> bool:
    """Whether the script has changed the dtype of a model's weights since they were saved."""
    if not (isinstance(owner, torch.nn.Module) and isinstance(saved, Mapping)):
        return False
    return any(getattr(saved.get(key), "dtype", each.dtype) != each.dtype for key, each in owner.named_parameters())


class State:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        self.parts = parts_of(parts)
        self.owners = [part.owner for part in self.parts.values()]
        self.optimizers = [each for each in self.owners if isinstance(each, torch.optim.Optimizer)]
        self._devices: list[torch.device] | None = None

    @property
    def parameters(self) -> list[torch.Tensor]:
        modules = (each for each in self.owners if isinstance(each, torch.nn.Module))
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        found = [
            *(each for module in modules for each in module.parameters()),
            *(p for g in groups for p in g["params"]),
        ]
        return list({id(each): each for each in found}.values())

    def values(self) -> dict[str, Any]:
        """The tensors in it are the live ones. With FSDP1 all ranks must call it together."""
        return {name: part.give() for name, part in self.parts.items()}

    def live_tensors(self) -> dict[str, torch.Tensor]:
        return describe(self.values(), lambda _: {}).tensors

    def inspect(self) -> list[torch.device]:
        """Return the tensors' devices, or raise CheckpointError for state that cannot be saved. It looks only once."""
        if self._devices is None:
            tensors = *self.parameters, *self.live_tensors().values()
            self._devices = list(dict.fromkeys(each.device for each in tensors))
        return self._devices

    def check(self, saved: Mapping[str, Any]) -> None:
        if set(saved) != set(self.parts):
            raise CheckpointError(f"it holds the state {sorted(saved)}, but this job has {sorted(self.parts)}")

    def restore(self, saved: Mapping[str, Any]) -> None:
        is_retyped = any(_has_other_dtypes(part.owner, saved[name]) for name, part in self.parts.items())
        for name, part in self.parts.items():
            try:
                if is_retyped and isinstance(part, OptimizerPart):
                    part.owner.load_state_dict(saved[name])  # whose casts are then wanted
                else:
                    part.take(saved[name])
            except (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError):
                raise  # a fault, which another attempt may not meet
            except (RuntimeError, ValueError, KeyError) as error:
                if part.is_gathered and "peer" in str(error):  # gloo's word for a rank that has died
                    raise
                raise CheckpointError(f"its {name!r} does not fit: {' '.join(str(error).split())}") from error
