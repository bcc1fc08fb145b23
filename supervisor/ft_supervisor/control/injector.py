"""Causes the faults that are scheduled or asked for, each of them once in a run.

Every node knows all that are waiting, since ranks may move between nodes. A fault that needs no step, and that a signal
can cause, comes from here. Any other is sent to the rank, which asks again when its moment has come.
"""

import contextlib
import os
import resource
import signal

from msgspec import Struct

from ft_supervisor.config import faults
from ft_supervisor.control.protocol import Outcome
from ft_supervisor.control.status_collector import StepCount
from ft_supervisor.events import schema
from ft_supervisor.events.reader import stream_events
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy.updates import AdmitNodes, LogEntry
from ft_supervisor.processes import tree
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.text import listed
from ft_worker.protocol.messages import FaultDue, Inject, Injection

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "segfault": signal.SIGSEGV, "sigterm": signal.SIGTERM}
_BROADCAST_TIMEOUT = 2.0
_MAX_SENT = 200  # to one rank of one attempt, so that they fit in a message
_MAX_OUTCOMES = 32  # that are kept for `ftctl`, which fetches one within moments


class FaultRequested(Struct):  # this class and the next two are broadcast to all nodes
    fault: Injection


class FaultFinished(Struct):
    name: str
    outcome: Outcome


class FaultsSoFar(Struct):
    outcomes: dict[str, Outcome]
    waiting: list[Injection]


def comes_from_outside(fault: Injection) -> bool:
    """Say whether the launcher causes it, with no help from the rank."""
    return fault.step is None and not fault.during_save and fault.kind in (*_SIGNALS, "lost-node")


class FaultInjector:
    def __init__(self, node: Node) -> None:
        self.waiting: dict[str, Injection] = {}  # by name, as the next three are
        self.outcomes: dict[str, Outcome] = {}
        self._begun: dict[str, Injection] = {}  # in this attempt. One that is for a node is due on each of its ranks
        self._requested: dict[str, None] = {}  # by `ftctl`, and so in no node's schedule. The oldest first
        self.steps = StepCount(node.rdzv, self._arm_all)
        self._node, self._rdzv = node, node.rdzv
        self._attempt: Attempt | None = None
        self._node_loss: str | None = None  # the name of the fault that is about to end this launcher
        if (settings := node.spec.settings).inject:
            has_peers = node.spec.ranks > 1 or not node.rdzv.is_single_node
            can_freeze = settings.hang_detection and bool(settings.freeze_timeout) and has_peers
            past = (each for each in stream_events(node.spec.logs.folder) if each.run == node.spec.run_id)
            done = {each.name for each in past if isinstance(each, schema.Injected)}  # before a requeue
            drawn = faults.draw(settings.inject, settings.inject_seed, can_freeze)
            self.waiting = {each.name: each for each in drawn if each.name not in done}
        node.rdzv.subscribe(FaultRequested, self._on_request)
        node.rdzv.subscribe(FaultFinished, self._on_outcome)
        node.rdzv.subscribe(FaultsSoFar, self._catch_up)
        node.rdzv.listeners.append(self._tell_new_nodes)

    def begin(self, attempt: Attempt) -> None:
        self._attempt, self._begun = attempt, {}
        self.steps.begin(attempt)

    def arm(self, rank: Rank) -> None:
        """Send a rank the faults that wait for it. Call it when the rank's probe has attached."""
        if self.waiting or self._node.spec.settings.inject:
            own = [each for each in self.waiting.values() if self._is_for(each, rank)]
            self._send(rank, sorted(own, key=lambda each: each.step or 0)[:_MAX_SENT], is_from_start=True)

    def handle_message(self, message: FaultDue, request: Request, rank: Rank) -> None:
        """Answer a rank that has reached the step or save of a fault, and asks whether to cause it."""
        name, problem = message["name"], message["problem"]
        fault = self.waiting.get(name) or self._begun.get(name)
        # Once the attempt has failed, a second fault would go unnoticed. The next attempt gets it.
        is_due = fault is not None and (name in self._begun or self._is_attempt_healthy())
        if fault and problem:
            self._node.log.warn_once(f"rank {rank.number} cannot have the fault {fault.kind}: {problem}.")
            self._finish(fault, Outcome(rank.number, problem=problem))
        elif fault and is_due:
            self._begin_fault(fault, rank, message["step"], message["path"] or None)
        request.send_reply({"is_due": is_due and not problem})

    def warn_of_pending(self) -> None:
        """Call it when the job has finished."""
        if left := [faults.format_fault(each) for each in self.waiting.values()]:
            self._node.log.warn(f"the job had no such rank, step or save for these faults: {listed(left, 5)}.")

    def _arm_all(self) -> None:
        for rank in self._attempt.group.living if self._attempt else ():
            self.arm(rank)

    def _is_attempt_healthy(self) -> bool:
        return self._attempt is not None and self._attempt.failed_at is None and self._rdzv.job_state.is_running

    def _is_for(self, fault: Injection, rank: Rank) -> bool:
        if fault.node is not None:
            return fault.node == self._rdzv.this_node.name
        size = self._attempt.assignment.world_size if self._attempt else 1
        return rank.number == (fault.draw % size if fault.rank is None else fault.rank)

    def _send(self, rank: Rank, own: list[Injection], is_from_start: bool) -> None:
        if rank.probe and self.steps.is_known:
            before = self.steps.before
            rank.probe.send(Inject(kind="inject", faults=own, steps_before=before, is_from_start=is_from_start))

    def _on_request(self, request: FaultRequested) -> None:
        fault = request.fault
        self.waiting[fault.name] = fault
        self._requested[fault.name] = None
        living = self._attempt.group.trainers if self._attempt and self._is_attempt_healthy() else []
        targets = [rank for rank in living if self._is_for(fault, rank)]
        if not comes_from_outside(fault):
            for rank in targets:
                self._send(rank, [fault], is_from_start=False)
        elif fault.kind == "lost-node" and fault.node == self._rdzv.this_node.name:
            self._begin_fault(fault, next(iter(targets), None), None)  # a spare has no ranks
        else:
            for rank in targets:
                if fault.kind == "segfault":
                    with contextlib.suppress(OSError):
                        resource.prlimit(rank.pid, resource.RLIMIT_CORE, (0, 0))
                step = self.steps.of(rank)
                self._begin_fault(fault, rank, None if step is None else step + 1)
                if fault.kind in _SIGNALS:
                    tree.send(rank.pid, _SIGNALS[fault.kind])

    def _begin_fault(self, fault: Injection, rank: Rank | None, step: int | None, path: str | None = None) -> None:
        node, self._begun[fault.name] = self._node, fault
        number, pid = (rank.number, rank.pid) if rank else (None, None)
        node.log.emit(schema.Injected(fault.kind, number, pid, step, fault.during_save, path, fault.name))
        if fault.kind == "lost-node":
            # The launcher dies only once the other nodes know of the fault, or the next node would be lost to it too.
            self._node_loss = fault.name
            for each in self._attempt.group.living if self._attempt else ():
                tree.send(each.pid, signal.SIGSTOP)
            node.loop.after(_BROADCAST_TIMEOUT, _kill_launcher)
        self._finish(fault, Outcome(number, self._rdzv.this_node.name, pid, step))
        if fault.kind == "freeze" and fault.seconds and rank:
            node.loop.after(fault.seconds, lambda: _unfreeze(rank))

    def _finish(self, fault: Injection, outcome: Outcome) -> None:
        self._record(fault.name, outcome)  # at once, before the next attempt's ranks are armed
        self._rdzv.broadcast(FaultFinished(fault.name, outcome))

    def _on_outcome(self, finished: FaultFinished) -> None:
        self._record(finished.name, finished.outcome)
        if finished.name == self._node_loss:
            _kill_launcher()

    def _record(self, name: str, outcome: Outcome) -> None:
        self.waiting.pop(name, None)
        self.outcomes.setdefault(name, outcome)
        for old in [each for each in self._requested if each in self.outcomes][:-_MAX_OUTCOMES]:
            del self._requested[old], self.outcomes[old]

    def _tell_new_nodes(self, entry: LogEntry, _: object) -> None:
        """A node does not get the broadcasts from before it joined, so the leader sends it their result."""
        if isinstance(entry.update, AdmitNodes) and self._rdzv.is_leader and (self.outcomes or self._requested):
            waiting = [self.waiting[name] for name in self._requested if name in self.waiting]
            self._node.loop.after(0, lambda: self._rdzv.broadcast(FaultsSoFar(self.outcomes, waiting)))

    def _catch_up(self, so_far: FaultsSoFar) -> None:
        self.outcomes = so_far.outcomes | self.outcomes
        requested = {fault.name: fault for fault in so_far.waiting}
        self._requested |= dict.fromkeys(requested)
        self.waiting = {name: each for name, each in (self.waiting | requested).items() if name not in self.outcomes}


def _kill_launcher() -> None:
    os.kill(os.getpid(), signal.SIGKILL)  # the ranks die with their parent, and the guard ends the rest


def _unfreeze(rank: Rank) -> None:
    if rank.is_alive:
        tree.send(rank.pid, signal.SIGCONT)
