"""How often a snapshot and a record can be afforded. No clock and no I/O."""

import math
import statistics
from collections import deque
from typing import NamedTuple

# A copy this small takes well under a millisecond, and is made often enough for a fault to redo at most one step, even
# where steps are too fast for the budget. It spares such a job the rescue, which cannot promise that.
_SMALL_BYTES, _SMALL_COUNT = 4 << 20, 250
# With a snapshot at every second step, a fault redoes two only if it comes in the *tail* of a step that is due one:
# between the optimizer's start and the snapshot's end. With tails up to this part of a step, under 5% of faults do.
_SHORT_TAIL = 0.09
_SETTLED = 1.25  # the ranks agree on a new interval only if it differs by more than this factor


class Pace(NamedTuple):
    interval: int = 0  # boundaries from one snapshot to the next. Zero is never
    has_records: bool = False

    @property
    def is_frequent(self) -> bool:
        return self.interval in (1, 2) and not self.has_records


class Load(NamedTuple):
    """What a rank copies, as far as that can be known without trying."""

    snapshot_bytes: int
    record_bytes: int
    tensors: int
    is_cheap: bool  # nothing to gather, and no device to wait for


class Pacer:
    def __init__(self, budget: float) -> None:
        """`budget` is the part of step time that snapshots may take. Records may take as much again."""
        self.budget = budget
        self.steps, self.snapshots, self.records = (deque[float](maxlen=length) for length in (9, 3, 5))
        self.tails = deque[float](maxlen=9)  # without their snapshots

    @property
    def step_time(self) -> float:
        return statistics.median(self.steps) if self.steps else 0.0

    def pace(self, load: Load, current: Pace, may_rescue: bool) -> Pace:
        is_small = load.is_cheap and load.tensors <= _SMALL_COUNT
        interval = self._interval(current)
        if self.budget and is_small and load.snapshot_bytes <= _SMALL_BYTES:
            return Pace(2 if interval > 1 and self._has_short_tails() else 1)
        can_record = is_small and load.record_bytes <= _SMALL_BYTES
        if not can_record and self.step_time:
            cost = min(self.records, default=_guess(load))
            can_record = cost <= max(self.budget, 0.01) * self.step_time * (_SETTLED if current.has_records else 1)
        return Pace(interval, may_rescue and interval != 1 and can_record)

    def _has_short_tails(self) -> bool:
        if len(self.tails) != self.tails.maxlen:
            return False
        return statistics.median(self.tails) + statistics.median(self.snapshots) <= _SHORT_TAIL * self.step_time

    def _interval(self, current: Pace) -> int:
        if not (self.budget and self.snapshots and self.step_time):
            return 0
        wanted = math.ceil(statistics.median_low(self.snapshots) / (self.budget * self.step_time))
        return current.interval if wanted / _SETTLED <= current.interval <= wanted * _SETTLED else max(wanted, 1)


def _guess(load: Load) -> float:
    return load.record_bytes / 4e9 + load.tensors * 4e-6
