"""Which rank holds the others up. Its steps take as long as theirs, but it works while they wait in collectives.

A rank is named at once if the others have waited for it in nearly all of the latest steps. Time in which it had no
CPU does not count towards that, since on a busy machine every rank has such spells. One that is behind for any reason,
and only in most steps, is named once that has gone on for two minutes.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

WINDOW = 10  # timed steps, which are a third of all
_EXCEPTIONS = 1  # steps in a window in which a straggler may keep up
_LEAST_DELAY = 0.002
_LONG, _MANY_STEPS = 120.0, 100
_RECOVERY = 30.0


class StepStats(NamedTuple):
    """A rank's latest steps, in seconds a step."""

    steps: int  # all that it has made in this attempt
    busy: float  # the median, outside collectives
    waiting: float  # the median
    least_waiting: float  # but for the exceptions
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
    return StepStats(count, statistics.median(busy), statistics.median(waiting), waiting[_EXCEPTIONS], queued)


class StragglerTracker:
    """Serves one attempt."""

    def __init__(self, threshold: float) -> None:
        """`threshold` is a share of a step."""
        self._threshold = threshold
        self._behind_since: dict[int, tuple[float, int]] = {}  # the time, and the count of steps
        self._named: dict[int, float] = {}  # when each was last seen behind

    def look(self, paces: Mapping[int, StepStats], now: float) -> tuple[list[Straggler], list[int]]:
        """Return the ranks that have just become stragglers, and those that have just ceased to be."""
        if len(paces) < 2:
            return [], []
        # The faster middle, which of two ranks is the other one.
        busy = statistics.median_low(each.busy for each in paces.values())
        waiting = statistics.median_high(each.waiting for each in paces.values())
        least_waiting = statistics.median_high(each.least_waiting for each in paces.values())
        queued = statistics.median_low(each.queued for each in paces.values())
        least = max(self._threshold * (busy + min(each.waiting for each in paces.values())), _LEAST_DELAY)
        found, recovered = [], []
        for rank, pace in paces.items():
            # By both measures, since nodes report at different times, and all steps may have grown in between.
            if min(pace.busy - busy, waiting - pace.waiting) < least:
                self._behind_since.pop(rank, None)
                if now - self._named.get(rank, now) >= _RECOVERY:
                    del self._named[rank]
                    recovered.append(rank)
                continue
            since, count = self._behind_since.setdefault(rank, (now, pace.steps))
            excuse = pace.queued - min(queued, pace.queued) / 2
            is_clear = min(least_waiting - pace.waiting, pace.busy - busy - excuse) >= least
            is_lasting = now - since >= _LONG and pace.steps - count >= _MANY_STEPS
            if rank not in self._named and (is_clear or is_lasting):
                found.append(Straggler(rank, pace.busy, busy, pace.busy + pace.waiting))
            if rank in self._named or is_clear or is_lasting:
                self._named[rank] = now
        return found, recovered
