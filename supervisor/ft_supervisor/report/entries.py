"""A run's report as data. `--json` prints it, and the text, the page and the metrics are made from it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ft_supervisor.events.faults import describe_fault
from ft_supervisor.events.log import Event
from ft_supervisor.report.history import MALFORMED, Attempt, amount
from ft_supervisor.report.spool import Spool
from ft_supervisor.report.timeline import Timeline, Use
from ft_supervisor.report.warnings import WarningEntry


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
