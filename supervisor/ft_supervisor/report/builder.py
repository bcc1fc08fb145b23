"""Builds a run's report and its charts' data in one pass over the log, in memory that does not grow with it."""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ft_supervisor.events import schema
from ft_supervisor.events.reader import upgrade
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.report import model
from ft_supervisor.report.history import Attempt, Launch, Stretch, attempts_in
from ft_supervisor.report.losses import Curve, Point
from ft_supervisor.report.model import ChangeEntry, FaultEntry, Report, StragglerEntry, Totals, WarningEntry
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.starts import StartEntry, start_entry
from ft_supervisor.report.timeline import Cost, Span, Timeline, Use

MAX_CHART_ROWS = 32
_MAX_SPANS, _MAX_SKIPS = 1024, 1000
_MAX_STEP_TIMES = 4096  # distinct ones, after which they are rounded

_WentBack = tuple[schema.RolledBack, list[Point]]  # with the losses that it has abandoned


class Bar(NamedTuple):
    start: float
    end: float
    use: Use
    ranks: int | None  # None for as many as any attempt has


class AttemptStart(NamedTuple):
    time: float
    launch: int
    attempt: int
    nodes: str


class ChartData:
    """What the page's charts are drawn from. Their scale is known only at the end of the log."""

    def __init__(self) -> None:
        self.bars, self.starts = Spool[Bar](), Spool[AttemptStart]()
        self.stretches = Spool[tuple[Stretch, bool]]()  # with whether it continues the one before
        self.ranks = 1  # the most of any attempt
        self.nodes_of: dict[int, set[str]] = {}  # for the ranks that may have a row of their own

    def add_attempt(self, launch: int, attempt: Attempt, stretches: Sequence[Stretch]) -> None:
        self.ranks = max(self.ranks, _world_size(attempt))
        self.starts.append(AttemptStart(attempt.started, launch, attempt.number, ", ".join(attempt.nodes[:16])))
        pairs = itertools.pairwise(stretches)
        self.stretches.extend((each, bool(last.seconds)) for last, each in pairs if each.seconds)
        for rank, node in attempt.ranks.items():
            if rank < MAX_CHART_ROWS:
                self.nodes_of.setdefault(rank, set()).add(node)

    def add_spans(self, spans: Iterable[Span]) -> None:
        for (use, attempt), alike in itertools.groupby(spans, lambda each: (each.use, each.attempt)):
            neighbours = list(alike)
            self.bars.append(Bar(neighbours[0].start, neighbours[-1].end, use, attempt and _world_size(attempt)))


@dataclass(frozen=True)
class ReportData:
    report: Report
    totals: Totals
    last_launch: Launch
    charts: ChartData


def build_report(records: Iterable[schema.Record]) -> ReportData | None:
    """Return the report of the newest run, or None for an empty log. `records` are in the order of their times.

    After a launch that has finished, one with another id, or another job of the same id, begins another run.
    """
    warnings, builder = Spool[WarningEntry](), None

    def events() -> Iterator[schema.Event]:
        for event in _redacted(map(upgrade, records)):
            if warning := model.warning_entry(event):
                warnings.append(warning)
            yield event

    for launch, attempt in attempts_in(events()):
        if builder is None or (_job_of(builder.launch) != _job_of(launch) and _exit_code(builder.launch) == 0):
            builder = _Builder(launch)
        builder.add(launch, attempt)
    return builder.finish(warnings) if builder else None


def _job_of(launch: Launch) -> str:
    return next((each.job for each in launch.starts if isinstance(each, schema.JobStarted)), launch.run)


def _exit_code(launch: Launch) -> int | None:
    return launch.end.exit_code if launch.end else None


def _redacted(events: Iterable[schema.Event]) -> Iterator[schema.Event]:
    """Earlier releases logged the command, and did not redact exceptions. Their environment may have been this one."""
    redactor, command = Redactor(environment=os.environ), list[str]()
    for event in events:
        if isinstance(event, schema.JobStarted) and event.command not in ([], command):
            redactor.add(command := event.command, public=[event.run])
        if isinstance(event, schema.Fault):  # all ranks' stacks are most of a log, and a report shows the culprit's
            event.ranks = [each for each in event.ranks if event.cause == "hang" or each.rank == event.rank]
            for each in event.ranks:
                each.threads = each.threads if each.rank == event.rank else []
        has_free_text = isinstance(
            event,
            schema.Fault | schema.Warning | schema.SaveFailed | schema.Resumed | schema.RolledBack | schema.JobEnded,
        )
        yield upgrade(redactor.record(schema.to_record(event))) if has_free_text else event


class _Builder:
    """Builds one run's report. An attempt is pending until the next has said where it resumed, which sets its cost."""

    def __init__(self, first: Launch) -> None:
        self.launch = first
        self._timeline, self._charts, self._totals = Timeline(first.started), ChartData(), Totals()
        self._pending: list[tuple[int, Attempt]] = []  # with their launches' numbers
        self._faults, self._changes = Spool[FaultEntry](), Spool[ChangeEntry]()
        self._stragglers, self._starts = Spool[StragglerEntry](), Spool[StartEntry]()
        self._requests = Spool[model.RequestEntry]()
        self._retunings: list[model.RetuningEntry] = []
        self._rollbacks, self._curve = Spool[model.RollbackEntry](), Curve()
        self._went_back: dict[Attempt, list[_WentBack]] = {}  # for the pending attempts
        self._skips: dict[tuple[int, int, int], model.SkipEntry] = {}  # by step, epoch and batch
        self._nodes, self._read_nodes = set[str](), set[str]()
        self._step_times = Counter[float]()
        self._step: int | None = None
        self._launches, self._attempts, self._stalls = 1, 0, 0

    def add(self, launch: Launch, attempt: Attempt | None) -> None:
        timeline, pending = self._timeline, self._pending
        if launch is not self.launch:
            self.launch, self._launches = launch, self._launches + 1
            timeline.begin_launch(launch)
        if attempt is None:
            timeline.end_launch(launch)
        else:
            timeline.add_attempt(attempt, launch.attempts[0].started)
        if attempt := attempt or next(iter(launch.attempts), None):
            self._count(attempt)
        if len(timeline.spans) > 2 * _MAX_SPANS:
            self._charts.add_spans(timeline.new_spans())
            # The last attempt that made steps is charged for any later resume, unless very many have failed since.
            final = set(timeline.final_attempts())
            ready = next((index for index, (_, each) in enumerate(pending) if each not in final), len(pending))
            self._make_entries(ready if len(pending) - ready < _MAX_SPANS else len(pending) - 1)
            self._totals.add_spans(timeline.forget([*final - {each for _, each in pending}], _MAX_SPANS))

    def finish(self, warnings: Iterable[WarningEntry]) -> ReportData:
        timeline, totals, end = self._timeline, self._totals, self.launch.end
        self._charts.add_spans(timeline.new_spans())
        self._make_entries(len(self._pending))
        unread_nodes = sorted(self._nodes - self._read_nodes)
        totals.add_spans(timeline.spans)
        totals.wall_time = timeline.end - timeline.start
        totals.has_many_nodes, totals.has_unread_nodes = len(self._nodes) > 1, bool(unread_nodes)
        listed, earlier = model.group_warnings(each for each in warnings if each.time >= timeline.start)
        report = Report(
            run=self.launch.run,
            exit_code=_exit_code(self.launch),
            summary=end.summary if end else None,
            started=timeline.start,
            wall_time=totals.wall_time,
            goodput=totals.goodput,
            seconds=totals.seconds,
            step=self._step,
            step_time=_weighted_median(self._step_times),
            launches=self._launches,
            attempts=self._attempts,
            nodes=sorted(self._nodes),
            unread_nodes=unread_nodes,
            stalls=self._stalls,
            faults=self._faults,
            stragglers=self._stragglers,
            changes=self._changes,
            requested_restarts=self._requests,
            retunings=self._retunings,
            rollbacks=self._rollbacks,
            skips=list(self._skips.values()),
            losses=self._curve.points,
            starts=self._starts,
            warnings=listed,
            earlier_warnings=earlier,
        )
        return ReportData(report, totals, self.launch, self._charts)

    def _count(self, attempt: Attempt) -> None:
        stretches = self._timeline.stretches[attempt]
        self._starts.extend(filter(None, [start_entry(attempt, self._launches - 1, self._restart_began(attempt))]))
        self._follow_training(attempt)
        self._pending.append((self._launches - 1, attempt))
        self._charts.add_attempt(self._launches, attempt, stretches)
        self._stragglers.extend(model.straggler_entries(attempt, self._timeline, self._launches - 1))
        attempt.by_node, attempt.former_stragglers = {}, Spool()  # frees their memory
        for new in attempt.retuned:  # a restart from the same state makes the change again
            if not any((new.step, new.text) == (last.step, last.text) for last in self._retunings[-1:]):
                self._retunings.append(model.RetuningEntry(new.time, new.step, new.text))
        self._attempts += 1
        self._stalls += max(attempt.stalls.values(), default=0)
        self._nodes.update(attempt.nodes)
        self._read_nodes.update(attempt.ranks.values())
        if stretches:
            self._totals.has_steps = True
            self._step = stretches[-1].step if stretches[-1].counted_by != "attempt" else None
        for each in stretches:
            if each.seconds:
                is_exact = len(self._step_times) < _MAX_STEP_TIMES
                self._step_times[each.median if is_exact else float(f"{each.median:.3g}")] += each.steps

    def _follow_training(self, attempt: Attempt) -> None:
        """Add the attempt's losses and skips, and take off those that its rollbacks abandon."""
        for each in map(self._go_back, attempt.rollbacks_before):
            if self._pending:
                self._went_back[self._pending[-1][1]].append(each)
            else:
                self._add_rollbacks([each], Attempt(attempt.number, attempt.started), Cost(0.0), self._launches - 1)
        self._curve.extend(attempt.losses.points)
        self._skips |= {(each.step, each.epoch, each.batch): each for each in model.skip_entries(attempt)}
        for key in list(self._skips)[:-_MAX_SKIPS] if attempt.skips else ():
            del self._skips[key]
        attempt.losses, attempt.skips = Curve(), []  # frees their memory
        self._went_back[attempt] = list(map(self._go_back, attempt.rollbacks))

    def _go_back(self, event: schema.RolledBack) -> _WentBack:
        self._skips = {key: each for key, each in self._skips.items() if each.step <= event.to_step}
        return event, self._curve.cut_after(event.to_step)

    def _add_rollbacks(self, went_back: list[_WentBack], attempt: Attempt, cost: Cost, launch: int) -> None:
        """Of several in a row, the first has the cost."""
        for index, (event, abandoned) in enumerate(went_back):
            entry = model.rollback_entry(event, attempt, Cost(0.0) if index else cost, launch, abandoned)
            self._rollbacks.append(entry)
            self._totals.add_rollback(entry)

    def _restart_began(self, attempt: Attempt) -> float | None:
        """Return when the fault of the attempt before was named, or else when its last step ended."""
        for launch, before in self._pending[-1:]:
            if (launch, before.number) == (self._launches - 1, attempt.number - 1):
                return self._timeline.costs[before].began + self._timeline.costs[before].detection
        return None

    def _make_entries(self, count: int) -> None:
        """Make the entries of the first `count` pending attempts."""
        for index, (launch, attempt) in enumerate(self._pending[:count]):
            next_launch, following = self._pending[index + 1] if index + 1 < len(self._pending) else (None, None)
            if attempt.fault is not None:
                fault = model.fault_entry(attempt, self._timeline, launch, following, self._totals.has_steps)
                self._faults.append(fault)
                self._totals.add_fault(fault)
            self._add_rollbacks(self._went_back.pop(attempt), attempt, self._timeline.costs[attempt], launch)
            self._requests.extend(filter(None, [model.request_entry(attempt, self._timeline, launch)]))
            if following and next_launch == launch:
                self._changes.extend(filter(None, [model.change_entry(attempt, following, self._timeline, launch)]))
        del self._pending[:count]


def _world_size(attempt: Attempt) -> int:
    return max(max(attempt.ranks, default=-1) + 1, attempt.size)


def _weighted_median(weights: Counter[float]) -> float | None:
    rest = math.ceil(sum(weights.values()) / 2)
    for value, weight in sorted(weights.items()):
        if (rest := rest - weight) <= 0:
            return value
    return None
