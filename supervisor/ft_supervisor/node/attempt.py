"""One attempt on this node: it starts the ranks, and handles every message that they send."""

import gc
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import msgspec

from ft_supervisor.events import schema
from ft_supervisor.node.kept_source import SourceChanged
from ft_supervisor.node.node import Node
from ft_supervisor.node.startup_requests import StartupRequests
from ft_supervisor.policy.attribution import RankError
from ft_supervisor.policy.restarts import Resumability
from ft_supervisor.policy.updates import Assignment, RunStarted
from ft_supervisor.processes import linux, tree
from ft_supervisor.ranks.environment import NodeAssignment
from ft_supervisor.ranks.group import ColdStarter, RankGroup
from ft_supervisor.ranks.message_server import MessageParser, Request
from ft_supervisor.ranks.probe_client import ProbeClient
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.ranks.rescue import Rescuers
from ft_supervisor.ranks.seed import new_seed
from ft_supervisor.warm.template_client import ForkedStarter
from ft_worker.protocol import slot
from ft_worker.protocol.messages import (
    Began,
    FaultDue,
    GiveUp,
    MonitorSettings,
    RankMessage,
    Resumed,
    Rollback,
    Training,
)

# In place of a script that must not start. All nodes then end the job as for a rank's own refusal, and save its state.
_FAIL_AT_ONCE = [sys.executable, "-IS", "-c", "raise SystemExit(1)"]
_RUN_STARTS = MessageParser[Began | Resumed](Began | Resumed)


class Injector(Protocol):
    """The part of `control.injector.FaultInjector` that ranks talk to."""

    def arm(self, rank: Rank) -> None: ...

    def handle_message(self, message: FaultDue, request: Request, rank: Rank) -> None: ...


@dataclass(frozen=True)
class _Interruption:
    """Where an earlier attempt ended. A script may have several Runs, and only one of them has lost steps."""

    fault_at: float | None = None
    step: int = 0
    run_count: int = 0  # of the Runs that it had started
    folder: str | None = None  # of the last of them

    def since_fault(self) -> float | None:
        return time.monotonic() - self.fault_at if self.fault_at else None


class Attempt:
    def __init__(self, node: Node, assignment: Assignment, previous: "Attempt | None", injector: Injector) -> None:
        self.assignment = _assignment_of_this_node(node, assignment)
        self.number, self.restarts = self.assignment.attempt, len(node.rdzv.job_state.history)
        are_wrappers = node.spec.program.kind == "executable"
        self.group = RankGroup(node.rdzv.this_node.id, are_wrappers, node.loop, node.rank_logs, node.own_sessions)
        self.rescuers = Rescuers(node.loop)
        self.refusal: str | None = None  # why the job must not be restarted
        self.defect: str | None = None  # why this node cannot run the job's ranks
        self.exclusion: str | None = None  # why a rank has asked that this node run no further attempt
        self.failed_at: float | None = None
        self.stop_signal: tuple[int, int] | None = None  # a signal that has come to a rank, and that rank
        self.stop_job: Callable[[str], None] = lambda cause: None  # the control server's way to stop all nodes
        self.awaited: set[int] | None = None  # while the job is stalled: the ranks that others wait for, if any
        self.uses_run: bool = assignment.uses_run
        self.saved_step: int | None = previous.saved_step if previous else None
        self.training: Training | None = previous.training if previous else None  # on the node of rank 0
        self._node, self._injector, self._is_after_setup = node, injector, assignment.is_after_setup
        self._startup = StartupRequests(node.source, node.agreed_values, node.loop)
        self._max_restarts = node.rdzv.job_state.history.most_restarts(node.spec.budget)
        self._run_count = 0
        self._folder: str | None = None  # the checkpoint folder that a rank has locked last
        step = node.rdzv.job_state.last_step
        self._earlier, self._has_caught_up = _Interruption(None, step), False
        if previous and previous.number == self.number - 1:
            self._earlier = previous.interruption(step)

    @property
    def is_broken(self) -> bool:
        return bool(self.defect is not None or self.stop_signal or any(rank.status for rank in self.group.started))

    @property
    def has_finished(self) -> bool:
        return self.defect is None and all(rank.status == 0 for rank in self.group.started)

    def start(self) -> None:
        """Start the ranks, warm if the pool has standbys. Raise OSError if they, or their store, cannot be started."""
        node, assignment = self._node, self.assignment
        node.log.attempt, node.message_server.handler, node.group = self.number, self._handle_message, self.group
        node.rdzv.subscribe(RunStarted, self._on_run_started_elsewhere)
        node.snapshot_service.begin_attempt()
        node.saves.begin_attempt()
        is_first_node = assignment.group_rank == 0
        if is_first_node:
            assignment = replace(assignment, store_port=node.stores.take_fresh())
        try:
            node.source.begin_attempt(is_restart=assignment.generation > 0, is_first_node=is_first_node)
        except SourceChanged as error:
            self.refusal = str(error)
        after_setup = warm = None
        if self.refusal:
            node.setup_forks.drop("")
        else:
            after_setup = node.setup_forks.starter(assignment, self._is_after_setup, node.source.table)
            warm = after_setup or self._warm_starter(assignment)
        starter = warm or ColdStarter(node.environment.common, _FAIL_AT_ONCE if self.refusal else ())
        self.group.start(assignment, node.environment, starter, self._startup.refused)
        event = schema.AttemptStarted(
            pids=[rank.pid for rank in self.group.started],
            first_rank=assignment.first_rank,
            is_warm=warm is not None,
            expects_resume=self.uses_run,
            after_fault=self._earlier.since_fault(),
            restart=self.restarts,
            max_restarts=self._max_restarts,
            is_after_setup=after_setup is not None,
        )
        node.log.emit(event)
        node.loop.after(0.5, node.stores.prepare_next)
        node.loop.after(0.5, gc.collect)  # earlier attempts are in reference cycles, and keep their slots mapped

    def _warm_starter(self, assignment: NodeAssignment) -> ForkedStarter | None:
        def may_be_resumed() -> bool:
            ranks = self.group.all_ranks
            return self.uses_run or not any(rank.probe and rank.probe.steps and not rank.is_in_run for rank in ranks)

        node = self._node
        starter = node.pool.starter(node.source.table)
        if starter and node.spec.settings.setup_once and (self.uses_run or node.pool.may_resume):
            starter.leaves_setup_forks = node.setup_forks.expect(assignment, self.uses_run, may_be_resumed)
        return starter

    def can_wrap_up(self) -> bool:
        """Say whether a signal would make the ranks save at their next boundary, however far off that is."""
        return not self.group.are_wrappers and all(
            rank.is_in_run and rank.has_progressed() and signal.SIGTERM in linux.caught_signals(rank.pid)
            for rank in self.group.trainers
        )

    def wrap_up(self) -> None:
        """Have the ranks save and exit at their next boundary."""
        for rank in self.group.trainers:
            tree.send(rank.pid, signal.SIGTERM)

    def resumability(self) -> Resumability:
        """An attempt that has not come as far as `Run` yet is judged by those before it."""
        earlier = Resumability.EARLIER if self._node.could_resume or self.uses_run else Resumability.UNKNOWN
        return max([earlier, *(rank.resumability() for rank in self.group.all_ranks)])

    def training_folder(self) -> str | None:
        """Return the folder of the last exact training, unless the script has gone on to one that is not."""
        folder = self.training["folder"] if self.training and self.assignment.group_rank == 0 else None
        return folder if self._folder in (None, folder) else None

    def lacks_state(self) -> bool:
        """Say whether `Run` has made steps, and this node knows of no checkpoint, snapshot or rescue."""
        has_state = self.saved_step is not None or self.rescuers or self._node.saves.pace.bytes_in_memory
        return not has_state and self.uses_run and self.last_step() > 0

    def last_step(self) -> int:
        return max((rank.step or 0 for rank in self.group.all_ranks), default=0)

    def has_progressed(self) -> bool | None:
        seen = [each for rank in self.group.all_ranks if (each := rank.has_progressed()) is not None]
        return any(seen) if seen else None

    def interruption(self, last_step: int) -> _Interruption:
        """Return where this attempt ended, or the earlier one if that got further. `last_step` is the job's."""
        earlier, step = self._earlier, max(last_step, self.last_step())
        if self._has_caught_up:
            return _Interruption(self.failed_at, step, self._run_count, self._folder)
        step = earlier.step if self._run_count else max(step, earlier.step)
        return replace(earlier, fault_at=self.failed_at or earlier.fault_at, step=step)

    def _handle_message(self, message: RankMessage, request: Request) -> None:
        if request.attempt != self.number:
            return  # from a process of an earlier attempt
        if not 0 <= (index := request.rank - self.assignment.first_rank) < len(self.group.started):
            raise ValueError("it names a rank that this job does not have")
        node, started, sender = self._node, self.group.started[index], self.group.with_pid(request.sender_pid)
        rank = sender or started  # a loader worker or another helper speaks for the rank that it comes from
        match message["kind"]:
            case "attach":
                with open(slot.create_memory(), "rb", buffering=0) as memory:
                    rank.attach(slot.Slot(memory.fileno()))
                    request.send_reply(msgspec.convert(vars(node.spec.settings), MonitorSettings), [memory.fileno()])
            case "attach_probe" | "offer_rescue":
                if message["kind"] == "offer_rescue":
                    self.rescuers.add(rank, request.keep_connection())
                elif sender:
                    if rank.probe:  # of the program that it was before an `exec`
                        rank.probe.close()
                    rank.probe = ProbeClient(request.keep_connection(), node.loop, node.log.warn_once)
                    self._injector.arm(rank)
            case "error" | "uncaught":
                if message["kind"] == "error":
                    rank.note_error(RankError(**message["error"]), is_uncaught=False)
                    self.group.notice_exits()  # of a child that caused it, before this rank reaps that
                elif sender:
                    rank.note_error(RankError(**message["error"]), is_uncaught=True)
            case "rank_started":
                self.group.register(started, request.sender_pid, message["number"], message["group"])
            case "child_exited":
                self.group.note_exit(message["pid"], message["status"])
            case "stop":
                self._on_stop_signal(rank, message["signal"])
            case "stop_job":
                self.stop_job(message["cause"])
            case "no_restart" | "node_unhealthy" | "exclude_node":
                self._on_give_up(message)
            case "began" | "resumed":
                self._on_run_started(message)
            case "retuned":
                node.log.emit(schema.Retuned(message["step"], message["text"]))
            case "saved":
                self.saved_step = message["step"]
                node.log.emit(schema.Saved(message["step"], message["path"], message["seconds"]))
            case "rolled_back":
                node.log.emit(schema.RolledBack(*(rollback := Rollback(*message["rollback"]))))
                node.rdzv.request_restart(is_forced=True, rollback=rollback)
            case "passing_fault" if self.number == 0:
                pass  # the fault was an earlier launch's, and the user may have repaired its cause
            case "passing_fault":
                node.log.emit(schema.PassingFault(message["step"], message["culprit"]))
                if message["culprit"] is not None:
                    node.rdzv.count_fault(node.spec.settings.max_node_faults)
            case "bad_step":
                node.log.emit(
                    schema.BadStep(message["step"], message["culprit"], message["tensor"], message["samples"])
                )
            case "training":
                self.training = message
                for each in message["rollbacks"]:
                    node.log.emit(schema.RolledBack(*each))
            case "save_failed":
                node.log.emit(schema.SaveFailed(message["step"], message["text"]))
            case "losses":
                node.log.emit(msgspec.convert(message, schema.Losses))
            case "skipped":
                node.log.emit(msgspec.convert({**message, "rank": rank.number}, schema.Skipped))
            case "saving" | "longest_step" | "earlier_save" | "advise_on_save":
                node.saves.handle_message(message, request)
            case "warning" | "notice":
                (node.log.warn_once if message["kind"] == "notice" else node.log.warn)(message["text"])
            case "setup_forked":
                pids = [each.pid for each in self.group.started]
                node.setup_forks.add(rank.number, request.sender_pid, request.keep_connection(), message, pids)
            case "setup_repeated":
                node.setup_forks.note_repeated(rank.number, message)
            case "fault_due":
                self._injector.handle_message(message, request, rank)
            case "list_source" | "source_unseen" | "check_source" | "name_process" | "propose":
                self._startup.handle_message(message, request, started)
                self.refusal = self._startup.refused.get(started, self.refusal)
            case _:
                self._folder = message["folder"] if message["kind"] == "lock_folder" else self._folder
                node.snapshot_service.handle_message(message, request)

    def _on_give_up(self, message: GiveUp) -> None:
        rdzv, kind, reason = self._node.rdzv, message["kind"], message["reason"]
        if kind == "node_unhealthy":
            self.defect = self.defect if rdzv.is_single_node else reason
        elif kind == "no_restart" or rdzv.is_single_node:
            self.refusal = reason
        else:
            self.exclusion = f"a rank has asked for {reason}"
            rdzv.drain(rdzv.this_node.id, self.exclusion, is_unhealthy=True)

    def _on_stop_signal(self, rank: Rank, number: int) -> None:
        rank.has_stop_signal = True
        # It is no request to stop if the launcher has sent it, or a parent that ends the peers of a failed child.
        is_ours = self.failed_at is not None or self._node.rdzv.job_state.reassignment == "wrap_up"
        if not is_ours and not (rank.parent and any(each.status for each in rank.peers)):
            self.stop_signal = self.stop_signal or (signal.Signals(number).value, rank.number)

    def _on_run_started(self, message: Began | Resumed) -> None:
        rdzv = self._node.rdzv
        if message["kind"] == "resumed" and message["path"]:
            self.saved_step = message["step"]
        self._note_run_start(message, is_echo=False)
        if "seed" not in rdzv.job_state.shared_values:
            rdzv.share_values({"seed": self.assignment.seed})  # for the spares
        if not rdzv.is_single_node:
            step = message["step"] if message["kind"] == "resumed" else 0
            rdzv.broadcast(RunStarted(self.number, rdzv.this_node.id, step, dict(message)))

    def _on_run_started_elsewhere(self, broadcast: RunStarted) -> None:
        if broadcast.attempt == self.number and broadcast.node != self._node.rdzv.this_node.id:
            self._note_run_start(_RUN_STARTS.parse(broadcast.message), is_echo=True)

    def _note_run_start(self, message: Began | Resumed, is_echo: bool) -> None:
        self.uses_run = True
        self._run_count += 1
        # The Runs before the one that was interrupted have lost nothing. A restarted script may skip them, too.
        is_that_run = self._run_count >= self._earlier.run_count or self._folder == self._earlier.folder
        ended = self._earlier if is_that_run and not self._has_caught_up else _Interruption()
        self._has_caught_up |= is_that_run
        after, restart, most = ended.since_fault(), self.restarts, self._max_restarts
        event: schema.Event
        if message["kind"] == "began":
            event = schema.Began(message["folder"], ended.step, after_fault=after, restart=restart, max_restarts=most)
            event.exact_fit = message.get("exact_fit", "")
        else:
            source = message["step"], message["origin"], message["path"]
            lost = max(ended.step - message["step"], 0)
            event = schema.Resumed(*source, lost, after_fault=after, restart=restart, max_restarts=most)
        event.is_echo = is_echo
        self._node.log.emit(event)
        self._node.environment.seed.keep(self.assignment.seed)


def _assignment_of_this_node(node: Node, assignment: Assignment) -> NodeAssignment:
    job_state, this_node = node.rdzv.job_state, node.rdzv.this_node
    group_rank, members = job_state.group_rank_of(this_node.id) or 0, job_state.members
    return NodeAssignment(
        world_size=sum(each.ranks for each in members),
        role_size=sum(each.ranks for each in members if each.role == this_node.role),
        store_host=members[0].address,
        store_port=assignment.port,
        attempt=job_state.attempt,
        generation=job_state.generation,
        first_rank=sum(each.ranks for each in members[:group_rank]),
        first_in_role=sum(each.ranks for each in members[:group_rank] if each.role == this_node.role),
        group_rank=group_rank,
        nodes=len(members),
        job=job_state.job_id,
        seed=new_seed(job_state.job_id, job_state.attempt) if assignment.seed is None else assignment.seed,
    )
