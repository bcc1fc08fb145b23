"""The slot: shared memory in which one client keeps its heartbeat, open sections, limits and step timings.

A slot is an array of doubles, followed by the sections' names and the step timings. Times are CLOCK_MONOTONIC, and zero
means "never" or "no limit". The rank writes and the launcher reads with no lock, so order matters: the rank closes
a section after it has updated the clocks, and the launcher reads the sections before the clocks.
"""

import fcntl
import math
import mmap
import os
from dataclasses import dataclass
from enum import IntEnum
from time import monotonic
from typing import Annotated, NamedTuple

# A reading of CLOCK_MONOTONIC. The launcher converts fields of this type when it sends them to another node.
MonotonicTime = Annotated[float, "monotonic"]

MAX_SECTIONS = 64
_NAME_BYTES = 64


class Cell(IntEnum):
    ATTACHED_AT = 0  # zero once the client has shut down
    LAST_HEARTBEAT = 1
    OUTSIDE_SINCE = 2  # when the last section closed
    EXCUSED_UNTIL = 3  # silence before this time does not count, as when a section with a limit has closed
    INITIAL_LIMIT = 4
    HEARTBEAT_LIMIT = 5
    OUTSIDE_LIMIT = 6
    STEPS = 7  # finished steps plus one; zero for a client that does not count steps
    SECTIONS_USED = 8
    TOTAL_STEPS = 9  # at which the loop under way will end, where that is known
    IS_FROM_ADAPTER = 10  # the client is not the script's own
    CANNOT_RESUME = 11  # its session's state lacks something


_RING, _MARGIN = 128, 16
_TIMING_COUNT, _IS_ABSOLUTE, _FIRST, _LATEST = 0, 1, 2, 5  # the cells of `StepTimings`
CELLS = _LATEST + 3 * _RING
_NAMES = 8 * (len(Cell) + 2 * MAX_SECTIONS)  # each section has an opening time and a limit
_TIMINGS = _NAMES + _NAME_BYTES * MAX_SECTIONS
PROBES_NAME = "ft-slot-of-probe"  # unlike a client's slot, it is replaced in a rank that comes from a set-up fork
_SIZE = _TIMINGS + 8 * CELLS
_SECTIONS_USED, _FIRST_SECTION = int(Cell.SECTIONS_USED), len(Cell)


@dataclass(frozen=True)
class OpenSection:
    name: str
    since: MonotonicTime
    limit: float | None


@dataclass(frozen=True)
class Reading:
    """A slot's content at one moment."""

    attached_at: MonotonicTime | None = None
    last_heartbeat: MonotonicTime | None = None
    outside_since: MonotonicTime = 0.0
    excused_until: MonotonicTime = 0.0
    initial_limit: float | None = None
    heartbeat_limit: float | None = None
    outside_limit: float | None = None
    step: int | None = None
    total_steps: int | None = None
    sections: tuple[OpenSection, ...] = ()
    has_used_sections: bool = False
    is_from_adapter: bool = False
    cannot_resume: bool = False

    @property
    def is_scripts_own(self) -> bool:
        """The script has made the client, and not `Run` or an adapter."""
        return self.step is None and not self.is_from_adapter and self.outside_since > 0

    @property
    def shows_progress(self) -> bool:
        """A client that only opens and closes sections has no need to send a heartbeat."""
        return self.step is not None or not self.has_used_sections


class StepTiming(NamedTuple):
    at: MonotonicTime  # when the step ended
    step: int
    waited: float  # in collectives, since the step before. Zero where that was not measured


class StepTimings:
    """A count, the first step's timing, and a ring of the latest ones.

    The rank raises the count last, and the launcher keeps away from the part of the ring that is overwritten next.
    """

    def __init__(self, cells: "memoryview[float]") -> None:
        self.cells = cells
        self._count = 0

    def add(self, step: int, waited: float = 0.0) -> None:
        cells, count = self.cells, self._count
        cell = _LATEST + 3 * (count % _RING)
        cells[cell], cells[cell + 1], cells[cell + 2] = monotonic(), step, waited
        if not count:
            cells[_FIRST:_LATEST] = cells[cell : cell + 3]
        cells[_TIMING_COUNT] = self._count = count + 1

    @property
    def count(self) -> int:
        return int(_sane(self.cells[_TIMING_COUNT]))

    @property
    def is_absolute(self) -> bool:
        """Whether steps count from the start of training. If not, they count from the start of the attempt."""
        return bool(self.cells[_IS_ABSOLUTE])

    def mark_as_absolute(self) -> None:
        self.cells[_IS_ABSOLUTE] = 1.0

    def since(self, seen: int) -> tuple[int, list[StepTiming]]:
        """Return the count, and the timings that the ring still has after the first `seen`. The very first is kept."""
        count = self.count
        oldest = max(seen, count - _RING + _MARGIN)
        places = [_FIRST] * (seen == 0 < oldest) + [_LATEST + 3 * (each % _RING) for each in range(oldest, count)]
        rows = ([_sane(value) for value in self.cells[cell : cell + 3]] for cell in places)
        return count, [StepTiming(at, int(step), waited) for at, step, waited in rows]


def _sane(value: float) -> float:
    """A rank can write anything to its slot, so what is negative or not a finite number reads as unset."""
    return value if math.isfinite(value) and value > 0 else 0.0


def create_memory(name: str = "ft-slot") -> int:
    """Return a descriptor of a new slot. It has no name to leave behind, and nobody can shrink it under a reader."""
    fd = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, _SIZE)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return fd


class Slot:
    def __init__(self, fd: int = -1) -> None:
        """Map the slot behind `fd`, or by default one that nobody watches."""
        self._memory = mmap.mmap(fd, _SIZE)
        self.cells = memoryview(self._memory)[:_NAMES].cast("d")
        self.timings = StepTimings(memoryview(self._memory)[_TIMINGS:].cast("d"))

    def open_section(self, index: int, name: str, since: float, limit: float | None) -> None:
        start = _NAMES + index * _NAME_BYTES
        self._memory[start : start + _NAME_BYTES] = name.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0")
        cells = self.cells
        cells[_FIRST_SECTION + 2 * index + 1] = limit or 0.0
        cells[_FIRST_SECTION + 2 * index] = since
        if index >= cells[_SECTIONS_USED]:
            cells[_SECTIONS_USED] = index + 1

    def close_section(self, index: int) -> None:
        self.cells[_FIRST_SECTION + 2 * index] = 0.0

    def read(self) -> Reading:
        used = min(self.count(Cell.SECTIONS_USED), MAX_SECTIONS)
        sections = tuple(section for index in range(used) if (section := self._section(index)))
        steps = self.count(Cell.STEPS)
        return Reading(
            # Limits before clocks: a rank that tightens a limit restarts the clock first.
            initial_limit=self._positive(Cell.INITIAL_LIMIT),
            heartbeat_limit=self._positive(Cell.HEARTBEAT_LIMIT),
            outside_limit=self._positive(Cell.OUTSIDE_LIMIT),
            last_heartbeat=self._positive(Cell.LAST_HEARTBEAT),
            outside_since=self._positive(Cell.OUTSIDE_SINCE) or 0.0,
            excused_until=self._positive(Cell.EXCUSED_UNTIL) or 0.0,
            attached_at=self._positive(Cell.ATTACHED_AT),
            step=steps - 1 if steps else None,
            total_steps=self.count(Cell.TOTAL_STEPS) or None,
            sections=sections,
            has_used_sections=used > 0,
            is_from_adapter=bool(self.count(Cell.IS_FROM_ADAPTER)),
            cannot_resume=bool(self.count(Cell.CANNOT_RESUME)),
        )

    def _section(self, index: int) -> OpenSection | None:
        cell, start = _FIRST_SECTION + 2 * index, _NAMES + index * _NAME_BYTES
        while since := self._positive(cell):
            name = self._memory[start : start + _NAME_BYTES].rstrip(b"\0").decode(errors="ignore")
            limit = self._positive(cell + 1)
            if self.cells[cell] == since:  # otherwise the entry went to another section while it was being read
                return OpenSection(name, since, limit)
        return None

    def _positive(self, cell: int) -> float | None:
        """Like `_sane`, but a limit may be infinite."""
        return value if (value := self.cells[cell]) > 0 else None

    def count(self, cell: int) -> int:
        return int(min(self._positive(cell) or 0, 2**53))
