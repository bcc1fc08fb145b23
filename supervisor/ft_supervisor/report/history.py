"""Groups all nodes' events into launches and attempts.

An attempt's number starts at 0 again in each launch, and a node's `job_started` may be a requeue or a spare that
joins late. So a node's launch is known only from the first attempt in which it takes part.

Only the latest attempts are held in memory, so a log may be of any length.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ft_supervisor.events import schema
from ft_supervisor.events.schema import Event, JobEnded
from ft_supervisor.report.losses import Curve, points_in
from ft_supervisor.report.spool import Spool

_MAX_LATENESS = 4000  # events after the next attempt's start, in which another node may still log about an attempt
_MAX_OPEN_ATTEMPTS = 2000  # behind an earlier launch that still writes
_MAX_LAUNCHERS = 4096  # that are remembered
_MAX_SKIP_EVENTS = 4096  # in one attempt. Beyond that, only those of rank 0 are kept
# All nodes log nearly the same steps, so only the first few are kept in detail.
_DETAILED_NODES, _MAX_STRETCHES, _MAX_COARSE_STRETCHES = 4, 4096, 32


class Stretch(NamedTuple):
    """Steps in a row. An attempt's first step has no known start, and so no `seconds`."""

    ended: float
    step: int  # the last of them
    steps: int
    seconds: float | None
    median: float
    longest: float
    paused: float
    counted_by: str

    def joined_with(self, later: "Stretch") -> "Stretch":
        return later._replace(
            steps=self.steps + later.steps,
            seconds=(self.seconds or 0.0) + (later.seconds or 0.0),
            median=self.median if self.steps >= later.steps and self.median else later.median or self.median,
            longest=max(self.longest, later.longest),
            paused=self.paused + later.paused,
        )


class StepSeries:
    """One node's steps in one attempt. At `limit` stretches, the older ones are joined into some of equal length."""

    def __init__(self, limit: int) -> None:
        self.stretches: list[Stretch] = []
        self.logged = 0
        self._limit = limit

    def add(self, event: schema.Steps) -> None:
        times = event.seconds, event.median or 0.0, event.longest or 0.0, event.paused
        self.stretches.append(
            Stretch(event.time - event.ago, event.step, max(event.count, 1), *times, event.counted_by)
        )
        self.logged += 1
        if len(self.stretches) >= self._limit:
            self._coarsen(self._limit // 4)

    def _coarsen(self, count: int) -> None:
        first, *older = self.stretches[:-count]
        longest = sum(each.steps for each in older) / count
        joined, ended = [first], first.ended
        for each in older:
            if (stretch := each).seconds is None:  # another count begins, as in a sweep
                gap = max(each.ended - ended, 0.0)
                stretch = each._replace(seconds=gap, paused=gap)
            ended = each.ended
            if len(joined) > 1 and joined[-1].steps + stretch.steps <= longest:
                stretch = joined.pop().joined_with(stretch)
            joined.append(stretch)
        self.stretches[:-count] = joined


@dataclass(eq=False)
class Attempt:
    number: int
    started: float
    ranks: dict[int, str] = field(default_factory=dict)  # each one's node
    members: list[str] = field(default_factory=list)  # also those whose logs are not here
    size: int = 0  # the number of ranks. 0 if no log tells
    fault: schema.Fault | None = None
    restart_requested_at: float | None = None
    rollbacks: list[schema.RolledBack] = field(default_factory=list)  # that have ended it
    rollbacks_before: list[schema.RolledBack] = field(default_factory=list)  # made while no job ran
    losses: Curve = field(default_factory=Curve)
    skips: list[schema.Skipped] = field(default_factory=list)
    resumed: schema.Began | schema.Resumed | None = None
    retuned: list[schema.Retuned] = field(default_factory=list)
    start: schema.StartTimed | None = None  # of the node that the others have waited for
    is_after_setup: bool = True  # on all its nodes
    why_setup_repeated: str | None = None
    silences: dict[str, float] = field(default_factory=dict)  # after which these nodes were taken for lost
    draining: set[str] = field(default_factory=set)
    by_node: dict[tuple[str, bool], StepSeries] = field(default_factory=dict)  # and by whether `Run` has counted them
    stalls: Counter[str] = field(default_factory=Counter)  # by node, since every member logs each
    stragglers: dict[int, schema.Straggler] = field(default_factory=dict)  # by rank
    former_stragglers: Spool[tuple[schema.Straggler, float]] = field(default_factory=Spool)  # with when each recovered
    position: int = 0  # of its start among the events
    max_stretches: int | None = None

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys([*self.members, *self.ranks.values()]))

    def add(self, event: Event) -> None:
        match event:
            case schema.Steps():
                if (key := (event.node, event.counted_by == "run")) not in self.by_node:
                    is_detailed = len(self.by_node) < _DETAILED_NODES
                    limit = (self.max_stretches or _MAX_STRETCHES) if is_detailed else _MAX_COARSE_STRETCHES
                    self.by_node[key] = StepSeries(limit)
                self.by_node[key].add(event)
            # An echo stands in where the original is in a log that is not here.
            case schema.Fault() if self.fault is None or (self.fault.is_echo and not event.is_echo):
                self.fault = event
            # Of a script's several Runs, the one that the fault interrupted has `after_fault`.
            case schema.Resumed() | schema.Began() if not self.resumed or event.after_fault is not None:
                if not self.resumed and not self.by_node:
                    self.rollbacks_before, self.rollbacks = self.rollbacks, []
                self.resumed = event
            case schema.RolledBack() if not self.rollbacks or self.rollbacks[0].node == event.node:  # all nodes log it
                self.rollbacks.append(event)
            case schema.Losses():
                self.losses.extend(points_in(event))
            case schema.Skipped() if len(self.skips) < _MAX_SKIP_EVENTS or event.rank == 0:
                self.skips.append(event)
            case schema.StartTimed() if not self.start or event.time_alone > self.start.time_alone:
                self.start = event
            case schema.Retuned():
                self.retuned.append(event)
            case schema.SetupRepeated() if not self.start:  # else it is about the next attempt
                self.why_setup_repeated = event.reason
            case schema.RestartRequested():
                self.restart_requested_at = self.restart_requested_at or event.time
            case schema.Stall():
                self.stalls[event.node] += 1
            case schema.Straggler():
                self.stragglers.setdefault(event.rank, event)
            case schema.StragglerRecovered() if straggler := self.stragglers.pop(event.rank, None):
                self.former_stragglers.append((straggler, event.time))
            case schema.Draining():
                self.draining.add(event.target)
            case schema.NodeLost():
                self.silences |= dict.fromkeys(event.nodes, event.limit)

    def stretches(self) -> list[Stretch]:
        """Return those of the node that has logged most, and any later steps that another has seen."""
        of_run = [each for (_, is_by_run), each in self.by_node.items() if is_by_run]
        if not (series := of_run or list(self.by_node.values())):
            return []
        most = max(series, key=lambda each: each.logged).stretches
        furthest = max((each.stretches[-1] for each in series), key=lambda each: each.step)
        if (steps := furthest.step - most[-1].step) <= 0 or (seconds := furthest.ended - most[-1].ended) <= 0:
            return most
        return [*most, furthest._replace(steps=steps, seconds=seconds, paused=min(furthest.paused, seconds))]


@dataclass(eq=False)
class Launch:
    """One start of the job on its nodes. A requeue is another launch of the same run."""

    run: str
    started: float
    attempts: deque[Attempt] = field(default_factory=deque)  # those that have not been yielded yet
    starts: list[Event] = field(default_factory=list)  # each node's first event, which is normally `job_started`
    end: JobEnded | None = None  # the one that speaks for all its nodes
    last_time: float = -math.inf
    last_attempt: int = 0  # the last that any of its nodes knows of, even a spare
    position: int = 0  # of its last event


def attempts_in(events: Iterable[Event]) -> Iterator[tuple[Launch, Attempt | None]]:
    """Yield each attempt but a launch's last, once it is complete, and then None for the launch's end.

    The launch's `attempts` then begin with the one that follows.
    """
    grouper = _Grouper()
    for position, event in enumerate(events, 1):
        grouper.add(event, position)
        if position % (_MAX_LATENESS // 4) == 0:
            yield from grouper.pop_complete(position - _MAX_LATENESS)
    yield from grouper.finish()


@dataclass(eq=False)
class _Launcher:
    launch: Launch  # one of its own, until it takes part in an attempt
    attempt: int = -1  # the last in which it did
    members: list[str] = field(default_factory=list)
    size: int = 0
    why_setup_repeated: str | None = None  # the last reason, since each is logged only once
    end: JobEnded | None = None
    is_out: bool = False  # the others have gone on without it


class _Grouper:
    def __init__(self) -> None:
        self._launches = deque[Launch]()
        self._writers: dict[tuple[str, str], _Launcher] = {}  # by file and run. One writes to a file at a time
        self._launchers: dict[Launch, list[_Launcher]] = {}
        self._by_name: dict[Launch, dict[str, _Launcher]] = {}
        self._attempts: dict[tuple[Launch, int], Attempt] = {}
        self._files: set[str] = set()

    def add(self, event: Event, position: int) -> None:
        if (source := (event.file, event.run)) not in self._writers or isinstance(event, schema.JobStarted):
            self._add_writer(source, event)
        launcher = self._writers[source]
        match event:
            case schema.AttemptStarted():
                self._start_attempt(launcher, event, position)
            case JobEnded():
                launcher.end = event
            case schema.SetupRepeated():
                launcher.why_setup_repeated = event.reason
            case schema.Membership():
                launcher.members, launcher.size = event.members, event.ranks
            case schema.Joined() | schema.NodeLeft() | schema.NodeLost():
                for other in filter(None, map(self._by_name.get(launcher.launch, {}).get, event.nodes)):
                    if not (isinstance(event, schema.Joined) and other.end):
                        other.is_out = not isinstance(event, schema.Joined)
            case schema.Drained(hosts_store=False):
                if drained := self._by_name.get(launcher.launch, {}).get(event.target):
                    drained.is_out = True
        launch = launcher.launch
        launch.last_time, launch.last_attempt, launch.position = event.time, event.attempt, position
        if attempt := self._attempts.get((launch, event.attempt)):
            attempt.add(event)

    def pop_complete(self, before: float) -> Iterator[tuple[Launch, Attempt | None]]:
        """Yield the attempts and launches whose successors began before that position. The latest launch stays open."""
        while self._launches:
            attempts = (launch := self._launches[0]).attempts
            while len(attempts) > 1 and attempts[1].position < before:
                del self._attempts[launch, attempts[0].number]
                yield launch, attempts.popleft()
            if len(attempts) > 1 or len(self._launches) == 1 or self._launches[1].attempts[0].position >= before:
                return
            if launch.position >= before and len(self._attempts) < _MAX_OPEN_ATTEMPTS:
                return
            yield self._close_oldest(), None

    def finish(self) -> Iterator[tuple[Launch, Attempt | None]]:
        """A launcher with no attempt counts as a launch only if it started after all others. Else it was a spare."""
        yield from self.pop_complete(math.inf)
        waiting = [each for each in self._writers.values() if not each.launch.attempts]
        if self._launches:
            yield (last := self._close_oldest()), None
            waiting = [each for each in waiting if last.end and each.launch.started > last.last_time]
            waiting = [each for each in waiting if not (each.end and each.end.exit_code == 0)]  # the job had finished
        for each in sorted(waiting, key=lambda each: each.launch.last_time)[-1:]:
            each.launch.end = each.end
            yield each.launch, None

    def _close_oldest(self) -> Launch:
        last = (launch := self._launches.popleft()).attempts[0].number
        launch.end = _end_of(self._launchers.pop(launch), last)
        del self._by_name[launch], self._attempts[launch, last]
        return launch

    def _add_writer(self, source: tuple[str, str], event: Event) -> None:
        self._writers.pop(source, None)
        self._writers[source] = _Launcher(Launch(event.run, event.time, starts=[event]))
        self._files.add(event.file)
        if len(self._writers) > len(self._files) + _MAX_LAUNCHERS // 16:
            del self._writers[next((each for each in self._writers if each[0] == source[0] and each != source), source)]

    def _start_attempt(self, launcher: _Launcher, event: schema.AttemptStarted, position: int) -> None:
        number, first = event.attempt, event.first_rank
        is_closed = launcher.launch.attempts and launcher.launch not in self._launchers
        if number <= launcher.attempt or is_closed:  # it has outlived its job, and joined the next
            if launcher in self._launchers.get(launcher.launch, ()):
                self._launchers[launcher.launch].remove(launcher)
            launcher.launch = Launch(launcher.launch.run, event.time, starts=launcher.launch.starts[:1])
        if not launcher.launch.attempts:
            self._place(launcher, number, first)
        launch, launcher.attempt, launcher.is_out = launcher.launch, number, False
        self._by_name.setdefault(launch, {})[event.node] = launcher
        if launch.attempts and number < launch.attempts[0].number and launch is self._launches[0]:
            return  # that attempt has been yielded already: this node's clock is far behind
        if (attempt := self._attempts.get((launch, number))) is None:
            attempt = Attempt(number, event.time, members=launcher.members, size=launcher.size, position=position)
            self._attempts[launch, number] = attempt
            launch.attempts.append(attempt)
        attempt.ranks |= dict.fromkeys(range(first, first + len(event.pids)), event.node)
        attempt.is_after_setup &= event.is_after_setup
        attempt.why_setup_repeated = attempt.why_setup_repeated or launcher.why_setup_repeated

    def _place(self, launcher: _Launcher, number: int, first_rank: int) -> None:
        """Add it to the latest launch, if that has room for its first attempt. Otherwise it begins one."""
        own, latest = launcher.launch, self._launches[-1] if self._launches else None
        if latest and self._has_room(latest, launcher, number, first_rank):
            latest.starts += own.starts
            del latest.starts[:-_MAX_LAUNCHERS]
            latest.started = min(latest.started, own.started) if number == 0 else latest.started
            launcher.launch = latest
        else:
            self._launches.append(own)
        (launchers := self._launchers.setdefault(launcher.launch, [])).append(launcher)
        del launchers[:-_MAX_LAUNCHERS]

    def _has_room(self, launch: Launch, launcher: _Launcher, number: int, first_rank: int) -> bool:
        if (known := self._attempts.get((launch, number))) is None:
            return number > launch.attempts[-1].number
        ended = (each.end and each.end.time < launcher.launch.started for each in self._launchers[launch])
        is_alike = (known.members, known.size) == (launcher.members, launcher.size)
        return is_alike and first_rank not in known.ranks and not (number == 0 and any(ended))


def _end_of(launchers: list[_Launcher], last_attempt: int) -> JobEnded | None:
    """A node also writes `job_ended` when it leaves a job that goes on."""
    staying = [each for each in launchers if not each.is_out] or launchers
    ends = [each.end for each in launchers if each.end and each.end.closes_job]
    ends = ends or [each.end for each in staying if each.end and each.end.attempt >= last_attempt]
    return max(ends, key=lambda each: each.time, default=None)
