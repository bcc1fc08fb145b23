"""State in objects that have no `state_dict`: callbacks, subclasses of Trainer, samplers and collators.

Only what training changes is taken for state. The rest is a setting, or belongs to the process, as a path or a handle
does, and stays as the restarted script has made it.
"""

import os
import random
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch

from ft_worker.checkpoint.fingerprint import fingerprint
from ft_worker.memory.freeze import Frozen, freeze, thaw
from ft_worker.protocol.reports import notice_inexact

_NUMBERS = (int, float, bool)
_ABSENT = object()
_OWN_PID = "own pid"  # transformers' collators seed their generator anew unless this process has made it


class Generators:
    """The state of any kind of random generator, with no tensor in it."""

    KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

    @classmethod
    def holds(cls, value: Any) -> bool:
        return type(value) in cls.KINDS

    @staticmethod
    def give(generator: Any) -> tuple[str, Any]:
        if isinstance(generator, torch.Generator):
            return generator.device.type, generator.get_state().numpy()
        if isinstance(generator, np.random.Generator):
            return "numpy", generator.bit_generator.state
        if isinstance(generator, np.random.RandomState):
            return "legacy", generator.get_state(legacy=False)
        return "python", generator.getstate()

    @classmethod
    def take(cls, current: Any, kind: str, state: Any) -> Any:
        """Return `current` in that state, or a new generator if the owner has yet to make its own."""
        current = current if cls.holds(current) else None
        if kind == "numpy":
            current = current or np.random.Generator(getattr(np.random, state["bit_generator"])())
            current.bit_generator.state = state
        elif kind == "legacy":
            (current := current or np.random.RandomState()).set_state(state)
        elif kind == "python":
            (current := current or random.Random()).setstate(state)
        else:
            (current := current or torch.Generator(kind)).set_state(torch.from_numpy(state))
        return current


class Counters:
    """The generators of some objects, and their numbers that have changed. It is cheap enough for each batch."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._tables = [getattr(each, "__dict__", {}) for each in owners]
        self._first = [dict(each) for each in self._tables]

    def give(self) -> list[Any]:
        return [
            (
                _changed_numbers(table, first),
                {key: Generators.give(value) for key, value in table.items() if Generators.holds(value)},
            )
            for table, first in zip(self._tables, self._first, strict=True)
        ]

    def take(self, saved: list[Any]) -> None:
        for table, first, (numbers, generators) in zip(self._tables, self._first, saved, strict=False):
            if numbers is not None:
                table.update({key: first[key] for key in _changed_numbers(table, first) or () if key in first})
                table.update({key: os.getpid() if value == _OWN_PID else value for key, value in numbers.items()})
            for key in [key for key, value in table.items() if Generators.holds(value) and key not in generators]:
                table[key] = None  # its owner makes it on first use
            for key, state in generators.items():
                table[key] = Generators.take(table.get(key), *state)


def _changed_numbers(table: dict[str, Any], first: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if something else has changed too: the numbers may describe that, as one of a cached shard does."""
    changed = {key: value for key, value in table.items() if value is not first.get(key, _ABSENT)}
    if all(type(value) in _NUMBERS or Generators.holds(value) for value in changed.values()):
        numbers = {key: value for key, value in changed.items() if type(value) in _NUMBERS}
        return numbers | {key: _OWN_PID for key in numbers if "pid" in key.lower() and numbers[key] == os.getpid()}
    return None


class Attributes:
    """All that changes in one object from now on: plain values, generators, and objects with a `state_dict`."""

    def __init__(self, owner: Any, is_others: Callable[[str, Any], bool], always: Collection[str] = ()) -> None:
        """`is_others` says whether an attribute is saved elsewhere, or not at all."""
        self._owner, self._is_others, self._changed = owner, is_others, set(always)
        self._first = {key: (value, _fingerprint(value)) for key, value in self._items().items()}
        self._first_plain = {
            key: Frozen(*freeze(value)) for key, (value, mark) in self._first.items() if mark and _is_plain(value)
        }
        self._is_lost = False

    def give(self) -> dict[str, Any] | None:
        """Return None once an attribute has changed that cannot be saved."""
        if self._is_lost:
            return None
        state = {}
        for key, value in self._items().items():
            first, first_print = self._first.get(key, (_ABSENT, None))
            if value is first and first_print is None:
                continue  # there is no looking into it
            if (now := _fingerprint(value)) is None or (_is_stateful(value) and type(value) is not type(first)):
                # Half of an object's state can be worse than none, as with a flag that says a file has been opened.
                self._is_lost, name = True, type(self._owner).__name__
                notice_inexact(f"{name}.{key} cannot be saved, so the attributes of {name} start anew", if_drawn=True)
                return None
            if key in self._changed or now != first_print:
                self._changed.add(key)
                places = {id(each): place for place, each in enumerate(self._first_tensors(key))}
                state[key] = *_state_of(value), [places.get(id(each)) for each in _tensors_in(value) if places]
        return state

    def take(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            return
        # The earlier attempt had these at their first values, as with a flag that an epoch sets and a step clears.
        for key in (self._changed - saved.keys()) & self._first_plain.keys():
            first = self._first_plain[key]
            self._put(key, thaw(first.data, first.tensors.__getitem__))
        self._changed.update(saved)
        table = getattr(self._owner, "__dict__", {})
        for key, (kind, state, places) in saved.items():
            if kind == "stateful":
                table[key].load_state_dict(state)
            elif kind == "generator":
                table[key] = Generators.take(table.get(key), *state)
            else:
                self._put(key, _into_own_tensors(state, places, self._first_tensors(key)) if places else state)

    def _put(self, key: str, value: Any) -> None:
        """A container is filled in place, since the script may hold it."""
        current = vars(self._owner).get(key)
        if type(current) is type(value) and isinstance(current, list):
            current[:] = value
        elif type(current) is type(value) and isinstance(current, dict | set):
            current.clear()
            current.update(value)
        else:
            vars(self._owner)[key] = value

    def _first_tensors(self, key: str) -> list[torch.Tensor]:
        return self._first_plain[key].tensors if key in self._first_plain else []

    def _items(self) -> dict[str, Any]:
        table = getattr(self._owner, "__dict__", {})
        return {key: value for key, value in table.items() if not self._is_others(key, value)}


def _is_stateful(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def _is_plain(value: Any) -> bool:
    return not (Generators.holds(value) or _is_stateful(value))


def _state_of(value: Any) -> tuple[str, Any]:
    if Generators.holds(value):
        return "generator", Generators.give(value)
    return ("stateful", value.state_dict()) if _is_stateful(value) else ("plain", value)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return freeze(value)[1] if _is_plain(value) else []


def _into_own_tensors(state: Any, places: list[int | None], own: list[torch.Tensor]) -> Any:
    """A tensor that an attribute has had from the start stays the same object, since it may be one of the model's."""
    frozen, tensors = freeze(state)

    def tensor(number: int) -> torch.Tensor:
        place, saved = places[number], tensors[number]
        if place is None or place >= len(own) or own[place].shape != saved.shape:
            return saved
        with torch.no_grad():
            return own[place].copy_(saved)

    return thaw(frozen, tensor)


def _fingerprint(value: Any) -> str | None:
    """Return None for what cannot be saved."""
    try:
        return fingerprint(_state_of(value))
    except Exception:  # it is any object of the script's, which has not asked for this
        return None
