"""Keeps this node's part of the job's status up to date. It reads the ranks' slots, and asks them nothing."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ft_supervisor.control.status import checkpoint_in
from ft_supervisor.events.log import Event
from ft_supervisor.node.rank import Rank
from ft_worker.protocol.messages import Message

if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt
    from ft_supervisor.node.node import Node

_PERIOD = 0.5
_WINDOW = 20  # samples with a new step, over which the step time is taken


class Sampler:
    def __init__(self, node: "Node", step_of: Callable[[Rank], int | None]) -> None:
        self._node, self._step_of = node, step_of
        self._attempt: Attempt | None = None
        self._steps: dict[Rank, deque[tuple[float, int]]] = {}
        self._checkpoint: tuple[float, Message | None] = 0.0, None
        self._failed_save: tuple[float, str | None] = 0.0, None
        node.log.views.append(self._note)
        self._tick()

    def begin(self, attempt: "Attempt") -> None:
        self._attempt, self._steps = attempt, {}

    def sample(self) -> Message:
        node, attempt, now = self._node, self._attempt, time.monotonic()
        ranks = [rank for rank in attempt.roster.everyone if not rank.is_host] if attempt else []
        self._steps = {rank: self._steps.get(rank) or deque(maxlen=_WINDOW) for rank in ranks}
        return {
            "time": time.time(),
            "node_timeout": node.spec.rendezvous.node_timeout if node.spec.rendezvous else 0.0,
            "state": self._state(),
            "attempt": attempt.number if attempt else None,
            "world_size": attempt.seat.world_size if attempt else 0,
            "restarts": attempt.restarts if attempt else 0,
            "max_restarts": node.team.ledger.history.most_restarts(node.spec.budget),
            "uses_run": attempt is not None and attempt.uses_run,
            "total_steps": max((each.total_steps or 0 for rank in ranks for each in rank.readings()), default=0),
            "checkpoint": self._checkpoint,
            "failed_save": self._failed_save,
            "ranks": [self._of_rank(rank, now) for rank in ranks],
        }

    def _state(self) -> str:
        if self._node.stop or self._node.team.ledger.is_ending:
            return "stopping"
        if self._attempt is None:
            return "starting"
        return "running" if self._attempt.failed_at is None and self._node.team.ledger.is_running else "restarting"

    def _tick(self) -> None:
        self._node.team.publish("status", self.sample())
        self._node.loop.after(_PERIOD, self._tick)

    def _note(self, event: Event) -> None:
        if checkpoint := checkpoint_in(event):
            self._checkpoint, self._failed_save = (event["time"], checkpoint), (event["time"], None)
        elif event["kind"] == "warning" and " was not saved in " in event["text"]:
            self._failed_save = event["time"], event["text"]

    def _of_rank(self, rank: Rank, now: float) -> Message:
        step, history = self._step_of(rank), self._steps[rank]
        reading = next((each for each in reversed(rank.readings()) if each.attached_at is not None), None)
        beat = reading and reading.last_heartbeat
        # Start-up is no step, so the history begins once the attempt has made one.
        has_stepped = beat or (rank.probe and rank.probe.steps)
        if step is not None and has_stepped and (not history or history[-1][1] != step):
            history.append((beat if beat and reading and reading.step is not None else now, step))
        (began, first), (ended, last) = (history[0], history[-1]) if history else ((0.0, 0), (0.0, 0))
        section = max(reading.sections, key=lambda each: each.since, default=None) if reading else None
        # Before its first heartbeat a client's silence counts from its start. With no client, a step stands in for one.
        heard_at = (beat or reading.attached_at) if reading else ended if history else None
        is_stopped = rank.stopped_since is not None
        return {
            "rank": rank.number,
            "pid": rank.pid,
            "state": ("frozen" if is_stopped else "running") if rank.is_alive else "failed" if rank.status else "done",
            "step": step,
            "step_time": (ended - began) / (last - first) if last > first else None,
            "section": section and section.name,
            "section_age": section and max(now - section.since, 0.0),
            "section_limit": section and section.limit,
            "heartbeat_age": heard_at and max(now - heard_at, 0.0),
            "heartbeat_limit": reading and (reading.heartbeat_limit if beat else reading.initial_limit),
        }
