"""When state is saved: the schedule of checkpoints that the script asks for, and the interval of snapshots."""

import math
import statistics
import time
from collections import deque
from typing import Literal, NamedTuple

from ft_worker.checkpoint.retention import Retention
from ft_worker.protocol.durations import parse_duration
from ft_worker.snapshot.contents import Labels

# A copy this small takes well under a millisecond, and is made often enough for a fault to redo at most one step, even
# where steps are too fast for the budget. It spares such a job the rescue, which cannot promise that.
_SMALL_BYTES, _SMALL_COUNT = 4 << 20, 250
# With a snapshot at every second step, a fault redoes two only if it comes in the *tail* of a step that is due one:
# between the optimizer's start and the snapshot's end. With tails up to this part of a step, under 5% of faults do.
_SHORT_TAIL = 0.09
# The first snapshots must get their two buffers from the kernel, which takes ten times as long as a copy into them.
_LARGE_BYTES, _NEW_BYTES_A_SECOND = 64 << 20, 1e9
_LATEST_FIRST_SNAPSHOT = 60.0  # seconds into the training
_STEP_UNTIL_TIMED = 1.0  # seconds
_HYSTERESIS = 1.25  # the ranks agree on a new interval only if it differs by more than this factor


class Schedule:
    """When a checkpoint is due, and how it is labelled. Users' pickles of a `LightningCallback` name this class."""

    def __init__(
        self,
        save_every: int | str | None,
        keep: int,
        keep_best: int = 0,
        best: Literal["min", "max"] = "min",
        keep_every: int | None = None,
    ) -> None:
        """Raise ValueError for an argument of `Run` that makes no sense."""
        if best not in ("min", "max"):
            raise ValueError(f'best is {best!r}, and must be "min" or "max"')
        self.retention = Retention(_count("keep", keep, 1), _count("keep_best", keep_best, 0), best)
        self._keep_every = 0 if keep_every is None else _count("keep_every", keep_every, 1)
        self._every_steps, self._every_seconds = _parse_save_every(save_every)
        self.begin(0, 0.0)

    def begin(self, saved_step: int, seconds_ago: float) -> None:
        self.saved_at = time.monotonic() - seconds_ago
        self.has_deferred = False
        self._saved_step = saved_step
        self._metric: float | None = None

    def is_due(self, step: int) -> bool:
        return (
            self.has_deferred or self._has_passed(self._every_steps, step) or self._has_passed(self._keep_every, step)
        )

    def is_due_by_clock(self) -> bool:
        return time.monotonic() - self.saved_at >= self._every_seconds

    def defer(self, metric: float | None) -> None:
        self.has_deferred, self._metric = True, metric

    def labels_for(self, step: int, metric: float | None) -> Labels:
        """Note that `step` is being saved, and return what its manifest says of it."""
        metric = self._metric if metric is None else metric
        is_permanent = self._has_passed(self._keep_every, step)
        self.begin(step, 0.0)
        return {
            "metric": metric if metric is not None and math.isfinite(metric) else None,
            "is_permanent": is_permanent,
        }

    def _has_passed(self, every: int, step: int) -> bool:
        return bool(every) and step // every > self._saved_step // every


def _count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}, and must be a count of at least {least}")
    return value


def _parse_save_every(save_every: int | str | None) -> tuple[int, float]:
    """Return the steps between saves, or 0, and the seconds between saves, or infinity."""
    if save_every is None:
        return 0, math.inf
    if isinstance(save_every, int) and not isinstance(save_every, bool) and save_every > 0:
        return save_every, math.inf
    if isinstance(save_every, str) and save_every.strip()[-1:].isalpha():
        return 0, parse_duration(save_every)
    raise ValueError(
        f"save_every is {save_every!r}, and must be a count of steps, such as 500, or a duration with a unit, "
        'such as "10m"'
    )


class SnapshotInterval(NamedTuple):
    boundaries: int = 0  # from one snapshot to the next. Zero is never
    has_records: bool = False

    @property
    def is_frequent(self) -> bool:
        return self.boundaries in (1, 2) and not self.has_records


class SnapshotSize(NamedTuple):
    """What a rank copies, as far as that can be known without trying."""

    snapshot_bytes: int
    record_bytes: int
    tensors: int
    is_cheap: bool  # nothing to gather, and no device to wait for

    @property
    def is_small(self) -> bool:
        return self.is_cheap and self.tensors <= _SMALL_COUNT and self.snapshot_bytes <= _SMALL_BYTES


class IntervalTuner:
    """Works out from measured times how often a snapshot and a record can be afforded."""

    def __init__(self, budget: float, is_first_attempt: bool = False) -> None:
        """`budget` is the part of step time that snapshots may take. Records may take as much again."""
        self.budget, self._is_first_attempt = budget, is_first_attempt
        self.has_memory = False  # idle time has got the buffers of a first snapshot that was put off
        self.steps, self.snapshots, self.records = (deque[float](maxlen=length) for length in (9, 3, 5))
        self.tails = deque[float](maxlen=9)  # without their snapshots

    @property
    def step_time(self) -> float:
        return statistics.median(self.steps) if self.steps else 0.0

    def interval(self, size: SnapshotSize, current: SnapshotInterval, may_rescue: bool) -> SnapshotInterval:
        is_small = size.is_cheap and size.tensors <= _SMALL_COUNT
        boundaries = self._boundaries(current)
        if self.budget and size.is_small:
            return SnapshotInterval(2 if boundaries > 1 and self._has_short_tails() else 1)
        can_record = (is_small or not self.step_time) and size.record_bytes <= _SMALL_BYTES
        if not can_record and self.step_time:
            cost = min(self.records, default=_estimated_record_time(size))
            can_record = cost <= max(self.budget, 0.01) * self.step_time * (_HYSTERESIS if current.has_records else 1)
        if may_rescue and can_record and (delay := self._first_snapshot_delay(size)) > 1:
            return SnapshotInterval(delay, True)
        return SnapshotInterval(boundaries, may_rescue and boundaries != 1 and can_record)

    def _first_snapshot_delay(self, size: SnapshotSize) -> int:
        """Return after how many boundaries the budget has paid for a large state's buffers, if it has none yet.

        Until then the state that the training began with stands in for a snapshot. After a fault nothing waits: the
        state may have come from a rescue, whose records are about to be overwritten.
        """
        is_new = self._is_first_attempt and not self.snapshots and size.snapshot_bytes > _LARGE_BYTES
        if not (is_new and self.budget):
            return 0
        seconds = min(2 * size.snapshot_bytes / _NEW_BYTES_A_SECOND / self.budget, _LATEST_FIRST_SNAPSHOT)
        delay = math.ceil(seconds / (self.step_time or _STEP_UNTIL_TIMED))
        return min(delay, 2) if self.has_memory else delay  # at the next boundary, and with records until it is timed

    def _has_short_tails(self) -> bool:
        if len(self.tails) != self.tails.maxlen:
            return False
        return statistics.median(self.tails) + statistics.median(self.snapshots) <= _SHORT_TAIL * self.step_time

    def _boundaries(self, current: SnapshotInterval) -> int:
        if not (self.budget and self.snapshots and self.step_time):
            return min(current.boundaries, 1)  # a first snapshot that has been put off is due now
        wanted = math.ceil(statistics.median_low(self.snapshots) / (self.budget * self.step_time))
        is_close = wanted / _HYSTERESIS <= current.boundaries <= wanted * _HYSTERESIS
        return current.boundaries if is_close else max(wanted, 1)


def _estimated_record_time(size: SnapshotSize) -> float:
    return size.record_bytes / 4e9 + size.tensors * 4e-6
