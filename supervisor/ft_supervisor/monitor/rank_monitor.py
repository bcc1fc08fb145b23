"""Watches this node's ranks until the attempt has a result.

A node only detects that a rank has failed or passed a limit, since the cause may be on another node. It then requests
an analysis: every node reports its evidence, and the leader decides with `policy.analysis`.
"""

import functools
import math
import time
from collections.abc import Mapping, Sequence
from typing import Literal

from ft_supervisor.events import schema
from ft_supervisor.monitor.evidence import OomKills, fault_event, logged_ranks, stacks_path
from ft_supervisor.monitor.stall_detector import StallDetector
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import attribution, hangs, restarts
from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport, NodeTimers
from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.updates import AnalysisReason, AttemptResult, CollectEvidence, KeepRunning

# A check that comes this late means that the launcher itself was not running. A frozen cgroup gets no SIGCONT.
_OVERSLEPT = 0.5
_LONGEST_CHECK = 4.0  # when ranks do not answer. A check that takes longer has been suspended too


class RankMonitor:
    def __init__(self, node: Node, attempt: Attempt) -> None:
        self._node, self._rdzv, self._attempt, self._group = node, node.rdzv, attempt, attempt.group
        spec, settings = node.spec, node.spec.settings
        self._rules = AnalysisRules(
            spec.budget,
            settings.max_node_faults,
            settings.fatal_exit_codes,
            spec.stop_signals,
            settings.rank_heartbeat_timeout,
        )
        self._stalls = None
        if settings.hang_detection:
            self._stalls = StallDetector(node, self._group, attempt.assignment.world_size, self._is_interrupted)
        self._oom_kills = OomKills()
        self._noticed_at = 0.0  # when something was last noticed, before the evidence was gathered
        self._has_finished = self._has_timeout = self._has_reported_stuck = False
        self._cleared_at, self._quiet_for = -math.inf, 0.0  # the last analysis with no hang, and its next deadline
        self._reports: Mapping[str, NodeReport] = {}  # of the last round. Only the node that decided has them all

    def watch(self) -> AttemptResult:
        """Return what ends the attempt."""
        while True:
            self._wait_for_analysis()
            if result := self._analyze():
                return result

    def _is_interrupted(self) -> bool:
        """Say whether there is something more urgent than a stack sample."""
        return bool(self._rdzv.job_state.stop or self._node.stop or self._attempt.is_broken)

    def _is_stalled(self) -> bool:
        return self._stalls is not None and self._stalls.is_still_stalled(time.monotonic(), self._has_timeout)

    def _is_stuck(self) -> bool:
        return bool(self._rdzv.job_state.restart) and self._is_stalled() and not self._node.saves.is_writing

    def _wait_for_analysis(self) -> None:
        node, rdzv, attempt, due = self._node, self._rdzv, self._attempt, time.monotonic()

        def is_due() -> bool:
            return rdzv.is_analysis_due or attempt.is_broken or attempt.has_finished != self._has_finished

        while True:
            why: AnalysisReason | None = None
            if node.loop.until(is_due, due - time.monotonic()):
                self._noticed_at = time.monotonic()
                node.loop.catch_up()  # a rank's last message, or the signal that explains its exit
                if attempt.has_finished and not self._has_finished:
                    self._has_finished = True
                    rdzv.report_finished()
                why = "failure" if attempt.is_broken else None
            else:
                # Before the slots are read, so that a delay here cannot make a rank look late.
                self._noticed_at = now = time.monotonic()
                if now > due + _OVERSLEPT or node.guard.is_suspended() or not rdzv.has_lease:
                    node.loop.note_suspension()
                self._oom_kills.poll()
                times = [self._time_to_report(each) for each in self._deadlines(now)]
                why = "overdue" if any(each <= now for each in times) else None
                if self._stalls and self._stalls.is_warning_due:
                    why = why or "stall"
                if attempt.awaited is not None and not self._is_stalled():
                    attempt.awaited = None
                if self._is_stuck() and not self._has_reported_stuck:
                    why = why or "other"
                self._has_reported_stuck &= self._is_stuck()
                due = min([now + node.spec.check_interval, *(each for each in times if each > now)])
                due = max(due, min(time.monotonic(), now + _LONGEST_CHECK))
            if why:
                rdzv.request_analysis(why)
                node.loop.until(lambda: rdzv.is_analysis_due)
            if rdzv.is_analysis_due:
                return

    def _time_to_report(self, deadline: Deadline) -> float:
        """A limit that has passed here may be excused by a long section on another node. Report it less often then."""
        if deadline.at > self._cleared_at:
            return deadline.at
        return self._cleared_at + min(deadline.limit, self._quiet_for)

    def _deadlines(self, now: float) -> list[Deadline]:
        timers = self._read_timers(now)
        return [*hangs.deadlines(timers.watched, timers.awake_since, self._rules.heartbeat_limit), *timers.stalls]

    def _read_timers(self, now: float) -> NodeTimers:
        watched, awake_since = [rank.read_timers(now) for rank in self._group.living], self._node.loop.awake_since
        set_by_user = hangs.deadlines(watched, awake_since, self._rules.heartbeat_limit)
        self._has_timeout = any(math.isfinite(each.limit) for each in set_by_user)
        is_overdue = bool(set_by_user) and self._time_to_report(set_by_user[0]) <= now
        if self._stalls is None:
            return NodeTimers(watched, [], awake_since)
        stalls = [] if is_overdue else self._stalls.check(now, self._has_timeout)
        return NodeTimers(watched, stalls, awake_since, self._stalls.is_asleep(now), self._stalls.clock.active_at)

    def _analyze(self) -> AttemptResult | None:
        """Report to the leader, in as many rounds as it asks for. Return None if the attempt goes on."""
        rdzv = self._rdzv
        if rdzv.job_state.pending_analysis == "failure":
            self._group.sample_stacks(is_brief=True)
        timers = self._read_timers(time.monotonic()) if rdzv.job_state.pending_analysis == "overdue" else None
        previous: CollectEvidence | None = None
        while True:
            requested_at, report = rdzv.round_started_at, self._report(timers)
            self._reports = {rdzv.this_node.id: report}
            outcome = rdzv.run_round(report, functools.partial(self._decide, previous))
            if isinstance(outcome, AttemptResult):
                self._record_result(outcome)
                return outcome
            if isinstance(outcome, KeepRunning):
                self._keep_running(outcome, requested_at)
                return None
            self._collect_evidence(previous := outcome, report)

    def _decide(
        self, previous: CollectEvidence | None, reports: Mapping[str, NodeReport]
    ) -> KeepRunning | CollectEvidence | AttemptResult:
        """This runs only on the leader."""
        rdzv, self._reports = self._rdzv, reports
        return FaultAnalysis(rdzv.job_state, reports, previous, self._rules, rdzv.round_started_at).outcome()

    def _report(self, timers: NodeTimers | None) -> NodeReport:
        attempt, stalls, evidence = self._attempt, self._stalls, self._group.evidence()
        started = {rank.pid for rank in self._group.started}
        failures = [(each.status, each.rank) for each in evidence if each.pid in started and each.status]
        stop = attempt.stop_signal
        if attempt.failed_at is None:
            for status, rank in failures:
                number = restarts.stop_requested_by(status, self._rules.stop_signals)
                stop = stop or ((number, rank) if number else None)
            attempt.stop_signal = stop
            if failures and not stop and attempt.defect is None:
                attempt.failed_at = self._noticed_at
        state: Literal["running", "finished", "failed", "redo"] = "finished" if attempt.has_finished else "running"
        stall = None
        if stalls and self._rdzv.job_state.pending_analysis == "stall":
            stall, stalls.is_warning_due = stalls.stall(time.monotonic(), self._has_timeout), False
        self._has_reported_stuck = self._is_stuck()
        return NodeReport(
            evidence,
            "redo" if attempt.defect is not None else "failed" if failures else state,
            self._noticed_at,
            time.monotonic(),
            stop,
            has_trainers=bool(self._group.trainers),
            can_wrap_up=self._rdzv.job_state.is_reassignment_due and attempt.can_wrap_up(),
            has_oom_kill=bool(failures or any(each.error for each in evidence)) and self._oom_kills.is_recent(),
            progressed=attempt.has_progressed(),
            refusal=attempt.refusal,
            last_step=attempt.last_step(),
            progress_at=stalls.clock.progress_at if stalls else None,
            timers=timers,
            stall=stall,
            resume=attempt.resumability(),
            seconds=time.monotonic() - self._node.attempt_ended_at,
            is_stuck=self._has_reported_stuck,
            lacks_state=self._has_reported_stuck and attempt.lacks_state(),
        )

    def _collect_evidence(self, update: CollectEvidence, report: NodeReport) -> None:
        node = self._node
        if update.is_thorough:
            is_cancelled = (lambda: node.stop) if update.why == "failure" else self._is_interrupted
            self._group.sample_stacks(is_thorough=self._stalls is not None, is_cancelled=is_cancelled)
        if update.pause and update.only in (None, self._rdzv.this_node.id):
            outcomes = _outcomes(report.ranks)
            node.loop.until(lambda: node.stop or _outcomes(self._group.evidence()) != outcomes, update.pause)

    def _keep_running(self, update: KeepRunning, requested_at: float) -> None:
        if update.quiet_for is not None:
            self._cleared_at, self._quiet_for = requested_at, update.quiet_for
        if update.reassignment == "wrap_up":
            self._attempt.wrap_up()
        if update.is_stalled:
            self._attempt.awaited = {rank for first, last in update.awaited for rank in range(first, last + 1)}
            reports = [each for each in self._reports.values() if each.has_trainers] or [*self._reports.values()]
            awaited = attribution.awaited(self._evidence())
            event = schema.Stall(
                seconds=min(each.at - (each.progress_at or each.at) for each in reports),
                is_idle=all(each.stall and each.stall.is_idle for each in reports),
                rank=awaited[0].rank if len(awaited) == 1 else None,
                ranks=logged_ranks(self._evidence()),
                stacks=stacks_path(self._node),
                is_echo=not self._rdzv.has_decided,
            )
            self._node.log.emit(event)

    def _record_result(self, result: AttemptResult) -> None:
        node, attempt = self._node, self._attempt
        node.could_resume, node.attempt_ended_at = attempt.resumability().is_possible, time.monotonic()
        if result.why in ("fault", "lost"):
            node.log.emit(fault_event(result, self._evidence(), node))
            attempt.failed_at = attempt.failed_at or self._noticed_at

    def _evidence(self) -> list[Evidence]:
        """Return that of every rank on the node that has decided, and on any other node that of its own ranks."""
        return [rank for report in self._reports.values() for rank in report.ranks]


def _outcomes(ranks: Sequence[Evidence]) -> list[object]:
    return [(each.status, each.error) for each in ranks]
