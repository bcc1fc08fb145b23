"""The launcher's part in a Slurm job: to stop before the time limit, and to requeue the job after a warning."""

import os
import signal
from collections.abc import Mapping

from ft_supervisor.node.ending import Ending
from ft_supervisor.node.node import Node
from ft_supervisor.policy import requeues
from ft_supervisor.policy.requeues import Decision, JobState
from ft_supervisor.slurm.controller import Controller
from ft_supervisor.slurm.time_limit import TimeLimit
from ft_worker.protocol import exit_codes

_TRIES, _BETWEEN_TRIES = 3, 2.0
_CANNOT_RESUME = (
    "it may train from the start again and overwrite what it has saved. "
    "If the script resumes by itself, add --ft-requeue on"
)


class Allocation:
    def __init__(self, node: Node, environment: Mapping[str, str]) -> None:
        self._node, self._controller = node, Controller(environment, node.loop)
        restarts = environment.get("SLURM_RESTART_COUNT", "")
        self._restarts = int(restarts) if restarts.isdecimal() else 0
        self._is_leader = node.team.is_alone or environment.get("SLURM_PROCID", "0") == "0"
        # Slurm sets the variable from 23.02 on.
        self._limit = TimeLimit(node, self._controller, environment.get("SLURM_JOB_END_TIME", ""), self._is_leader)

    def conclude(self, ending: Ending) -> Ending:
        """Requeue the job, if that is due and this launcher's to do. Call it once the state is on disk."""
        node, number = self._node, self._node.stop.signal
        if ending.exit_code != exit_codes.STOPPED or number is None or not requeues.may_be_a_warning(number):
            return ending
        # At a terminal, the batch job is somebody's notebook or shell server.
        if not node.spec.settings.requeue or os.isatty(0) or not (ending.closes_job or self._stands_in(number)):
            return ending
        for remaining in reversed(range(_TRIES)):  # a busy controller times requests out
            decision, is_final = self._try(number)
            if is_final or not remaining:
                break
            node.loop.until(lambda: False, _BETWEEN_TRIES)
        node.log.emit("requeue", job=self._controller.job, **decision._asdict())
        if not decision.is_requeued:
            return ending
        return ending._replace(summary=f"stopped, and requeued Slurm job {self._controller.job}: {decision.reason}.")

    def _stands_in(self, number: int) -> bool:
        """Nobody closes a job that is stopped before its nodes have met."""
        ledger = self._node.team.ledger
        if ledger.attempt >= 0 or ledger.end:
            return False
        return self._is_leader or (number != signal.SIGTERM and not self._node.stop.has_reached_everyone)

    def _may_start_again(self) -> bool:
        """A warning signal is the user's own request. The time limit and preemption are not."""
        spec = self._node.spec
        is_asked_for = "requeue" in spec.settings.given or (spec.is_max_restarts_given and spec.max_restarts > 0)
        return is_asked_for or self._node.could_resume or self._node.team.ledger.attempt < 0

    def _try(self, number: int) -> tuple[Decision, bool]:
        """Return what has become of the job, and whether another try would give the same."""
        if not self._controller.can_requeue:
            return Decision(False, "there is no scontrol on PATH. Submit it again, or requeue it from outside"), True
        states: list[JobState | str] = []
        self._controller.ask(states.append)
        self._node.loop.until(lambda: states)
        if isinstance(job := states[0], str):
            return Decision(False, f"{job}, so it may have been cancelled"), False
        most = self._node.spec.settings.max_requeues
        if not (decision := requeues.decide(number, job, self._restarts, most, self._limit.margin)).is_requeued:
            return decision, True
        if (job.is_preempted or job.time_left <= self._limit.margin) and not self._may_start_again():
            return Decision(False, _CANNOT_RESUME), True
        problems: list[str | None] = []
        self._controller.requeue(problems.append)
        self._node.loop.until(lambda: problems)
        return (decision, True) if problems[0] is None else (Decision(False, problems[0]), False)
