"""Writes one client's heartbeats and sections to its slot, and remembers the longest gaps."""

import math
from time import monotonic
from typing import NamedTuple

from ft_worker.monitor.timeouts import Gaps
from ft_worker.protocol.slot import MAX_SECTIONS, Cell, Slot

# Plain ints, because looking up an enum member costs as much as the rest of a heartbeat.
_LAST_HEARTBEAT, _OUTSIDE_SINCE, _STEPS = int(Cell.LAST_HEARTBEAT), int(Cell.OUTSIDE_SINCE), int(Cell.STEPS)


class _OpenSection(NamedTuple):
    entry: int
    since: float
    is_limited: bool


class HeartbeatWriter:
    def __init__(self, slot: Slot) -> None:
        self.gaps = Gaps()
        self.open_sections: dict[str, _OpenSection] = {}
        self._slot = slot
        self._cells = slot.cells
        slot.timings.mark_as_absolute()
        self._free_entries = list(reversed(range(MAX_SECTIONS)))
        self._has_beaten = False
        self._silent_since = self._outside_since = monotonic()
        self._cells[Cell.OUTSIDE_SINCE] = self._cells[Cell.ATTACHED_AT] = self._silent_since

    def beat(self) -> None:
        self._cells[_LAST_HEARTBEAT] = now = monotonic()
        gap = now - self._silent_since
        self._silent_since = now
        if not self._has_beaten:
            self._has_beaten, self.gaps.initial = True, max(gap, self.gaps.initial)
        elif gap > self.gaps.subsequent:
            self.gaps.subsequent = gap

    def excuse_silence(self) -> None:
        """Restart the clocks of all timeouts, for work that shows that the rank is alive but is no heartbeat."""
        self._cells[Cell.EXCUSED_UNTIL] = self._cells[_OUTSIDE_SINCE] = monotonic()

    def mark_as_from_adapter(self) -> None:
        self._cells[Cell.IS_FROM_ADAPTER] = 1

    def mark_as_unresumable(self) -> None:
        self._cells[Cell.CANNOT_RESUME] = 1

    def set_step_count(self, step: int) -> None:
        self._cells[_STEPS] = step + 1

    def set_total_steps(self, total: float) -> None:
        self._cells[Cell.TOTAL_STEPS] = total if total < math.inf else 0

    def end_batch(self, step: int) -> None:
        """Count the steps, and note the time if the batch has made one."""
        if step >= self._cells[_STEPS]:
            self._slot.timings.add(step)
        self._cells[_STEPS] = step + 1

    def open(self, name: str, limit: float | None) -> None:
        if name in self.open_sections:
            raise ValueError(f"section {name!r} is already open")
        if not self._free_entries:
            raise ValueError(f"section {name!r} cannot open: {MAX_SECTIONS} sections are open already")
        now = monotonic()
        self.note_time_outside(now)
        entry = self._free_entries.pop()
        self.open_sections[name] = _OpenSection(entry, now, limit is not None)
        self._slot.open_section(entry, name, now, limit)

    def close(self, name: str) -> None:
        if name not in self.open_sections:
            raise ValueError(f"section {name!r} is not open")
        section, now = self.open_sections.pop(name), monotonic()
        self.gaps.sections[name] = max(self.gaps.sections.get(name, 0.0), now - section.since)
        self._cells[_OUTSIDE_SINCE] = self._outside_since = now
        if section.is_limited:
            self._cells[Cell.EXCUSED_UNTIL] = now
        self._slot.close_section(section.entry)
        self._free_entries.append(section.entry)

    def note_time_outside(self, now: float) -> None:
        if not self.open_sections:
            self.gaps.out_of_section = max(self.gaps.out_of_section, now - self._outside_since)

    def set_limits(self, initial: float | None, heartbeat: float | None, outside: float | None) -> None:
        """Apply new limits, counted from now: time that passed under a longer limit is not held against the rank."""
        self.excuse_silence()
        self._cells[Cell.INITIAL_LIMIT] = initial or 0.0
        self._cells[Cell.HEARTBEAT_LIMIT] = heartbeat or 0.0
        self._cells[Cell.OUTSIDE_LIMIT] = outside or 0.0

    def detach(self) -> None:
        self.excuse_silence()
        self._cells[Cell.ATTACHED_AT] = 0.0
