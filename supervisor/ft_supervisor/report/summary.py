"""Keeps one launcher's totals as its events come, in memory that grows neither with attempts nor with steps.

They are those that `accounts` makes of the same events, but that old stretches of steps are joined. So where an
attempt resumes from far back, the steps around that one count as equally long.
"""

import contextlib
import copy
import os
import shlex
from collections import deque
from collections.abc import Callable, Iterable

from ft_supervisor.events import console, reader
from ft_supervisor.events.log import Event
from ft_supervisor.report import phrases
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.history import MALFORMED, Attempt, Launch
from ft_supervisor.report.model import Totals, fault_entry
from ft_supervisor.report.timeline import Span, Timeline

_MOST_STRETCHES = 128
_OF_AN_ATTEMPT = ("began", "resumed", "steps", "fault", "node_lost")
_OF_A_LAUNCH = ("job_started", "attempt_started", "stall", "job_ended", "membership", "joined", "node_left")


class RunningTotals:
    def __init__(self, first: Event) -> None:
        """`first` is the launcher's first event, which `take` is given too."""
        self._launch = Launch(first["run"], first["time"], last_time=first["time"])  # with the latest attempt only
        self._timeline = Timeline(first["time"])
        self._settled = Totals()
        self._members: list[str] = []

    def add(self, event: Event) -> None:
        if event["kind"] in _OF_AN_ATTEMPT or event["kind"] in _OF_A_LAUNCH:
            with contextlib.suppress(*MALFORMED):
                self._take(event)

    def totals(self) -> Totals:
        launch, timeline, totals = copy.deepcopy((self._launch, self._timeline, self._settled))
        timeline.end_launch(launch)
        _add_faults(totals, timeline, timeline.costs)
        _add_spans(totals, timeline.spans)
        totals.wall_time = timeline.end - timeline.start
        return totals

    def _take(self, event: Event) -> None:
        launch, kind = self._launch, event["kind"]
        launch.last_time, launch.last_attempt = event["time"], event["attempt"]
        if kind == "job_ended":
            launch.end = event
        elif kind == "membership":
            self._members = event["members"]
        elif kind == "attempt_started":
            self._begin_attempt(event)
        elif kind in _OF_AN_ATTEMPT and launch.attempts and (attempt := launch.attempts[0]).number == event["attempt"]:
            attempt.note({key: value for key, value in event.items() if key != "ranks"})  # all ranks' stacks
            self._settled.has_steps |= kind == "steps"

    def _begin_attempt(self, event: Event) -> None:
        timeline, settled = self._timeline, self._settled
        if self._launch.attempts:
            timeline.add_attempt(self._launch.attempts[0], event["time"])
            _add_faults(settled, timeline, done := timeline.settled_attempts())
            _add_spans(settled, timeline.forget(done, _MOST_STRETCHES))
        self._launch.attempts = deque([Attempt(event["attempt"], event["time"], most_stretches=_MOST_STRETCHES)])
        if len(self._members) > 1:
            settled.has_many_nodes = settled.has_unread_nodes = True


def _add_faults(totals: Totals, timeline: Timeline, attempts: Iterable[Attempt]) -> None:
    for attempt in attempts:
        if attempt.fault is not None:
            totals.add_fault(fault_entry(attempt, timeline, launch=0, resumed={}, has_steps=True))


def _add_spans(totals: Totals, spans: Iterable[Span]) -> None:
    for span in spans:
        totals.seconds[span.use] += span.seconds


# The view of the event log that prints the report's summary, just before the launcher's last line.


_MOST_BYTES = 4 << 20  # about 0.1 s of a grace period. Of a longer log, only this node's launch is summed up


def handler(folder: str, shows_echoes: bool = True) -> Callable[[Event], None]:
    """Where all nodes write to one console, as under Slurm, only the one that closes the job sums it up."""
    own: RunningTotals | None = None

    def show(event: Event) -> None:
        nonlocal own
        own = own or RunningTotals(event)
        own.add(event)
        if event["kind"] == "job_ended" and (shows_echoes or event["closes_job"]):
            accounts = build_report(_whole_run(folder, event))
            totals = accounts.totals if accounts else own.totals()
            lines = phrases.summary(totals)
            if totals.faults and folder != os.devnull:
                lines[-1] += f" More: ftctl report {shlex.quote(folder)}"
            for line in lines:
                console.say(line)

    return show


def _whole_run(folder: str, last: Event) -> list[Event]:
    """Return nothing if the logs are long, or this launcher's last event is not in them, as on a full disk."""
    with contextlib.suppress(OSError):
        if sum(each.stat().st_size for each in reader.log_files(folder)) <= _MOST_BYTES:
            events = reader.read_events(folder)
            return events if any(each["time"] == last["time"] for each in reversed(events)) else []
    return []
