"""Keeps one launcher's totals as its events come, and prints the job's summary before the launcher's last line."""

import contextlib
import copy
import os
import shlex
from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from ft_supervisor.events import console, reader, schema
from ft_supervisor.events.schema import Event
from ft_supervisor.report import phrases
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.history import Attempt, Launch
from ft_supervisor.report.model import Totals, fault_entry, rollback_entry
from ft_supervisor.report.timeline import Timeline

_MAX_STRETCHES = 128
_MAX_LOG_BYTES = 4 << 20  # about 0.1 s of a grace period. Of a longer log, only this node's launch is summed up
_OF_AN_ATTEMPT = (
    schema.Began,
    schema.Resumed,
    schema.Steps,
    schema.Fault,
    schema.NodeLost,
    schema.RestartRequested,
    schema.RolledBack,
)
_OF_A_LAUNCH = (schema.AttemptStarted, schema.Stall, schema.JobEnded, schema.Membership, schema.Joined, schema.NodeLeft)


class RunningTotals:
    """The totals that `build_report` makes of the same events, in memory that grows with neither attempts nor steps.

    Old stretches of steps are joined. So where an attempt resumes from far back, the steps there count as equally long.
    """

    def __init__(self, first: Event) -> None:
        """`first` is the launcher's first event, which `add` is given too."""
        self._launch = Launch(first.run, first.time, last_time=first.time)  # with the latest attempt only
        self._timeline = Timeline(first.time)
        self._final = Totals()  # of what the timeline has forgotten
        self._members: list[str] = []

    def add(self, event: Event) -> None:
        launch = self._launch
        if isinstance(event, _OF_AN_ATTEMPT + _OF_A_LAUNCH):
            launch.last_time, launch.last_attempt = event.time, event.attempt
        if isinstance(event, schema.JobEnded):
            launch.end = event
        elif isinstance(event, schema.Membership):
            self._members = event.members
        elif isinstance(event, schema.AttemptStarted):
            self._begin_attempt(event)
        elif isinstance(event, _OF_AN_ATTEMPT) and launch.attempts and launch.attempts[0].number == event.attempt:
            launch.attempts[0].add(replace(event, ranks=[]) if isinstance(event, schema.Fault) else event)  # no stacks
            self._final.has_steps |= isinstance(event, schema.Steps)

    def totals(self) -> Totals:
        launch, timeline, totals = copy.deepcopy((self._launch, self._timeline, self._final))
        timeline.end_launch(launch)
        _add_costs(totals, timeline, timeline.costs)
        totals.add_spans(timeline.spans)
        totals.wall_time = timeline.end - timeline.start
        return totals

    def _begin_attempt(self, event: Event) -> None:
        timeline, final = self._timeline, self._final
        if self._launch.attempts:
            timeline.add_attempt(self._launch.attempts[0], event.time)
            _add_costs(final, timeline, attempts := timeline.final_attempts())
            final.add_spans(timeline.forget(attempts, _MAX_STRETCHES))
        self._launch.attempts = deque([Attempt(event.attempt, event.time, max_stretches=_MAX_STRETCHES)])
        if len(self._members) > 1:
            final.has_many_nodes = final.has_unread_nodes = True


def _add_costs(totals: Totals, timeline: Timeline, attempts: Iterable[Attempt]) -> None:
    for attempt in attempts:
        if attempt.fault is not None:
            totals.add_fault(fault_entry(attempt, timeline, launch=0, following=None, log_has_steps=True))
        for event in attempt.rollbacks[:1]:
            totals.add_rollback(rollback_entry(event, attempt, timeline.costs[attempt], launch=0))


def handler(folder: str, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Where all nodes write to one console, as under Slurm, only the one that closes the job prints the summary."""
    own: RunningTotals | None = None

    def show(event: Event) -> None:
        nonlocal own
        own = own or RunningTotals(event)
        own.add(event)
        if isinstance(event, schema.JobEnded) and (shows_echoes or event.closes_job):
            data = build_report(_whole_run(folder, event))
            totals = data.totals if data else own.totals()
            lines = phrases.summary(totals)
            if (totals.faults or totals.rollbacks) and folder != os.devnull:
                lines[-1] += f" More: ftctl report {shlex.quote(folder)}"
            for line in lines:
                console.say(line)

    return show


def _whole_run(folder: str, last: Event) -> list[schema.Record]:
    """Return nothing if the logs are long, or this launcher's last event is not in them, as on a full disk."""
    with contextlib.suppress(OSError):
        if sum(each.stat().st_size for each in reader.log_files(folder)) <= _MAX_LOG_BYTES:
            records = reader.read_records(folder)
            return records if any(each["time"] == last.time for each in reversed(records)) else []
    return []
