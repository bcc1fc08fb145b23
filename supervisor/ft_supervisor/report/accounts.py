"""A run's report as data. `--json` prints it, and the text, the page and the metrics are made from it."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ft_supervisor.events.faults import describe_fault
from ft_supervisor.events.log import Event
from ft_supervisor.report.history import MALFORMED, Attempt, Launch, amount, launches_of
from ft_supervisor.report.timeline import USES, Timeline, Use
from ft_supervisor.report.warnings import WarningEntry, warnings_in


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
    faults: list[FaultEntry]
    stragglers: list[StragglerEntry]
    changes: list[ChangeEntry]
    warnings: list[WarningEntry]


@dataclass(frozen=True)
class Accounts:
    report: Report
    launches: list[Launch]
    timeline: Timeline


def accounts_of(events: Sequence[Event]) -> Accounts | None:
    """`events` are in the order of their times. None if there are none."""
    if not (launches := launches_of(events)):
        return None
    timeline, end = Timeline(launches[0].started), launches[-1].end or {}
    for launch in launches:
        timeline.add_launch(launch)
    attempts = [attempt for launch in launches for attempt in launch.attempts]
    seconds = dict.fromkeys(USES, 0.0)
    for span in timeline.spans:
        seconds[span.use] += span.seconds
    stretches = [each for attempt in attempts for each in timeline.stretches[attempt]]
    wall_time = timeline.end - timeline.start
    nodes = {node for attempt in attempts for node in attempt.nodes}
    report = Report(
        run=launches[-1].run,
        exit_code=_whole(end.get("exit_code")),
        summary=str(end["summary"]) if "summary" in end else None,
        started=timeline.start,
        wall_time=wall_time,
        goodput=seconds["kept"] / wall_time if stretches and wall_time else None,
        seconds=seconds,
        step=stretches[-1].step if stretches and stretches[-1].counted_by != "attempt" else None,
        step_time=_weighted_median([(each.median, each.steps) for each in stretches if each.seconds]),
        launches=len(launches),
        attempts=len(attempts),
        nodes=sorted(nodes),
        unread_nodes=sorted(nodes - {node for attempt in attempts for node in attempt.ranks.values()}),
        stalls=sum(len(each.warned("stall")) for each in attempts),
        faults=list(_faults(launches, timeline)),
        stragglers=list(_stragglers(launches, timeline)),
        changes=list(_changes(launches, timeline)),
        warnings=warnings_in(events, timeline.start),
    )
    return Accounts(report, launches, timeline)


def _faults(launches: list[Launch], timeline: Timeline) -> Iterator[FaultEntry]:
    numbered = [(index, attempt) for index, launch in enumerate(launches) for attempt in launch.attempts]
    has_steps = any(timeline.stretches.values())
    for position, (index, attempt) in enumerate(numbered):
        if attempt.fault is not None:
            resumed = next((each.resumed for _, each in numbered[position + 1 : position + 2]), None) or {}
            yield fault_entry(attempt, timeline, index, resumed, has_steps)


def fault_entry(attempt: Attempt, timeline: Timeline, launch: int, resumed: Event, has_steps: bool) -> FaultEntry:
    """`resumed` is the next attempt's, or empty. `has_steps` says whether the log has any."""
    fault = attempt.fault
    assert fault is not None
    cost, stretches = timeline.costs[attempt], timeline.stretches[attempt]
    step = _whole(fault.get("step"))
    if step is None and stretches and stretches[-1].counted_by != "attempt":
        step = stretches[-1].step
    node = str(fault.get("culprit_node") or fault["node"])
    return FaultEntry(
        time=cost.began,
        launch=launch,
        attempt=attempt.number,
        rank=_whole(fault.get("rank")),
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
        return _whole(resumed.get("steps_lost"))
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


def _stragglers(launches: list[Launch], timeline: Timeline) -> Iterator[StragglerEntry]:
    for index, launch in enumerate(launches):
        for attempt in launch.attempts:
            for event, until in _spells(attempt, timeline.costs[attempt].began):
                with contextlib.suppress(*MALFORMED):
                    who = int(event["rank"]), str(event["culprit_node"])
                    times = amount(event["busy"]), amount(event["others_busy"])
                    yield StragglerEntry(event["time"], max(until, event["time"]), index, attempt.number, *who, *times)


def _spells(attempt: Attempt, end: float) -> list[tuple[Event, float]]:
    """Return when each straggler was named, and until when it was one."""
    going: dict[str, Event] = {}
    spells = []
    for event in attempt.warned("straggler", "straggler_recovered"):
        rank = str(event.get("rank"))
        if event["kind"] == "straggler":
            going.setdefault(rank, event)
        elif rank in going:
            spells.append((going.pop(rank), event["time"]))
    return sorted([*spells, *((each, end) for each in going.values())], key=lambda each: each[0]["time"])


def _changes(launches: list[Launch], timeline: Timeline) -> Iterator[ChangeEntry]:
    for index, launch in enumerate(launches):
        for before, attempt in itertools.pairwise(launch.attempts):
            old, new, cost = set(before.nodes), set(attempt.nodes), timeline.costs[before]
            if old != new and attempt.number == before.number + 1:
                who, ranks = (sorted(new - old), sorted(old - new)), attempt.size or len(attempt.ranks)
                seconds = None if before.fault else cost.restart + cost.redone
                yield ChangeEntry(attempt.started, index, attempt.number, *who, ranks, seconds)


def _weighted_median(weighted: list[tuple[float, int]]) -> float | None:
    rest = math.ceil(sum(weight for _, weight in weighted) / 2)
    for value, weight in sorted(weighted):
        if (rest := rest - weight) <= 0:
            return value
    return None


def _whole(value: Any) -> int | None:
    return value if type(value) is int else None
