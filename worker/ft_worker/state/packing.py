"""Packs a long container of small values, such as a history of losses, into a few blocks of bytes.

One by one, its members would each take an entry in the outline and in DCP's files, and a tensor a copy of its own too.

A *column* is a list of values in packed form: a tag, and then what the function for that tag needs. Values of several
types are sorted by type first. The members of a column of containers make up one column together. No step here runs
Python code for each value. The tags are in checkpoints.
"""

import collections
import contextlib
import copy
import operator
import pathlib
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Column = list[Any]
Place = Callable[[str], torch.device | str]  # says where tensors go that were on this type of device

LONG = 100  # members
_SMALL_BYTES = 1024  # of a tensor or an array
_MAPPINGS = dict, collections.OrderedDict, collections.defaultdict, collections.Counter
_CONTAINERS = frozenset({*_MAPPINGS, list, tuple, collections.deque, set, frozenset})
_INNER = {each.__name__: each for each in (list, tuple, set, frozenset, dict, collections.OrderedDict)}
_CONSTANTS = frozenset({type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, pathlib.PosixPath})
_NUMBERS = "biufc"  # NumPy's kinds
_tensor_traits = operator.attrgetter("dtype", "shape", "device", "layout", "requires_grad")
_array_traits = operator.attrgetter("dtype", "shape")


class _CannotPack(Exception):
    pass


@dataclass(frozen=True)
class Packed:
    empty: Any  # a container of the same type, with its limit or its factory
    columns: list[Column]  # one of the members, or one of the keys and one of the values

    def unpack(self, place: Place) -> Any:
        first, *rest = (_values(each, place) for each in self.columns)
        if isinstance(self.empty, tuple | frozenset):
            return type(self.empty)(first)
        container = copy.copy(self.empty)
        if rest:
            container.update(dict(zip(first, rest[0], strict=True)))
        else:
            (container.update if isinstance(container, set) else container.extend)(first)
        return container


def pack(value: Any) -> Any:
    """Return `value` with a `Packed` in the place of each long container that can be one. It changes no container.

    Weights and an optimizer's state are never packed, since others look for them by their keys.
    """
    kind = type(value)
    if kind not in _CONTAINERS or (kind in _MAPPINGS and "param_groups" in value):
        return value
    if len(value) >= LONG and not (kind in _MAPPINGS and _may_be_weights(value)):
        with contextlib.suppress(_CannotPack):
            parts = (value.keys(), value.values()) if kind in _MAPPINGS else (value,)
            return Packed(refilled(value, {}), [_column(list(each)) for each in parts])
    members = value.values() if kind in _MAPPINGS else value
    if kind in (set, frozenset) or _CONTAINERS.isdisjoint(map(type, members)):
        return value
    if all(map(operator.is_, packed := list(map(pack, members)), members)):
        return value
    return refilled(value, dict(zip(value, packed, strict=True)) if kind in _MAPPINGS else packed)


def _may_be_weights(mapping: dict[object, object]) -> bool:
    has_tensors = any(issubclass(each, torch.Tensor) for each in set(map(type, mapping.values())))
    return hasattr(mapping, "_metadata") or (has_tensors and str in map(type, mapping))


def refilled(container: Any, content: Any) -> Any:
    """Return a container like it, with other content."""
    if type(container) is collections.deque:
        return collections.deque(content, container.maxlen)
    if type(container) is collections.defaultdict:
        return collections.defaultdict(container.default_factory, content)
    result = type(container)(content)
    if hasattr(container, "_metadata"):  # a module's state
        result._metadata = container._metadata
    return result


def _column(values: list[Any]) -> Column:
    return _sorted_by(list(map(type, values)), values, _of_one_type) if values else ["constants", [], _integers([])]


def _sorted_by(traits: Sequence[Hashable], values: list[Any], column_of: Callable[[list[Any]], Column]) -> Column:
    if traits.count(traits[0]) == len(traits):
        return column_of(values)
    numbers = _numbered(traits)[1]
    ordered = map(values.__getitem__, np.argsort(numbers, kind="stable").tolist())
    return ["mixed", _integers(numbers), *(column_of(list(islice(ordered, count))) for count in np.bincount(numbers))]


def _numbered(values: Sequence[Hashable]) -> tuple[list[Any], NDArray[Any]]:
    """Return the distinct values, and each value's place among them."""
    distinct = list(dict.fromkeys(values))
    places = dict(zip(distinct, range(len(distinct)), strict=True))
    return distinct, np.fromiter(map(places.__getitem__, values), np.min_scalar_type(len(distinct)), len(values))


def _of_one_type(values: list[Any]) -> Column:
    kind = type(values[0])
    if kind is float:
        return _floats(np.fromiter(values, np.float64, len(values)))
    if kind is complex:
        return ["numbers", *_block(np.array(values))]
    if kind is int:
        with contextlib.suppress(OverflowError):
            return _integers(np.fromiter(values, np.int64, len(values)))
    if kind in _CONSTANTS:
        distinct, places = _numbered(values)
        return ["constants", distinct, _integers(places)]
    if _INNER.get(kind.__name__) is kind:
        return _containers(values)
    if kind is torch.Tensor:
        try:
            return _sorted_by(list(map(_tensor_traits, values)), values, _tensors)
        except RuntimeError:  # such as for a nested tensor, or a dtype that torch cannot stack
            raise _CannotPack from None
    if kind is np.ndarray:
        return _sorted_by(list(map(_array_traits, values)), values, _arrays)
    if issubclass(kind, np.generic) and values[0].dtype.kind in _NUMBERS:
        return ["scalars", *_block(np.array(values, values[0].dtype))]
    raise _CannotPack


def _floats(array: NDArray[Any]) -> Column:
    """What has come from a tensor mostly fits in half the bytes."""
    with np.errstate(all="ignore"):
        short = array.astype(np.float32)
        return ["numbers", *_block(short if short.astype(np.float64).tobytes() == array.tobytes() else array)]


def _integers(values: NDArray[Any] | list[int]) -> Column:
    array = np.asarray(values, np.int64)
    low, high = int(array.min(initial=0)), int(array.max(initial=0))
    dtype = np.min_scalar_type(min(low, -high - 1) if low else high)
    return ["numbers", *_block(array.astype(dtype))]


def _containers(values: list[Collection[Any]]) -> Column:
    kind: Any = type(values[0])
    parts: list[Iterable[Iterable[object]]] = [values, map(kind.values, values)] if issubclass(kind, dict) else [values]
    if kind is collections.OrderedDict and any(map(hasattr, values, repeat("_metadata"))):
        raise _CannotPack
    if len(parts) == 2 and any(map(operator.contains, values, repeat("param_groups"))):
        raise _CannotPack
    members = (_column(list(chain.from_iterable(each))) for each in parts)
    return ["containers", kind.__name__, _integers(list(map(len, values))), *members]


def _tensors(values: list[torch.Tensor]) -> Column:
    first = values[0]
    if first.layout != torch.strided or first.requires_grad or first.is_meta or first.is_quantized:
        raise _CannotPack
    if not 0 < first.nbytes <= _SMALL_BYTES or (first.dim() > 1 and not all(map(torch.Tensor.is_contiguous, values))):
        raise _CannotPack
    data = torch.stack(values).cpu().flatten().view(torch.uint8).numpy().tobytes()
    return ["tensors", first.dtype, [len(values), *first.shape], first.device.type, data]


def _arrays(values: list[NDArray[Any]]) -> Column:
    if values[0].dtype.kind not in _NUMBERS or values[0].nbytes > _SMALL_BYTES:
        raise _CannotPack
    return ["arrays", [len(values), *values[0].shape], *_block(np.array(values, values[0].dtype))]


def _block(array: NDArray[Any]) -> tuple[str, bytes]:
    return array.dtype.str, array.tobytes()


def _values(column: Column, place: Place) -> Iterator[Any]:
    match column:
        case ["numbers", dtype, data]:
            numbers: list[object] = np.frombuffer(data, dtype).tolist()
            return iter(numbers)
        case ["scalars", dtype, data]:
            return iter(np.frombuffer(data, dtype))
        case ["arrays", shape, dtype, data]:
            return map(np.array, np.frombuffer(data, dtype).reshape(shape))
        case ["tensors", dtype, shape, device, data]:
            stack = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(dtype).view(shape).to(place(device))
            return map(torch.Tensor.clone, stack.unbind())
        case ["constants", distinct, places]:
            return map(distinct.__getitem__, _values(places, place))
        case ["mixed", places, *columns]:
            return map(next, map([_values(each, place) for each in columns].__getitem__, _values(places, place)))
        case ["containers", name, lengths, *columns]:
            first, *rest = (_values(each, place) for each in columns)
            members = zip(first, *rest, strict=True) if rest else first
            return map(_INNER[name], map(islice, repeat(members), _values(lengths, place)))
    raise ValueError(f"{column[0]!r} is not the tag of a column")
