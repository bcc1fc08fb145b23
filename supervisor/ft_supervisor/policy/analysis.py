"""Decides whether an attempt goes on or ends, from the reports of all its nodes.

Each node can report a failure or a suspected hang, but only the leader decides, since a rank that looks hung may be
waiting for a rank on another node. A *thorough* report is one for which the node has first sampled the stacks of all
its ranks, with py-spy if need be. That can take seconds, so the leader asks for it only when it needs the stacks.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from ft_supervisor.policy import attribution, hangs, restarts
from ft_supervisor.policy.attribution import JOB_WIDE_DEADLINES, Evidence, Fault
from ft_supervisor.policy.hangs import Deadline, MonitoredRank
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, Resumability
from ft_supervisor.policy.updates import AttemptResult, CollectEvidence, KeepRunning
from ft_worker.protocol.slot import MonotonicTime

_EXIT_TIME = 2.0  # for a rank that has reported its exception, to print it and run its exit handlers
_MIN_PAUSE = 0.025
_SIGNAL_SKEW = 0.25  # between a signal to a node's ranks and to its launcher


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
    awake_since: MonotonicTime
    is_asleep: bool = False  # its ranks only sleep or poll
    active_at: MonotonicTime = 0.0  # when any of its processes last used the CPU or did I/O


@dataclass(frozen=True)
class StallStatus:
    is_due: bool  # long enough for a warning
    is_idle: bool


@dataclass(frozen=True)
class NodeReport:
    ranks: Sequence[Evidence]
    state: Literal["running", "finished", "failed", "redo"]
    noticed_at: MonotonicTime  # when the node learned that it must report
    at: MonotonicTime
    stop: tuple[int, int] | None = None  # a signal, and the rank that got it
    has_trainers: bool = True
    can_wrap_up: bool = False  # its ranks train under `Run`, and a signal would make them save at a step boundary
    has_oom_kill: bool = False
    progressed: bool | None = None
    refusal: str | None = None
    last_step: int = 0
    progress_at: MonotonicTime | None = None  # None where hangs are not looked for
    timers: NodeTimers | None = None  # when the analysis is about a deadline
    stall: StallStatus | None = None  # when it is about a stall
    resume: Resumability = Resumability.UNKNOWN
    seconds: float = 0.0  # since the attempt before ended
    is_stuck: bool = False  # a restart has been asked for, and its ranks are stalled and write no checkpoint
    lacks_state: bool = False


class FaultAnalysis:
    def __init__(
        self,
        job: JobState,
        reports: Mapping[str, NodeReport],
        last: CollectEvidence | None,
        rules: AnalysisRules,
        now: float,
    ) -> None:
        """`last` is the result of the round before, if this round continues it."""
        self._ranks = [rank for report in reports.values() for rank in report.ranks]
        self._job, self._by_node, self._rules, self._now = job, reports, rules, now
        self._reports = list(reports.values())
        self._was_thorough = last is not None and last.has_been_thorough
        self._noticed_at = min(each.noticed_at for each in self._reports)
        self._waited = max(each.at - each.noticed_at for each in self._reports)
        self._last_step = max(each.last_step for each in self._reports)
        seen = [each.progressed for each in self._reports if each.progressed is not None]
        self._progressed = any(seen) if seen else None

    def outcome(self) -> KeepRunning | CollectEvidence | AttemptResult:
        job, states = self._job, {each.state for each in self._reports}
        if job.stop or job.leaving:
            return self._without_fault("stop" if job.stop else "change")
        if job.lost:
            return self._without_fault("lost")
        for node, report in self._by_node.items():
            if report.stop:
                return self._on_signal(node, report.stop)
        if "redo" in states:
            return AttemptResult("redo")
        if "failed" in states:
            return self._analyze_failure()
        if states == {"finished"}:
            return AttemptResult("finished")
        if job.is_restart_forced or self._is_stuck():
            return self._without_fault("restart")
        if all(each.timers for each in self._reports):
            return self._analyze_deadlines()
        if all(each.stall for each in self._reports):
            return self._analyze_stall()
        if not job.is_reassignment_due:
            return KeepRunning()
        if any(each.status == 0 and not each.is_spawned for each in self._ranks):
            return KeepRunning(reassignment="never")
        can_wrap_up = all(each.can_wrap_up for each in self._reports)
        return KeepRunning(reassignment="wrap_up") if can_wrap_up else AttemptResult("change")

    def _is_stuck(self) -> bool:
        """Say whether a restart waits in vain for a boundary, and has a state to resume from without one."""
        at_work = [each for each in self._reports if each.has_trainers] or self._reports
        return all(each.is_stuck for each in at_work) and not all(each.lacks_state for each in at_work)

    def _without_fault(self, why: Literal["lost", "stop", "change", "restart"]) -> AttemptResult:
        return AttemptResult(why, progressed=self._progressed, last_step=self._last_step)

    def _on_signal(self, node: str, stop: tuple[int, int]) -> CollectEvidence | AttemptResult:
        if self._job.reassignment == "wrap_up":
            return self._without_fault("change")
        if self._job.terms.min_nodes < len(self._job.nodes) and self._waited < _SIGNAL_SKEW:
            return CollectEvidence("other", pause=_SIGNAL_SKEW - self._waited)  # its launcher may get it too, and leave
        return AttemptResult("stop", node=node, stop=stop)

    def _analyze_failure(self) -> CollectEvidence | AttemptResult:
        """The first to exit may be a victim, and the culprit still alive."""
        fault = self._attribute_exits()
        if self._has_timed_out(fault.culprit):
            if not self._was_thorough:
                return CollectEvidence("failure", is_thorough=True, has_been_thorough=True)
            if hang := self._attribute_timeout(fault.culprit):
                return self._end_with(hang)
        culprit, left = fault.culprit, _EXIT_TIME - self._waited
        has_trainers = any(each.has_trainers for each in self._reports)
        is_victim = culprit.error is not None and culprit.error.is_from_a_lost_peer
        if left > 0 and is_victim and (has_trainers or culprit.status is None):
            pause = min(max(self._waited, _MIN_PAUSE), left)
            return CollectEvidence("failure", has_been_thorough=self._was_thorough, pause=pause)
        if left > 0 and culprit.status is None:
            return CollectEvidence("failure", has_been_thorough=self._was_thorough, pause=left, only=culprit.node)
        return self._end_with(fault)

    def _attribute_exits(self) -> Fault:
        fault = attribution.attribute_failure(self._ranks, self._rules.fatal_codes)
        if self._by_node[fault.culprit.node].has_oom_kill:
            return attribution.attribute_failure(self._ranks, self._rules.fatal_codes, has_oom_kill=True)
        return fault

    def _has_timed_out(self, rank: Evidence) -> bool:
        return attribution.has_timed_out(rank) and any(each.has_trainers and each.progress_at for each in self._reports)

    def _attribute_timeout(self, victim: Evidence) -> Fault | None:
        return attribution.attribute_timeout(self._ranks, self._timeout_of(victim.rank))

    def _timeout_of(self, rank: int) -> Deadline:
        waited = self._noticed_at - max(each.progress_at or -math.inf for each in self._reports)
        return Deadline(rank, "gave_up", 0.0, waited)

    def _analyze_deadlines(self) -> KeepRunning | CollectEvidence | AttemptResult:
        """Decide whether a rank is hung, from the timers of all nodes together.

        If no deadline has passed, the attempt goes on. Otherwise the nodes are asked for thorough reports, and the
        second call names the culprit from their stacks.
        """
        running = self._deadlines()
        if not running or running[0].at > self._now:
            return KeepRunning(quiet_for=running[0].at - self._now if running else math.inf)
        if not self._was_thorough:
            return CollectEvidence("overdue", is_thorough=True, has_been_thorough=True)
        first = running[0]
        if first.kind in ("exit", "deserted") and any(each.status or each.error for each in self._ranks):
            fault = self._attribute_exits()
            fault = (self._has_timed_out(fault.culprit) and self._attribute_timeout(fault.culprit)) or fault
            return self._end_with(fault if fault.deadline or fault.culprit.status else replace(fault, deadline=first))
        if not any(each.rank == first.rank and each.status is None for each in self._ranks):
            return KeepRunning()
        passed = self._timeout_of(first.rank) if first.kind == "nccl_error" else first
        return self._end_with(attribution.attribute_hang(self._ranks, passed, running, self._rules.fatal_codes))

    def _deadlines(self) -> list[Deadline]:
        timers = [each.timers for each in self._reports if each.timers]
        watched = [rank for each in timers for rank in each.watched]
        found = hangs.deadlines(watched, max(each.awake_since for each in timers), self._rules.heartbeat_limit)
        trainers = [each for each in self._ranks if each.status is None and not each.is_host]
        if len(timers) == 1 or not all(each.is_stopped for each in trainers):  # else the job is suspended
            own = [limit for each in timers for limit in each.stalls if limit.kind not in JOB_WIDE_DEADLINES]
            active_at = max(each.active_at for each in timers)  # a set-up may wait for work on any node
            found += [replace(each, since=active_at) if each.kind == "setup" else each for each in own]
            at_work = [each.timers for each in self._reports if each.timers and each.has_trainers] or timers
            for kind in JOB_WIDE_DEADLINES:  # it has passed only once it has on every node
                if kind == "idle" and all(each.is_asleep for each in at_work):
                    continue
                alike = [limit for each in at_work for limit in each.stalls if limit.kind == kind]
                found += [max(alike, key=lambda limit: limit.at)] if len(alike) == len(at_work) else []
        return sorted(found, key=lambda limit: limit.at)

    def _analyze_stall(self) -> KeepRunning | CollectEvidence:
        if self._was_thorough:
            return KeepRunning(
                is_stalled=True, awaited=_spans([each.rank for each in attribution.awaited(self._ranks)])
            )
        if all(each.stall and each.stall.is_due for each in self._reports if each.has_trainers):
            return CollectEvidence("stall", is_thorough=True, has_been_thorough=True)
        return KeepRunning()

    def _end_with(self, fault: Fault) -> AttemptResult:
        culprit, rules, job = fault.culprit, self._rules, self._job
        may_be_a_stop = culprit.status and (fault.cause == "signal" or culprit.is_spawned)
        if may_be_a_stop and (number := restarts.stop_requested_by(culprit.status or 0, rules.stop_signals)):
            if job.reassignment == "wrap_up":
                return self._without_fault("change")
            return AttemptResult("stop", node=culprit.node, stop=(number, culprit.rank))
        refusal = next((each.refusal for each in self._reports if each.refusal), None)
        can_resume = max(each.resume for each in self._reports).is_possible
        seconds = max(each.seconds for each in self._reports)
        failed = FailedAttempt(fault, self._progressed, refusal, can_resume, seconds)
        is_outage = restarts.is_outage(job.history, failed, rules.budget)
        history = job.history.after(failed, is_outage)
        is_free = job.is_handing_over and not (fault.is_fatal or refusal)
        give_up = None if is_free else restarts.give_up(history, rules.budget, is_outage)
        others = [each.rank for each in self._ranks if each is not culprit and each.status != 0 and not each.is_host]
        return AttemptResult(
            "fault",
            fault,
            culprit.node,
            _spans(others),
            failed.progressed,
            refusal,
            give_up,
            is_cordoned=fault.is_certain and 0 < rules.node_faults <= job.fault_counts[culprit.node] + 1,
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
