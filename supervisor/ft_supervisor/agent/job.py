"""The job, as one node takes part in it: muster after muster, with an attempt between each two, until one ends it."""

import contextlib
import time
from collections.abc import Mapping

from ft_supervisor.agent import recovery
from ft_supervisor.agent.shutdown import ExitStatus, Shutdown
from ft_supervisor.monitor.rank_monitor import RankMonitor
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.updates import Assignment, JobEnd
from ft_supervisor.rendezvous.handler import NodeEvicted, RendezvousClosed
from ft_worker.protocol import exit_codes

_BETWEEN_CHECKS = 2.0


class Job:
    def __init__(self, node: Node, program: list[str], arguments: list[str]) -> None:
        """`program` and `arguments` are the launcher's own command line."""
        self._node, self._spec, self._rdzv = node, node.spec, node.rdzv
        self._endings = Shutdown(node, program, arguments)
        self._attempt: Attempt | None = None
        self._defect: str | None = None  # what keeps this node from ever running ranks again
        self._patience = JoinTimeouts()
        if meeting := node.spec.rendezvous:
            self._patience = JoinTimeouts(meeting.join_timeout, meeting.last_call, meeting.duplicate_rank_timeout)

    def run(self) -> ExitStatus:
        with contextlib.closing(self._node.snapshot_service):
            return self._run()

    def _run(self) -> ExitStatus:
        node = self._node
        try:
            node.make_contact()
        except RendezvousClosed as error:
            return self._endings.parted(error, None)
        while True:
            try:
                return self._take_part()
            except (NodeEvicted, RendezvousClosed) as error:
                if self._attempt is not None and node.teardown is not None:
                    self._defect = self._defect or recovery.kill(self._attempt, node)
                if isinstance(error, RendezvousClosed) or node.stop:
                    return self._endings.parted(error if isinstance(error, RendezvousClosed) else None, self._attempt)
                node.log.emit("warning", text="the other nodes took this one for lost, and went on. It joins again.")

    def _take_part(self) -> ExitStatus:
        rdzv = self._rdzv
        problem = self._get_ready()  # before it joins, so that nobody waits for this node
        rdzv.join()
        is_checked = not rdzv.job_state.is_running
        while True:
            if self._attempt is None and rdzv.job_state.attempt >= 0:
                self._node.pool.expect_restart()
            rdzv.wait_for_attempt_end()
            if not is_checked:
                self._back_off()
                problem = None if rdzv.job_state.is_ending else self._get_ready()
            is_checked = False
            if isinstance(outcome := self._muster(problem), JobEnd):
                return self._endings.ended(outcome)
            if rdzv.job_state.is_running and rdzv.job_state.group_rank_of(rdzv.this_node.id) is not None:
                self._run_attempt(outcome)

    def _back_off(self) -> None:
        node, rdzv, result = self._node, self._rdzv, self._rdzv.job_state.last_result
        if result and result.delay and (outage := rdzv.job_state.history.outage) and not rdzv.job_state.is_ending:
            limit = self._spec.settings.outage_timeout
            echo = {} if rdzv.has_decided else {"is_echo": True}
            node.log.emit("backing_off", seconds=result.delay, waited=outage.seconds, limit=limit, **echo)
            self._wait(result.delay)

    def _wait(self, seconds: float) -> bool:
        """Return False if the job, or this node's part in it, ends first."""
        node, rdzv = self._node, self._rdzv
        return not node.loop.until(lambda: node.stop or rdzv.job_state.is_ending or rdzv.is_closed, seconds)

    def _get_ready(self) -> str | None:
        """Return what ails the store's host, or a node that is alone. Any other node leaves because of it."""
        node = self._node
        if self._attempt is not None:
            recovery.wait_for_gpus(self._attempt, node)
        if problem := self._defect or self._ailment():
            if not self._rdzv.is_essential:
                raise RendezvousClosed(exit_codes.UNRECOVERABLE, f"this node leaves the job: {problem}.")
            return problem
        node.pool.prepare(lambda: node.stop)
        return None

    def _ailment(self) -> str | None:
        node = self._node
        folders, deadline = [each.path for each in node.snapshot_service.caches], self._end_of_outage()
        while (reason := node.health.check(folders, lambda: node.stop)) and node.health.lacks_only_storage:
            if (left := deadline - time.monotonic()) <= 0:
                break
            node.log.warn_once(f"{reason}. Waiting for it to come back (--ft-outage-timeout).")
            if not self._wait(min(_BETWEEN_CHECKS, left)):
                return None
        return reason and f"node {self._rdzv.this_node.name} is unhealthy: {reason}"

    def _end_of_outage(self) -> float:
        """The server that has failed the ranks may hold the folders that are checked, too."""
        job_state = self._rdzv.job_state
        if not (job_state.last_result and job_state.last_result.is_outage and job_state.history.outage):
            return 0.0
        return self._node.attempt_ended_at + self._spec.settings.outage_timeout - job_state.history.outage.seconds

    def _muster(self, problem: str | None) -> Assignment | JobEnd:
        node, rdzv, attempt, began = self._node, self._rdzv, self._attempt, time.monotonic()
        arrival = (0, began)

        def judge(answers: Mapping[str, NodeReady]) -> Assignment | JobEnd | None:
            nonlocal arrival
            now, job_state = time.monotonic(), rdzv.job_state
            is_news = len(answers) != arrival[0]
            arrival = (len(answers), now if len(answers) > arrival[0] else arrival[1])
            outcome = assign_ranks(job_state, answers, self._patience, now - began, now - arrival[1])
            if outcome is None and is_news and (meeting := self._spec.rendezvous):
                have = sum(not each.problem for each in answers.values())
                node.log.emit(
                    "waiting", endpoint=meeting.name, have=have, least=meeting.min_nodes, most=meeting.max_nodes
                )
            return outcome

        port = 0
        try:
            port = 0 if rdzv.is_single_node else node.stores.offer()
        except OSError as error:
            problem = f"the ranks' store cannot be started: {error}"
        # With other nodes, any muster may end the job after this answer: a stop may come, or too few nodes.
        unsaved = (
            [each.name for each in node.snapshot_service.unsaved()]
            if rdzv.job_state.is_ending or not rdzv.is_single_node
            else []
        )
        uses_run, saved_step = (attempt.uses_run, attempt.saved_step) if attempt else (False, None)
        seed = rdzv.job_state.shared_values.get("seed", node.environment.seed.kept)
        return rdzv.run_round(NodeReady(port, problem, uses_run, saved_step, unsaved, seed), judge)

    def _run_attempt(self, assignment: Assignment) -> None:
        """Return with the attempt's processes gone."""
        node = self._node
        standbys = node.pool.take(lambda: node.stop)
        node.upkeep.repair()
        self._attempt = attempt = Attempt(node, assignment, self._attempt)
        node.teardown = attempt.teardown
        try:
            attempt.start(standbys)
        except OSError as error:
            attempt.defect = f"its ranks cannot be started: {error}"
        result = RankMonitor(node, attempt).watch()
        self._defect = recovery.end_ranks(attempt, result, node) or attempt.defect or self._defect
