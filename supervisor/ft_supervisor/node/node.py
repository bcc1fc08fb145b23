"""What this node keeps for the whole job, and lends to each attempt."""

import gc
import os
import time
import warnings
from collections.abc import Collection

from ft_supervisor import torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.config.values import BadInput
from ft_supervisor.control.desk import Desk
from ft_supervisor.events.log import Event, EventLog
from ft_supervisor.health.health import Health
from ft_supervisor.keeping import port
from ft_supervisor.keeping.folders import Folders
from ft_supervisor.node.environment import Environment
from ft_supervisor.node.kept_source import KeptSource
from ft_supervisor.node.mailbox import Mailbox
from ft_supervisor.node.news import News
from ft_supervisor.node.step_watch import StepWatch
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.node.stores import Stores
from ft_supervisor.node.teardown import Teardown
from ft_supervisor.node.upkeep import Upkeep
from ft_supervisor.processes import errand
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop
from ft_supervisor.team import addresses
from ft_supervisor.team.contact import Contact
from ft_supervisor.team.many import Many
from ft_supervisor.team.team import Parted, Team
from ft_supervisor.warm.pool import Pool
from ft_worker.protocol import exit_codes, messages


class Node:
    def __init__(
        self,
        spec: JobSpec,
        environment: Environment,
        access: Stores | Contact,
        log: EventLog,
        guard: Guard,
        signals: Collection[int],
    ) -> None:
        """`access` has the ranks' stores in a job of one node. Otherwise the contact says where they listen."""
        self.spec, self.environment, self.log, self.guard = spec, environment, log, guard
        self.teardown: Teardown | None = None  # of the attempt under way
        self.loop = Loop()
        self.pool = Pool(spec, environment.common, environment.varying, self.loop, log)
        self.stop = StopRequest(signals, [spec.program.target, *spec.program.args], spec.grace, guard, self.loop, log)
        self.mailbox = Mailbox(environment.common[messages.SOCKET_VARIABLE], self.loop, log)
        self.team: Team
        if isinstance(access, Stores):
            self.stores, self.team = access, Team(log.node, spec.ranks, spec.role, self.loop)
        else:
            self.team = Many(log.node, spec.ranks, spec.role, access, self.loop)
            self.team.lease.on_change = self._on_lease
        self.team.is_abandoned = self._is_abandoned
        self.source = KeptSource(spec.program, environment.common["PYTHONPATH"], self.team, self.loop)
        self.stop.on_own = self.team.ask_to_stop
        News(self.team, self.stop, log, spec.rendezvous.node_timeout if spec.rendezvous else 0.0)
        self.folders = Folders(spec, self.team)
        self.health = Health(spec, self.loop, log)
        self.gaps: dict[str, float] = {}  # the longest time without progress, by phase
        self.could_resume = False  # at the end of the last attempt that showed whether it can
        self.save_seconds = 0.0  # of the last checkpoint
        log.views.append(self._note_save)
        self.attempt_ended_at = time.monotonic()
        self._add_what_needs_torch()
        self.desk = Desk(self)
        self.steps = StepWatch(self)
        self.upkeep = Upkeep(self.loop, [self.mailbox.listener, self.desk.listener], [log, self.rank_logs])

    def make_contact(self) -> None:
        """Reach the job's store, and open this node's ports. Raise Parted if that fails, or a stop is asked for."""
        if not isinstance(team := self.team, Many):
            return
        try:
            team.contact.make(self.spec.run_id, lambda seconds: self.loop.until(lambda: self.stop, seconds))
            interface = addresses.interface_for(team.contact.address)
            listener = addresses.listen(interface, 0)
            self.stores = Stores(interface, 0, is_hosted_here=True)
        except (OSError, BadInput) as error:
            raise Parted(exit_codes.BAD_INPUT, f"this node cannot listen as {team.contact.address}: {error}.") from None
        team.memory_port = listener.getsockname()[1]
        port.serve(listener, self.folders.named)

    def own_sessions(self) -> set[int | None]:
        """Return the sessions of the processes that belong to no attempt."""
        return {self.pool.session, self.stop.witness.session if self.stop.witness else None, *errand.sessions}

    def _is_abandoned(self) -> bool:
        """A node that may have state to save gives a silent store the grace period to answer again."""
        stop, team = self.stop, self.team
        if not stop or team.is_sure:
            return stop.is_out_of_time
        may_have_state = team.ledger.attempt >= 0 and team.card.id in team.ledger.nodes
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
            from ft_supervisor.node.gpus import Gpus
            from ft_supervisor.node.rank_logs import RankLogs

        gc.freeze()
        gc.enable()
        variables = self.environment.common
        self.rank_logs = RankLogs(self.spec, variables, self.log)
        self.gpus = Gpus(self.spec.settings.gpu_memory_tolerance_mb)
        if variables.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
            torch_private.serve_file_timers(variables["TORCHELASTIC_TIMER_FILE"], self.spec.run_id)
