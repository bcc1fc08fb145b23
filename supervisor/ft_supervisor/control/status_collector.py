"""Keeps this node's part of the job's status up to date. It reads the ranks' slots, and asks them nothing."""

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ft_supervisor.control.client import checkpoint_in
from ft_supervisor.events.log import Event
from ft_supervisor.policy.updates import Assignment, LogEntry, NodeDesc
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.rendezvous.handler import RendezvousHandler
from ft_worker.protocol.ipc import Message

if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt
    from ft_supervisor.node.node import Node


if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt


_PERIOD = 0.5
_WINDOW = 20  # samples with a new step, over which the step time is taken


class StatusCollector:
    def __init__(self, node: "Node", step_of: Callable[[Rank], int | None]) -> None:
        self._node, self._step_of = node, step_of
        self._attempt: Attempt | None = None
        self._steps: dict[Rank, deque[tuple[float, int]]] = {}
        self._checkpoint: tuple[float, Message | None] = 0.0, None
        self._failed_save: tuple[float, str | None] = 0.0, None
        node.log.handlers.append(self._note)
        self._tick()

    def begin(self, attempt: "Attempt") -> None:
        self._attempt, self._steps = attempt, {}

    def sample(self) -> Message:
        node, attempt, now = self._node, self._attempt, time.monotonic()
        ranks = [rank for rank in attempt.group.all_ranks if not rank.is_host] if attempt else []
        self._steps = {rank: self._steps.get(rank) or deque(maxlen=_WINDOW) for rank in ranks}
        return {
            "time": time.time(),
            "node_timeout": node.spec.rendezvous.node_timeout if node.spec.rendezvous else 0.0,
            "state": self._state(),
            "attempt": attempt.number if attempt else None,
            "world_size": attempt.assignment.world_size if attempt else 0,
            "restarts": attempt.restarts if attempt else 0,
            "max_restarts": node.rdzv.job_state.history.most_restarts(node.spec.budget),
            "uses_run": attempt is not None and attempt.uses_run,
            "total_steps": max((each.total_steps or 0 for rank in ranks for each in rank.readings()), default=0),
            "checkpoint": self._checkpoint,
            "failed_save": self._failed_save,
            "ranks": [self._of_rank(rank, now) for rank in ranks],
        }

    def _state(self) -> str:
        if self._node.stop or self._node.rdzv.job_state.is_ending:
            return "stopping"
        if self._attempt is None:
            return "starting"
        return "running" if self._attempt.failed_at is None and self._node.rdzv.job_state.is_running else "restarting"

    def _tick(self) -> None:
        self._node.rdzv.publish_status("status", self.sample())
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


# The step that the status shows and that faults wait for. Without `Run`, it counts the steps of all attempts.


class StepCount:
    def __init__(self, rdzv: RendezvousHandler, on_known: Callable[[], None]) -> None:
        self.is_known = True
        self._rdzv, self._on_known = rdzv, on_known
        self._attempt: Attempt | None = None
        self._seats: list[NodeDesc] = []  # as of the last order
        self._kept: list[str] = []  # the nodes that have a seat in this attempt, and had one in the last
        self._before = 0
        self._told: Message = {"attempt": None}
        rdzv.subscribe("steps so far", self._hear)
        rdzv.listeners.append(self._follow)

    @property
    def before(self) -> int:
        """The steps of earlier attempts that a rank's own count lacks."""
        return 0 if self._attempt is None or self._attempt.uses_run else self._before

    def of(self, rank: Rank) -> int | None:
        """Return its finished steps."""
        if steps := [each.step for each in rank.readings() if each.step is not None]:
            return steps[-1]
        uses_run = self._attempt is not None and self._attempt.uses_run
        return self._before + rank.probe.steps if rank.probe and self.is_known and not uses_run else None

    def begin(self, attempt: "Attempt") -> None:
        """A node that is new to its seat has missed steps, so the first that has kept its own tells it how many."""
        rdzv, earlier = self._rdzv, self._attempt.group.all_ranks if self._attempt else []
        self._before += max((rank.probe.steps for rank in earlier if rank.probe), default=0)
        self._attempt = attempt
        is_due = not attempt.uses_run and 0 < len(self._kept) < len(rdzv.job_state.members)
        self.is_known = not is_due or rdzv.this_node.id in self._kept
        if is_due and self._kept[0] == rdzv.this_node.id:
            rdzv.broadcast("steps so far", attempt=attempt.number, steps=self._before)
        self._hear(self._told)

    def _follow(self, entry: LogEntry, _: object) -> None:
        members = self._rdzv.job_state.members
        if isinstance(entry.update, Assignment):
            earlier = {each.id for each in self._seats}
            self._kept = [each.id for each in members if each.id in earlier]
        self._seats = members

    def _hear(self, news: Message) -> None:
        self._told = news
        if not self.is_known and self._attempt is not None and news["attempt"] == self._attempt.number:
            self._before, self.is_known = news["steps"], True
            self._on_known()
