"""Finds the random generators that a loader's dataset, transforms, collator and sampler keep to themselves."""

import functools
import random
import re
import types
from collections.abc import Iterator, Mapping, Sized
from typing import NamedTuple, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ft_worker import torch_private
from ft_worker.protocol import user_code
from ft_worker.state.implicit_state import generator_state, is_generator, is_generator_or_subclass, restore_generator

GeneratorStates = dict[str, tuple[str, object]]  # by path, such as "dataset.transform.rng"

_MOST_VISITS, _MOST_MEMBERS, _MOST_WATCHED = 4096, 128, 128
_LIKELY_NAME = re.compile("rng|random|generator", re.IGNORECASE)
_NO_PARTS = re.compile(r"logging|torch\.optim\.|ft_worker\.(?!data\.workers|.*transformers\.dataloader)")
_LEAVES = (int, float, str, bytes, torch.Tensor, np.ndarray, np.generic, types.ModuleType)
_WRAPPER, _SUBCLASS = "source", "subclass of "
_CONTAINERS = (dict, list, tuple)
_is_user_class = functools.cache(user_code.is_user_class)


class _Place(NamedTuple):
    holder: object  # a container, or an object with attributes
    key: object
    owner: object  # the nearest object on the way here that is no container

    def get(self) -> object:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key)
        if isinstance(self.holder, list | tuple):
            return self.holder[self.key] if isinstance(self.key, int) and self.key < len(self.holder) else None
        try:
            return getattr(self.holder, str(self.key))
        except (AttributeError, ValueError):  # an empty slot or cell
            return None

    def set(self, value: object) -> None:
        if isinstance(self.holder, dict | list):
            cast(dict[object, object], self.holder)[self.key] = value
        elif not isinstance(self.holder, tuple):
            setattr(self.holder, str(self.key), value)


class OwnGenerators:
    """It looks in attributes, small containers, closures, and the globals that the script's functions name.

    It looks again only when a place in which a generator may be made on first use has changed.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self._roots = dict(roots)
        self._were_none: set[str] = set()
        self._found: dict[str, object] = {}
        self._rewound: dict[str, object] = {}  # those that `rewind` has taken from their places
        self._places: dict[str, _Place] = {}
        self._watched: list[tuple[_Place, object]] = []
        self._tables: list[Sized] = []
        self._lengths: list[int] = []
        self._walk()

    @classmethod
    def of(cls, source: object) -> "OwnGenerators":
        """`source` is a DataLoader, or anything else that gives batches."""
        return cls(torch_private.loader_parts(source) if isinstance(source, DataLoader) else {_WRAPPER: source})

    def found(self) -> dict[str, object]:
        is_same = all(place.get() is value for place, value in self._watched)
        if not is_same or [*map(len, self._tables)] != self._lengths:
            self._walk()
        return self._found

    def owner_of(self, path: str) -> object:
        place = self._place_of(path)
        return place and place.owner

    def state(self) -> GeneratorStates:
        return {path: _state_of(each) for path, each in self.found().items()}

    def restore(self, state: GeneratorStates) -> list[str]:
        """Make the generators that their owners have yet to. Return the paths that lead nowhere."""
        found, missing = self.found(), []
        for path, (kind, saved) in state.items():
            plain_kind, old = kind.removeprefix(_SUBCLASS), self._rewound.get(path)
            if path in found:
                restore_generator(found[path], plain_kind, saved)
            elif (place := self._place_of(path)) is not None and (kind == plain_kind or old is not None):
                place.set(restore_generator(old, plain_kind, saved))
                self._lengths = [-1]
            else:
                missing.append(path)
        return missing

    def rewind(self, state: GeneratorStates) -> None:
        """Like `restore`, but generators that have been made since go back to being None."""
        for path in self.found().keys() - state.keys():
            if path in self._were_none:
                self._rewound[path] = self._found[path]
                self._places[path].set(None)
        self.restore(state)

    def _place_of(self, path: str) -> _Place | None:
        parent, _, name = path.rpartition(".")
        if path in self._places and parent:
            return self._places[path]
        owner = self._places[parent].get() if parent in self._places else None
        return None if (table := _table_of(owner)) is None else _Place(table, name, owner)

    def _walk(self) -> None:
        shared = random.random.__self__, np.random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
        queue = [(name, _Place(self._roots, name, each)) for name, each in self._roots.items()]
        seen, self._found, self._watched, self._tables = set(map(id, shared)), {}, [], []
        for path, place in queue:
            value = place.get()
            is_scripts = _is_scripts(place.owner)
            may_change = value is None or callable(value) or isinstance(value, Dataset)
            is_likely = (is_scripts and may_change) or (value is None and _LIKELY_NAME.search(str(place.key)))
            if is_generator_or_subclass(value) or (is_likely and len(self._watched) < _MOST_WATCHED):
                self._watched.append((place, value))
            if value is None or id(value) in seen:
                continue
            seen.add(id(value))
            if is_generator_or_subclass(value):
                if _has_state(value):
                    self._found[path] = value
            elif len(queue) < _MOST_VISITS and (_WRAPPER in self._roots or not isinstance(value, DataLoader)):
                owner = place.owner if isinstance(value, _CONTAINERS) else value
                members = (_Place(holder, key, owner) for holder, key in _members(value))
                queue += [(f"{path}.{_name(value, at)}", at) for at in members if not _is_leaf(at.get())]
                if isinstance(value, dict | list):
                    self._tables += [value] * bool(_LIKELY_NAME.search(str(place.key)))
                elif _is_scripts(value) and (table := _table_of(value)) is not None:
                    self._tables.append(table)
        self._places, self._lengths = dict(queue), [*map(len, self._tables)]
        self._were_none |= {path for path, each in queue if each.get() is None}


def _state_of(generator: object) -> tuple[str, object]:
    kind, state = generator_state(generator)
    return kind if is_generator(generator) else _SUBCLASS + kind, state


def _is_leaf(value: object) -> bool:
    return issubclass(type(value), _LEAVES)


def _table_of(value: object) -> dict[str, object] | None:
    return vars(value) if type(value).__dictoffset__ and not isinstance(value, type) else None


def _has_state(generator: object) -> bool:
    """A forked worker cannot read a generator on a GPU."""
    is_on_gpu = isinstance(generator, torch.Generator) and generator.device.type != "cpu"
    return not is_on_gpu or torch.utils.data.get_worker_info() is None


def _is_scripts(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return user_code.is_user_file(value.__code__.co_filename)
    return _is_user_class(value if isinstance(value, type) else type(value))


def _name(value: object, place: _Place) -> str:
    if isinstance(value, types.FunctionType) and isinstance(place.holder, types.CellType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return next(name for name, cell in cells if cell is place.holder)
    return str(place.key)


def _members(value: object) -> Iterator[tuple[object, object]]:
    """Yield holders and keys. No code of the script's is run."""
    if isinstance(value, _CONTAINERS):
        if type(value).__module__ in ("builtins", "collections") and len(value) <= _MOST_MEMBERS:
            yield from ((value, key) for key in (list(value) if isinstance(value, dict) else range(len(value))))
    elif isinstance(value, types.FunctionType):
        yield from ((cell, "cell_contents") for cell in value.__closure__ or ())
        if _is_scripts(value):
            yield from ((value, name) for name in ("__defaults__", "__kwdefaults__") if getattr(value, name))
            yield from ((value.__globals__, name) for name in _names_in(value.__code__) if name in value.__globals__)
    elif isinstance(value, types.MethodType):
        yield from ((value, "__self__"), (value, "__func__"))
    elif isinstance(value, types.BuiltinMethodType):
        yield value, "__self__"
    elif isinstance(value, functools.partial):
        yield from ((value, name) for name in ("func", "args", "keywords"))
    elif isinstance(value, staticmethod | classmethod | property):
        yield value, "fget" if isinstance(value, property) else "__func__"
    elif isinstance(value, type):
        if _is_scripts(value):
            names = (name for name in vars(value) if name not in ("__init__", "__dict__", "__weakref__", "__doc__"))
            yield from ((value, name) for name in (*names, "__bases__"))
    elif not _NO_PARTS.match(type(value).__module__):
        if (table := _table_of(value)) is not None:
            yield from ((table, key) for key in list(table) if not str(key).endswith(("_hooks", "_iterator")))
        if _is_scripts(value):
            slots = (each for kind in type(value).__mro__ for each in vars(kind).items())
            yield from ((value, name) for name, each in slots if isinstance(each, types.MemberDescriptorType))
            yield value, "__class__"


def _names_in(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
