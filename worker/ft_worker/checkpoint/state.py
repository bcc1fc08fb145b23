"""The user's state: taking it from its objects, and putting it back."""

import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError


@dataclass
class Capture:
    """The state at one moment. The tensors are the live ones, not copies."""

    values: dict[str, Any]
    outline: Any
    tensors: dict[str, torch.Tensor]
    paths: dict[str, tree.Path]

    def fingerprint(self, extra: Any) -> str:
        """Return a value that changes with the state or with the JSON in `extra`, without reading any tensor."""
        counts = [torch_private.write_count(tensor) for tensor in self.tensors.values()]
        return xxhash.xxh3_128_hexdigest(json.dumps([self.outline, counts, extra]).encode())


class State:
    def __init__(self, parts: Mapping[str, Any]) -> None:
        if not isinstance(parts, Mapping):
            raise TypeError(f"state must be a dict of names to objects, not a {type(parts).__name__}")
        for name, part in parts.items():
            if not isinstance(name, str):
                raise TypeError(f"the names in state must be strings, and {name!r} is not")
            if not (_is_stateful(part) or isinstance(part, MutableMapping)):
                raise TypeError(
                    f"state[{name!r}] is a {type(part).__name__}, which cannot be restored in place. Give an object "
                    "with state_dict and load_state_dict, or put the value in a dict"
                )
        self._parts = {name: torch_private.unwrap(part) for name, part in parts.items()}

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [part for part in self._parts.values() if isinstance(part, torch.optim.Optimizer)]

    def capture(self) -> Capture:
        values = {name: part.state_dict() if _is_stateful(part) else dict(part) for name, part in self._parts.items()}
        capture = Capture(values, None, {}, {})

        def note(path: tree.Path, tensor: torch.Tensor) -> dict[str, Any]:
            key = tree.key_of(path)
            if tensor.is_meta or isinstance(tensor, torch_private.ShardedTensor):
                kind = "on the meta device" if tensor.is_meta else "a ShardedTensor"
                raise CheckpointError(f"state {key!r} is {kind}, which cannot be saved")
            while key in capture.tensors:  # {"a.b": x, "a": {"b": y}}, or the keys 1 and "1"
                key += "'"
            capture.tensors[key], capture.paths[key] = tensor, path
            return {
                "key": key,
                "shape": list(tensor.shape),
                "dtype": tree.dtype_name(tensor.dtype),
                "device": tensor.device.type,
                "sharding": sharding_of(tensor),
                "requires_grad": tensor.requires_grad,
            }

        capture.outline = tree.outline(values, note)
        return capture

    def places_own_tensors(self, name: str) -> bool:
        """Say whether the part moves what it loads to its device. Moving it first would need twice the memory."""
        return isinstance(self._parts[name], torch.nn.Module | torch.optim.Optimizer)

    def check(self, saved: Mapping[str, Any]) -> None:
        if set(saved) != set(self._parts):
            raise CheckpointError(f"it holds the state {sorted(saved)}, but this job has {sorted(self._parts)}")

    def restore(self, saved: Mapping[str, Any]) -> None:
        for name, part in self._parts.items():
            try:
                if _is_stateful(part):
                    part.load_state_dict(saved[name])
                else:
                    part.clear()
                    part.update(saved[name])
            except (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError):
                raise  # a fault, which another attempt may not meet
            except (RuntimeError, ValueError, KeyError) as error:
                raise CheckpointError(f"its {name!r} does not fit: {' '.join(str(error).split())}") from error


def sharding_of(tensor: torch.Tensor) -> str | None:
    """Describe how a DTensor is laid out over ranks. Any other tensor gives None."""
    if not isinstance(tensor, DTensor):
        return None
    return f"{list(tensor.device_mesh.shape)} {', '.join(map(str, tensor.placements))}"


def _is_stateful(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
