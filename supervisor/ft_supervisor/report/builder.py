"""What the page's charts are drawn from. Their scale is known only at the end of the log."""

import contextlib
import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ft_supervisor.events.log import Event
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.report import model
from ft_supervisor.report.history import MALFORMED, Attempt, Launch, Stretch, attempts_in
from ft_supervisor.report.model import ChangeEntry, FaultEntry, Report, StragglerEntry, Totals, WarningEntry
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.timeline import USES, Span, Timeline, Use

MOST_ROWS = 32


class Bar(NamedTuple):
    start: float
    end: float
    use: Use
    ranks: int | None  # None for as many as any attempt has


class Start(NamedTuple):
    time: float
    launch: int
    attempt: int
    nodes: str


class Picture:
    def __init__(self) -> None:
        self.bars, self.starts = Spool[Bar](), Spool[Start]()
        self.stretches = Spool[tuple[Stretch, bool]]()  # with whether it continues the one before
        self.ranks = 1  # the most of any attempt
        self.nodes_of: dict[int, set[str]] = {}  # for the ranks that may have a row of their own

    def add_attempt(self, launch: int, attempt: Attempt, stretches: Sequence[Stretch]) -> None:
        self.ranks = max(self.ranks, _size(attempt))
        self.starts.append(Start(attempt.started, launch, attempt.number, ", ".join(attempt.nodes[:16])))
        self.stretches.extend(
            (each, bool(last.seconds)) for last, each in itertools.pairwise(stretches) if each.seconds
        )
        for rank, node in attempt.ranks.items():
            if rank < MOST_ROWS:
                self.nodes_of.setdefault(rank, set()).add(node)

    def add_spans(self, spans: Iterable[Span]) -> None:
        for (use, attempt), alike in itertools.groupby(spans, lambda each: (each.use, each.attempt)):
            neighbours = list(alike)
            self.bars.append(Bar(neighbours[0].start, neighbours[-1].end, use, attempt and _size(attempt)))


def _size(attempt: Attempt) -> int:
    return max(max(attempt.ranks, default=-1) + 1, attempt.size)


# Makes a run's report in one pass over its events, in memory that does not grow with their number.


_MOST_SPANS = 1024
_MOST_STEP_TIMES = 4096  # after which they are rounded
_WITH_FREE_TEXT = {"fault", "warning", "resumed", "job_ended"}


@dataclass(frozen=True)
class ReportData:
    report: Report
    totals: Totals
    last_launch: Launch
    picture: Picture


def build_report(events: Iterable[Event]) -> ReportData | None:
    """`events` are in the order of their times. None if there are none.

    It is of the newest run. Another id, or another job of the id, after a launch that has finished begins another run.
    """
    warned, books = Spool[WarningEntry](), None
    for launch, attempt in attempts_in(_noting(_redacted(events), warned)):
        if books is None or (
            _job_of(books.launch) != _job_of(launch) and (books.launch.end or {}).get("exit_code") == 0
        ):
            books = _Books(launch)
        books.take(launch, attempt)
    return books.close(warned) if books else None


def _job_of(launch: Launch) -> object:
    return next((each["job"] for each in launch.starts if "job" in each), launch.run)


def _redacted(events: Iterable[Event]) -> Iterator[Event]:
    """Earlier releases logged the command, and exceptions as they were. Their environment may have been this one."""
    redactor, command = Redactor(environment=os.environ), None
    for event in events:
        if event["kind"] == "job_started" and event.get("command") != command:
            with contextlib.suppress(*MALFORMED):
                redactor.add(command := event["command"], public=[str(event.get("run"))])
        if event["kind"] not in _WITH_FREE_TEXT:
            yield event
            continue
        with contextlib.suppress(RecursionError):
            yield redactor.event(_with_one_stack(event))


def _with_one_stack(event: Event) -> Event:
    """All ranks' stacks are most of a log, and a report shows only the culprit's."""
    with contextlib.suppress(*MALFORMED):
        culprit, is_hang = event["rank"], event.get("cause") == "hang"
        needed = (each for each in event["ranks"] if is_hang or each["rank"] == culprit)
        return event | {"ranks": [each if each["rank"] == culprit else each | {"threads": []} for each in needed]}
    return event


def _noting(events: Iterable[Event], warned: Spool[WarningEntry]) -> Iterator[Event]:
    for event in events:
        if event["kind"] in model.KINDS and (warning := model.warning_in(event)):
            warned.append(warning)
        yield event


class _Books:
    """One run's. An attempt is entered once the next has said where it resumed."""

    def __init__(self, first: Launch) -> None:
        self.launch = first
        self._timeline, self._picture = Timeline(first.started), Picture()
        self._seconds, self._has_steps = dict.fromkeys(USES, 0.0), False
        self._open: list[tuple[int, Attempt]] = []  # with their launches' numbers
        self._faults, self._changes = Spool[FaultEntry](), Spool[ChangeEntry]()
        self._stragglers = Spool[StragglerEntry]()
        self._nodes, self._read_nodes = set[str](), set[str]()
        self._step_times = Counter[float]()
        self._step: int | None = None
        self._launches, self._attempts, self._stalls = 1, 0, 0

    def take(self, launch: Launch, attempt: Attempt | None) -> None:
        timeline = self._timeline
        if launch is not self.launch:
            self.launch, self._launches = launch, self._launches + 1
            timeline.begin_launch(launch)
        if attempt is None:
            timeline.end_launch(launch)
        else:
            timeline.add_attempt(attempt, launch.attempts[0].started)
        if attempt := attempt or next(iter(launch.attempts), None):
            self._count(attempt)
        if timeline.size > 2 * _MOST_SPANS:
            self._picture.add_spans(timeline.fresh_spans)
            # The last attempt that made steps pays for any later resume, unless very many have failed since.
            settled = set(timeline.settled_attempts())
            first_open = next((at for at, (_, each) in enumerate(self._open) if each not in settled), len(self._open))
            self._enter(first_open if len(self._open) - first_open < _MOST_SPANS else len(self._open) - 1)
            self._add_up(timeline.forget([*settled - {each for _, each in self._open}], _MOST_SPANS))

    def close(self, warned: Iterable[WarningEntry]) -> ReportData:
        timeline, end = self._timeline, self.launch.end or {}
        self._picture.add_spans(timeline.fresh_spans)
        self._enter(len(self._open))
        self._add_up(timeline.spans)
        wall_time = timeline.end - timeline.start
        listed, earlier = model.grouped(warned, timeline.start)
        report = Report(
            run=self.launch.run,
            exit_code=model.whole(end.get("exit_code")),
            summary=str(end["summary"]) if "summary" in end else None,
            started=timeline.start,
            wall_time=wall_time,
            goodput=self._seconds["kept"] / wall_time if self._has_steps and wall_time else None,
            seconds=self._seconds,
            step=self._step,
            step_time=_weighted_median(self._step_times),
            launches=self._launches,
            attempts=self._attempts,
            nodes=sorted(self._nodes),
            unread_nodes=sorted(self._nodes - self._read_nodes),
            stalls=self._stalls,
            faults=self._faults,
            stragglers=self._stragglers,
            changes=self._changes,
            warnings=listed,
            earlier_warnings=earlier,
        )
        return ReportData(report, Totals.of(report), self.launch, self._picture)

    def _count(self, attempt: Attempt) -> None:
        stretches = self._timeline.stretches[attempt]
        self._open.append((self._launches - 1, attempt))
        self._picture.add_attempt(self._launches, attempt, stretches)
        self._stragglers.extend(model.straggler_entries(attempt, self._timeline, self._launches - 1))
        attempt.by_node, attempt.former_stragglers = {}, Spool()
        self._attempts += 1
        self._stalls += max(attempt.stalls.values(), default=0)
        self._nodes.update(attempt.nodes)
        self._read_nodes.update(attempt.ranks.values())
        if stretches:
            self._has_steps = True
            self._step = stretches[-1].step if stretches[-1].counted_by != "attempt" else None
        for each in stretches:
            if each.seconds:
                is_exact = len(self._step_times) < _MOST_STEP_TIMES
                self._step_times[each.median if is_exact else float(f"{each.median:.3g}")] += each.steps

    def _enter(self, count: int) -> None:
        for index, (launch, attempt) in enumerate(self._open[:count]):
            next_launch, following = self._open[index + 1] if index + 1 < len(self._open) else (None, None)
            if attempt.fault is not None:
                resumed = (following and following.resumed) or {}
                self._faults.append(model.fault_entry(attempt, self._timeline, launch, resumed, self._has_steps))
            if following and next_launch == launch:
                self._changes.extend(filter(None, [model.change_entry(attempt, following, self._timeline, launch)]))
        del self._open[:count]

    def _add_up(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._seconds[span.use] += span.seconds


def _weighted_median(weights: Counter[float]) -> float | None:
    rest = math.ceil(sum(weights.values()) / 2)
    for value, weight in sorted(weights.items()):
        if (rest := rest - weight) <= 0:
            return value
    return None
