"""The rank monitor: watches this node's ranks, calls a review when something is amiss, and reports to each review."""

import math
import time
from collections.abc import Mapping
from typing import Literal

from ft_supervisor.monitor import evidence as testimony
from ft_supervisor.monitor.evidence import OomKills
from ft_supervisor.monitor.stall_detector import StallDetector
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import attribution, hangs, restarts
from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport, NodeTimers
from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.restarts import Resumability
from ft_supervisor.policy.updates import AnalysisReason, AttemptResult, CollectEvidence, KeepRunning

# A check that comes this late means that the launcher itself was not running. A frozen cgroup gets no SIGCONT.
_OVERSLEPT = 0.5
_LONGEST_LOOK = 4.0  # at ranks that do not answer. A check that takes longer has been suspended too


class RankMonitor:
    def __init__(self, node: Node, attempt: Attempt) -> None:
        self._node, self._rdzv, self._attempt, self._roster = node, node.rdzv, attempt, attempt.group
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
            self._stalls = StallDetector(node, self._roster, attempt.assignment.world_size, self._is_over)
        self._oom_kills = OomKills()
        self._noticed_at = 0.0  # the end of the watch, before the evidence was gathered
        self._has_finished = self._has_timeout = False
        self._acquitted_at, self._quiet_for = -math.inf, 0.0
        self._reports: Mapping[str, NodeReport] = {}  # of the last meeting: of all nodes on the one that decided it

    def watch(self) -> AttemptResult:
        """Return what ends the attempt."""
        while True:
            self._wait_for_call()
            if result := self._review():
                return result

    def _is_over(self) -> bool:
        """Say whether there is something more urgent than a look."""
        return bool(self._rdzv.job_state.stop or self._node.stop or self._attempt.is_broken)

    def _wait_for_call(self) -> None:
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
                self._oom_kills.look()
                times = [self._time_to_ask(each) for each in self._deadlines(now)]
                why = "overdue" if any(each <= now for each in times) else None
                if self._stalls and self._stalls.is_warning_due:
                    why = why or "stall"
                due = min([now + node.spec.check_interval, *(each for each in times if each > now)])
                due = max(due, min(time.monotonic(), now + _LONGEST_LOOK))
            if why:
                rdzv.pending_analysis(why)
                node.loop.until(lambda: rdzv.is_analysis_due)
            if rdzv.is_analysis_due:
                return

    def _time_to_ask(self, deadline: Deadline) -> float:
        """One that has passed here may rest on another node, as during its long section. Then ask less often."""
        if deadline.at > self._acquitted_at:
            return deadline.at
        return self._acquitted_at + min(deadline.limit, self._quiet_for)

    def _deadlines(self, now: float) -> list[Deadline]:
        clocks = self._read_clocks(now)
        return [*hangs.deadlines(clocks.watched, clocks.awake_since, self._rules.heartbeat_limit), *clocks.stalls]

    def _read_clocks(self, now: float) -> NodeTimers:
        watched, awake_since = [rank.watched(now) for rank in self._roster.living], self._node.loop.awake_since
        set_by_user = hangs.deadlines(watched, awake_since, self._rules.heartbeat_limit)
        self._has_timeout = any(math.isfinite(each.limit) for each in set_by_user)
        is_overdue = bool(set_by_user) and self._time_to_ask(set_by_user[0]) <= now
        stalls = [] if self._stalls is None or is_overdue else self._stalls.check(now, self._has_timeout)
        return NodeTimers(watched, stalls, awake_since, self._stalls is not None and self._stalls.is_asleep(now))

    def _review(self) -> AttemptResult | None:
        rdzv, attempt = self._rdzv, self._attempt
        before: CollectEvidence | None = None
        clocks = None
        if attempt.must_be_redone:
            attempt.correct_template()
        if rdzv.job_state.pending_analysis == "failure":
            self._roster.look(is_brief=True)
        elif rdzv.job_state.pending_analysis == "overdue":
            clocks = self._read_clocks(time.monotonic())
        while True:

            def judge(
                reports: Mapping[str, NodeReport], before: CollectEvidence | None = before
            ) -> KeepRunning | CollectEvidence | AttemptResult:
                self._reports = reports
                return FaultAnalysis(rdzv.job_state, reports, before, self._rules, rdzv.round_started_at).outcome()

            called_at, report = rdzv.round_started_at, self._report(clocks)
            self._reports = {rdzv.this_node.id: report}
            outcome = rdzv.run_round(report, judge)
            if isinstance(outcome, AttemptResult):
                self._pronounce(outcome)
                return outcome
            if isinstance(outcome, KeepRunning):
                self._carry_on(outcome, called_at)
                return None
            self._look_again(before := outcome, report)

    def _report(self, clocks: NodeTimers | None) -> NodeReport:
        attempt, stalls, evidence = self._attempt, self._stalls, self._roster.evidence()
        started = {rank.pid for rank in self._roster.started}
        failures = [(each.status, each.rank) for each in evidence if each.pid in started and each.status]
        stop = attempt.stop_heard
        if attempt.failed_at is None:
            for status, rank in failures:
                number = restarts.stop_requested_by(status, self._rules.stop_signals)
                stop = stop or ((number, rank) if number else None)
            attempt.stop_heard = stop
            if failures and not stop and not attempt.must_be_redone:
                attempt.failed_at = self._noticed_at
        state: Literal["running", "finished", "failed", "redo"] = "finished" if attempt.has_finished else "running"
        stall = None
        if stalls and self._rdzv.job_state.pending_analysis == "stall":
            stall, stalls.is_warning_due = stalls.stall(time.monotonic(), self._has_timeout), False
        return NodeReport(
            evidence,
            "redo" if attempt.must_be_redone else "failed" if failures else state,
            self._noticed_at,
            time.monotonic(),
            stop,
            has_trainers=bool(self._roster.trainers),
            can_wrap_up=self._rdzv.job_state.is_reassignment_due and attempt.can_wrap_up(),
            has_oom_kill=bool(failures or any(each.error for each in evidence)) and self._oom_kills.is_recent(),
            progressed=attempt.has_progressed(),
            refusal=attempt.refusal,
            last_step=attempt.last_step(),
            progress_at=stalls.clock.progress_at if stalls else None,
            clocks=clocks,
            stall=stall,
            resume=self._resume(),
            seconds=time.monotonic() - self._node.attempt_ended_at,
        )

    def _resume(self) -> Resumability:
        """An attempt that has not come as far as `Run` yet is judged by those before it."""
        earlier = Resumability.EARLIER if self._node.could_resume or self._attempt.uses_run else Resumability.UNKNOWN
        return max([earlier, *(rank.resume() for rank in self._roster.all_ranks)])

    def _look_again(self, update: CollectEvidence, report: NodeReport) -> None:
        node = self._node
        if update.is_thorough:
            until = (lambda: node.stop) if update.why == "failure" else self._is_over
            self._roster.look(is_thorough=self._stalls is not None, until=until)
        if update.pause and update.only in (None, self._rdzv.this_node.id):
            fates = _fates(list(report.ranks))
            node.loop.until(lambda: node.stop or _fates(self._roster.evidence()) != fates, update.pause)

    def _carry_on(self, update: KeepRunning, called_at: float) -> None:
        if update.quiet_for is not None:
            self._acquitted_at, self._quiet_for = called_at, update.quiet_for
        if update.reassignment == "wrap_up":
            self._attempt.wrap_up()
        if update.is_stalled:
            reports = [each for each in self._reports.values() if each.has_trainers] or [*self._reports.values()]
            awaited = attribution.awaited(self._evidence())
            self._log(
                "stall",
                seconds=min(each.at - (each.progress_at or each.at) for each in reports),
                is_idle=all(each.stall and each.stall.is_idle for each in reports),
                rank=awaited[0].rank if len(awaited) == 1 else None,
            )

    def _pronounce(self, result: AttemptResult) -> None:
        job_state, attempt = self._rdzv.job_state, self._attempt
        self._node.could_resume, self._node.attempt_ended_at = self._resume().is_possible, time.monotonic()
        if result.why == "fault":
            self._log("fault", **testimony.of_fault(result, job_state.name_of(result.node)))
        elif result.why == "lost":
            self._log("fault", **testimony.of_loss(job_state))
        if result.why in ("fault", "lost"):
            attempt.failed_at = attempt.failed_at or self._noticed_at

    def _evidence(self) -> list[Evidence]:
        return [rank for report in self._reports.values() for rank in report.ranks]

    def _log(self, kind: str, **fields: object) -> None:
        """The node that has decided has every rank's stack. The others log their own."""
        echo = {} if self._rdzv.has_decided else {"is_echo": True}
        self._node.log.emit(kind, **fields, **testimony.fields(self._evidence(), self._node), **echo)


def _fates(ranks: list[Evidence]) -> list[object]:
    return [(each.status, each.error) for each in ranks]
