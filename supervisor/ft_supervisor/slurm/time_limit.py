"""Notices that the job's time limit is near. The limit can change, and a suspension moves it, so it is asked again."""

import math
import random
import signal
import time

from ft_supervisor.node.node import Node
from ft_supervisor.policy.requeues import JobState
from ft_supervisor.slurm.controller import Controller

_LEAST_INTERVAL, _MOST_INTERVAL, _QUESTIONS_A_JOB = 5.0, 300.0, 50
_HEAD_START = 30.0
_BEYOND_THE_GRACE = 30.0  # for the flush and the requeue


class TimeLimit:
    def __init__(self, node: Node, controller: Controller, end_time: str, is_leader: bool) -> None:
        """The controller serves a whole cluster, so only the leader keeps asking. The others are its fallback."""
        margin, meeting = node.spec.settings.time_limit_margin, node.spec.rendezvous
        self.margin = node.spec.grace + _BEYOND_THE_GRACE if margin is None else margin
        self._node, self._controller, self._is_leader = node, controller, is_leader
        self._ends_at = int(end_time) if end_time.isdecimal() else math.inf
        self._is_first = True
        if self.margin and is_leader:
            self._ask()
        elif self.margin:
            node.loop.after(_HEAD_START + random.uniform(0, meeting.most / 5 if meeting else 0), self._ask)

    def _ask(self) -> None:
        self._controller.ask(self._hear)

    def _hear(self, job: JobState | str) -> None:
        node = self._node
        if node.stop or node.team.ledger.is_ending or node.team.ledger.end:
            return
        if isinstance(job, str):
            left = limit = self._ends_at - time.time()
            if left == math.inf and self._is_leader:
                node.log.warn_once(f"the Slurm job's time limit is not known: {job}. A warning signal still works.")
        else:
            left, limit = job.time_left, job.time_limit
            self._ends_at = time.time() + left
        if self._is_first and left < math.inf:
            # Otherwise a short job would be requeued again and again without a step.
            self._is_first, self.margin = False, min(self.margin, max(limit, 0) / 2)
        if left <= self.margin:
            node.log.emit("time_limit", job=self._controller.job, seconds_left=max(left, 0))
            node.stop.make(signal.SIGUSR1)
        elif self._is_leader:
            interval = min(max(limit / _QUESTIONS_A_JOB, _LEAST_INTERVAL), _MOST_INTERVAL)
            node.loop.after(min(left - self.margin, interval), self._ask)
        elif left < math.inf:
            node.loop.after(left - self.margin + _LEAST_INTERVAL, self._ask)
