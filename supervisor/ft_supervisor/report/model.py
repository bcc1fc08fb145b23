"""A run's report as data. `--json` prints it, and the text, the page and the metrics are made from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import attrgetter

from msgspec.structs import replace

from ft_supervisor.events import schema
from ft_supervisor.events.console import describe_fault, describe_stall, native_lines
from ft_supervisor.report.history import Attempt
from ft_supervisor.report.losses import Point, coarsened
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.starts import StartEntry
from ft_supervisor.report.timeline import USES, Cost, Span, Timeline, Use

_MAX_WARNING_TEXTS = 1000
_MAX_SAMPLES, _MAX_ABANDONED_POINTS = 1024, 128  # of one skip, and of one rollback
_NATIVE_FRAMES = 5  # the innermost. More would crowd out the script's own lines


@dataclass(frozen=True)
class FaultEntry:
    time: float  # when it came about
    launch: int
    attempt: int
    rank: int | None
    node: str
    lost_ranks: list[int]  # of lost nodes
    step: int | None  # finished steps
    cause: str
    diagnosis: str
    is_certain: bool
    description: str
    stack: str
    cost: float  # the sum of the next three
    detection: float
    restart: float
    redone: float
    steps_redone: int | None
    recovery: float | None
    resumed_from: str | None


@dataclass(frozen=True)
class StragglerEntry:
    time: float
    until: float
    launch: int
    attempt: int
    rank: int
    node: str
    busy: float
    others_busy: float


@dataclass(frozen=True)
class ChangeEntry:
    """Other nodes run the ranks from this attempt on."""

    time: float
    launch: int
    attempt: int
    came: list[str]
    went: list[str]
    ranks: int
    cost: float | None  # None after a fault, whose cost it is
    drained: list[str]  # of those that went


@dataclass(frozen=True)
class RequestEntry:
    """A restart that was asked for."""

    time: float
    launch: int
    attempt: int  # that it has ended
    cost: float | None  # None if a fault came first, whose cost it is
    steps_redone: int | None


@dataclass(frozen=True)
class RetuningEntry:
    """A launch has changed hyperparameters."""

    time: float
    step: int  # from which they hold
    text: str


@dataclass(frozen=True)
class RollbackEntry:
    time: float
    launch: int
    attempt: int  # that it has ended, or the last before it
    cause: str
    from_step: int
    to_step: int
    skip: int
    rank: int | None
    detail: str
    cost: float | None  # the sum of the next two. None if a fault came with it, whose cost it is
    restart: float
    redone: float
    losses: list[Point]  # of the steps that it has abandoned


@dataclass(frozen=True)
class SkipEntry:
    """Batches of one epoch that were passed over."""

    time: float
    step: int
    count: int
    epoch: int
    batch: int
    samples: list[int]  # of all ranks, in the order of the ranks


@dataclass
class WarningEntry:
    """Something that went wrong and is no fault: a failed save, a damaged checkpoint, a rank that spins."""

    time: float  # of the first with this text
    node: str
    text: str
    count: int = 1


@dataclass(frozen=True)
class Report:
    run: str
    exit_code: int | None  # None while it runs, or if its launcher was killed
    summary: str | None  # the launcher's last line
    started: float
    wall_time: float
    goodput: float | None  # None if no step was seen
    seconds: dict[Use, float]
    step: int | None
    step_time: float | None
    launches: int
    attempts: int
    nodes: list[str]
    unread_nodes: list[str]  # those of them whose logs are not here
    stalls: int
    faults: Spool[FaultEntry]
    stragglers: Spool[StragglerEntry]
    changes: Spool[ChangeEntry]
    requested_restarts: Spool[RequestEntry]
    retunings: list[RetuningEntry]
    rollbacks: Spool[RollbackEntry]
    skips: list[SkipEntry]
    losses: list[Point]
    starts: Spool[StartEntry]
    warnings: list[WarningEntry]
    earlier_warnings: int  # where there are too many to list


@dataclass
class Totals:
    """The sums over a run, for the launcher's summary, the metrics and the report's remarks."""

    seconds: dict[Use, float] = field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    wall_time: float = 0.0
    has_steps: bool = False
    has_many_nodes: bool = False
    has_unread_nodes: bool = False
    faults: int = 0
    detection: float = 0.0  # these three are the faults' costs
    restart: float = 0.0
    redone: float = 0.0
    rollbacks: int = 0
    rollback_cost: float = 0.0
    is_redone_unknown: bool = False  # an attempt has made steps after a fault, and nothing says from which it began
    culprit_nodes: Counter[str] = field(default_factory=Counter)
    culprit_ranks: Counter[int] = field(default_factory=Counter)

    @property
    def goodput(self) -> float | None:
        return self.seconds["kept"] / self.wall_time if self.has_steps and self.wall_time else None

    @property
    def repeat_culprits(self) -> list[tuple[str, int]]:
        """The nodes, or in a job on one node the ranks, that were the culprit more than once."""
        noun, culprits = ("node", self.culprit_nodes) if self.has_many_nodes else ("rank", self.culprit_ranks)
        return [(f"{noun} {who}", times) for who, times in culprits.most_common(3) if times > 1]

    def add_spans(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self.seconds[span.use] += span.seconds

    def add_rollback(self, rollback: RollbackEntry) -> None:
        self.rollbacks += 1
        self.rollback_cost += rollback.cost or 0.0

    def add_fault(self, fault: FaultEntry) -> None:
        self.faults += 1
        self.detection += fault.detection
        self.restart += fault.restart
        self.redone += fault.redone
        self.is_redone_unknown |= fault.steps_redone is None and fault.recovery is not None
        if fault.is_certain:
            self.culprit_nodes[fault.node] += 1
            self.culprit_ranks.update([] if fault.rank is None else [fault.rank])


def fault_entry(
    attempt: Attempt, timeline: Timeline, launch: int, following: Attempt | None, log_has_steps: bool
) -> FaultEntry:
    fault, resumed = attempt.fault, following.resumed if following else None
    assert fault is not None
    cost, stretches = timeline.costs[attempt], timeline.stretches[attempt]
    if fault.step is None and stretches and stretches[-1].counted_by != "attempt":
        fault = replace(fault, step=stretches[-1].step)
    steps_redone = cost.steps_redone if stretches else 0  # else an earlier fault has lost what the next attempt redoes
    if not log_has_steps:  # there is only the launcher's own count
        steps_redone = resumed.steps_lost if resumed else None
    resumed_from = None
    if isinstance(resumed, schema.Resumed) and resumed.origin:
        resumed_from = f"step {resumed.step} ({resumed.origin})"
    return FaultEntry(
        time=cost.began,
        launch=launch,
        attempt=attempt.number,
        rank=fault.rank,
        node=fault.culprit_node,
        lost_ranks=fault.lost_ranks,
        step=fault.step,
        cause=fault.cause,
        diagnosis=fault.diagnosis,
        is_certain=fault.is_certain,
        description=describe_fault(fault),
        stack=_culprit_stack(fault),
        cost=cost.detection + cost.restart + cost.redone,
        detection=cost.detection,
        restart=cost.restart,
        redone=cost.redone,
        steps_redone=steps_redone,
        recovery=cost.recovery,
        resumed_from=resumed_from,
    )


def _culprit_stack(fault: schema.Fault) -> str:
    """Return the culprit's traceback, or else where its main thread stood."""
    if error := fault.error:
        return f"{error.stack}{error.type}: {error.text}"
    who = fault.rank, fault.pid  # a pid alone may be one on another node
    if not (
        main := next((each.threads[0] for each in fault.ranks if (each.rank, each.pid) == who and each.threads), None)
    ):
        return ""
    lines = ['File "{}", line {}, in {}'.format(*frame) for frame in main.frames] + native_lines(main)[-_NATIVE_FRAMES:]
    return "\n".join(f"  {line}" for line in lines)


def straggler_entries(attempt: Attempt, timeline: Timeline, launch: int) -> Iterator[StragglerEntry]:
    unrecovered = [(each, timeline.costs[attempt].began) for each in attempt.stragglers.values()]
    for event, until in chain(attempt.former_stragglers, unrecovered):
        about = event.rank, event.culprit_node, event.busy, event.others_busy
        yield StragglerEntry(event.time, max(until, event.time), launch, attempt.number, *about)


def change_entry(before: Attempt, attempt: Attempt, timeline: Timeline, launch: int) -> ChangeEntry | None:
    old, new, cost = set(before.nodes), set(attempt.nodes), timeline.costs[before]
    if old == new or attempt.number != before.number + 1:
        return None
    who, ranks = (sorted(new - old), sorted(old - new)), attempt.size or len(attempt.ranks)
    seconds = None if before.fault else cost.restart + cost.redone
    drained = (old - new) & before.draining.difference(before.fault.lost_nodes if before.fault else ())
    return ChangeEntry(attempt.started, launch, attempt.number, *who, ranks, seconds, sorted(drained))


def request_entry(attempt: Attempt, timeline: Timeline, launch: int) -> RequestEntry | None:
    if attempt.restart_requested_at is None or attempt.rollbacks:
        return None
    cost = timeline.costs[attempt]
    seconds = None if attempt.fault else cost.restart + cost.redone
    return RequestEntry(attempt.restart_requested_at, launch, attempt.number, seconds, cost.steps_redone)


def rollback_entry(
    event: schema.RolledBack, attempt: Attempt, cost: Cost, launch: int, abandoned: Sequence[Point] = ()
) -> RollbackEntry:
    about = event.cause, event.from_step, event.to_step, event.skip, event.rank, event.detail
    restart, redone = (0.0, 0.0) if attempt.fault else (cost.restart, cost.redone)
    total = None if attempt.fault else restart + redone
    losses = coarsened(abandoned, _MAX_ABANDONED_POINTS)
    return RollbackEntry(event.time, launch, attempt.number, *about, total, restart, redone, losses)


def skip_entries(attempt: Attempt) -> Iterator[SkipEntry]:
    in_order = sorted(attempt.skips, key=attrgetter("step", "epoch", "batch", "rank"))
    for _, by_rank in groupby(in_order, attrgetter("step", "epoch", "batch")):
        first, *others = by_rank
        samples = list(islice(chain(first.samples, *(each.samples for each in others)), _MAX_SAMPLES))
        yield SkipEntry(first.time, first.step, first.count, first.epoch, first.batch, samples)


def warning_entry(event: schema.Event) -> WarningEntry | None:
    match event:
        case schema.Warning(is_echo=False) | schema.SaveFailed(is_echo=False) if event.text:
            return WarningEntry(event.time, event.node, event.text)
        case schema.Stall(is_echo=False) if event.seconds:
            return WarningEntry(event.time, event.node, describe_stall(event))
        case schema.StopRequested(is_echo=False) if event.rank is not None:
            return WarningEntry(event.time, event.node, f"rank {event.rank} got {event.signal}, which stops the job.")
    return None


def group_warnings(warnings: Iterable[WarningEntry]) -> tuple[list[WarningEntry], int]:
    """Return an entry for each of the latest texts, and the number of entries before them."""
    found, earlier = dict[str, WarningEntry](), 0
    for each in warnings:
        if (first := found.setdefault(each.text, each)) is not each:
            first.count += 1
        elif len(found) > _MAX_WARNING_TEXTS:
            del found[next(iter(found))]
            earlier += 1
    return list(found.values()), earlier
