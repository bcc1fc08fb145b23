"""Reads the ranks' steps four times a second: for the event log, for the metrics, and to find stragglers."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Sequence

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.monitor.start_log import StartLog
from ft_supervisor.monitor.straggler_detector import StragglerDetector
from ft_supervisor.node.node import Node
from ft_supervisor.ranks.group import RankGroup
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol.slot import StepTiming, StepTimings

_PERIOD = 0.25
_SHORTEST, _LONGEST = 0.5, 30.0  # seconds between two events
_SHARE = 1 / 20  # of the attempt's age, between those bounds
_FOLLOWERS_FACTOR = 10  # all nodes see the same steps, so only the leader logs at the full rate
_PAUSE, _MIN_PAUSE = 5, 0.25  # a step that takes this many usual ones, and seconds, contains a pause
_TICK = 1e-6


class ProgressMonitor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._group: RankGroup | None = None
        self._steps, self._stragglers = StepLog(node.log), StragglerDetector(node)
        self._start = StartLog(node.log)
        node.loop.after(_PERIOD, self._read)

    def begin(self, group: RankGroup) -> None:
        self._group, self._steps = group, StepLog(self._node.log)
        self._start = StartLog(self._node.log, has_spike_rule=self._node.spec.settings.on_spike is not None)
        self._stragglers.begin()

    def end(self) -> None:
        """Call it once the ranks are gone."""
        if self._group is not None:
            self._steps.flush(self._group.all_ranks)
            self._start.read(self._group.all_ranks, is_last_chance=True)
        self._group = None
        self._stragglers.end()

    def _read(self) -> None:
        node, steps = self._node, self._steps
        node.loop.after(_PERIOD, self._read)
        if self._group is None:
            return
        steps.read(self._group.all_ranks, node.rdzv.is_leader)
        self._start.read(self._group.all_ranks)
        stats = self._stragglers.check(self._group.trainers, steps.last.step if steps.last else None)
        if node.log.send_sample and steps.last:
            at = time.time() - _age(steps.last)
            busy = {rank: each.busy for rank, each in stats.items()}
            node.log.send_sample(schema.StepSample(steps.last.step, at, steps.step_time, busy))


class StepLog:
    """Logs an attempt's steps at a rate that does not depend on theirs: the first, the last, and stretches between."""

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
        self._follow(trainers)
        interval = min(max((self._logged.at - self._first.at) * _SHARE, _SHORTEST), _LONGEST)
        if time.monotonic() - self._logged.at >= interval * (1 if is_leader else _FOLLOWERS_FACTOR):
            self._log_stretch()

    def flush(self, trainers: Sequence[Rank]) -> None:
        self._follow(trainers)
        # A step counts once any rank has finished it, and the one that was followed may be the culprit.
        latest = [timing for each in _sources(trainers)[0] for timing in each.since(max(each.count - 1, 0))[1]]
        if self.last and (ahead := [each for each in latest if each.step == self.last.step + 1]):
            first = min(ahead)
            self._add([first._replace(at=max(first.at, self.last.at + _TICK))])
        self._log_stretch()

    def _follow(self, trainers: Sequence[Rank]) -> None:
        """Read the new steps of the first rank that has made one."""
        sources, is_by_run = _sources(trainers)
        if self._source not in sources and (source := next((each for each in sources if each.count), None)):
            self._read_source()
            self._log_stretch()
            self._source, self._seen, self.last = source, 0, None
            self._counted_by = "run" if is_by_run else "optimizer" if source.is_absolute else "attempt"
        self._read_source()

    def _read_source(self) -> None:
        self._seen, timings = self._source.since(self._seen) if self._source else (0, [])
        if timings:
            self._add(timings)

    def _add(self, timings: list[StepTiming]) -> None:
        if self.last is None:
            self._logged = self._first = self.last = timings.pop(0)
            self._log.emit(schema.Steps(self.last.step, self._counted_by, _age(self.last), 1, None, None, None, 0.0))
        pairs = itertools.pairwise([self.last, *timings])
        times = [(b.at - a.at) / (b.step - a.step) for a, b in pairs if b.step > a.step and b.at > a.at]
        self._times += times
        self._recent += times
        self.last = timings[-1] if timings else self.last

    def _log_stretch(self) -> None:
        if self.last is None or not self._times:
            return
        last, before, times, usual = self.last, self._logged, self._times, self.step_time or 0.0
        seconds, median = last.at - before.at, statistics.median_low(times)
        paused = sum(each - usual for each in times if each > max(_PAUSE * usual, _MIN_PAUSE))
        self._logged, self._times = last, []
        seconds, median, longest, paused = (round(each, 6) for each in (seconds, median, max(times), paused))
        count = last.step - before.step
        self._log.emit(schema.Steps(last.step, self._counted_by, _age(last), count, seconds, median, longest, paused))


def _age(timing: StepTiming) -> float:
    return round(time.monotonic() - timing.at, 6)


def _sources(trainers: Sequence[Rank]) -> tuple[list[StepTimings], bool]:
    """Return the ranks' timings, and whether they are by `Run`'s count, which is preferred."""
    of_runs = [timings for rank in trainers if (timings := rank.run_step_timings())]
    return of_runs or [rank.probe.timings for rank in trainers if rank.probe], bool(of_runs)
