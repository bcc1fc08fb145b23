"""What becomes of an attempt, from what all its nodes report. A node suspects by itself, and only a review convicts."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ft_supervisor.policy import attribution, hangs, restarts
from ft_supervisor.policy.attribution import Evidence, Fault
from ft_supervisor.policy.hangs import Deadline, MonitoredRank
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, Resumability
from ft_supervisor.policy.updates import AttemptResult, CollectEvidence, KeepRunning

_LAST_WORDS = 2.0  # for a rank that has reported its exception, to print it and run its exit handlers
_LEAST_PAUSE = 0.025
_SAME_SIGNAL = 0.25  # between a signal to a node's ranks and to its launcher


@dataclass(frozen=True)
class AnalysisRules:
    budget: RestartBudget = field(default_factory=RestartBudget)
    node_faults: int = 3
    fatal_codes: Collection[int] = ()
    stop_signals: Collection[int] = ()
    heartbeat_limit: float | None = None


@dataclass(frozen=True)
class NodeTimers:
    """The limits that run on one node, as far as it can tell alone."""

    watched: Sequence[MonitoredRank]
    stalls: Sequence[Deadline]
    awake_since: float
    is_asleep: bool = False  # its ranks only sleep or poll


@dataclass(frozen=True)
class StallStatus:
    is_due: bool  # long enough for a warning
    is_idle: bool


@dataclass(frozen=True)
class NodeReport:
    ranks: Sequence[Evidence]
    state: Literal["running", "finished", "failed", "redo"]
    noticed_at: float  # when the node was called from its watch
    at: float
    stop: tuple[int, int] | None = None  # a signal, and the rank that got it
    has_trainers: bool = True
    can_wrap_up: bool = False  # its ranks train under `Run`, and would save at the next boundary
    has_oom_kill: bool = False
    progressed: bool | None = None
    refusal: str | None = None
    last_step: int = 0
    progress_at: float | None = None  # None where hangs are not looked for
    clocks: NodeTimers | None = None  # when the review is about a limit
    stall: StallStatus | None = None  # when it is about a stall
    resume: Resumability = Resumability.UNKNOWN
    seconds: float = 0.0  # since the attempt before ended


class FaultAnalysis:
    def __init__(
        self,
        job_state: JobState,
        reports: Mapping[str, NodeReport],
        before: CollectEvidence | None,
        rules: AnalysisRules,
        now: float,
    ):
        """`before` is the outcome of the meeting before, if this one continues it."""
        self.ranks = [rank for report in reports.values() for rank in report.ranks]
        self._job_state, self._by_node, self._before, self._rules, self._now = job_state, reports, before, rules, now
        self._reports = list(reports.values())
        self._was_thorough = before is not None and before.has_been_thorough
        self._noticed_at = min(each.noticed_at for each in self._reports)
        self._waited = max(each.at - each.noticed_at for each in self._reports)
        self._last_step = max(each.last_step for each in self._reports)
        seen = [each.progressed for each in self._reports if each.progressed is not None]
        self._progressed = any(seen) if seen else None

    def outcome(self) -> KeepRunning | CollectEvidence | AttemptResult:
        job_state, states = self._job_state, {each.state for each in self._reports}
        if job_state.stop or job_state.leaving:
            return self._without_fault("stop" if job_state.stop else "change")
        if job_state.lost:
            return self._without_fault("lost")
        for node, report in self._by_node.items():
            if report.stop:
                return self._on_signal(node, report.stop)
        if "redo" in states:
            return AttemptResult("redo")
        if "failed" in states:
            return self._blame_failure()
        if states == {"finished"}:
            return AttemptResult("finished")
        if all(each.clocks for each in self._reports):
            return self._judge_limits()
        if all(each.stall for each in self._reports):
            return self._judge_stall()
        if not job_state.is_reassignment_due:
            return KeepRunning()
        if any(each.status == 0 and not each.is_spawned for each in self.ranks):
            return KeepRunning(reassignment="never")
        return (
            KeepRunning(reassignment="wrap_up")
            if all(each.can_wrap_up for each in self._reports)
            else AttemptResult("change")
        )

    def _without_fault(self, why: Literal["lost", "stop", "change"]) -> AttemptResult:
        return AttemptResult(why, progressed=self._progressed, last_step=self._last_step)

    def _on_signal(self, node: str, stop: tuple[int, int]) -> CollectEvidence | AttemptResult:
        if self._job_state.reassignment == "wrap_up":
            return self._without_fault("change")
        if self._job_state.terms.min_nodes < len(self._job_state.nodes) and self._waited < _SAME_SIGNAL:
            return CollectEvidence("other", pause=_SAME_SIGNAL - self._waited)  # its launcher may leave alone
        return AttemptResult("stop", node=node, stop=stop)

    def _blame_failure(self) -> CollectEvidence | AttemptResult:
        """The first to exit may be a victim, and the culprit still alive."""
        fault = self._blame_exits()
        if self._has_given_up(fault.culprit):
            if not self._was_thorough:
                return CollectEvidence("failure", is_thorough=True, has_been_thorough=True)
            if hang := self._blame_timeout(fault.culprit):
                return self._convict(hang)
        culprit, left = fault.culprit, _LAST_WORDS - self._waited
        has_trainers = any(each.has_trainers for each in self._reports)
        is_victim = culprit.error is not None and culprit.error.is_from_a_lost_peer
        if left > 0 and is_victim and (has_trainers or culprit.status is None):
            return CollectEvidence("failure", False, self._was_thorough, min(max(self._waited, _LEAST_PAUSE), left))
        if left > 0 and culprit.status is None:
            return CollectEvidence("failure", False, self._was_thorough, left, only=culprit.node)
        return self._convict(fault)

    def _blame_exits(self) -> Fault:
        fault = attribution.attribute_failure(self.ranks, self._rules.fatal_codes)
        if self._by_node[fault.culprit.node].has_oom_kill:
            return attribution.attribute_failure(self.ranks, self._rules.fatal_codes, has_oom_kill=True)
        return fault

    def _has_given_up(self, rank: Evidence) -> bool:
        return attribution.has_timed_out(rank) and any(each.has_trainers and each.progress_at for each in self._reports)

    def _blame_timeout(self, victim: Evidence) -> Fault | None:
        waited = self._noticed_at - max(each.progress_at or -math.inf for each in self._reports)
        return attribution.attribute_timeout(self.ranks, Deadline(victim.rank, "gave_up", 0.0, waited))

    def _judge_limits(self) -> KeepRunning | CollectEvidence | AttemptResult:
        running = self._deadlines()
        if not running or running[0].at > self._now:
            return KeepRunning(quiet_for=running[0].at - self._now if running else math.inf)
        if not self._was_thorough:
            return CollectEvidence("overdue", is_thorough=True, has_been_thorough=True)
        first = running[0]
        if first.kind in ("exit", "deserted") and any(each.status or each.error for each in self.ranks):
            fault = self._blame_exits()
            fault = (self._has_given_up(fault.culprit) and self._blame_timeout(fault.culprit)) or fault
            return self._convict(fault if fault.deadline or fault.culprit.status else replace(fault, deadline=first))
        if not any(each.rank == first.rank and each.status is None for each in self.ranks):
            return KeepRunning()
        return self._convict(attribution.attribute_hang(self.ranks, first, running, self._rules.fatal_codes))

    def _deadlines(self) -> list[Deadline]:
        clocks = [each.clocks for each in self._reports if each.clocks]
        watched = [rank for each in clocks for rank in each.watched]
        found = hangs.deadlines(watched, max(each.awake_since for each in clocks), self._rules.heartbeat_limit)
        trainers = [each for each in self.ranks if each.status is None and not each.is_host]
        if len(clocks) == 1 or not all(each.is_stopped for each in trainers):  # else the job is suspended
            found += [
                limit for each in clocks for limit in each.stalls if limit.kind not in attribution.JOB_WIDE_DEADLINES
            ]
            at_work = [each.clocks for each in self._reports if each.clocks and each.has_trainers] or clocks
            for kind in attribution.JOB_WIDE_DEADLINES:  # it has passed only once it has on every node
                if kind == "idle" and all(each.is_asleep for each in at_work):
                    continue
                alike = [limit for each in at_work for limit in each.stalls if limit.kind == kind]
                found += [max(alike, key=lambda limit: limit.at)] if len(alike) == len(at_work) else []
        return sorted(found, key=lambda limit: limit.at)

    def _judge_stall(self) -> KeepRunning | CollectEvidence:
        if self._was_thorough:
            return KeepRunning(is_stalled=True)
        if all(each.stall and each.stall.is_due for each in self._reports if each.has_trainers):
            return CollectEvidence("stall", is_thorough=True, has_been_thorough=True)
        return KeepRunning()

    def _convict(self, fault: Fault) -> AttemptResult:
        culprit, rules, job_state = fault.culprit, self._rules, self._job_state
        could_be_told = culprit.status and (fault.cause == "signal" or culprit.is_spawned)
        if could_be_told and (number := restarts.stop_requested_by(culprit.status or 0, rules.stop_signals)):
            if job_state.reassignment == "wrap_up":
                return self._without_fault("change")
            return AttemptResult("stop", node=culprit.node, stop=(number, culprit.rank))
        refusal = next((each.refusal for each in self._reports if each.refusal), None)
        can_resume = max(each.resume for each in self._reports).is_possible
        failed = FailedAttempt(
            fault, self._progressed, refusal, can_resume, max(each.seconds for each in self._reports)
        )
        is_outage = restarts.is_outage(job_state.history, failed, rules.budget)
        history = job_state.history.after(failed, is_outage)
        give_up = restarts.give_up(history, rules.budget, is_outage)
        others = [each.rank for each in self.ranks if each is not culprit and each.status != 0 and not each.is_host]
        return AttemptResult(
            "fault",
            fault,
            culprit.node,
            _spans(others),
            failed.progressed,
            refusal,
            give_up,
            is_cordoned=fault.is_certain and 0 < rules.node_faults <= job_state.fault_counts[culprit.node] + 1,
            last_step=self._last_step,
            seconds=failed.seconds,
            is_outage=is_outage,
            delay=history.outage.delay(rules.budget.outage_limit) if is_outage and history.outage else 0.0,
        )


def _spans(numbers: Sequence[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        spans.append((spans.pop()[0] if spans and spans[-1][1] == number - 1 else number, number))
    return spans
