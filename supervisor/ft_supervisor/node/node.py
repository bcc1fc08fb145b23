"""What this node keeps for the whole job, and lends to each attempt."""

import gc
import os
import time
import warnings
from collections.abc import Collection, Mapping

from ft_supervisor import network, torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.control.server import ControlServer
from ft_supervisor.errors import BadInput
from ft_supervisor.events.log import Event, EventLog
from ft_supervisor.health.runner import HealthChecker
from ft_supervisor.monitor.progress import ProgressMonitor
from ft_supervisor.node.attempt_store import AttemptStores
from ft_supervisor.node.file_watchdog import FileWatchdog
from ft_supervisor.node.kept_source import KeptSource
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.policy.updates import (
    AdmitNodes,
    Assignment,
    AttemptResult,
    CordonNode,
    LeaveJob,
    LogEntry,
    NodeDesc,
    RemoveNodes,
)
from ft_supervisor.processes import spawn
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.environment import Environment
from ft_supervisor.ranks.group import Teardown
from ft_supervisor.ranks.message_server import MessageServer
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed, RendezvousHandler
from ft_supervisor.rendezvous.multi_node import MultiNodeHandler
from ft_supervisor.snapshot_store import transport
from ft_supervisor.snapshot_store.service import SnapshotService
from ft_supervisor.warm.pool import WarmPool
from ft_worker.protocol import exit_codes, ipc


class Node:
    def __init__(
        self,
        spec: JobSpec,
        environment: Environment,
        access: AttemptStores | StoreConnector,
        log: EventLog,
        guard: Guard,
        signals: Collection[int],
    ) -> None:
        """`access` has the ranks' stores in a job of one node. Otherwise the contact says where they listen."""
        self.spec, self.environment, self.log, self.guard = spec, environment, log, guard
        self.teardown: Teardown | None = None  # of the attempt under way
        self.loop = Loop()
        self.pool = WarmPool(spec, environment.common, environment.varying, self.loop, log)
        self.stop = StopRequest(signals, [spec.program.target, *spec.program.args], spec.grace, guard, self.loop, log)
        self.message_server = MessageServer(environment.common[ipc.SOCKET_VARIABLE], self.loop, log)
        self.rdzv: RendezvousHandler
        if isinstance(access, AttemptStores):
            self.stores, self.rdzv = access, RendezvousHandler(log.node, spec.ranks, spec.role, self.loop)
        else:
            self.rdzv = MultiNodeHandler(log.node, spec.ranks, spec.role, access, self.loop)
            self.rdzv.lease.on_change = self._on_lease
        self.rdzv.is_cancelled = self._is_abandoned
        self.source = KeptSource(spec.program, environment.common["PYTHONPATH"], self.rdzv, self.loop)
        self.stop.on_own = self.rdzv.request_stop
        News(self.rdzv, self.stop, log, spec.rendezvous.node_timeout if spec.rendezvous else 0.0)
        self.snapshot_service = SnapshotService(spec, self.rdzv)
        self.health = HealthChecker(spec, self.loop, log)
        self.gaps: dict[str, float] = {}  # the longest time without progress, by phase
        self.could_resume = False  # at the end of the last attempt that showed whether it can
        self.save_seconds = 0.0  # of the last checkpoint
        log.handlers.append(self._note_save)
        self.attempt_ended_at = time.monotonic()
        self._add_what_needs_torch()
        self.desk = ControlServer(self)
        self.steps = ProgressMonitor(self)
        self.upkeep = FileWatchdog(self.loop, [self.message_server.listener, self.desk.listener], [log, self.rank_logs])

    def make_contact(self) -> None:
        """Reach the job's store, and open this node's ports. Raise Parted if that fails, or a stop is asked for."""
        if not isinstance(rdzv := self.rdzv, MultiNodeHandler):
            return
        try:
            rdzv.connector.make(self.spec.run_id, lambda seconds: self.loop.until(lambda: self.stop, seconds))
            interface = network.interface_for(rdzv.connector.address)
            listener = network.listen(interface, 0)
            self.stores = AttemptStores(interface, 0, is_hosted_here=True)
        except (OSError, BadInput) as error:
            raise RendezvousClosed(
                exit_codes.BAD_INPUT, f"this node cannot listen as {rdzv.connector.address}: {error}."
            ) from None
        rdzv.snapshot_port = listener.getsockname()[1]
        transport.serve(listener, self.snapshot_service.named)

    def own_sessions(self) -> set[int | None]:
        """Return the sessions of the processes that belong to no attempt."""
        return {self.pool.session, self.stop.witness.session if self.stop.witness else None, *spawn.helper_sessions}

    def _is_abandoned(self) -> bool:
        """A node that may have state to save gives a silent store the grace period to answer again."""
        stop, rdzv = self.stop, self.rdzv
        if not stop or rdzv.has_lease:
            return stop.is_out_of_time
        may_have_state = rdzv.job_state.attempt >= 0 and rdzv.this_node.id in rdzv.job_state.nodes
        return stop.is_urgent or not may_have_state or time.monotonic() > stop.deadline

    def _note_save(self, event: Event) -> None:
        if event["kind"] == "saved":
            self.save_seconds = event["seconds"]

    def _on_lease(self, is_valid: bool) -> None:
        if self.teardown is not None:
            self.teardown.hold(not is_valid)
            self.loop.note_suspension()
            text = (
                "the store answers again."
                if is_valid
                else "the store does not answer: the ranks are held until it does."
            )
            self.log.emit("warning", text=text)

    def _add_what_needs_torch(self) -> None:
        """Last, so that the launcher imports torch while the template does."""
        os.environ["OMP_NUM_THREADS"] = "1"  # the launcher does no maths. The ranks' environment is already made
        gc.disable()  # imports make little garbage, and looking for it is a fifth of their time
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks will show them
            from ft_supervisor.ranks.gpu_memory import GpuMemory
            from ft_supervisor.ranks.logs import RankLogs

        gc.freeze()
        gc.enable()
        variables = self.environment.common
        self.rank_logs = RankLogs(self.spec, variables, self.log)
        self.gpus = GpuMemory(self.spec.settings.gpu_memory_tolerance_mb)
        if variables.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            torch_private.serve_file_timers(variables["TORCHELASTIC_TIMER_FILE"], self.spec.run_id)


# Logs what the job's orders change for this node, and passes a stop of the whole job on to it.


class News:
    def __init__(self, rdzv: RendezvousHandler, stop: StopRequest, log: EventLog, node_timeout: float) -> None:
        self._rdzv, self._stop, self._log, self._node_timeout = rdzv, stop, log, node_timeout
        rdzv.listeners.append(self._hear)

    def _hear(self, entry: LogEntry, before: Mapping[str, NodeDesc]) -> None:
        job_state, update, me = self._rdzv.job_state, entry.update, self._rdzv.this_node.id
        echo = {} if entry.by == me else {"is_echo": True}
        if me in job_state.nodes:
            self._log.node = job_state.nodes[me].name
        if job_state.stop:
            rank = update.stop[1] if isinstance(update, AttemptResult) and update.stop else None
            source = (
                {} if job_state.stop.node == me else {"source": job_state.name_of(job_state.stop.node), "is_echo": True}
            )
            self._stop.follow(job_state.stop.signal, rank, **source)
        if job_state.end or self._rdzv.is_single_node:
            return
        match update:
            case AdmitNodes():
                if names := [job_state.name_of(each.id) for each in update.nodes]:
                    self._log.emit("joined", nodes=names, **echo)
                for refusal in update.refusals:
                    self._log.emit("warning", text=f"{refusal}. It was turned away.", **echo)
            case RemoveNodes():
                if names := [before[each].name for each in update.silent if each in before]:
                    self._log.emit("node_lost", nodes=names, limit=self._node_timeout, **echo)
                if names := [before[each].name for each in update.gone if each in before]:
                    self._log.emit("node_left", nodes=names, **echo)
            case LeaveJob() if update.node in before and not job_state.stop:
                self._log.emit("node_left", nodes=[before[update.node].name], **echo)
            case LeaveJob() if update.node == me and before[me].hosts_store and len(before) > job_state.terms.min_nodes:
                self._log.warn_once(
                    "this node hosts the job's store, so all stop with it. `ftctl store` runs one apart."
                )
            case CordonNode():
                name = job_state.name_of(update.node)
                self._log.emit("warning", text=f"node {name} gives way to the next spare: {update.reason}.", **echo)
            case Assignment():
                self._log.attempt = job_state.attempt
                if update.members is not None:
                    members, spares = (
                        [each.name for each in job_state.members],
                        list(map(job_state.name_of, job_state.spares)),
                    )
                    ranks = sum(each.ranks for each in job_state.members)
                    self._log.emit("membership", members=members, spares=spares, ranks=ranks, **echo)
