"""What this node keeps for the whole job, and lends to each attempt."""

import gc
import os
import socket
import warnings
from collections.abc import Collection

from ft_supervisor import torch_private
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.control.desk import Desk
from ft_supervisor.control.team import Team
from ft_supervisor.events.log import EventLog
from ft_supervisor.node.environment import Environment
from ft_supervisor.node.folders import Folders
from ft_supervisor.node.mailbox import Mailbox
from ft_supervisor.node.step_watch import StepWatch
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.node.stores import Stores
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop
from ft_supervisor.warm.pool import Pool
from ft_worker.protocol import messages


class Node:
    def __init__(
        self,
        spec: JobSpec,
        environment: Environment,
        stores: Stores,
        log: EventLog,
        guard: Guard,
        signals: Collection[int],
    ) -> None:
        self.spec, self.environment, self.stores, self.log, self.guard = spec, environment, stores, log, guard
        self.loop = Loop()
        self.pool = Pool(spec, environment.common, environment.varying, self.loop, log)
        self.stop = StopRequest(signals, [spec.program.target, *spec.program.args], spec.grace, guard, self.loop, log)
        self.mailbox = Mailbox(environment.common[messages.SOCKET_VARIABLE], self.loop, log)
        self.folders = Folders(spec)
        self.gaps: dict[str, float] = {}  # the longest time without progress, by phase
        self._add_what_needs_torch()
        self.name, self.team = socket.gethostname(), Team(socket.gethostname())
        self.desk = Desk(self)
        self.steps = StepWatch(self)

    def own_sessions(self) -> set[int | None]:
        """Return the sessions of the processes that belong to no attempt."""
        return {self.pool.session, self.stop.witness.session if self.stop.witness else None}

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
