"""One attempt: its ranks on this node, and what they say on the way."""

import functools
import gc
import os
import signal
import sys
import time
from dataclasses import fields, replace
from typing import Any

from ft_supervisor.node.kept_source import SourceChanged
from ft_supervisor.node.node import Node
from ft_supervisor.node.startup_requests import StartupRequests
from ft_supervisor.policy.attribution import RankError
from ft_supervisor.policy.updates import Assignment
from ft_supervisor.processes import linux, tree
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.ranks.environment import NodeAssignment
from ft_supervisor.ranks.group import RankGroup, Teardown
from ft_supervisor.ranks.message_server import Request
from ft_supervisor.ranks.probe_client import ProbeClient
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.ranks.rescue import Rescuers
from ft_supervisor.ranks.seed import new_seed
from ft_supervisor.warm.plan import Changes, checked_changes
from ft_supervisor.warm.pool import Standby
from ft_worker.monitor.timeouts import MonitorSettings
from ft_worker.protocol import exit_codes, ipc

_SKEW = 0.25  # between ranks that reach the same import
_LONGEST_IMPORTS = 300.0
# In place of a script that must not start. All nodes then end the job as for a rank's own refusal, and save its state.
_REFUSE = [sys.executable, "-IS", "-c", "raise SystemExit(1)"]


class Attempt:
    def __init__(self, node: Node, assignment: Assignment, before: "Attempt | None") -> None:
        self.assignment = _seat(node, assignment)
        self.number, self.restarts = self.assignment.attempt, len(node.rdzv.job_state.history)
        self.group = RankGroup(node.loop, node.rdzv.this_node.id)
        self.ranks = self.group.started
        self.teardown = Teardown(self.group, node.spec.program.kind == "executable", node.loop, node.own_sessions)
        self.rescuers = Rescuers(node.loop)
        self.refusal: str | None = None
        self.failed_at: float | None = None
        self.stop_heard: tuple[int, int] | None = None  # a signal, and the rank that got it
        self.defect: str | None = None  # why this node cannot run the job's ranks
        self.uses_run: bool = assignment.uses_run
        self.saved_step: int | None = before.saved_step if before else None
        self._node = node
        self._objections: dict[int, tuple[str, str, Changes]] = {}  # to a preloaded library, by rank
        self._has_ended_early = False  # a warm rank has died in its imports
        self._began_at = time.monotonic()
        self._startup = StartupRequests(node.source, node.loop)
        self._earlier_fault_at: float | None = None
        self._earlier_step: int = node.rdzv.job_state.last_step
        if before and before.number == self.number - 1:
            self._earlier_fault_at = before.failed_at or before._earlier_fault_at
            self._earlier_step = max(before.last_step(), self._earlier_step, before._earlier_step)

    @property
    def must_be_redone(self) -> bool:
        return bool(self._objections) or self._has_ended_early or self.defect is not None

    @property
    def is_broken(self) -> bool:
        return bool(self.must_be_redone or self.stop_heard or any(rank.status for rank in self.ranks))

    @property
    def has_finished(self) -> bool:
        return self.defect is None and all(rank.status == 0 for rank in self.ranks)

    def start(self, standbys: list[Standby] | None) -> None:
        """Start the ranks: from `standbys`, or else cold. Raise OSError if they, or their store, cannot be started."""
        node, environment, seat = self._node, self._node.environment, self.assignment
        node.log.attempt, node.message_server.deliver = self.number, self._hear
        node.rdzv.subscribe("began", self._hear_of_start)
        node.snapshot_service.begin_attempt()
        node.desk.begin(self)
        node.steps.begin(self.group)
        if seat.number == 0:
            seat = replace(seat, store_port=node.stores.take_fresh())
        try:
            node.source.begin_attempt(is_restart=seat.generation > 0, is_first_node=seat.number == 0)
        except SourceChanged as error:
            self.refusal = str(error)
            for each in standbys or ():
                each.gate.close()
            standbys = None
        variables = [environment.own(rank, seat) for rank in range(node.spec.ranks)]
        for index, streams in enumerate(node.rank_logs.begin_attempt(variables)):
            command, cpus = _REFUSE if self.refusal else environment.command(index), environment.cpus[index]
            if standbys:
                standbys[index].start(command[2:], variables[index], streams, cpus, node.source.table())
                pid = standbys[index].pid
            else:
                everything = environment.common | variables[index]
                pid = spawn(command, everything, stdout=streams.get(1), stderr=streams.get(2), cpus=cpus)
            self.ranks.append(Rank(seat.first_rank + index, pid))
            node.loop.on_exit(
                pid, functools.partial(self._on_exit, self.ranks[index], standbys[index] if standbys else None)
            )
            for fd in streams.values():
                os.close(fd)
        node.log.emit(
            "attempt_started",
            pids=[rank.pid for rank in self.ranks],
            first_rank=seat.first_rank,
            is_warm=bool(standbys),
            expects_resume=self.uses_run,
            **self._cost(),
        )
        node.loop.after(0.5, node.stores.tidy)
        node.loop.after(0.5, gc.collect)  # the attempts before are cycles, and hold their ranks' slots open

    def can_wrap_up(self) -> bool:
        """Say whether a signal would make the ranks save at their next boundary, however far off that is."""
        trainers = self.group.trainers
        return self._node.spec.program.kind != "executable" and all(
            rank.is_in_run and rank.has_progressed() and signal.SIGTERM in linux.caught_signals(rank.pid)
            for rank in trainers
        )

    def wrap_up(self) -> None:
        for rank in self.group.trainers:
            tree.send(rank.pid, signal.SIGTERM)

    def last_step(self) -> int:
        return max((each.step or 0 for rank in self.group.all_ranks for each in rank.readings()), default=0)

    def has_progressed(self) -> bool | None:
        seen = [each for rank in self.group.all_ranks if (each := rank.has_progressed()) is not None]
        return any(seen) if seen else None

    def correct_template(self) -> None:
        """One template serves all ranks, so it can take on a rank's variables only if all have the same."""
        if not (objections := self._objections):
            return
        module, reason, changes = first = next(iter(objections.values()))
        is_everyone = self._node.loop.until(lambda: len(objections) == len(self.ranks), _SKEW)
        is_unanimous = is_everyone and all(each == first for each in objections.values())
        self._node.pool.correct(module, reason, changes if is_unanimous else {})

    def _on_exit(self, rank: Rank, standby: Standby | None, status: int) -> None:
        status = status or int(rank in self._startup.refused)  # a wrapper may hide the failure
        rank.status, rank.ended_at = status, time.monotonic()
        if standby and standby.has_ended_early() and status:
            self._on_early_end(rank, status, standby.has_started)
        if status == 0:
            self.teardown.after_exit_of(rank)
        if status > 0 and rank.error is None:
            rank.error = self._node.rank_logs.recorded_error(rank.number, status)

    def _on_early_end(self, rank: Rank, status: int, has_started: bool) -> None:
        node = self._node
        has_worked = rank.has_progressed() or (rank.probe and rank.probe.steps)
        is_late = has_worked or time.monotonic() > self._began_at + _LONGEST_IMPORTS
        is_meant = status in (exit_codes.STOPPED, exit_codes.UNRECOVERABLE) or -status in node.spec.stop_signals
        if (
            is_late
            or is_meant
            or self.must_be_redone
            or self.failed_at is not None
            or not node.rdzv.job_state.is_running
        ):
            return
        if status != -signal.SIGKILL or not has_started:  # a kill is a fault like any other
            self._has_ended_early = True
            node.pool.start_cold_once(f"warm rank {rank.number} ended with status {status} in the script's imports")

    def _cost(self) -> dict[str, Any]:
        since = time.monotonic() - self._earlier_fault_at if self._earlier_fault_at else None
        most = self._node.rdzv.job_state.history.most_restarts(self._node.spec.budget)
        return {"after_fault": since, "restart": self.restarts, "max_restarts": most}

    def _hear_of_start(self, news: dict[str, Any]) -> None:
        if news["attempt"] == self.number and news["node"] != self._node.rdzv.this_node.id:
            self.uses_run = True
            self._log_start(news["event"], news["fields"] | {"is_echo": True})

    def _log_start(self, kind: str, fields: dict[str, Any]) -> None:
        lost = max(self._earlier_step - fields.get("step", 0), 0)
        self._node.log.emit(kind, **fields, steps_lost=lost, **self._cost())
        self._earlier_fault_at, self._earlier_step = None, 0
        if "seed" not in self._node.rdzv.job_state.shared_values and not fields.get("is_echo"):
            self._node.rdzv.broadcast("settle", seed=self.assignment.seed)  # for the spares
        self._node.environment.seed.keep(self.assignment.seed)

    def _hear(self, request: Request) -> None:
        if request.attempt != self.number:
            return  # from a process of an earlier attempt
        if not 0 <= (index := request.rank - self.assignment.first_rank) < len(self.ranks):
            raise ValueError("it names a rank that this job does not have")
        node, content, sender = self._node, request.fields, self.group.with_pid(request.sender_pid)
        rank = sender or self.ranks[index]
        if request.kind in ipc.ABOUT_FOLDERS:
            node.snapshot_service.handle(request)
        if request.kind in ipc.FROM_STARTUP:
            self._startup.hear(request, self.ranks[index])
            self.refusal = self._startup.refused.get(self.ranks[index], self.refusal)
        match request.kind:
            case "attach":
                settings = {each.name: getattr(node.spec.settings, each.name) for each in fields(MonitorSettings)}
                with open(rank.attach(), "rb", buffering=0) as memory:
                    request.reply([memory.fileno()], settings=settings)
            case "offer_rescue":
                self.rescuers.add(rank, request.keep_connection())
            case "error":
                rank.note_error(RankError(**content), is_uncaught=False)
                self.group.notice_exits()  # of a child that caused it, before this rank reaps that
            case "uncaught" if sender:
                rank.note_error(RankError(**content), is_uncaught=True)
            case "probe" if sender:
                if rank.probe:  # of the program that it was before an `exec`
                    rank.probe.close()
                rank.probe = ProbeClient(request.keep_connection(), node.loop)
                node.desk.injector.arm(rank)
            case "injected":
                node.desk.injector.hear(rank, request)
            case "is_rank":
                self.group.enrol(self.ranks[index], request.sender_pid, **content)
            case "reaped":
                self.group.note_exit(content["child"], content["status"])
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
                is_ours = self.failed_at is not None or node.rdzv.job_state.reassignment == "wrap_up"
                if not is_ours and not (rank.parent and any(each.status for each in rank.peers)):
                    self.stop_heard = self.stop_heard or (signal.Signals(content["signal"]).value, rank.number)
            case "unfit" if not node.rdzv.is_single_node:
                self.defect = content["reason"]
            case "no_restart":
                self.refusal = content["reason"]
            case "began" | "resumed":
                self.uses_run, self.saved_step = True, content["step"] if content.get("path") else self.saved_step
                self._log_start(request.kind, content)
                if not node.rdzv.is_single_node:
                    node.rdzv.broadcast(
                        "began", attempt=self.number, node=node.rdzv.this_node.id, event=request.kind, fields=content
                    )
            case "saved":
                self.saved_step = content["step"]
                node.log.emit("saved", **content)
            case "notice":
                node.log.warn_once(content["text"])
            case "warning":
                node.log.emit("warning", **content)


def _seat(node: Node, assignment: Assignment) -> NodeAssignment:
    job_state, card = node.rdzv.job_state, node.rdzv.this_node
    number, members = job_state.group_rank_of(card.id) or 0, job_state.members
    return NodeAssignment(
        world_size=sum(each.ranks for each in members),
        role_size=sum(each.ranks for each in members if each.role == card.role),
        store_host=members[0].address,
        store_port=assignment.port,
        attempt=job_state.attempt,
        generation=job_state.generation,
        first_rank=sum(each.ranks for each in members[:number]),
        first_in_role=sum(each.ranks for each in members[:number] if each.role == card.role),
        number=number,
        nodes=len(members),
        job=job_state.job_id,
        seed=new_seed(job_state.job_id, job_state.attempt) if assignment.seed is None else assignment.seed,
    )
