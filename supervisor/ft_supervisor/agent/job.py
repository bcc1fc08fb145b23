"""The job's main loop on this node: get ready, be assigned ranks, run an attempt, and repeat until the job ends.

`policy.assignment` decides whether there is another attempt, and `policy.restarts` counts them against the budget.
"""

import contextlib
import time
from collections.abc import Mapping

from ft_supervisor.agent import recovery
from ft_supervisor.agent.shutdown import ExitStatus, Shutdown
from ft_supervisor.config import slurm
from ft_supervisor.control import rollback_service
from ft_supervisor.control.server import ControlServer
from ft_supervisor.events import schema
from ft_supervisor.monitor.progress import ProgressMonitor
from ft_supervisor.monitor.rank_monitor import RankMonitor
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.file_watchdog import FileWatchdog
from ft_supervisor.node.node import Node
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.drains import Drain
from ft_supervisor.policy.updates import Assignment, JobEnd
from ft_supervisor.rendezvous.handler import NodeEvicted, RendezvousClosed
from ft_worker.protocol import exit_codes

_BETWEEN_CHECKS = 2.0


class Job:
    def __init__(
        self, node: Node, control: ControlServer, progress: ProgressMonitor, files: FileWatchdog, shutdown: Shutdown
    ) -> None:
        self._node, self._spec, self._rdzv = node, node.spec, node.rdzv
        self._control, self._progress, self._files, self._shutdown = control, progress, files, shutdown
        self._attempt: Attempt | None = None
        self._defect: str | None = None  # what keeps this node from ever running ranks again
        self._timeouts = JoinTimeouts()
        if settings := node.spec.rendezvous:
            self._timeouts = JoinTimeouts(settings.join_timeout, settings.last_call, settings.duplicate_rank_timeout)

    def run(self) -> ExitStatus:
        node = self._node
        with contextlib.closing(node.snapshot_service):
            try:
                node.connect()
                while True:
                    try:
                        return self._shutdown.after_job_end(self._run_attempts())
                    except NodeEvicted:
                        self._kill_ranks()
                        if drain := self._drain():
                            return self._status_after(drain)
                        if node.stop:
                            return self._shutdown.after_leaving(None, has_run=self._attempt is not None)
                        node.log.warn("the other nodes took this one for lost, and went on. It joins again.")
            except RendezvousClosed as error:
                self._kill_ranks()
                return self._shutdown.after_leaving(error, has_run=self._attempt is not None)
            except Exception:  # a bug in the launcher must not cost the state. Other nodes keep it by going on
                if self._rdzv.is_single_node:
                    self._kill_ranks()
                    self._shutdown.after_job_end(JobEnd(exit_codes.INTERNAL_ERROR, "the launcher has failed."))
                raise

    def _run_attempts(self) -> JobEnd:
        rdzv = self._rdzv
        problem = self._get_ready()  # before it joins, so that nobody waits for this node
        rdzv.join()
        self._node.agreed_values.share_stored()
        is_checked = not rdzv.job_state.is_running
        while True:
            rdzv.wait_for_attempt_end()
            if not is_checked:
                self._back_off()
                problem = None if rdzv.job_state.is_ending else self._get_ready()
            is_checked = False
            if isinstance(outcome := self._next_assignment(problem), JobEnd):
                return outcome
            if rdzv.job_state.is_running and rdzv.job_state.group_rank_of(rdzv.this_node.id) is not None:
                self._run_attempt(outcome)

    def _run_attempt(self, assignment: Assignment) -> None:
        """Return with the attempt's processes gone."""
        node = self._node
        node.pool.prepare(lambda: node.stop)
        self._files.repair()
        self._attempt = attempt = Attempt(node, assignment, self._attempt, self._control.injector)
        self._control.begin(attempt)
        self._progress.begin(attempt.group)
        try:
            attempt.start()
        except OSError as error:
            attempt.defect = f"its ranks cannot be started: {error}"
        result = RankMonitor(node, attempt).watch()
        node.setup_forks.end_attempt(
            has_progressed=bool(attempt.has_progressed()),
            is_resumed=attempt.uses_run and node.could_resume,
            is_own_fault=result.fault is not None and not result.fault.is_from_outside,
        )
        self._defect = recovery.end_ranks(attempt, result, node) or attempt.defect or attempt.exclusion or self._defect
        self._progress.end()
        rollback_service.after_attempt(node, attempt, result.last_step)

    def _kill_ranks(self) -> None:
        """End an attempt that the job goes on without."""
        self._node.setup_forks.drop("the job has gone on without this node")
        if self._attempt is not None and self._node.group is not None:
            self._defect = recovery.kill(self._attempt, self._node) or self._defect
            self._progress.end()

    def _back_off(self) -> None:
        """Delay the restart after a fault that may be an outage."""
        rdzv, result = self._rdzv, self._rdzv.job_state.last_result
        if result and result.delay and (outage := rdzv.job_state.history.outage) and not rdzv.job_state.is_ending:
            limit = self._spec.settings.outage_timeout
            self._node.log.emit(schema.BackingOff(result.delay, outage.seconds, limit, is_echo=not rdzv.has_decided))
            self._wait(result.delay)

    def _wait(self, seconds: float) -> bool:
        """Return False if the job, or this node's part in it, ends first."""
        node, rdzv = self._node, self._rdzv
        return not node.loop.until(lambda: node.stop or rdzv.job_state.is_ending or rdzv.is_closed, seconds)

    def _get_ready(self) -> str | None:
        """Return why this node cannot run ranks, or None. If the job can do without it, it leaves instead."""
        node = self._node
        if drain := self._drain():  # it stays for the sake of its state or the store, and no check may hold up the rest
            problem = self._defect or (self._unhealthy(drain.reason) if drain.is_unhealthy else None)
            return problem if drain.stage == "draining" else None
        if self._attempt is not None:
            recovery.wait_for_gpu_memory(self._attempt, node)
        if problem := self._defect or self._check_health():
            if not (self._rdzv.is_essential or self._drain()):
                raise RendezvousClosed(exit_codes.UNRECOVERABLE, f"this node leaves the job: {problem}.")
            return problem
        node.pool.prepare(lambda: node.stop)
        node.setup_forks.prepare(lambda: node.stop)
        return None

    def _check_health(self) -> str | None:
        node = self._node
        folders, deadline = [each.path for each in node.snapshot_service.caches], self._end_of_outage()
        while (reason := node.health.check(folders, lambda: node.stop)) and node.health.lacks_only_storage:
            if (left := deadline - time.monotonic()) <= 0:
                break
            node.log.warn_once(f"{reason}. Waiting for it to come back (--ft-outage-timeout).")
            if not self._wait(min(_BETWEEN_CHECKS, left)):
                return None
        return reason and self._unhealthy(reason)

    def _unhealthy(self, reason: str) -> str:
        return f"node {self._rdzv.this_node.name} is unhealthy: {reason}"

    def _drain(self) -> Drain | None:
        return self._rdzv.job_state.drain_of(self._rdzv.this_node.id)

    def _status_after(self, drain: Drain) -> ExitStatus:
        """`srun` exits with the highest code of its tasks, and may be set to end them all when one is not 0."""
        exit_code = 0 if slurm.is_in_a_step(self._node.environment.common) else exit_codes.DRAINED
        return ExitStatus(exit_code, f"this node was drained, and the job goes on without it: {drain.reason}.")

    def _end_of_outage(self) -> float:
        """Return until when to wait for storage. The server that has failed the ranks may hold the checked folders."""
        job_state = self._rdzv.job_state
        if not (job_state.last_result and job_state.last_result.is_outage and job_state.history.outage):
            return 0.0
        return self._node.attempt_ended_at + self._spec.settings.outage_timeout - job_state.history.outage.seconds

    def _next_assignment(self, problem: str | None) -> Assignment | JobEnd:
        """Take part in the round in which the leader assigns ranks to the nodes, or ends the job."""
        node, rdzv, attempt, began = self._node, self._rdzv, self._attempt, time.monotonic()
        count, last_arrival = 0, began

        def decide(answers: Mapping[str, NodeReady]) -> Assignment | JobEnd | None:
            nonlocal count, last_arrival
            now, has_changed = time.monotonic(), len(answers) != count
            count, last_arrival = len(answers), now if len(answers) > count else last_arrival
            outcome = assign_ranks(rdzv.job_state, answers, self._timeouts, now - began, now - last_arrival)
            if outcome is None and has_changed and (settings := self._spec.rendezvous):
                have = sum(not each.problem for each in answers.values())
                node.log.emit(schema.Waiting(settings.name, have, settings.min_nodes, settings.max_nodes))
            return outcome

        port = 0
        try:
            port = 0 if rdzv.is_single_node else node.stores.next_port()
        except OSError as error:
            problem = f"the ranks' store cannot be started: {error}"
        # With other nodes, any round may end the job after this answer: a stop may come, or too few nodes.
        may_end = rdzv.job_state.is_ending or not rdzv.is_single_node
        unsaved = [each.name for each in node.snapshot_service.unsaved()] if may_end else []
        uses_run, saved_step = (attempt.uses_run, attempt.saved_step) if attempt else (False, None)
        seed = rdzv.job_state.shared_values.get("seed", node.environment.seed.kept)
        answer = NodeReady(port, problem, uses_run, saved_step, unsaved, seed, node.setup_forks.is_ready)
        return rdzv.run_round(answer, decide)
