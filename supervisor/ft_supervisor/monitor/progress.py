"""Reads the ranks' steps four times a second: for the event log, for the metrics, and to find stragglers."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ft_supervisor.events.log import EventLog
from ft_supervisor.monitor.straggler_detector import Paces, StragglerDetector
from ft_supervisor.ranks.group import RankGroup
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol.slot import StepTiming, StepTimings

if TYPE_CHECKING:
    from ft_supervisor.node.node import Node


_PERIOD = 0.25


class ProgressMonitor:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._roster: RankGroup | None = None
        self._steps, self._paces, self._stragglers = StepLog(node.log), Paces(), StragglerDetector(node)
        node.loop.after(_PERIOD, self._read)

    def begin(self, group: RankGroup) -> None:
        self._roster, self._steps, self._paces = group, StepLog(self._node.log), Paces()
        self._stragglers.begin()

    def end(self) -> None:
        """Call it once the ranks are gone."""
        if self._roster is not None:
            self._steps.flush(self._roster.all_ranks)
        self._roster = None
        self._stragglers.end()

    def _read(self) -> None:
        node, steps = self._node, self._steps
        node.loop.after(_PERIOD, self._read)
        if self._roster is None:
            return
        steps.read(self._roster.all_ranks, node.rdzv.is_leader)
        paces = self._paces.read(self._roster.trainers)
        self._stragglers.look(paces, steps.last.step if steps.last else None)
        if node.log.send_sample and steps.last:
            at = time.time() - (time.monotonic() - steps.last.at)
            busy = {rank: each.busy for rank, each in paces.items()}
            vitals = {"step": steps.last.step, "at": at, "step_time": steps.step_time, "busy": busy}
            node.log.send_sample({"kind": "vitals", **vitals})


# Logs an attempt's steps, at a rate that does not depend on theirs: the first, the last, and stretches in between.


_SHORTEST, _LONGEST = 0.5, 30.0  # seconds between two events
_SHARE = 1 / 20  # of the attempt's age, between those bounds
_FOLLOWERS_REST = 10  # all nodes see the same steps, so only the chair logs at the full rate
_PAUSE, _LEAST_PAUSE = 5, 0.25  # a step that takes this many usual ones, and seconds, holds something else
_TICK = 1e-6


class StepLog:
    def __init__(self, log: EventLog) -> None:
        self.last: StepTiming | None = None
        self._log = log
        self._source: StepTimings | None = None
        self._counted_by = ""
        self._seen = 0
        self._logged = self._first = StepTiming(0.0, 0, 0.0)
        self._times: list[float] = []  # since the last event
        self._recent = deque[float](maxlen=51)

    @property
    def step_time(self) -> float | None:
        return statistics.median_low(self._recent) if self._recent else None

    def read(self, trainers: Sequence[Rank], is_leader: bool) -> None:
        self._choose(trainers)
        self._take_in()
        rest = min(max((self._logged.at - self._first.at) * _SHARE, _SHORTEST), _LONGEST)
        if time.monotonic() - self._logged.at >= rest * (1 if is_leader else _FOLLOWERS_REST):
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

    def _add(self, laps: list[StepTiming]) -> None:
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

    def _emit(self, lap: StepTiming, **fields: object) -> None:
        ago = round(time.monotonic() - lap.at, 6)
        self._log.emit("steps", step=lap.step, counted_by=self._counted_by, ago=ago, **fields)


def _sources(trainers: Sequence[Rank]) -> tuple[list[StepTimings], bool]:
    """Return the ranks' laps, and whether they are by `Run`'s count, which is preferred."""
    of_runs = [laps for rank in trainers if (laps := rank.run_step_timings())]
    return of_runs or [rank.probe.timings for rank in trainers if rank.probe], bool(of_runs)
