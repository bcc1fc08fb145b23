"""One node's steps in one attempt, in a size that does not grow with them."""

import contextlib
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ft_supervisor.events.log import Event
from ft_supervisor.report.spool import Spool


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


class Series:
    """Once it has `most` stretches, the older ones are joined into some of equal length."""

    def __init__(self, most: int) -> None:
        self.stretches: list[Stretch] = []
        self.logged = 0
        self._most = most

    def append(self, stretch: Stretch) -> None:
        self.stretches.append(stretch)
        self.logged += 1
        if len(self.stretches) >= self._most:
            self._coarsen(self._most // 4)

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
                stretch = _joined(joined.pop(), stretch)
            joined.append(stretch)
        self.stretches[:-count] = joined


def _joined(first: Stretch, second: Stretch) -> Stretch:
    return second._replace(
        steps=first.steps + second.steps,
        seconds=(first.seconds or 0.0) + (second.seconds or 0.0),
        median=first.median if first.steps >= second.steps and first.median else second.median or first.median,
        longest=max(first.longest, second.longest),
        paused=first.paused + second.paused,
    )


# Sorts all nodes' events into launches and attempts.
#
# An attempt's number starts at 0 again in each launch, and a node's `job_started` may be a requeue or a spare that
# joins late. So a node's launch is known only from the first attempt in which it takes part.
#
# Only the latest attempts are held. The others have been handed on, so a log may be of any length.


MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)
_LATEST_NEWS = 4000  # in events: how long after the next attempt's start another node may still tell of an attempt
_MOST_WAITING = 2000  # attempts, behind a launch that still writes
_MOST_LAUNCHERS = 4096  # that are remembered
_STRETCHES, _STRETCHES_OF_THE_REST, _FIRST_NODES = 4096, 32, 4  # all nodes log nearly the same


@dataclass(eq=False)
class Attempt:
    number: int
    started: float
    ranks: dict[int, str] = field(default_factory=dict)  # each one's node
    members: list[str] = field(default_factory=list)  # also those whose logs are not here
    size: int = 0  # the number of ranks. 0 if no log tells
    fault: Event | None = None
    resumed: Event | None = None  # or `began`
    silences: dict[str, float] = field(default_factory=dict)  # after which these nodes were taken for lost
    by_node: dict[tuple[str, bool], Series] = field(default_factory=dict)  # and by whether `Run` has counted them
    stalls: Counter[str] = field(default_factory=Counter)  # by node, since every member logs each
    stragglers: dict[str, Event] = field(default_factory=dict)  # by rank
    former_stragglers: Spool[tuple[Event, float]] = field(default_factory=Spool)  # with when each kept up again
    position: int = 0  # of its start among the events
    most_stretches: int | None = None

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys([*self.members, *self.ranks.values()]))

    def note(self, event: Event) -> None:
        """Take in one of its events. Raise one of MALFORMED if that makes no sense."""
        match event["kind"]:
            case "steps":
                stretch = Stretch(
                    event["time"] - amount(event["ago"]),
                    int(amount(event["step"])),
                    max(int(amount(event["count"])), 1),
                    None if event["seconds"] is None else amount(event["seconds"]),
                    amount(event["median"] or 0),
                    amount(event["longest"] or 0),
                    amount(event["paused"]),
                    str(event["counted_by"]),
                )
                if (key := (event["node"], stretch.counted_by == "run")) not in self.by_node:
                    is_first = len(self.by_node) < _FIRST_NODES
                    self.by_node[key] = Series(
                        (self.most_stretches or _STRETCHES) if is_first else _STRETCHES_OF_THE_REST
                    )
                self.by_node[key].append(stretch)
            # Of a job-wide event, a copy stands in where the original is in a log that is not here.
            case "fault" if self.fault is None or (self.fault.get("is_echo") and not event.get("is_echo")):
                self.fault = event
            case "resumed" | "began":
                self.resumed = self.resumed or event
            case "stall":
                self.stalls[event["node"]] += 1
            case "straggler":
                self.stragglers.setdefault(str(event.get("rank")), event)
            case "straggler_recovered" if named := self.stragglers.pop(str(event.get("rank")), None):
                self.former_stragglers.append((named, event["time"]))
            case "node_lost":
                self.silences |= dict.fromkeys(event["nodes"], amount(event["limit"]))

    def stretches(self) -> list[Stretch]:
        """Those of the node that has logged most, and any later steps that another has seen."""
        of_run = [each for (_, is_runs), each in self.by_node.items() if is_runs]
        if not (series := of_run or list(self.by_node.values())):
            return []
        most = max(series, key=lambda each: each.logged).stretches
        furthest = max((each.stretches[-1] for each in series), key=lambda each: each.step)
        if (steps := furthest.step - most[-1].step) <= 0 or (seconds := furthest.ended - most[-1].ended) <= 0:
            return most
        return [*most, furthest._replace(steps=steps, seconds=seconds, paused=min(furthest.paused, seconds))]


@dataclass(eq=False)
class Launch:
    run: str
    started: float
    attempts: deque[Attempt] = field(default_factory=deque)  # that have not been handed on
    starts: list[Event] = field(default_factory=list)  # each node's `job_started`
    end: Event | None = None  # the `job_ended` that speaks for all its nodes
    last_time: float = -math.inf
    last_attempt: int = 0  # that it has heard of, which a node with no seat does too
    position: int = 0  # of its last event


def attempts_in(events: Iterable[Event]) -> Iterator[tuple[Launch, Attempt | None]]:
    """Yield each attempt but a launch's last, once it is whole, and then None for the launch's end.

    The launch's `attempts` then begin with the one that follows.
    """
    sorter = _Sorter()
    for position, event in enumerate(events, 1):
        with contextlib.suppress(*MALFORMED):
            sorter.take(event, position)
        if position % (_LATEST_NEWS // 4) == 0:
            yield from sorter.hand_on(position - _LATEST_NEWS)
    yield from sorter.finish()


@dataclass(eq=False)
class _Launcher:
    launch: Launch  # one of its own, until it takes part in an attempt
    attempt: int = -1  # the last in which it did
    members: list[str] = field(default_factory=list)
    size: int = 0
    end: Event | None = None
    is_out: bool = False  # the others have gone on without it


class _Sorter:
    def __init__(self) -> None:
        self._launches = deque[Launch]()
        self._writers: dict[tuple[str, str], _Launcher] = {}  # by file and run. One writes to a file at a time
        self._launchers: dict[Launch, list[_Launcher]] = {}
        self._named: dict[Launch, dict[str, _Launcher]] = {}
        self._attempts: dict[tuple[Launch, int], Attempt] = {}
        self._files: set[str] = set()

    def take(self, event: Event, position: int) -> None:
        source, kind = (event.get("file", ""), str(event.get("run"))), event["kind"]
        if kind == "job_started" or source not in self._writers:
            self._add_writer(source, event)
        launcher = self._writers[source]
        if kind == "attempt_started":
            self._start_attempt(launcher, event, position)
        launch = launcher.launch
        launch.last_time, launch.last_attempt, launch.position = event["time"], event["attempt"], position
        if kind == "job_ended":
            launcher.end = event
        elif kind == "membership":
            launcher.members, launcher.size = list(map(str, event["members"])), int(amount(event["ranks"]))
        elif kind in ("joined", "node_left", "node_lost"):
            for name in event["nodes"]:
                if (other := self._named.get(launch, {}).get(name)) and not (kind == "joined" and other.end):
                    other.is_out = kind != "joined"
        if attempt := self._attempts.get((launch, event["attempt"])):
            attempt.note(event)

    def hand_on(self, before: float) -> Iterator[tuple[Launch, Attempt | None]]:
        """Yield what had been followed by something else at that position. The latest launch stays open."""
        while self._launches:
            attempts = (launch := self._launches[0]).attempts
            while len(attempts) > 1 and attempts[1].position < before:
                del self._attempts[launch, attempts[0].number]
                yield launch, attempts.popleft()
            if len(attempts) > 1 or len(self._launches) == 1 or self._launches[1].attempts[0].position >= before:
                return
            if launch.position >= before and len(self._attempts) < _MOST_WAITING:
                return
            yield self._close_oldest(), None

    def finish(self) -> Iterator[tuple[Launch, Attempt | None]]:
        """A launch that has not got to its first attempt counts if it is the latest. Before that, it was a spare."""
        yield from self.hand_on(math.inf)
        waiting = [each for each in self._writers.values() if not each.launch.attempts]
        if self._launches:
            yield (last := self._close_oldest()), None
            waiting = [each for each in waiting if last.end and each.launch.started > last.last_time]
            waiting = [each for each in waiting if (each.end or {}).get("exit_code") != 0]  # it came too late
        for each in sorted(waiting, key=lambda each: each.launch.last_time)[-1:]:
            each.launch.end = each.end
            yield each.launch, None

    def _close_oldest(self) -> Launch:
        last = (launch := self._launches.popleft()).attempts[0].number
        launch.end = _end_of(self._launchers.pop(launch), last)
        del self._named[launch], self._attempts[launch, last]
        return launch

    def _add_writer(self, source: tuple[str, str], event: Event) -> None:
        self._writers.pop(source, None)
        self._writers[source] = _Launcher(Launch(source[1], event["time"], starts=[event]))
        self._files.add(source[0])
        if len(self._writers) > len(self._files) + _MOST_LAUNCHERS // 16:
            del self._writers[next((each for each in self._writers if each[0] == source[0] and each != source), source)]

    def _start_attempt(self, launcher: _Launcher, event: Event, position: int) -> None:
        node, number, first = event["node"], event["attempt"], int(amount(event.get("first_rank", 0)))
        ranks = dict.fromkeys(range(first, first + len(event["pids"])), str(node))
        is_closed = launcher.launch.attempts and launcher.launch not in self._launchers
        if number <= launcher.attempt or is_closed:  # it has outlived its job, and joined the next
            with contextlib.suppress(KeyError, ValueError):
                self._launchers[launcher.launch].remove(launcher)
            launcher.launch = Launch(launcher.launch.run, event["time"], starts=launcher.launch.starts[:1])
        if not launcher.launch.attempts:
            self._place(launcher, number, first)
        launch, launcher.attempt, launcher.is_out = launcher.launch, number, False
        self._named.setdefault(launch, {})[node] = launcher
        if launch.attempts and number < launch.attempts[0].number and launch is self._launches[0]:
            return  # by a clock that is far behind
        if (attempt := self._attempts.get((launch, number))) is None:
            attempt = Attempt(number, event["time"], members=launcher.members, size=launcher.size, position=position)
            self._attempts[launch, number] = attempt
            launch.attempts.append(attempt)
        attempt.ranks |= ranks

    def _place(self, launcher: _Launcher, number: int, first_rank: int) -> None:
        """Add it to the latest launch, if that has room for its first attempt. Otherwise it begins one."""
        own, latest = launcher.launch, self._launches[-1] if self._launches else None
        if latest and self._has_room(latest, launcher, number, first_rank):
            latest.starts += own.starts
            del latest.starts[:-_MOST_LAUNCHERS]
            latest.started = min(latest.started, own.started) if number == 0 else latest.started
            launcher.launch = latest
        else:
            self._launches.append(own)
        (launchers := self._launchers.setdefault(launcher.launch, [])).append(launcher)
        del launchers[:-_MOST_LAUNCHERS]

    def _has_room(self, launch: Launch, launcher: _Launcher, number: int, first_rank: int) -> bool:
        if (twin := self._attempts.get((launch, number))) is None:
            return number > launch.attempts[-1].number
        ended = (each.end and each.end["time"] < launcher.launch.started for each in self._launchers[launch])
        is_alike = (twin.members, twin.size) == (launcher.members, launcher.size)
        return is_alike and first_rank not in twin.ranks and not (number == 0 and any(ended))


def _end_of(launchers: list[_Launcher], last_attempt: int) -> Event | None:
    """A node also writes `job_ended` when it leaves a job that goes on."""
    staying = [each for each in launchers if not each.is_out] or launchers
    ends = [each.end for each in launchers if each.end and each.end.get("closes_job")]
    ends = ends or [each.end for each in staying if each.end and each.end["attempt"] >= last_attempt]
    return max(ends, key=lambda each: each["time"], default=None)


def amount(value: Any) -> float:
    """Raise one of MALFORMED unless it is a count or a duration."""
    if not 0 <= value < 2**53:
        raise ValueError(value)
    return float(value)
