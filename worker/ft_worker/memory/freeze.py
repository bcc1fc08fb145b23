"""Turns all of the state but its tensors into bytes, fast enough to do at every step.

Pickle's C code does the walking. Whatever is not a built-in type goes through `tree`, so the bytes can name only the
two classes in `thaw`, and they hold exactly what a checkpoint can.
"""

import collections
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError


class _Made:
    """Stands for what `thaw` makes of a tag and its arguments. One class, since pickle is slow to look each up."""


@dataclass(frozen=True)
class Frozen:
    """A result of `freeze`, which stands for its value inside another."""

    data: bytes
    tensors: list[torch.Tensor]


class _Freezer(pickle.Pickler):
    tensors: list[torch.Tensor]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _Made or kind is collections.OrderedDict or value is collections.OrderedDict:
            return NotImplemented
        if kind is Frozen:
            self.tensors += value.tensors
            return _Made, ("nested", value.data, len(self.tensors) - len(value.tensors))
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return _Made, (
                "tensor",
                len(self.tensors) - 1,
            )
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return _Made, ("array", value.dtype.str, value.shape, value.tobytes())
        return _Made, (
            "outlined",
            tree.outline(value, self._number),
        )

    def _number(self, _path: tree.Path, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def freeze(value: Any, *, is_canonical: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    """Return the bytes, and the live tensors that they number. With `is_canonical`, equal values give equal bytes."""
    file = io.BytesIO()
    freezer = _Freezer(file, protocol=4)
    freezer.tensors, freezer.fast = [], is_canonical
    freezer.dump(value)
    return file.getvalue(), freezer.tensors


def thaw(frozen: bytes, tensor: Callable[[int], Any]) -> Any:
    """Return the value, with what `tensor` returns for each number."""
    makers: dict[str, Any] = {
        "tensor": tensor,
        "nested": lambda data, first: thaw(data, lambda number: tensor(first + number)),
        "array": lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
        "outlined": lambda outline: tree.join(outline, tensor),
    }
    classes = {"_Made": lambda tag, *arguments: makers[tag](*arguments), "OrderedDict": collections.OrderedDict}

    class Thawer(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name not in classes:
                raise CheckpointError(f"a snapshot asks for {module}.{name}, which is not part of its format")
            return classes[name]

    return Thawer(io.BytesIO(frozen)).load()
