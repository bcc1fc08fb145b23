"""The part of a slot in which a rank notes when its latest steps ended.

It is a count, the first lap, and a ring of the latest. The rank raises the count last, and the launcher keeps away
from the end of the ring that is about to be overwritten.
"""

import math
from time import monotonic
from typing import Any, NamedTuple

_RING, _MARGIN = 128, 16
_COUNT, _IS_ABSOLUTE, _FIRST, _LATEST = 0, 1, 2, 5
CELLS = _LATEST + 3 * _RING


class Lap(NamedTuple):
    at: float  # CLOCK_MONOTONIC
    step: int
    waited: float  # in collectives, since the lap before. Zero where that was not measured


class Laps:
    def __init__(self, cells: Any) -> None:
        self.cells = cells
        self._count = 0

    def add(self, step: int, waited: float = 0.0) -> None:
        cells, count = self.cells, self._count
        cell = _LATEST + 3 * (count % _RING)
        cells[cell], cells[cell + 1], cells[cell + 2] = monotonic(), step, waited
        if not count:
            cells[_FIRST:_LATEST] = cells[cell : cell + 3]
        cells[_COUNT] = self._count = count + 1

    @property
    def count(self) -> int:
        return int(_sane(self.cells[_COUNT]))

    @property
    def is_absolute(self) -> bool:
        """Whether steps count from the start of training. If not, they count from the start of the attempt."""
        return bool(self.cells[_IS_ABSOLUTE])

    def mark_as_absolute(self) -> None:
        self.cells[_IS_ABSOLUTE] = 1.0

    def since(self, seen: int) -> tuple[int, list[Lap]]:
        """Return the count, and what is left of the laps after the first `seen`. The very first is never lost."""
        count = self.count
        oldest = max(seen, count - _RING + _MARGIN)
        places = [_FIRST] * (seen == 0 < oldest) + [_LATEST + 3 * (each % _RING) for each in range(oldest, count)]
        rows = ([_sane(value) for value in self.cells[cell : cell + 3]] for cell in places)
        return count, [Lap(at, int(step), waited) for at, step, waited in rows]


def _sane(value: float) -> float:
    """A rank can write anything here."""
    return value if math.isfinite(value) and value > 0 else 0.0
