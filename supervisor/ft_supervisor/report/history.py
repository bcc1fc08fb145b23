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
_NEEDED = ("job_started", "attempt_started", "began", "resumed", "steps", "fault", "node_lost", "stall", "job_ended")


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
    fault: Event | None = None
    resumed: Event | None = None  # or `began`
    stragglers: list[Event] = field(default_factory=list)  # and their ends
    stalls: int = 0
    silence: float = 0.0  # after which a node was taken for lost
    by_node: dict[str, list[Stretch]] = field(default_factory=dict)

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
    end: Event | None = None  # the last `job_ended` since the last attempt began
    last_time: float = -math.inf


def is_needed(event: Event) -> bool:
    """Whoever keeps events in memory for a report leaves out the others, which may come at any rate."""
    return event["kind"] in _NEEDED


def without_evidence(event: Event) -> Event:
    return {key: value for key, value in event.items() if key != "ranks"}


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


class _Sorter:
    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._of_node: dict[
            tuple[str, str], Launch
        ] = {}  # by `_source`. A launch of its own, until it takes part in an attempt
        self._attempts: dict[tuple[Launch, int], Attempt] = {}

    def take(self, event: Event) -> None:
        node, kind = event["node"], event["kind"]
        if kind == "job_started" or _source(event) not in self._of_node:
            self._of_node[_source(event)] = Launch(str(event.get("run")), event["time"], starts=[event])
        if kind == "attempt_started":
            self._start_attempt(event)
        launch = self._of_node[_source(event)]
        launch.last_time = event["time"]
        if kind == "job_ended":
            if not launch.attempts or node in launch.attempts[-1].ranks.values():  # else a node has only left
                launch.end = event
        elif attempt := self._attempts.get((launch, event["attempt"])):
            _note(attempt, event)

    def finish(self) -> list[Launch]:
        """A launch that has not got to its first attempt counts if it is the latest. Before that, it was a spare."""
        last_time = self._launches[-1].last_time if self._launches else -math.inf
        has_ended = not self._launches or self._launches[-1].end is not None
        waiting = [each for each in self._of_node.values() if not each.attempts and each.started > last_time]
        return self._launches + sorted(waiting, key=lambda each: each.last_time)[-1:] * has_ended

    def _start_attempt(self, event: Event) -> None:
        node, number, first = event["node"], event["attempt"], int(amount(event.get("first_rank", 0)))
        ranks = dict.fromkeys(range(first, first + len(event["pids"])), str(node))
        launch = self._of_node[_source(event)]
        if not launch.attempts:
            latest = self._launches[-1] if self._launches else None
            twin = self._attempts.get((latest, number)) if latest else None
            has_room = twin is not None and first not in twin.ranks and latest is not None and latest.end is None
            if latest and (has_room or number > latest.attempts[-1].number):
                latest.starts += launch.starts
                latest.started = min(latest.started, launch.started) if number == 0 else latest.started
                launch = self._of_node[_source(event)] = latest
            else:
                self._launches.append(launch)
        if (attempt := self._attempts.get((launch, number))) is None:
            attempt = self._attempts[launch, number] = Attempt(number, event["time"])
            launch.attempts.append(attempt)
            launch.end = None  # that was a node that left
        attempt.ranks |= ranks


def _source(event: Event) -> tuple[str, str]:
    """One launcher writes to a file at a time."""
    return event.get("file", ""), str(event.get("run"))


def _note(attempt: Attempt, event: Event) -> None:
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
            attempt.by_node.setdefault(event["node"], []).append(stretch)
        # Of a job-wide event, a copy stands in where the original is in a log that is not here.
        case "fault" if attempt.fault is None or (attempt.fault.get("is_echo") and not event.get("is_echo")):
            attempt.fault = event
        case "resumed" | "began":
            attempt.resumed = attempt.resumed or event
        case "straggler" | "straggler_recovered":
            attempt.stragglers.append(event)
        case "node_lost":
            attempt.silence = amount(event["limit"])
        case "stall":
            attempt.stalls += not event.get("is_echo")


def amount(value: Any) -> float:
    """Raise one of MALFORMED unless it is a count or a duration."""
    if not 0 <= value < 2**53:
        raise ValueError(value)
    return float(value)
