"""Which rank holds the others up. Its steps take as long as theirs, but it works while they wait in collectives.

A rank is reported at once if the others have waited for it in nearly all of the latest steps. Time in which it had no
CPU does not count towards that, since on a busy machine every rank has such spells. One that is behind for any reason,
and only in most steps, is reported once that has gone on for two minutes.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WINDOW = 10  # timed steps, which are a third of all
_OUTLIERS = 1  # steps in a window in which a straggler may keep up
_MIN_DELAY = 0.002
_LONG, _MANY_STEPS = 120.0, 100
_RECOVERY = 30.0


class StepStats(NamedTuple):
    """A rank's latest steps, in seconds a step."""

    steps: int  # all that it has made in this attempt
    busy: float  # the median, outside collectives
    waiting: float  # the median
    least_waiting: float  # apart from the outliers
    queued: float  # the mean, for a CPU


@dataclass(frozen=True)
class Straggler:
    rank: int
    busy: float
    others_busy: float
    step_time: float


def step_stats(count: int, steps: Sequence[tuple[float, float]], queued: float) -> StepStats:
    """`steps` is a full window of durations, each with the part of it that was spent waiting."""
    busy, waiting = [max(whole - waited, 0.0) for whole, waited in steps], sorted(each for _, each in steps)
    return StepStats(count, statistics.median(busy), statistics.median(waiting), waiting[_OUTLIERS], queued)


class StragglerTracker:
    """Compares the step times of one attempt's ranks, again and again."""

    def __init__(self, threshold: float) -> None:
        """`threshold` is a share of a step."""
        self._threshold = threshold
        self._behind_since: dict[int, tuple[float, int]] = {}  # the time, and the count of steps
        self._reported: dict[int, float] = {}  # when each was last seen behind

    def update(self, stats: Mapping[int, StepStats], now: float) -> tuple[list[Straggler], list[int]]:
        """Return the ranks that have just become stragglers, and those that have just ceased to be."""
        if len(stats) < 2:
            return [], []
        # Each median leans to the faster side, so that of two ranks each is compared with the faster.
        busy = statistics.median_low(each.busy for each in stats.values())
        waiting = statistics.median_high(each.waiting for each in stats.values())
        least_waiting = statistics.median_high(each.least_waiting for each in stats.values())
        queued = statistics.median_low(each.queued for each in stats.values())
        least = max(self._threshold * (busy + min(each.waiting for each in stats.values())), _MIN_DELAY)
        found, recovered = [], []
        for rank, own in stats.items():
            # By both measures, since nodes report at different times, and all steps may have grown in between.
            if min(own.busy - busy, waiting - own.waiting) < least:
                self._behind_since.pop(rank, None)
                if now - self._reported.get(rank, now) >= _RECOVERY:
                    del self._reported[rank]
                    recovered.append(rank)
                continue
            since, count = self._behind_since.setdefault(rank, (now, own.steps))
            cpu_wait = own.queued - min(queued, own.queued) / 2
            is_clear = min(least_waiting - own.waiting, own.busy - busy - cpu_wait) >= least
            is_lasting = now - since >= _LONG and own.steps - count >= _MANY_STEPS
            if rank not in self._reported and (is_clear or is_lasting):
                found.append(Straggler(rank, own.busy, busy, own.busy + own.waiting))
            if rank in self._reported or is_clear or is_lasting:
                self._reported[rank] = now
        return found, recovered
