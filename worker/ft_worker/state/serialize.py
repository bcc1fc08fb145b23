"""Turns all of the state but its tensors into bytes, fast enough to do at every step.

Pickle's C code does the walking. Whatever is not a built-in type goes through `tree`, so the bytes can name only the
two classes that `deserialize` allows, and they hold exactly what a checkpoint can. They never go to disk.
"""

import collections
import io
import operator
import pickle
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash

from ft_worker import torch_private
from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.packing import LONG, Packed, pack, refilled
from ft_worker.state.placement import is_plain, leading_bytes_by_device
from ft_worker.state.stateful import ModuleStateful, OptimizerStateful, Stateful


class _Tagged:
    """Stands for what `deserialize` makes of a tag and its arguments. One class, since pickle is slow to find each."""


@dataclass(frozen=True)
class Serialized:
    """A result of `serialize`. Inside another value it stands for what was serialized, which need not be done again."""

    data: bytes
    tensors: list[torch.Tensor]


_MANY_TENSORS = 1000  # they may be a history, which is quicker to pack than to look at one by one
_parameters_of = operator.itemgetter("params")


class _Pickler(pickle.Pickler):
    tensors: list[torch.Tensor]
    calls = 0  # of Python code, one for each value that is not of a built-in type

    def reducer_override(self, value: Any) -> Any:
        self.calls += 1
        if type(value) is Serialized:
            self.tensors += value.tensors
            return _Tagged, ("nested", value.data, len(self.tensors) - len(value.tensors))
        if type(value) is Packed:
            return _Tagged, ("packed", value.empty, value.columns)
        if type(value) in (collections.deque, collections.defaultdict, collections.Counter):
            content = dict(value) if isinstance(value, dict) else list(value)
            return _Tagged, ("refilled", tree.outline(refilled(value, {})), content)
        if type(value) is np.ndarray and value.dtype.kind in "biufc":
            return _Tagged, ("array", value.dtype.str, value.shape, value.tobytes())
        if type(value) is collections.OrderedDict or value is collections.OrderedDict or value is _Tagged:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            return _Tagged, ("tensor", self._number((), value))
        return _Tagged, ("outlined", tree.outline(value, self._number))

    def _number(self, _path: tree.Path, tensor: torch.Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1


def serialize(value: object, *, is_canonical: bool = False) -> tuple[bytes, list[torch.Tensor]]:
    """Return the bytes, and the live tensors that they number. With `is_canonical`, equal values give equal bytes."""
    return _dump(value, is_canonical)[:2]


def _dump(value: object, is_canonical: bool = False) -> tuple[bytes, list[torch.Tensor], int]:
    pickler = _Pickler(file := io.BytesIO(), 4)
    pickler.tensors, pickler.fast = [], is_canonical
    pickler.dump(value)
    return file.getvalue(), pickler.tensors, pickler.calls


def deserialize(data: bytes, tensor: Callable[[int], torch.Tensor]) -> Any:
    """Return the value, with what `tensor` returns for each number. What was `Packed` stays so."""
    makers: dict[str, Callable[..., object]] = {
        "tensor": tensor,
        "packed": Packed,
        "refilled": lambda empty, content: refilled(tree.join(empty), content),
        "nested": lambda inner, first: deserialize(inner, lambda number: tensor(first + number)),
        "array": lambda dtype, shape, values: np.frombuffer(values, dtype).reshape(shape).copy(),
        "outlined": lambda outline: tree.join(outline, tensor),
    }
    classes = {_Tagged.__name__: lambda tag, *rest: makers[tag](*rest), "OrderedDict": collections.OrderedDict}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            if name not in classes:
                raise CheckpointError(f"a snapshot asks for {module}.{name}, which is not part of its format")
            return classes[name]

    return Unpickler(io.BytesIO(data)).load()


def fingerprint(values: object) -> str:
    """Return a text that changes when the state does, without reading more than the start of each tensor.

    torch counts the writes to each tensor. Its first bytes also show a write through `.data`, and a replaced tensor.
    """
    data, tensors = serialize(values, is_canonical=True)
    if len(tensors) > _MANY_TENSORS:
        data, tensors = serialize(pack(values), is_canonical=True)
    digest = xxhash.xxh3_128(data)
    digest.update(str([(torch_private.write_count(each), each.shape) for each in tensors]).encode())
    shards = (each for tensor in tensors for each in torch_private.local_shards(tensor) if is_plain(each))
    digest.update(b"".join(leading_bytes_by_device(each for each in shards if each.numel() and 0 not in each.stride())))
    return digest.hexdigest()


def cached_state_dict(part: Stateful) -> Callable[[], object]:
    """Return a quicker `part.state_dict`, whose result is only for `serialize`.

    A stock module's or optimizer's state dict names the same tensors at every step, so it is serialized once. That
    halves the time of a small snapshot. Wherever the result could differ, the real `state_dict` is called.
    """
    if type(part) is ModuleStateful:
        return _Packing(_ModuleCache(part))
    if type(part) is OptimizerStateful and type(part.owner).state_dict is torch.optim.Optimizer.state_dict:
        return _OptimizerCache(part)
    return part.state_dict if part.is_gathered or isinstance(part, OptimizerStateful) else _Packing(part.state_dict)


class _Packing:
    """Packs a state dict from the moment that it has many values which are slow to pickle, such as small tensors."""

    def __init__(self, state_dict: Callable[[], object]) -> None:
        self._state_dict, self._is_needed = state_dict, False

    def __call__(self) -> object:
        if type(state := self._state_dict()) is Serialized:
            return state
        if not self._is_needed:
            data, tensors, calls = _dump(state)
            if calls < LONG:
                return Serialized(data, tensors)
            self._is_needed = True
        return pack(state)


class _Unchanged:
    """True while some lists and live views of dicts hold the very objects that they did when it was made."""

    def __init__(self, views: list[Collection[object]]) -> None:
        self._views, self._objects = views, [*chain.from_iterable(views)]

    def __bool__(self) -> bool:
        now = [*chain.from_iterable(self._views)]
        return len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))


class _ModuleCache:
    def __init__(self, part: ModuleStateful) -> None:
        self._part, self._module = part, part.owner
        self._is_valid: _Unchanged | None = None
        self._cached: Serialized | None = None

    def __call__(self) -> object:
        if not self._is_valid:
            modules = list(self._module.modules())
            tables = (table for each in modules for table in torch_private.state_tables(each))
            self._is_valid = _Unchanged([each.values() for each in tables])
            is_stock = all(map(torch_private.has_stock_state, modules))
            state = self._part.with_first_keys(self._module.state_dict(keep_vars=True)) if is_stock else None
            self._cached = Serialized(*serialize(state)) if is_stock else None
        return self._cached or self._part.state_dict()


class _OptimizerCache:
    """The groups' settings, such as the learning rate, are not cached."""

    def __init__(self, part: OptimizerStateful) -> None:
        self._part, self._optimizer = part, part.owner
        self._is_valid: _Unchanged | None = None
        self._containers: list[object] = []  # the state, and each group's list of parameters
        self._cached: Serialized | None = None
        self._numbers: list[dict[str, list[int]]] = []  # which stand for each group's parameters in a state dict
        self._extra: dict[str, Serialized] = {}

    def __call__(self) -> object:
        optimizer = self._optimizer
        if torch_private.has_state_hooks(optimizer):
            return self._part.state_dict()
        groups = optimizer.param_groups
        containers = [optimizer.state, *map(_parameters_of, groups)]
        is_same = len(containers) == len(self._containers) and all(map(operator.is_, containers, self._containers))
        if not (is_same and self._is_valid):
            self._containers = containers
            self._refresh()
        if self._cached is None:
            return self._part.state_dict()
        return {"state": self._cached, "param_groups": [*map(operator.or_, groups, self._numbers)], **self._extra}

    def _refresh(self) -> None:
        live, state = self._optimizer.state, self._optimizer.state_dict()
        tables = [each.values() for each in live.values() if type(each) is dict]
        has_only_tensors = len(tables) == len(live) and all(
            each is None or (isinstance(each, torch.Tensor) and is_plain(each)) for each in chain(*tables)
        )
        lists = map(_parameters_of, self._optimizer.param_groups)
        self._is_valid = _Unchanged([live.keys(), live.values(), *tables, *lists])
        self._cached = Serialized(*serialize(state["state"])) if has_only_tensors else None
        self._numbers = [{"params": each["params"]} for each in state["param_groups"]]
        extra = self._part.extra_parameters()
        self._extra = {self._part.key: Serialized(*serialize(extra))} if extra else {}
