"""State in a loader's parts that have no `state_dict`: its dataset, sampler and collator."""

import os
from collections.abc import Iterable
from typing import Any

from ft_worker.adapters.generators import Generators

_NUMBERS = (int, float, bool)
_ABSENT = object()
_OWN_PID = "own pid"  # transformers' collators seed their generator anew unless this process has made it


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
