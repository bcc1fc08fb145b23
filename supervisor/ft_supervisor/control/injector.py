"""Causes the faults that are scheduled or asked for, each of them once in a run.

Every node knows all that are waiting, since ranks may move between nodes. A fault that needs no step, and that a signal
can cause, comes from here. Any other is sent to the rank, which asks again when its moment has come.
"""

import contextlib
import os
import resource
import secrets
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ft_supervisor.config import faults
from ft_supervisor.control.status_collector import StepCount
from ft_supervisor.events.reader import stream_events
from ft_supervisor.policy.updates import AdmitNodes, LogEntry
from ft_supervisor.processes import tree
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.text import listed
from ft_worker.protocol.ipc import Message
from ft_worker.protocol.messages import Injection

if TYPE_CHECKING:
    from ft_supervisor.node.attempt import Attempt
    from ft_supervisor.node.node import Node

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "segfault": signal.SIGSEGV, "sigterm": signal.SIGTERM}
_LAST_WORDS = 2.0
_MOST_SENT = 200  # to one rank of one attempt, so that they fit in a message
_MOST_ASKED = 32  # outcomes that are kept for `ftctl`, which fetches one within moments


class FaultInjector:
    def __init__(self, node: "Node") -> None:
        self.waiting: dict[str, Injection] = {}
        self.outcomes: dict[str, Message] = {}  # by name
        self.steps = StepCount(node.rdzv, self._arm_all)
        self._node = node
        self._attempt: Attempt | None = None
        self._begun: dict[str, Injection] = {}  # in this attempt. One that is for a node has more ranks to strike
        self._asked: dict[str, None] = {}  # by `ftctl`, and so in no node's schedule. The oldest first
        self._last_fault: str | None = None
        if (settings := node.spec.settings).inject:
            can_freeze = (
                settings.hang_detection
                and bool(settings.freeze_timeout)
                and (node.spec.ranks > 1 or not node.rdzv.is_single_node)
            )
            past = (each for each in stream_events(node.spec.logs.folder) if each.get("run") == node.spec.run_id)
            spent = {str(each.get("name")) for each in past if each["kind"] == "injected"}  # before a requeue
            drawn = faults.draw(settings.inject, settings.inject_seed, can_freeze)
            self.waiting = {each.name: each for each in drawn if each.name not in spent}
        node.rdzv.subscribe("inject", self._add)
        node.rdzv.subscribe("injected", self._hear_of)
        node.rdzv.subscribe("faults so far", self._catch_up)
        node.rdzv.listeners.append(self._greet)

    def begin(self, attempt: "Attempt") -> None:
        self._attempt, self._begun = attempt, {}
        self.steps.begin(attempt)

    @staticmethod
    def read(kind: str, fields: Mapping[str, str]) -> Injection:
        """Raise ValueError with the cause."""
        (fault,) = faults.draw([faults.entry(faults.kind_named(kind), fields)], 0, can_freeze=True)
        return fault._replace(name=secrets.token_hex(4), draw=0)

    @staticmethod
    def comes_from_outside(fault: Injection) -> bool:
        return fault.step is None and not fault.during_save and fault.kind in (*_SIGNALS, "lost-node")

    def arm(self, rank: Rank) -> None:
        """Call it when the rank's probe has attached."""
        if self.waiting or self._node.spec.settings.inject:
            own = [each for each in self.waiting.values() if self._is_for(each, rank)]
            self._send(rank, sorted(own, key=lambda each: each.step or 0)[:_MOST_SENT], is_from_start=True)

    def hear(self, rank: Rank, request: Request) -> None:
        """Answer a rank whose fault is due."""
        name, problem = request.fields["name"], request.fields["problem"]
        fault = self.waiting.get(name) or self._begun.get(name)
        # Once the attempt has failed, a second fault would go unnoticed. The next attempt gets it.
        is_due = fault is not None and (name in self._begun or not self._is_doomed())
        if fault and problem:
            self._node.log.warn_once(f"rank {rank.number} cannot have the fault {fault.kind}: {problem}.")
            self._spend(fault, {"rank": rank.number, "problem": problem})
        elif fault and is_due:
            self._begin_fault(fault, rank, request.fields["step"], request.fields["path"])
        request.reply(is_due=is_due and not problem)

    def warn_of_pending(self) -> None:
        """Call it when the job has finished."""
        if left := [faults.format_fault(each) for each in self.waiting.values()]:
            text = f"the job had no such rank, step or save for these faults: {listed(left, 5)}."
            self._node.log.emit("warning", text=text)

    def _arm_all(self) -> None:
        for rank in self._attempt.group.living if self._attempt else ():
            self.arm(rank)

    def _is_doomed(self) -> bool:
        return self._attempt is None or self._attempt.failed_at is not None or not self._node.rdzv.job_state.is_running

    def _is_for(self, fault: Injection, rank: Rank) -> bool:
        if fault.node is not None:
            return fault.node == self._node.rdzv.this_node.name
        size = self._attempt.assignment.world_size if self._attempt else 1
        return rank.number == (fault.draw % size if fault.rank is None else fault.rank)

    def _send(self, rank: Rank, some: list[Injection], is_from_start: bool) -> None:
        if rank.probe and self.steps.is_known:
            before = self.steps.before
            rank.probe.update(
                {"kind": "inject", "faults": some, "steps_before": before, "is_from_start": is_from_start}
            )

    def _add(self, news: Message) -> None:
        fault = Injection(*news["fields"])
        self.waiting[fault.name] = fault
        self._asked[fault.name] = None
        living = self._attempt.group.trainers if self._attempt and not self._is_doomed() else []
        targets = [rank for rank in living if self._is_for(fault, rank)]
        if (
            fault.kind == "lost-node"
            and self.comes_from_outside(fault)
            and fault.node == self._node.rdzv.this_node.name
        ):
            self._begin_fault(fault, next(iter(targets), None), None, "")  # a spare has no ranks
            return
        for rank in targets:
            if not self.comes_from_outside(fault):
                self._send(rank, [fault], is_from_start=False)
                continue
            if fault.kind == "segfault":
                with contextlib.suppress(OSError):
                    resource.prlimit(rank.pid, resource.RLIMIT_CORE, (0, 0))
            step = self.steps.of(rank)
            self._begin_fault(fault, rank, None if step is None else step + 1, "")
            if fault.kind in _SIGNALS:
                tree.send(rank.pid, _SIGNALS[fault.kind])

    def _begin_fault(self, fault: Injection, rank: Rank | None, step: int | None, path: str) -> None:
        node, self._begun[fault.name] = self._node, fault
        about = {"fault": fault.kind, "rank": rank and rank.number, "pid": rank and rank.pid, "step": step}
        about |= {"during_save": fault.during_save, "path": path or None, "name": fault.name}
        node.log.emit("injected", **about)
        if fault.kind == "lost-node":  # once the others know that it is spent, or the next node would be lost too
            self._last_fault = fault.name
            for each in self._attempt.group.living if self._attempt else ():
                tree.send(each.pid, signal.SIGSTOP)
            node.loop.after(_LAST_WORDS, _vanish)
        self._spend(fault, about | {"node": node.rdzv.this_node.name})
        if fault.kind == "freeze" and fault.seconds and rank:
            node.loop.after(fault.seconds, lambda: _thaw(rank))

    def _spend(self, fault: Injection, outcome: Message) -> None:
        self._note(news := {"name": fault.name, "outcome": outcome})  # at once, before the next attempt is armed
        self._node.rdzv.broadcast("injected", **news)

    def _hear_of(self, news: Message) -> None:
        self._note(news)
        if news["name"] == self._last_fault:
            _vanish()

    def _greet(self, entry: LogEntry, _: object) -> None:
        """A node does not hear what was told before it joined."""
        rdzv = self._node.rdzv
        if isinstance(entry.update, AdmitNodes) and rdzv.is_leader and (self.outcomes or self._asked):
            waiting = [list(self.waiting[name]) for name in self._asked if name in self.waiting]
            self._node.loop.after(0, lambda: rdzv.broadcast("faults so far", outcomes=self.outcomes, waiting=waiting))

    def _catch_up(self, news: Message) -> None:
        self.outcomes = news["outcomes"] | self.outcomes
        asked = {fault.name: fault for fault in (Injection(*each) for each in news["waiting"])}
        self._asked |= dict.fromkeys(asked)
        self.waiting = {name: each for name, each in (self.waiting | asked).items() if name not in self.outcomes}

    def _note(self, news: Message) -> None:
        self.waiting.pop(news["name"], None)
        self.outcomes.setdefault(news["name"], news["outcome"])
        for name in [each for each in self._asked if each in self.outcomes][:-_MOST_ASKED]:
            del self._asked[name], self.outcomes[name]


def _vanish() -> None:
    os.kill(os.getpid(), signal.SIGKILL)  # the ranks die with their parent, and the guard ends the rest


def _thaw(rank: Rank) -> None:
    if rank.is_alive:
        tree.send(rank.pid, signal.SIGCONT)
