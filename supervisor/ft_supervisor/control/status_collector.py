"""Keeps this node's part of the job's status up to date. It reads the ranks' slots, and asks them nothing."""

import time
from collections import deque
from collections.abc import Callable

from msgspec import Struct

from ft_supervisor.control.protocol import Checkpoint, NodeStatus, RankStatus, Resume, checkpoint_in
from ft_supervisor.events import schema
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import restarts
from ft_supervisor.policy.updates import Assignment, LogEntry
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.rendezvous.handler import RendezvousHandler

_PERIOD = 0.5
_WINDOW = 20  # samples with a new step, over which the step time is taken


class StepsSoFar(Struct):  # broadcast to all nodes
    attempt: int
    steps: int  # before that attempt


class StepCount:
    """The step that the status shows and that faults wait for. Without `Run`, it counts the steps of all attempts."""

    def __init__(self, rdzv: RendezvousHandler, on_known: Callable[[], None]) -> None:
        self.is_known = True
        self._rdzv, self._on_known = rdzv, on_known
        self._attempt: Attempt | None = None
        self._members: list[str] = []  # as of the last update
        self._stayed: list[str] = []  # the members of this attempt that were members of the last one too
        self._before = 0
        self._received = StepsSoFar(-1, 0)
        rdzv.subscribe(StepsSoFar, self._catch_up)
        rdzv.listeners.append(self._on_update)

    @property
    def before(self) -> int:
        """The steps of earlier attempts that a rank's own count lacks."""
        return 0 if self._attempt is None or self._attempt.uses_run else self._before

    def of(self, rank: Rank) -> int | None:
        """Return its finished steps."""
        if (step := rank.step) is not None:
            return step
        uses_run = self._attempt is not None and self._attempt.uses_run
        return self._before + rank.probe.steps if rank.probe and self.is_known and not uses_run else None

    def begin(self, attempt: Attempt) -> None:
        """A new member has missed steps, so the first of the members that have stayed broadcasts how many."""
        rdzv, earlier = self._rdzv, self._attempt.group.all_ranks if self._attempt else []
        self._before += max((rank.probe.steps for rank in earlier if rank.probe), default=0)
        self._attempt = attempt
        is_due = not attempt.uses_run and 0 < len(self._stayed) < len(rdzv.job_state.members)
        self.is_known = not is_due or rdzv.this_node.id in self._stayed
        if is_due and self._stayed[0] == rdzv.this_node.id:
            rdzv.broadcast(StepsSoFar(attempt.number, self._before))
        self._catch_up(self._received)

    def _on_update(self, entry: LogEntry, _: object) -> None:
        members = [each.id for each in self._rdzv.job_state.members]
        if isinstance(entry.update, Assignment):
            earlier = set(self._members)
            self._stayed = [each for each in members if each in earlier]
        self._members = members

    def _catch_up(self, so_far: StepsSoFar) -> None:
        self._received = so_far
        if not self.is_known and self._attempt is not None and so_far.attempt == self._attempt.number:
            self._before, self.is_known = so_far.steps, True
            self._on_known()


class StatusCollector:
    def __init__(self, node: Node, steps: StepCount) -> None:
        self._node, self._steps = node, steps
        self._attempt: Attempt | None = None
        self._histories: dict[Rank, deque[tuple[float, int]]] = {}  # when each of the latest steps was seen
        self._checkpoint: tuple[float, Checkpoint | None] = 0.0, None
        self._failed_save: tuple[float, str | None] = 0.0, None
        self._resumed: Resume | None = None
        node.log.handlers.append(self._on_event)
        self._publish()

    def begin(self, attempt: Attempt) -> None:
        self._attempt, self._histories, self._resumed = attempt, {}, None

    def sample(self) -> NodeStatus:
        node, attempt, now = self._node, self._attempt, time.monotonic()
        ranks = [rank for rank in attempt.group.all_ranks if not rank.is_host] if attempt else []
        self._histories = {rank: self._histories.get(rank) or deque(maxlen=_WINDOW) for rank in ranks}
        return NodeStatus(
            time=time.time(),
            node_timeout=node.spec.rendezvous.node_timeout if node.spec.rendezvous else 0.0,
            state=self._state(),
            attempt=attempt.number if attempt else None,
            world_size=attempt.assignment.world_size if attempt else 0,
            restarts=attempt.restarts if attempt else 0,
            max_restarts=node.rdzv.job_state.history.most_restarts(node.spec.budget),
            uses_run=attempt is not None and attempt.uses_run,
            total_steps=max((each.total_steps or 0 for rank in ranks for each in rank.readings()), default=0),
            checkpoint=self._checkpoint,
            failed_save=self._failed_save,
            ranks=[self._rank_status(rank, now) for rank in ranks],
            resumed=self._resumed,
            resumability=attempt.resumability() if attempt else restarts.Resumability.UNKNOWN,
            lacks_state=attempt is not None and attempt.awaited is not None and attempt.lacks_state(),
            folder=attempt.training_folder() if attempt else None,
        )

    def _state(self) -> str:
        if self._node.stop or self._node.rdzv.job_state.is_ending:
            return "stopping"
        if self._attempt is None:
            return "starting"
        return "running" if self._attempt.failed_at is None and self._node.rdzv.job_state.is_running else "restarting"

    def _publish(self) -> None:
        self._node.rdzv.publish_status(self.sample())
        self._node.loop.after(_PERIOD, self._publish)

    def _on_event(self, event: schema.Event) -> None:
        if isinstance(event, schema.Began | schema.Resumed):
            self._resumed = Resume(event.step if isinstance(event, schema.Resumed) else 0, event.steps_lost)
        if checkpoint := checkpoint_in(event):
            self._checkpoint, self._failed_save = (event.time, checkpoint), (event.time, None)
        elif isinstance(event, schema.SaveFailed):
            self._failed_save = event.time, event.text

    def _was_asked_to_exit(self, status: int) -> bool:
        has_failed = self._attempt is None or self._attempt.failed_at is not None
        return bool(status) and not has_failed and restarts.has_stopped_as_asked(status, self._node.spec.stop_signals)

    def _rank_status(self, rank: Rank, now: float) -> RankStatus:
        step, history = self._steps.of(rank), self._histories[rank]
        reading = next((each for each in reversed(rank.readings()) if each.attached_at is not None), None)
        heartbeat = reading.last_heartbeat if reading else None
        # Start-up is no step, so the history begins once the attempt has made one.
        has_stepped = heartbeat or (rank.probe and rank.probe.steps)
        if step is not None and has_stepped and (not history or history[-1][1] != step):
            history.append((heartbeat if heartbeat and reading and reading.step is not None else now, step))
        (began, first), (ended, last) = (history[0], history[-1]) if history else ((0.0, 0), (0.0, 0))
        section = max(reading.sections, key=lambda each: each.since, default=None) if reading else None
        # Before its first heartbeat a client's silence counts from its start. With no client, a step stands in for one.
        silent_since = (heartbeat or reading.attached_at) if reading else ended if history else None
        state = "frozen" if rank.stopped_since is not None else "running"
        if state == "running" and self._attempt and (awaited := self._attempt.awaited) is not None:
            state = "waiting" if awaited and rank.number not in awaited else "stalled"
        if rank.status is not None:
            state = "stopped" if self._was_asked_to_exit(rank.status) else "failed" if rank.status else "done"
        return RankStatus(
            rank=rank.number,
            pid=rank.pid,
            state=state,
            step=step,
            step_time=(ended - began) / (last - first) if last > first else None,
            section=section.name if section else None,
            section_age=max(now - section.since, 0.0) if section else None,
            section_limit=section.limit if section else None,
            heartbeat_age=silent_since and max(now - silent_since, 0.0),
            heartbeat_limit=(reading.heartbeat_limit if heartbeat else reading.initial_limit) if reading else None,
        )
