"""A node's part in a self-test: it starts each launch, holds it to its deadline, and reports on it."""

import os
import shutil
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from ft_supervisor.config import command_line, faults
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.drill.launch import Launch
from ft_supervisor.errors import BadInput
from ft_supervisor.events import schema
from ft_supervisor.events.reader import stream_events
from ft_supervisor.policy import stalls
from ft_supervisor.selftest import devices
from ft_supervisor.selftest.leftovers import Left, Leftovers, descendants_of
from ft_supervisor.selftest.orders import KeptEvent, Prepare, Ready, Refusal, Report, Train
from ft_worker.protocol import env_vars, traces

_JOB = "ft_supervisor.selftest.training"
# The user's flags win over the first of these, and lose to the second. A stop must not requeue the user's Slurm job.
_DEFAULT_FLAGS = ("--max-restarts=10", "--ft-freeze-timeout=3", "--ft-gap-factor=1")
_FIXED_FLAGS = ("--ft-run-id=selftest", "--ft-requeue=off", "--ft-time-limit-margin=0")
_POLL = 0.2
_TIME_TO_SHOW = 10.0  # for a new folder to appear on another node
_TIME_TO_FREE = 10.0  # for GPU memory, after a launch
_LAST_LINES = 8


class Runner:
    def __init__(self, flags: Sequence[str], timeout: float) -> None:
        """Raise BadInput unless these are the launcher's flags. Each attempt may take `timeout` seconds."""
        line = command_line.parse(arguments := [*flags, "-m", _JOB], os.environ)
        if line.script != _JOB:
            raise BadInput(f"a self-test runs its own job, and not {line.script}. To test a script, use ftctl drill")
        spec = job_spec(arguments, os.environ)
        if spec.virtual_local_rank:
            raise BadInput("a self-test gives each rank its GPU itself. Leave --virtual-local-rank out")
        self.rendezvous, self.timeout = spec.rendezvous, timeout
        self.number = 0  # of this node
        self.folder: Path | None = None
        self._flags, self._ranks = flags, spec.ranks if "nproc_per_node" in line.given else None
        self._backend = ""

    def carry_out(self, order: Prepare | Train) -> Ready | Report | Refusal:
        try:
            return self._prepare(Path(order.folder)) if isinstance(order, Prepare) else self._train(order)
        except (BadInput, OSError) as error:
            return Refusal(f"node {self.number} ({socket.gethostname()}): " * bool(self.rendezvous) + str(error))

    def remove_folder(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _prepare(self, folder: Path) -> Ready:
        deadline = time.monotonic() + _TIME_TO_SHOW
        while not folder.is_dir():
            if time.monotonic() > deadline:
                raise BadInput(f"it does not see {folder}. Name a folder that all nodes share with --folder")
            time.sleep(_POLL)
        self.folder = folder
        chosen = devices.choose(self._ranks, self.rendezvous.max_nodes if self.rendezvous else 1, self.timeout)
        self._ranks, self._backend = chosen.ranks, chosen.backend
        return Ready(socket.gethostname(), chosen)

    def _train(self, order: Train) -> Report:
        assert self.folder is not None
        run, leftovers = self.folder / order.run, Leftovers(uses_gpus=self._backend == "nccl")
        traces.path(run, 0).parent.mkdir(parents=True, exist_ok=True)
        limit = [f"--ft-collective-timeout={order.collective_timeout:.1f}"] if order.collective_timeout else []
        arguments = [*_DEFAULT_FLAGS, *limit, *self._flags, "-m", _JOB, self._backend, order.layout, str(order.steps)]
        flags = [*_FIXED_FLAGS, *self._meeting_flags(order), f"--nproc-per-node={self._ranks}"]
        # No file in the working directory may stand in for a library.
        variables = {env_vars.DRILL_FOLDER: str(run), "PYTHONSAFEPATH": "1"}
        home = run / f"launch-{order.launch}" / f"node-{self.number}"
        job = Launch(home, arguments, [*flags, f"--ft-inject={order.faults}"], variables)
        try:
            exit_code = self._watch(job, leftovers, order)
            job.kill()
            left = leftovers.after_exit(_TIME_TO_FREE)
        finally:
            job.kill()
            leftovers.remove_files()
        return _report(job, run, exit_code, left)

    def _meeting_flags(self, order: Train) -> list[str]:
        if self.rendezvous is None:
            return ["--standalone"]
        return [
            f"--nnodes={self.rendezvous.max_nodes}",
            "--rdzv-backend=static",
            f"--node-rank={self.number}",  # every launch must sum in the same order
            f"--rdzv-endpoint={self.rendezvous.name}",
            f"--rdzv-id={self.rendezvous.key}-{order.run.replace('/', '-')}-{order.launch}",
            "--rdzv-conf=is_host=0",
        ]

    def _watch(self, job: Launch, leftovers: Leftovers, order: Train) -> int | None:
        """Return the exit code, or None at the deadline. Only the restarts that are expected move that."""
        timeout = self.timeout + stalls.SETUP_FACTOR * (order.collective_timeout or 0)
        restarts, most_restarts, deadline = 0, len(faults.schedule(order.faults)), time.monotonic() + timeout
        while job.process.poll() is None and time.monotonic() < deadline:
            leftovers.watch(living := descendants_of(job.process.pid))
            starts = (each.attempt for each in stream_events(job.logs) if isinstance(each, schema.AttemptStarted))
            for _ in range(max(starts, default=0) - restarts):
                leftovers.note_restart(living)
                restarts += 1
                deadline = time.monotonic() + timeout if restarts <= most_restarts else deadline
            time.sleep(_POLL)
        return job.process.returncode


def _report(job: Launch, run: Path, exit_code: int | None, left: list[Left]) -> Report:
    events = list(stream_events(job.logs))
    start = next((each for each in events if isinstance(each, schema.AttemptStarted)), None)
    steps = (
        [row for row in traces.read(traces.path(run, start.first_rank)) if row["time"] > start.time] if start else []
    )
    return Report(
        exit_code,
        [_without_stacks(each) for each in events if isinstance(each, KeptEvent)],
        steps[0]["time"] - start.time if start and steps else 0.0,
        events[-1].time - steps[-1]["time"] if steps else 0.0,
        sorted({row["attempt"]: row["time"] for row in reversed(steps)}.items()),
        left,
        str(job.output),
        job.last_lines(_LAST_LINES),
    )


def _without_stacks(event: KeptEvent) -> KeptEvent:
    return replace(event, ranks=[], others=[]) if isinstance(event, schema.Fault) else event
