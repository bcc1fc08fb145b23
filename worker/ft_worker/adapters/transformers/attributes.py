"""State in objects that have no `state_dict`: callbacks, and subclasses of Trainer.

Only what training changes is taken for state. The rest is a setting, or belongs to the process, as a path or a handle
does, and stays as the restarted script has made it.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch

from ft_worker.adapters.transformers.generators import Generators
from ft_worker.checkpoint.fingerprint import fingerprint
from ft_worker.memory.freeze import Frozen, freeze, thaw
from ft_worker.protocol.reports import notice_inexact

_ABSENT = object()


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
            first, vars(self._owner)[key] = self._first_plain[key], self._first[key][0]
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
        """A container is filled in place, since the script may hold it, unless it is borrowed from another name."""
        current = vars(self._owner).get(key)
        holders = [name for name, (first, _) in self._first.items() if first is current]
        if holders and key not in holders and _fingerprint(current) != _fingerprint(value):
            vars(self._owner)[key] = value
        elif type(current) is type(value) and isinstance(current, list):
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
