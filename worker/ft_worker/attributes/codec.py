"""Turns what an attribute holds into what a checkpoint can hold, and back.

Numbers, text, tensors and arrays stand for themselves, and anything else is a tuple that begins with a tag.
A long container's members come in *runs*, and a run of plain data stands for itself too. The tags are in checkpoints.
"""

import collections
import datetime
import enum
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ft_worker.attributes import kinds
from ft_worker.attributes.origins import Origins, device_of
from ft_worker.attributes.plain import inventory_of
from ft_worker.errors import CheckpointError
from ft_worker.state import quantized
from ft_worker.state.implicit_state import Modes, generator_state, is_generator, restore_generator
from ft_worker.state.packing import LONG
from ft_worker.state.serialize import serialize

KEEP_CURRENT = ("left",)  # it stays as the restarted script has it
_UNCHANGED = ("first",)  # a member of a dict or an object that is as it was before the training
_NUMBERS = kinds.SCALARS - {str}
_MAX_DEPTH = 32
_PARTS = 16  # into which members are cut that do not make one run


class Unsaveable(Exception):
    """Its argument is the type of what cannot be saved."""


class MissingObject(Exception):
    """The restarted script has not made an object that the state refers to, or not yet."""


class Encoder:
    """It encodes the state once, and an object that several attributes hold is written once."""

    def __init__(self, origins: Origins, *, has_runs: bool = True) -> None:
        """Runs hold the script's live containers, so the result of an encoder that has them is not to be kept."""
        self._origins, self._depth, self._has_runs = origins, 0, has_runs
        self.seen: dict[int, str | int] = {}  # the label for each id
        self._labelled: list[Any] = []  # so that no other object gets one of those ids
        self.elements = 0  # of the tensors so far
        self.unread: list[str] = []  # the paths of libraries' objects, which are taken to be unchanged

    def encode(self, value: Any, key: Any = "") -> Any:
        if type(value) in kinds.SCALARS:
            return KEEP_CURRENT if kinds.is_secret(key, value) else value
        origins = self._origins
        if (path := origins.paths.get(id(value))) is not None and path.startswith("@"):
            return "origin", path
        if kinds.is_array(value):
            if path is not None and path not in origins.written:
                return "origin", path
            if path is None and not origins.can_make_again(value):
                raise Unsaveable(type(value))
            self.elements += value.size if isinstance(value, np.ndarray) else value.numel()
            value = value if isinstance(value, np.ndarray) or value.is_leaf else value.detach()
            return value if path is None else ("array", path, value)
        if kinds.is_leaf(value):
            return "leaf", value
        if id(value) in self.seen:
            return "same", self.seen[id(value)]
        if self._depth > _MAX_DEPTH:
            raise Unsaveable(type(value))
        self._depth += 1
        try:
            return self._encode_object(value, path)
        finally:
            self._depth -= 1

    def _encode_object(self, value: Any, path: str | None) -> Any:
        kind = type(value)
        if isinstance(value, tuple | frozenset):
            return "frozen", self._name_of(kind, None), self._members(value)
        if is_generator(value):
            return "generator", self._label(value, path), *generator_state(value)
        if isinstance(value, dict):
            factory = self._encode_factory(getattr(value, "default_factory", None)) if path is None else None
            return "dict", self._label(value, path), self._name_of(kind, path), factory, self._table(value, path)
        if isinstance(value, kinds.CONTAINERS):
            limit = getattr(value, "maxlen", None)
            return "list", self._label(value, path), self._name_of(kind, path), limit, self._members(value)
        is_made_in_training = isinstance(value, torch.nn.Module) and (path is None or path.startswith("+"))
        if is_made_in_training and (original := self._origins.model_like(value)):
            label, modes = self._label(value, path), Modes(value).state_dict()
            return "copy", label, original, device_of(value), modes, self._state_of(value)
        if path is not None and kinds.is_stateful(value):
            return self._encode_stateful(value, path)
        if kinds.is_handle(value):
            return KEEP_CURRENT if path is None else ("origin", path)
        if kinds.is_record(kind):
            return "record", self._label(value, path), self._name_of(kind, path), self._table(vars(value), path)
        if path is not None:
            self.unread.append(path)
            return "origin", path
        return self._encode_constant(value)

    def _encode_factory(self, factory: Any) -> Any:
        location = None if id(factory) in self._origins.paths else kinds.location_of(factory)
        return ("made", *location) if location else self.encode(factory)

    def _encode_stateful(self, value: Any, path: str) -> Any:
        if path not in self._origins.written:
            return "origin", path
        return "stateful", self._label(value, path), self._state_of(value)

    def _state_of(self, value: Any) -> Any:
        try:
            state = quantized.without_weights(value).state_dict()
            self.elements += sum(each.numel() for each in serialize(state)[1])
        except (CheckpointError, *kinds.STATE_ERRORS):
            raise Unsaveable(type(value)) from None
        return state

    def _encode_constant(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return "member", self._name_of(type(value), None), value.name
        if type(value) in (datetime.datetime, datetime.date):
            return type(value).__name__, value.isoformat()
        if type(value) is datetime.timedelta:
            return "timedelta", value.days, value.seconds, value.microseconds
        if type(value) in (range, slice):
            return type(value).__name__, *map(self.encode, (value.start, value.stop, value.step))
        if isinstance(value, types.MethodType):
            return "method", self.encode(value.__self__), value.__name__
        if callable(value) and (name := kinds.name_of(value)):
            return "named", name
        raise Unsaveable(type(value))

    def _label(self, value: Any, path: str | None) -> str | int:
        label = len(self.seen) if path is None else path
        self.seen[id(value)] = label
        self._labelled.append(value)
        return label

    def _name_of(self, kind: type, path: str | None) -> str:
        if (name := kinds.name_of(kind)) is None and path is None:  # such as a class inside a function
            raise Unsaveable(kind)
        return name or ""

    def _members(self, members: Any) -> list[Any]:
        if _NUMBERS.issuperset(map(type, members)):
            return list(members)
        return self._in_runs(list(members), self._run, lambda some: [*map(self.encode, some)])

    def _in_runs(
        self, members: list[Any], as_run: Callable[[list[Any]], Any], one_by_one: Callable[[list[Any]], list[Any]]
    ) -> list[Any]:
        if len(members) < LONG or not self._has_runs:
            return one_by_one(members)
        if run := as_run(members):
            return [run]
        size = len(members) // _PARTS
        parts = (members[at : at + size] for at in range(0, len(members), size))
        return [node for part in parts for node in self._in_runs(part, as_run, one_by_one)]

    def _run(self, values: list[Any]) -> Any:
        """Return None if any of them needs a tag. Their containers get labels, since others may refer to them."""
        if (found := inventory_of(values)) is None or any(map(operator.attrgetter("requires_grad"), found.tensors)):
            return None
        ids, label = [*map(id, found.containers)], len(self.seen)
        if len(set(ids)) < len(ids) or not self.seen.keys().isdisjoint(ids):
            return None
        if not self._origins.paths.keys().isdisjoint(itertools.chain(ids, map(id, found.tuples + found.tensors))):
            return None
        keys = " ".join(map(str, found.keys)) if found.texts else ""
        if any(kinds.is_secret(keys, each) for each in found.texts):
            return None
        self.seen.update(zip(ids, range(label, label + len(ids)), strict=True))
        self._labelled += found.containers
        self.elements += sum(map(torch.Tensor.numel, found.tensors))
        return "run", label, values

    def _table(self, table: dict[Any, Any], path: str | None) -> list[Any]:
        """A setting that has not changed is not written: it may be a secret, and a relaunch may give another."""
        first = self._origins.tables.get(path, {}) if path and not path.startswith("+") else {}

        def items(keys: list[Any]) -> Iterator[tuple[Any, Any]]:
            return zip(keys, map(dict.__getitem__, itertools.repeat(table), keys), strict=True)

        def as_run(keys: list[Any]) -> Any:
            return self._run([dict(items(keys))]) if first.keys().isdisjoint(keys) else None

        return self._in_runs(list(dict.keys(table)), as_run, lambda keys: self._pairs(items(keys), first))

    def _pairs(self, items: Iterator[tuple[Any, Any]], first: dict[Any, Any]) -> list[Any]:
        pairs = []
        for key, value in items:
            is_same = type(value) in kinds.SCALARS and first.get(key, _UNCHANGED) is value
            saved_key = key if type(key) is str else self.encode(key)
            pairs.append((saved_key, _UNCHANGED if is_same else self.encode(value, key)))
        return pairs


class Decoder:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._made: dict[str | int, Any] = {}

    def decode(self, node: Any, current: Any = None) -> Any:
        """`current` is what stands in the value's place now."""
        if type(node) is not tuple:
            return node
        match node:
            case ("left",):
                return current
            case ("leaf", value):
                return value
            case ("origin", path):
                return _found(self._origins.objects.get(path))
            case ("same", label):
                return _found(self._made.get(label))
            case ("array", path, saved):
                return self._fill_array(path, saved)
            case ("stateful", path, state):
                self._made[path] = owner = _found(self._origins.objects.get(path))
                self._origins.written.add(path)
                quantized.without_weights(owner).load_state_dict(state)
                return owner
            case ("copy", label, path, device, modes, state):
                own = self._origins.objects.get(label)
                self._made[label] = module = _found(self._origins.copy_of(path, device) if own is None else own)
                quantized.without_weights(module).load_state_dict(state)
                Modes(module).load_state_dict(modes)
                return module
            case ("generator", label, kind, state):
                self._made[label] = restore_generator(self._origins.objects.get(label), kind, state)
                return self._made[label]
            case ("frozen", name, members):
                kind = _class_named(name, (tuple, frozenset))
                make: Any = getattr(kind, "_make", kind)
                return make(self._members(members, []))
            case ("list", label, name, limit, members):
                return self._fill_list(label, name, limit, members)
            case ("dict", label, name, factory, pairs):
                return self._fill_dict(label, name, factory, pairs)
            case ("record", label, name, pairs):
                return self._fill_record(label, name, pairs)
        return self._decode_constant(node)

    def decode_named(self, node: Any, current: Any) -> Any:
        """A timer stays as this process has started it. An old one would use up a limit on the time at once."""
        is_time = type(node) is float or (type(node) is tuple and node[0] == "datetime")
        if is_time and kinds.is_clock_reading(current, self._origins.made_at):
            return current
        return self.decode(node, current)

    def _decode_constant(self, node: tuple[Any, ...]) -> Any:
        match node:
            case ("member", name, member):
                return _class_named(name, enum.Enum)[member]
            case ("datetime", text):
                return datetime.datetime.fromisoformat(text)
            case ("date", text):
                return datetime.date.fromisoformat(text)
            case ("timedelta", *parts):
                return datetime.timedelta(*parts)
            case ("range" | "slice" as tag, *parts):
                return (range if tag == "range" else slice)(*map(self.decode, parts))
            case ("made", maker, number):
                return _found(kinds.function_at(maker, number))
            case ("method", owner, name):
                return _found(getattr(self.decode(owner), name, None))
        return _found(kinds.named(node[1]))

    def _fill_array(self, path: str, saved: Any) -> Any:
        own: Any = self._origins.objects.get(path)
        if not (kinds.is_array(own) and own.shape == saved.shape and own.dtype == saved.dtype):
            return saved
        self._origins.written.add(path)
        if isinstance(own, np.ndarray):
            if own.flags.writeable:
                own[...] = saved
        elif 0 in own.stride() or own.is_inference() or not own.is_leaf:
            return saved
        else:
            with torch.no_grad():
                own.copy_(saved)
        return own

    def _own(self, label: str | int, name: str) -> Any:
        own = self._origins.objects.get(label) if isinstance(label, str) else None
        return own if own is not None and (kinds.name_of(type(own)) or "") == name else None

    def _fill_list(self, label: str | int, name: str, limit: int | None, members: list[Any]) -> Any:
        if (own := self._own(label, name)) is None:
            kind = _class_named(name, (list, set, collections.deque))
            own = collections.deque(maxlen=limit) if kind is collections.deque else kind.__new__(kind)
        self._made[label], before = own, [] if isinstance(own, set) else list(own)
        members = self._members(members, before)
        own.clear()
        (own.update if isinstance(own, set) else own.extend)(members)
        return own

    def _members(self, nodes: list[Any], before: list[Any]) -> list[Any]:
        members: list[Any] = []
        for node in nodes:
            if type(node) is tuple and node[0] == "run":
                members += self._run(*node[1:])
            else:
                members.append(self.decode(node, before[len(members)] if len(members) < len(before) else None))
        return members

    def _run(self, label: int, values: list[Any]) -> list[Any]:
        self._made.update(enumerate(_found(inventory_of(values)).containers, label))
        return values

    def _fill_dict(self, label: str | int, name: str, factory: Any, pairs: list[Any]) -> Any:
        if (own := self._own(label, name)) is None:
            own = (kind := _class_named(name, dict)).__new__(kind)
            if isinstance(own, collections.defaultdict):
                own.default_factory = self.decode(factory)
        self._made[label] = own
        table = self._table(label, pairs, own)
        own.clear()
        for key, value in table.items():
            own[key] = value
        return own

    def _fill_record(self, label: str | int, name: str, pairs: list[Any]) -> Any:
        if (own := self._own(label, name)) is None:
            if not kinds.is_record(kind := _class_named(name, object)):
                raise MissingObject
            own = kind.__new__(kind)
        self._made[label] = own
        table = self._table(label, pairs, vars(own))
        vars(own).clear()
        vars(own).update(table)
        return own

    def _table(self, label: str | int, pairs: list[Any], now: dict[Any, Any]) -> dict[Any, Any]:
        first = self._origins.tables.get(label, {}) if isinstance(label, str) else {}
        table: dict[Any, Any] = {}
        for saved_key, node, *run in pairs:
            if run:
                table.update(*self._run(node, *run))
                continue
            key = self.decode(saved_key)
            is_first = type(node) is tuple and node[0] == _UNCHANGED[0]
            table[key] = first.get(key) if is_first else self.decode_named(node, dict.get(now, key))
        return table


def _found(value: Any) -> Any:
    if value is None:
        raise MissingObject
    return value


def _class_named(name: str, bases: Any) -> Any:
    kind = kinds.named(name)
    return _found(kind if isinstance(kind, type) and issubclass(kind, bases) else None)
