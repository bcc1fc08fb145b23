"""One attempt: its ranks, from their start to the first fault, and what they say on the way."""

import functools
import os
import signal
import time
from dataclasses import fields
from typing import Any

from ft_supervisor.node.mailbox import Letter
from ft_supervisor.node.monitor import Monitor
from ft_supervisor.node.node import Node
from ft_supervisor.node.probes import Probe
from ft_supervisor.node.rank import Rank
from ft_supervisor.node.rescuers import Rescuers
from ft_supervisor.node.roster import Roster
from ft_supervisor.node.teardown import Teardown
from ft_supervisor.policy import stops
from ft_supervisor.policy.blame import Error, Fault
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.warm.plan import Changes, checked_changes
from ft_supervisor.warm.pool import Standby
from ft_worker.monitor.timeouts import MonitorSettings

_SKEW = 0.25  # between ranks that reach the same import


class Attempt:
    def __init__(self, node: Node, number: int, restarts: int, before: "Attempt | None") -> None:
        self.number, self.restarts = number, restarts
        self.roster = Roster(node.loop)
        self.ranks = self.roster.started
        self.teardown = Teardown(self.roster, node.spec.program.kind == "executable", node.loop, node.own_sessions)
        self.rescuers = Rescuers(node.loop)
        self.refusal: str | None = None
        self.failed_at: float | None = None
        self.uses_run: bool = before is not None and before.uses_run
        self.saved_step: int | None = before.saved_step if before else None
        self._node = node
        self._objections: dict[int, tuple[str, str, Changes]] = {}  # to a preloaded library, by rank
        self._earlier_fault_at: float | None = (before.failed_at or before._earlier_fault_at) if before else None
        self._earlier_step: int = max(before.last_step(), before._earlier_step) if before else 0

    @property
    def must_be_redone(self) -> bool:
        return bool(self._objections)

    def start(self, standbys: list[Standby] | None) -> None:
        """Start the ranks: from `standbys`, or else cold. Raise OSError if they, or their store, cannot be started."""
        node, environment = self._node, self._node.environment
        node.log.attempt, node.mailbox.deliver = self.number, self._hear
        node.desk.begin(self)
        node.steps.begin(self.roster)
        port = node.stores.fresh()
        variables = [environment.own(rank, self.number, self.restarts, port) for rank in range(node.spec.ranks)]
        for number, streams in enumerate(node.rank_logs.begin_attempt(variables)):
            command, cpus = environment.command(number), environment.cpus[number]
            if standbys:
                standbys[number].start(command[2:], variables[number], streams, cpus)
                pid = standbys[number].pid
            else:
                everything = environment.common | variables[number]
                pid = spawn(command, everything, stdout=streams.get(1), stderr=streams.get(2), cpus=cpus)
            self.ranks.append(Rank(number, pid))
            node.loop.on_exit(pid, functools.partial(self._on_exit, self.ranks[number]))
            for fd in streams.values():
                os.close(fd)
        pids = [rank.pid for rank in self.ranks]
        node.log.emit(
            "attempt_started", pids=pids, is_warm=bool(standbys), expects_resume=self.uses_run, **self._cost()
        )
        node.loop.after(0.5, node.stores.tidy)

    def watch(self) -> Fault | None:
        """Return the fault that ends the attempt. None means that it has finished, must stop or must be redone."""
        node = self._node
        monitor = Monitor(node, self.roster, self._is_over)
        fault = monitor.watch()
        node.loop.catch_up()  # a rank's last message, or the signal that explains its exit
        if self.must_be_redone:
            self._correct_template()
        if node.stop or self.must_be_redone or not (fault or any(rank.status for rank in self.ranks)):
            return None
        self.failed_at = monitor.noticed_at
        fault = fault or monitor.blame_failure()
        culprit = fault.culprit
        if culprit.status and (fault.cause == "signal" or culprit.is_spawned):
            self._note_stop(culprit.rank, culprit.status)
        return None if node.stop else fault

    def last_step(self) -> int:
        return max((each.step or 0 for rank in self.roster.everyone for each in rank.readings()), default=0)

    def has_progressed(self) -> bool | None:
        seen = [each for rank in self.roster.everyone if (each := rank.has_progressed()) is not None]
        return any(seen) if seen else None

    def _correct_template(self) -> None:
        """One template serves all ranks, so it can take on a rank's variables only if all have the same."""
        objections = self._objections
        module, reason, changes = first = next(iter(objections.values()))
        is_everyone = self._node.loop.until(lambda: len(objections) == len(self.ranks), _SKEW)
        is_unanimous = is_everyone and all(each == first for each in objections.values())
        self._node.pool.correct(module, reason, changes if is_unanimous else {})

    def _is_over(self) -> bool:
        statuses = [rank.status for rank in self.ranks]
        return bool(self._node.stop or self.must_be_redone or any(statuses) or None not in statuses)

    def _on_exit(self, rank: Rank, status: int) -> None:
        rank.status, rank.ended_at = status, time.monotonic()
        if status == 0:
            self.teardown.after_exit_of(rank)
        elif self.failed_at is None:
            self._note_stop(rank.number, status)
        if status > 0 and rank.error is None:
            rank.error = self._node.rank_logs.recorded_error(rank.number, status)

    def _note_stop(self, rank: int, status: int) -> None:
        if number := stops.stop_requested_by(status, self._node.spec.stop_signals):
            self._node.stop.make(number, rank)

    def _cost(self) -> dict[str, Any]:
        since = time.monotonic() - self._earlier_fault_at if self._earlier_fault_at else None
        return {"after_fault": since, "restart": self.restarts, "max_restarts": self._node.spec.max_restarts}

    def _hear(self, letter: Letter) -> None:
        if letter.attempt != self.number:
            return  # from a process of an earlier attempt
        if not 0 <= letter.rank < len(self.ranks):
            raise ValueError("it names a rank that this job does not have")
        node, content, sender = self._node, letter.fields, self.roster.with_pid(letter.sender)
        rank = sender or self.ranks[letter.rank]
        match letter.kind:
            case "attach":
                settings = {each.name: getattr(node.spec.settings, each.name) for each in fields(MonitorSettings)}
                with open(rank.attach(), "rb", buffering=0) as memory:
                    letter.answer([memory.fileno()], settings=settings)
            case "lock":
                letter.answer(**node.folders.claim(content["folder"]))
            case "memory_settings":
                letter.answer(**node.folders.memory_settings(content["size"]))
            case "buffers":
                letter.answer(node.folders.buffers(content["folder"], content["owner"], content["size"]))
            case "release":
                node.folders.release(content["folder"])
            case "offer_rescue":
                self.rescuers.add(rank, letter.keep_line())
            case "error":
                rank.note_error(Error(**content), is_uncaught=False)
                self.roster.notice_exits()  # of a child that caused it, before this rank reaps that
            case "uncaught" if sender:
                rank.note_error(Error(**content), is_uncaught=True)
            case "probe" if sender:
                if rank.probe:  # of the program that it was before an `exec`
                    rank.probe.close()
                rank.probe = Probe(letter.keep_line(), node.loop)
                node.desk.injector.arm(rank)
            case "injected":
                node.desk.injector.hear(rank, letter)
            case "is_rank":
                self.roster.enrol(self.ranks[letter.rank], letter.sender, **content)
            case "reaped":
                self.roster.note_exit(content["child"], content["status"])
            case "imported":
                node.pool.learn(content["module"], checked_changes(content["changes"]))
            case "needs_fresh_import":
                self._objections[rank.number] = (
                    content["module"],
                    content["reason"],
                    checked_changes(content["changes"]),
                )
            case "stop":
                rank.agrees_on_stop = True
                # Else it is the launcher's own signal, or that of a parent that ends the peers of a failed child.
                if self.failed_at is None and not (rank.parent and any(each.status for each in rank.peers)):
                    node.stop.make(signal.Signals(content["signal"]), rank.number)
            case "no_restart":
                self.refusal = content["reason"]
            case "began" | "resumed":
                self.uses_run, self.saved_step = True, content["step"] if content.get("path") else self.saved_step
                lost = max(self._earlier_step - content.get("step", 0), 0)
                node.log.emit(letter.kind, **content, steps_lost=lost, **self._cost())
                self._earlier_fault_at, self._earlier_step = None, 0
            case "saved":
                self.saved_step = content["step"]
                node.log.emit("saved", **content)
            case "notice":
                node.log.warn_once(content["text"])
            case "warning":
                node.log.emit("warning", **content)
