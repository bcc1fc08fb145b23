"""The objects that this node keeps for the whole job, and that all its attempts use."""

import gc
import os
import time
import warnings
from collections.abc import Collection
from pathlib import Path

from ft_supervisor import network, torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.errors import BadInput
from ft_supervisor.events.log import EventLog
from ft_supervisor.health.runner import HealthChecker
from ft_supervisor.node.agreed_values import AgreedValues
from ft_supervisor.node.attempt_store import AttemptStores
from ft_supervisor.node.kept_source import KeptSource
from ft_supervisor.node.membership_log import MembershipLog
from ft_supervisor.node.save_watch import SaveWatch
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.processes import spawn
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.environment import Environment
from ft_supervisor.ranks.group import RankGroup
from ft_supervisor.ranks.message_server import MessageServer
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed, RendezvousHandler
from ft_supervisor.rendezvous.multi_node import MultiNodeHandler
from ft_supervisor.snapshot_store import transport
from ft_supervisor.snapshot_store.service import SnapshotService
from ft_supervisor.warm.pool import WarmPool
from ft_supervisor.warm.setup_pool import SetupForks
from ft_worker.protocol import env_vars, exit_codes


class Node:
    def __init__(
        self,
        spec: JobSpec,
        environment: Environment,
        store_access: AttemptStores | StoreConnector,
        log: EventLog,
        guard: Guard,
        signals: Collection[int],
    ) -> None:
        """`store_access` is the ranks' stores for a job of one node, and else the way to the rendezvous store."""
        self.spec, self.environment, self.log, self.guard = spec, environment, log, guard
        self.group: RankGroup | None = None  # of the attempt under way, until its ranks have been killed
        self.longest_gaps: dict[str, float] = {}  # the longest time without progress, by phase
        self.could_resume = False  # at the end of the last attempt that showed whether it can
        self.loop = Loop()
        self.pool = WarmPool(spec, environment.common, environment.varying, self.loop, log)
        self.setup_forks = SetupForks(spec.ranks, self.loop, log, self.own_sessions)
        self.stop = StopRequest(signals, spec, guard, self.loop, log)
        self.message_server = MessageServer(environment.common[env_vars.SOCKET], self.loop, log)
        self.rdzv: RendezvousHandler
        if isinstance(store_access, AttemptStores):
            self.stores, self.rdzv = store_access, RendezvousHandler(log.node, spec.ranks, spec.role, self.loop)
        else:
            self.rdzv = MultiNodeHandler(log.node, spec.ranks, spec.role, store_access, self.loop)
            self.rdzv.lease.on_change = self._on_lease_change
        self.rdzv.is_cancelled = self._must_stop_waiting
        self.source = KeptSource(spec.program, environment.common["PYTHONPATH"], self.rdzv, self.loop)
        self.agreed_values = AgreedValues(spec, self.rdzv)
        self.stop.on_local_request = self.rdzv.request_stop
        node_timeout = spec.rendezvous.node_timeout if spec.rendezvous else 0.0
        self.rdzv.listeners.append(MembershipLog(self.rdzv, self.stop, log, node_timeout).on_update)
        self.snapshot_service = SnapshotService(
            spec,
            self.rdzv,
            Path(environment.common[env_vars.SOCKET]).parent,
            lambda text: self.loop.call_soon(lambda: log.warn(text)),
        )
        self.saves = SaveWatch(self.stop, self.rdzv, self.snapshot_service, self.living_ranks, self.loop, log)
        self.health = HealthChecker(spec, self.loop, log)
        self.attempt_ended_at = time.monotonic()
        self._add_what_needs_torch()

    def connect(self) -> None:
        """Reach the job's store, and open this node's ports. Raise RendezvousClosed on a failure or a stop."""
        if not isinstance(rdzv := self.rdzv, MultiNodeHandler):
            return
        try:
            rdzv.connector.connect(self.spec.run_id, lambda seconds: self.loop.until(lambda: self.stop, seconds))
            interface = network.interface_for(rdzv.connector.address)
            listener = network.listen(interface, 0)
            self.stores = AttemptStores(interface, 0, is_hosted_here=True)
        except (OSError, BadInput) as error:
            reason = f"this node cannot listen as {rdzv.connector.address}: {error}."
            raise RendezvousClosed(exit_codes.BAD_INPUT, reason) from None
        rdzv.snapshot_port = listener.getsockname()[1]
        transport.serve(listener, self.snapshot_service.named, self.snapshot_service.compiled)

    def living_ranks(self) -> list[Rank]:
        return self.group.living if self.group else []

    def own_sessions(self) -> set[int | None]:
        """Return the sessions of the processes that belong to no attempt."""
        sentinel = self.stop.sentinel.session if self.stop.sentinel else None
        return {self.pool.session, sentinel, *self.setup_forks.sessions, *spawn.helper_sessions}

    def _must_stop_waiting(self) -> bool:
        """In a stop, a node that may have state to save gives a silent store the grace period to answer again."""
        stop, rdzv = self.stop, self.rdzv
        if not stop or rdzv.has_lease:
            return stop.is_out_of_time
        may_have_state = rdzv.job_state.attempt >= 0 and rdzv.this_node.id in rdzv.job_state.nodes
        return stop.is_urgent or not may_have_state or time.monotonic() > stop.deadline

    def _on_lease_change(self, is_valid: bool) -> None:
        if self.group is not None:
            self.group.set_suspended(not is_valid)
            self.loop.note_suspension()
            state = "answers again" if is_valid else "does not answer: the ranks are held until it does"
            self.log.warn(f"the store {state}.")

    def _add_what_needs_torch(self) -> None:
        """This comes last, so that the launcher imports torch while the template does."""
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
        self.gpu_memory = GpuMemory(self.spec.settings.gpu_memory_tolerance_mb, self.loop)
        if variables.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            torch_private.serve_file_timers(variables["TORCHELASTIC_TIMER_FILE"], self.spec.run_id)
