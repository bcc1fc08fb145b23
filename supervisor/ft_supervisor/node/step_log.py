"""Logs an attempt's steps, at a rate that does not depend on theirs: the first, the last, and stretches in between."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence

from ft_supervisor.events.log import EventLog
from ft_supervisor.node.rank import Rank
from ft_worker.protocol.laps import Lap, Laps

_SHORTEST, _LONGEST = 0.5, 30.0  # seconds between two events
_SHARE = 1 / 20  # of the attempt's age, between those bounds
_FOLLOWERS_REST = 10  # all nodes see the same steps, so only the chair logs at the full rate
_PAUSE, _LEAST_PAUSE = 5, 0.25  # a step that takes this many usual ones, and seconds, holds something else
_TICK = 1e-6


class StepLog:
    def __init__(self, log: EventLog) -> None:
        self.last: Lap | None = None
        self._log = log
        self._source: Laps | None = None
        self._counted_by = ""
        self._seen = 0
        self._logged = self._first = Lap(0.0, 0, 0.0)
        self._times: list[float] = []  # since the last event
        self._recent = deque[float](maxlen=51)

    @property
    def step_time(self) -> float | None:
        return statistics.median_low(self._recent) if self._recent else None

    def read(self, trainers: Sequence[Rank], is_chair: bool) -> None:
        self._choose(trainers)
        self._take_in()
        rest = min(max((self._logged.at - self._first.at) * _SHARE, _SHORTEST), _LONGEST)
        if time.monotonic() - self._logged.at >= rest * (1 if is_chair else _FOLLOWERS_REST):
            self._log_stretch()

    def flush(self, trainers: Sequence[Rank]) -> None:
        self._choose(trainers)
        self._take_in()
        # A step counts once any rank has finished it, and the one that was followed may be the culprit.
        latest = [lap for each in _sources(trainers)[0] for lap in each.since(max(each.count - 1, 0))[1]]
        if self.last and (ahead := [each for each in latest if each.step == self.last.step + 1]):
            first = min(ahead)
            self._add([first._replace(at=max(first.at, self.last.at + _TICK))])
        self._log_stretch()

    def _choose(self, trainers: Sequence[Rank]) -> None:
        """Follow the first rank that has made a step."""
        sources, is_by_run = _sources(trainers)
        if self._source in sources or not (source := next((each for each in sources if each.count), None)):
            return
        self._take_in()
        self._log_stretch()
        self._source, self._seen, self.last = source, 0, None
        self._counted_by = "run" if is_by_run else "optimizer" if source.is_absolute else "attempt"

    def _take_in(self) -> None:
        self._seen, laps = self._source.since(self._seen) if self._source else (0, [])
        if laps:
            self._add(laps)

    def _add(self, laps: list[Lap]) -> None:
        if self.last is None:
            self._logged = self._first = self.last = laps.pop(0)
            self._emit(self.last, count=1, seconds=None, median=None, longest=None, paused=0.0)
        pairs = itertools.pairwise([self.last, *laps])
        times = [(b.at - a.at) / (b.step - a.step) for a, b in pairs if b.step > a.step and b.at > a.at]
        self._times += times
        self._recent += times
        self.last = laps[-1] if laps else self.last

    def _log_stretch(self) -> None:
        if self.last is None or not self._times:
            return
        last, before, times, usual = self.last, self._logged, self._times, self.step_time or 0.0
        median = statistics.median_low(times)
        paused = sum(each - usual for each in times if each > max(_PAUSE * usual, _LEAST_PAUSE))
        self._logged, self._times = last, []
        seconds = {"seconds": last.at - before.at, "median": median, "longest": max(times), "paused": paused}
        self._emit(last, count=last.step - before.step, **{key: round(each, 6) for key, each in seconds.items()})

    def _emit(self, lap: Lap, **fields: object) -> None:
        ago = round(time.monotonic() - lap.at, 6)
        self._log.emit("steps", step=lap.step, counted_by=self._counted_by, ago=ago, **fields)


def _sources(trainers: Sequence[Rank]) -> tuple[list[Laps], bool]:
    """Return the ranks' laps, and whether they are by `Run`'s count, which is preferred."""
    of_runs = [laps for rank in trainers if (laps := rank.laps_of_run())]
    return of_runs or [rank.probe.laps for rank in trainers if rank.probe], bool(of_runs)
