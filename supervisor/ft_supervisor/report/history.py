"""Sorts all nodes' events into launches and attempts.

An attempt's number starts at 0 again in each launch, and a node's `job_started` may be a requeue or a spare that
joins late. So a node's launch is known only from the first attempt in which it takes part.
"""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ft_supervisor.events.log import Event

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError)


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
    by_node: dict[str, list[Stretch]] = field(default_factory=dict)
    warnings: dict[str, list[Event]] = field(default_factory=dict)  # of stalls and stragglers, by node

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
                self.by_node.setdefault(event["node"], []).append(stretch)
            # Of a job-wide event, a copy stands in where the original is in a log that is not here.
            case "fault" if self.fault is None or (self.fault.get("is_echo") and not event.get("is_echo")):
                self.fault = event
            case "resumed" | "began":
                self.resumed = self.resumed or event
            case "straggler" | "straggler_recovered" | "stall":
                self.warnings.setdefault(event["node"], []).append(event)
            case "node_lost":
                self.silences |= dict.fromkeys(event["nodes"], amount(event["limit"]))

    def warned(self, *kinds: str) -> list[Event]:
        """Every member logs each warning, so take them from the one that has logged most."""
        found = ([each for each in some if each["kind"] in kinds] for some in self.warnings.values())
        return max(found, key=len, default=[])

    def stretches(self) -> list[Stretch]:
        """Those of the node that has logged most, and any later steps that another has seen."""
        series = list(self.by_node.values())
        of_run = [mine for each in series if (mine := [one for one in each if one.counted_by == "run"])]
        if not (series := of_run or series):
            return []
        most, furthest = max(series, key=len), max((each[-1] for each in series), key=lambda each: each.step)
        if (steps := furthest.step - most[-1].step) <= 0 or (seconds := furthest.ended - most[-1].ended) <= 0:
            return most
        return [*most, furthest._replace(steps=steps, seconds=seconds, paused=min(furthest.paused, seconds))]


@dataclass(eq=False)
class Launch:
    run: str
    started: float
    attempts: list[Attempt] = field(default_factory=list)
    starts: list[Event] = field(default_factory=list)  # each node's `job_started`
    end: Event | None = None  # the `job_ended` that speaks for all its nodes
    last_time: float = -math.inf
    last_attempt: int = 0  # that it has heard of, which a node with no seat does too


def launches_of(events: Iterable[Event]) -> list[Launch]:
    """Return the launches of the newest run. Another id after a launch that has finished begins another run."""
    sorter = _Sorter()
    for event in events:
        with contextlib.suppress(*MALFORMED):
            sorter.take(event)
    launches = sorter.finish()
    for index in range(len(launches) - 1, 0, -1):
        before = launches[index - 1]
        if before.end and before.end.get("exit_code") == 0 and before.run != launches[index].run:
            return launches[index:]
    return launches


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
        self._launches: list[Launch] = []
        self._writers: dict[tuple[str, str], _Launcher] = {}  # by file and run. One writes to a file at a time
        self._launchers: dict[Launch, list[_Launcher]] = {}
        self._named: dict[tuple[Launch, str], _Launcher] = {}
        self._attempts: dict[tuple[Launch, int], Attempt] = {}

    def take(self, event: Event) -> None:
        source, kind = (event.get("file", ""), str(event.get("run"))), event["kind"]
        if kind == "job_started" or source not in self._writers:
            self._writers[source] = _Launcher(Launch(source[1], event["time"], starts=[event]))
        launcher = self._writers[source]
        if kind == "attempt_started":
            self._start_attempt(launcher, event)
        launch = launcher.launch
        launch.last_time, launch.last_attempt = event["time"], event["attempt"]
        if kind == "job_ended":
            launcher.end = event
        elif kind == "membership":
            launcher.members, launcher.size = list(map(str, event["members"])), int(amount(event["ranks"]))
        elif kind in ("joined", "node_left", "node_lost"):
            for name in event["nodes"]:
                if (other := self._named.get((launch, name))) and not (kind == "joined" and other.end):
                    other.is_out = kind != "joined"
        if attempt := self._attempts.get((launch, event["attempt"])):
            attempt.note(event)

    def finish(self) -> list[Launch]:
        """A launch that has not got to its first attempt counts if it is the latest. Before that, it was a spare."""
        for launch in self._launches:
            launch.end = _end_of(self._launchers[launch], launch.attempts[-1].number)
        last = self._launches[-1] if self._launches else None
        waiting = [each for each in self._writers.values() if not each.launch.attempts]
        if last:
            waiting = [each for each in waiting if last.end and each.launch.started > last.last_time]
        for each in waiting:
            each.launch.end = each.end
        return self._launches + sorted((each.launch for each in waiting), key=lambda each: each.last_time)[-1:]

    def _start_attempt(self, launcher: _Launcher, event: Event) -> None:
        node, number, first = event["node"], event["attempt"], int(amount(event.get("first_rank", 0)))
        ranks = dict.fromkeys(range(first, first + len(event["pids"])), str(node))
        if number <= launcher.attempt:  # it has outlived its job, and joined the next
            self._launchers[launcher.launch].remove(launcher)
            launcher.launch = Launch(launcher.launch.run, event["time"], starts=launcher.launch.starts[:1])
        if not launcher.launch.attempts:
            self._place(launcher, number, first)
        launch, launcher.attempt, launcher.is_out = launcher.launch, number, False
        self._named[launch, node] = launcher
        if (attempt := self._attempts.get((launch, number))) is None:
            attempt = Attempt(number, event["time"], members=launcher.members, size=launcher.size)
            self._attempts[launch, number] = attempt
            launch.attempts.append(attempt)
        attempt.ranks |= ranks

    def _place(self, launcher: _Launcher, number: int, first_rank: int) -> None:
        """Add it to the latest launch, if that has room for its first attempt. Otherwise it begins one."""
        own, latest = launcher.launch, self._launches[-1] if self._launches else None
        if latest and self._has_room(latest, launcher, number, first_rank):
            latest.starts += own.starts
            latest.started = min(latest.started, own.started) if number == 0 else latest.started
            launcher.launch = latest
        else:
            self._launches.append(own)
        self._launchers.setdefault(launcher.launch, []).append(launcher)

    def _has_room(self, launch: Launch, launcher: _Launcher, number: int, first_rank: int) -> bool:
        if (twin := self._attempts.get((launch, number))) is None:
            return number > launch.attempts[-1].number
        has_ended = any(each.end and each.end["time"] < launcher.launch.started for each in self._launchers[launch])
        is_alike = (twin.members, twin.size) == (launcher.members, launcher.size)
        return is_alike and first_rank not in twin.ranks and not (has_ended and number == 0)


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
