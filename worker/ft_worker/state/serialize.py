"""Turns all of the state but its tensors into bytes, fast enough to do at every step.

Pickle's C code does the walking. Whatever is not a built-in type goes through `tree`, so the bytes can name only the
two classes in `thaw`, and they hold exactly what a checkpoint can.
"""

import collections
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from ft_worker import torch_private
from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.placement import is_plain, leading_bytes


class _Made:
    """Stands for what `thaw` makes of a tag and its arguments. One class, since pickle is slow to look each up."""


@dataclass(frozen=True)
class Frozen:
    """A result of `freeze`, which stands for its value inside another."""

    data: bytes
    tensors: list[torch.Tensor]


class Octets(bytes):
    """Thaws as a NumPy array of bytes, and is quicker to make and to freeze than one."""


# Pickle looks a class up through the import machinery each time, unless it has it in its memo. So each result begins
# with the instructions that put `_Made` there, and takes that memo for granted.
_PREAMBLE = pickle.dumps(_Made, 2).removesuffix(pickle.STOP) + pickle.POP
_MEMO = {id(_Made): (0, _Made)}


class _Freezer(pickle.Pickler):
    tensors: list[torch.Tensor]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Frozen:
            self.tensors += value.tensors
            return _Made, ("nested", value.data, len(self.tensors) - len(value.tensors))
        if kind is Octets:
            return _Made, ("array", "u1", len(value), bytes(value))
        if kind is collections.OrderedDict or value is collections.OrderedDict:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return _Made, ("tensor", self._number((), value))
        if kind is np.ndarray and value.dtype.kind in "biufc":
            return _Made, ("array", value.dtype.str, value.shape, value.tobytes())
        return _Made, ("outlined", tree.outline(value, self._number))

    def _number(self, _path: tree.Path, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def serialize(value: Any, *, is_canonical: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    """Return the bytes, and the live tensors that they number. With `is_canonical`, equal values give equal bytes."""
    chunks = [_PREAMBLE]
    freezer = _Freezer(SimpleNamespace(write=chunks.append), 4)
    freezer.tensors, freezer.fast, freezer.memo = [], is_canonical, _MEMO
    freezer.dump(value)
    return b"".join(chunks), freezer.tensors


def deserialize(frozen: bytes, tensor: Callable[[int], Any]) -> Any:
    """Return the value, with what `tensor` returns for each number."""
    makers: dict[str, Any] = {
        "tensor": tensor,
        "nested": lambda data, first: deserialize(data, lambda number: tensor(first + number)),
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


# Tells whether state has changed, without reading more than the start of each tensor.


def fingerprint(values: Any) -> str:
    """Count the writes to each tensor. The start of its content shows those through `.data`, and a new tensor."""
    frozen, tensors = serialize(values, is_canonical=True)
    digest = xxhash.xxh3_128(frozen)
    digest.update(str([(torch_private.write_count(each), each.shape) for each in tensors]).encode())
    heads: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        for each in filter(is_plain, torch_private.local_shards(tensor)):
            if each.numel() and 0 not in each.stride():
                heads.setdefault(each.device, []).append(leading_bytes(each))
    for some in heads.values():
        digest.update(torch.cat(some).cpu().numpy().data)
    return digest.hexdigest()
