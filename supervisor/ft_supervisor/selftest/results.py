"""Judges a self-test from the nodes' reports: a row for each fault, and a sentence for each thing that is wrong."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ft_supervisor import text
from ft_supervisor.events import schema
from ft_supervisor.selftest.leftovers import Left
from ft_supervisor.selftest.orders import Report
from ft_worker.protocol import exit_codes
from ft_worker.protocol.messages import Injection

STOP = "sigterm"
_NAMES = {"cuda-error": "device-side assert", "setup-hang": "hang in set-up", STOP: "stop"}
_E = TypeVar("_E", bound=schema.Event)
_Place = tuple[int, int]  # the index of a launch, and an attempt of it


class Departure(NamedTuple):
    """Where a run stops being the clean one, bit for bit."""

    attempt: int
    what: str


@dataclass
class LaunchResult:
    reports: list[Report]  # by node
    departure: Departure | None = None  # in this launch, or in one before it

    @property
    def has_finished(self) -> bool:
        return self.has_exited_with(exit_codes.FINISHED)

    def has_exited_with(self, code: int) -> bool:
        return all(each.exit_code == code for each in self.reports)

    @property
    def worst(self) -> Report:
        """The node that says most about a failure. Those that only stopped, or waited, have followed another."""
        order = {exit_codes.FINISHED: 3, exit_codes.STOPPED: 2, None: 1}
        return min(self.reports, key=lambda each: order.get(each.exit_code, 0))

    @property
    def ending(self) -> str:
        code = self.worst.exit_code
        return "the launch ran out of time (--timeout)" if code is None else f"the launcher exited with {code}"

    def events(self, kind: type[_E], attempt: int | None = None) -> list[_E]:
        every = (each for report in self.reports for each in report.events)
        return [each for each in every if isinstance(each, kind) and attempt in (None, each.attempt)]


@dataclass
class Row:
    """None stands for what could not be judged."""

    name: str
    is_recovered: bool | None = None
    is_culprit_right: bool | None = None
    has_same_bits: bool | None = None
    resumed_from: str = ""
    seconds: float | None = None
    left: list[Left] = field(default_factory=list)

    @property
    def gpu_megabytes(self) -> int | None:
        amounts = [each.gpu_megabytes for each in self.left]
        return sum(filter(None, amounts)) or (None if None in amounts else 0)

    @property
    def files(self) -> list[tuple[str, int]]:
        return [file for each in self.left for file in each.files.items()]


@dataclass
class Results:
    rows: list[Row]
    problems: list[str]  # the self-test has passed if there is none
    failed: Report | None = None  # of the first launch that did not end as it should


def without_reference(planned: list[Injection], clean: LaunchResult) -> Results:
    rows = [_clean_row(clean), *(Row(_name_of(each)) for each in planned)]
    why = "its steps were not recorded" if clean.has_finished else clean.ending
    return Results(rows, [f"the job fails with no fault: {why}", *_leaks(rows)], clean.worst)


def judge(planned: list[Injection], clean: LaunchResult, launches: list[LaunchResult]) -> Results:
    departure = next(((index, each.departure) for index, each in enumerate(launches) if each.departure), None)
    departed_at = departure and (departure[0], departure[1].attempt)
    cases = [_Case(each, launches, departed_at) for each in planned]
    rows = [_clean_row(clean), *(each.row for each in cases)]
    came = {each.place: each.row for each in cases if each.place}
    for index, launch in enumerate(launches):
        for attempt, left in (each for report in launch.reports for each in enumerate(report.left)):
            latest = max((place for place in came if place <= (index, attempt)), default=None)
            (came[latest] if latest else rows[0]).left.append(left)
    problems = [f"{each.row.name}: {problem}" for each in cases for problem in each.problems]
    if departure:
        when = (
            "before any fault, so this machine does not repeat a result" if departed_at == (0, 0) else "after a fault"
        )
        problems.append(f"the run differs from the clean one {when}: {departure[1].what}")
    problems += [each for launch in (clean, *launches) for each in _unplanned_faults(launch)]
    if not launches[-1].has_finished:
        problems.append(f"the job did not finish: {launches[-1].ending}")
    failed = (each.worst for each in launches if not (each.has_finished or each.has_exited_with(exit_codes.STOPPED)))
    return Results(rows, problems + _leaks(rows), next(failed, None))


class _Case:
    """One planned fault."""

    def __init__(self, fault: Injection, launches: list[LaunchResult], departed_at: _Place | None) -> None:
        self.row, self.problems = Row(_name_of(fault)), list[str]()
        self.place: _Place | None = None
        self._launches, self._departed_at = launches, departed_at
        for index, launch in enumerate(launches):
            for report in launch.reports:
                for event in report.events:
                    if isinstance(event, schema.Injected) and event.fault == fault.kind:
                        self.place = index, event.attempt
                        (self._judge_stop if fault.kind == STOP else self._judge_fault)(index, report, event)
                        return
        self.problems.append("the job never got as far as this fault")

    def _judge_fault(self, index: int, report: Report, injected: schema.Injected) -> None:
        """`report` is from the node that had the fault, so that one clock gives the seconds."""
        launch, attempt = self._launches[index], injected.attempt
        faults = launch.events(schema.Fault, attempt)
        self._judge_culprit(injected, faults[0].rank if faults else None, all(each.is_certain for each in faults))
        if (stepped_at := dict(report.first_steps).get(attempt + 1)) is None:
            self._fail(f"the job did not train on, and {launch.ending}")
            return
        self.row.seconds = stepped_at - injected.time
        # Each attempt takes a snapshot after its first step, whatever the budget.
        began_at = max((each.step for each in launch.events(schema.Resumed, attempt)), default=0)
        self._judge_resume((index, attempt + 1), least=began_at + 1)

    def _judge_stop(self, index: int, report: Report, injected: schema.Injected) -> None:
        launch = self._launches[index]
        self._judge_culprit(injected, next((each.rank for each in launch.events(schema.StopRequested)), None), True)
        if not launch.has_exited_with(exit_codes.STOPPED):
            self._fail(f"the job did not stop with exit code {exit_codes.STOPPED}, and {launch.ending}")
            return
        self.row.seconds = report.events[-1].time - injected.time
        later = enumerate(self._launches[index + 1 :], index + 1)
        trained = [(number, attempt) for number, each in later for attempt, _ in each.reports[0].first_steps]
        if trained:
            self._judge_resume(min(trained), least=injected.step or 0)
        else:
            self._fail("no later launch trained on")

    def _judge_culprit(self, injected: schema.Injected, blamed: int | None, is_certain: bool) -> None:
        self.row.is_culprit_right = is_certain and blamed == injected.rank
        if not self.row.is_culprit_right:
            verdict = "named none" if blamed is None else f"named rank {blamed}" if is_certain else "was not sure"
            self.problems.append(f"the culprit was rank {injected.rank}, and the launcher {verdict}")

    def _judge_resume(self, place: _Place, least: int) -> None:
        """A job that trains again from the start ends on the same bits too, but has not recovered."""
        resumed = next(iter(self._launches[place[0]].events(schema.Resumed, place[1])), None)
        step = resumed.step if resumed else 0
        self.row.resumed_from = f"step {step}" + (f", {resumed.origin.split()[0]}" if resumed else "")
        self.row.is_recovered = True
        if step < least:
            self._fail(f"the job went back to step {step}, and should have had the state of step {least} or later")
        if self._departed_at is None or self._departed_at >= place:
            self.row.has_same_bits = self._departed_at != place

    def _fail(self, problem: str) -> None:
        self.row.is_recovered = False
        self.problems.append(problem)


def _name_of(fault: Injection) -> str:
    return _NAMES.get(fault.kind, fault.kind)


def _clean_row(clean: LaunchResult) -> Row:
    return Row("no fault", left=[left for each in clean.reports for left in each.left])


def _unplanned_faults(launch: LaunchResult) -> list[str]:
    planned = {each.attempt for each in launch.events(schema.Injected)}
    faults = {each.attempt: each for each in launch.events(schema.Fault) if each.attempt not in planned}
    return [
        f"there was a fault that was not planned: {each.diagnosis}, on node {each.culprit_node}"
        for each in faults.values()
    ]


def _leaks(rows: list[Row]) -> list[str]:
    files = [f"{row.name}: it left {text.listed([path for path, _ in row.files], 3)}" for row in rows if row.files]
    return files + [
        f"{row.name}: it left {row.gpu_megabytes} MB in use on the GPUs" for row in rows if row.gpu_megabytes
    ]
