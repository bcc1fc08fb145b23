"""What went wrong and is no fault: a failed save, a damaged checkpoint, a rank that spins."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ft_supervisor.events.console import describe_fault, describe_stall
from ft_supervisor.events.log import Event
from ft_supervisor.report.history import MALFORMED, Attempt, amount
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.timeline import USES, Timeline, Use

KINDS = ("warning", "stall", "stop_requested")
_MOST_TEXTS = 1000


@dataclass
class WarningEntry:
    time: float  # of the first with this text
    node: str
    text: str
    count: int = 1


def warning_in(event: Event) -> WarningEntry | None:
    if not event.get("is_echo"):
        with contextlib.suppress(*MALFORMED, StopIteration):
            if text := _text(event):
                return WarningEntry(event["time"], event["node"], text)
    return None


def grouped(warnings: Iterable[WarningEntry], since: float) -> tuple[list[WarningEntry], int]:
    """Return an entry for each of the latest texts, and the number of entries before them."""
    found, earlier = dict[str, WarningEntry](), 0
    for each in (each for each in warnings if each.time >= since):
        if (first := found.setdefault(each.text, each)) is not each:
            first.count += 1
        elif len(found) > _MOST_TEXTS:
            del found[next(iter(found))]
            earlier += 1
    return list(found.values()), earlier


def _text(event: Event) -> str:
    if event["kind"] == "stop_requested":
        return "" if event["rank"] is None else f"rank {event['rank']} got {event['signal']}, which stops the job."
    return describe_stall(event) if event["kind"] == "stall" else str(event["text"])


# A run's report as data. `--json` prints it, and the text, the page and the metrics are made from it.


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
    """Other nodes have the seats from this attempt on."""

    time: float
    launch: int
    attempt: int
    came: list[str]
    went: list[str]
    ranks: int
    cost: float | None  # None after a fault, whose cost it is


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
    warnings: list[WarningEntry]
    earlier_warnings: int  # where there are too many to list


def fault_entry(attempt: Attempt, timeline: Timeline, launch: int, resumed: Event, has_steps: bool) -> FaultEntry:
    """`resumed` is the next attempt's, or empty. `has_steps` says whether the log has any."""
    fault = attempt.fault
    assert fault is not None
    cost, stretches = timeline.costs[attempt], timeline.stretches[attempt]
    step = whole(fault.get("step"))
    if step is None and stretches and stretches[-1].counted_by != "attempt":
        step = stretches[-1].step
    node = str(fault.get("culprit_node") or fault["node"])
    return FaultEntry(
        time=cost.began,
        launch=launch,
        attempt=attempt.number,
        rank=whole(fault.get("rank")),
        node=node,
        lost_ranks=_lost_ranks(fault),
        step=step,
        cause=str(fault.get("cause")),
        diagnosis=str(fault.get("diagnosis") or fault.get("cause")),
        is_certain=bool(fault.get("is_certain", True)),
        description=_describe(fault | {"step": step}),
        stack=_stack(fault),
        cost=cost.detection + cost.restart + cost.redone,
        detection=cost.detection,
        restart=cost.restart,
        redone=cost.redone,
        steps_redone=_steps_redone(cost.steps_redone, bool(stretches), has_steps, resumed),
        recovery=cost.recovery,
        resumed_from=f"step {resumed.get('step')} ({resumed['origin']})" if "origin" in resumed else None,
    )


def _steps_redone(counted: int | None, has_stepped: bool, log_has_steps: bool, resumed: Event) -> int | None:
    """Logs of earlier releases have no steps, only the launcher's own count."""
    if not log_has_steps:
        return whole(resumed.get("steps_lost"))
    return counted if has_stepped else 0  # what the next attempt redoes was lost to an earlier fault


def _lost_ranks(fault: Event) -> list[int]:
    ranks = fault.get("lost_ranks")
    return [each for each in ranks if type(each) is int] if isinstance(ranks, list) else []


def _describe(fault: Event) -> str:
    try:
        return describe_fault(fault)
    except MALFORMED:  # from a later release, perhaps
        return f"a fault on {fault['node']}: {fault.get('cause')}."


def _stack(fault: Event) -> str:
    """The culprit's traceback, or else where its main thread stood."""
    with contextlib.suppress(*MALFORMED):
        if error := fault.get("error"):
            return f"{error['stack']}{error['type']}: {error['text']}"
        who = fault["rank"], fault["pid"]  # a pid alone may be one on another node
        culprit = next(
            (each for each in fault["ranks"] if (each["rank"], each["pid"]) == who and each["threads"]), None
        )
        frames = culprit["threads"][0]["frames"] if culprit else []
        return "\n".join('  File "{}", line {}, in {}'.format(*frame) for frame in frames)
    return ""


def straggler_entries(attempt: Attempt, timeline: Timeline, launch: int) -> Iterator[StragglerEntry]:
    lasting = [(each, timeline.costs[attempt].began) for each in attempt.stragglers.values()]
    for spells in (attempt.former_stragglers, lasting):
        for event, until in spells:
            with contextlib.suppress(*MALFORMED):
                who = int(event["rank"]), str(event["culprit_node"])
                times = amount(event["busy"]), amount(event["others_busy"])
                yield StragglerEntry(event["time"], max(until, event["time"]), launch, attempt.number, *who, *times)


def change_entry(before: Attempt, attempt: Attempt, timeline: Timeline, launch: int) -> ChangeEntry | None:
    old, new, cost = set(before.nodes), set(attempt.nodes), timeline.costs[before]
    if old == new or attempt.number != before.number + 1:
        return None
    who, ranks = (sorted(new - old), sorted(old - new)), attempt.size or len(attempt.ranks)
    seconds = None if before.fault else cost.restart + cost.redone
    return ChangeEntry(attempt.started, launch, attempt.number, *who, ranks, seconds)


def whole(value: Any) -> int | None:
    return value if type(value) is int else None


# The sums over a run that the launcher's summary, the metrics and the report's remarks are made from.


@dataclass
class Totals:
    seconds: dict[Use, float] = field(default_factory=lambda: dict.fromkeys(USES, 0.0))
    wall_time: float = 0.0
    has_steps: bool = False
    has_many_nodes: bool = False
    has_unread_nodes: bool = False
    faults: int = 0
    detection: float = 0.0  # these three are the faults' costs
    restart: float = 0.0
    redone: float = 0.0
    is_redone_unknown: bool = False  # an attempt has made steps after a fault, and nothing says from which it began
    blamed_nodes: Counter[str] = field(default_factory=Counter)
    blamed_ranks: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, report: Report) -> "Totals":
        has_steps, has_many_nodes = report.goodput is not None, len(report.nodes) > 1
        totals = cls(dict(report.seconds), report.wall_time, has_steps, has_many_nodes, bool(report.unread_nodes))
        for fault in report.faults:
            totals.add_fault(fault)
        return totals

    @property
    def goodput(self) -> float | None:
        return self.seconds["kept"] / self.wall_time if self.has_steps and self.wall_time else None

    @property
    def repeat_offenders(self) -> list[tuple[str, int]]:
        """The nodes, or in a job on one node the ranks, that were the culprit more than once."""
        noun, blamed = ("node", self.blamed_nodes) if self.has_many_nodes else ("rank", self.blamed_ranks)
        return [(f"{noun} {who}", times) for who, times in blamed.most_common(3) if times > 1]

    def add_fault(self, fault: FaultEntry) -> None:
        self.faults += 1
        self.detection += fault.detection
        self.restart += fault.restart
        self.redone += fault.redone
        self.is_redone_unknown |= fault.steps_redone is None and fault.recovery is not None
        if fault.is_certain:
            self.blamed_nodes[fault.node] += 1
            self.blamed_ranks.update([] if fault.rank is None else [fault.rank])
