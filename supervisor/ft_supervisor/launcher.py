"""`ft_launcher`: checks everything that it was given, and only then starts processes."""

import contextlib
import logging
import math
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NoReturn

from ft_supervisor.agent.job import Job
from ft_supervisor.agent.shutdown import ExitStatus
from ft_supervisor.config import log_root, run_folder, slurm
from ft_supervisor.config.job_spec import JobSpec, job_spec
from ft_supervisor.errors import BadInput
from ft_supervisor.events import console, stacks
from ft_supervisor.events.log import Event, EventLog
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.events.stderr import STDERR
from ft_supervisor.health import liveness
from ft_supervisor.node.attempt_store import AttemptStores
from ft_supervisor.node.node import Node
from ft_supervisor.processes import guard, tree
from ft_supervisor.ranks.environment import Environment
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.report import summary
from ft_supervisor.sidecar.client import Sidecar
from ft_supervisor.slurm import Allocation
from ft_worker.protocol import exit_codes

_LONGEST_SOCKET_FOLDER = 70  # a socket's path has 107 bytes at most
_INTERNAL_ERROR = 70
_LAST_PROCESSES, _LAST_LINES = 3.5, 5.0
_LAST_LINES_OF_A_STOP, _MOMENT = 1.0, 0.2


def main() -> NoReturn:
    inherited = dict(os.environ)  # before an import adds to it
    _open_standard_streams()
    # Held back until the guard stands, and for good in any thread that a library starts before then.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        spec = job_spec(sys.argv[1:], inherited)
        environment = Environment(spec, inherited)
        health_port = liveness.open_for(spec, inherited)
        access = (
            StoreConnector.for_job(spec, inherited)
            if spec.rendezvous
            else AttemptStores(spec.store_host, spec.store_port, environment.shares_store)
        )
        sidecar = Sidecar(spec.settings, inherited)
    except BadInput as error:
        _refuse(str(error), exit_codes.BAD_INPUT)

    temporary = tempfile.gettempdir()
    folder = tempfile.mkdtemp(
        prefix="ft-", dir=temporary if len(os.fsencode(temporary)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    )
    signals = [number for number in spec.stop_signals if signal.getsignal(number) is not signal.SIG_IGN]
    my_guard = guard.split(signals, clean_up=lambda: shutil.rmtree(folder, ignore_errors=True))
    STDERR.take_over()
    if health_port:
        health_port.serve()
    try:
        if isinstance(access, StoreConnector) and spec.is_run_id_new:  # all nodes take the first one's
            access.make(spec.run_id, my_guard.is_signalled_within)
            spec = job_spec(sys.argv[1:], inherited, access.run_id)
        if spec.logs.temporary_root:
            log_root.make(spec.logs.temporary_root)
        spec, about_other_jobs = run_folder.claim(spec, inherited)
        environment = Environment(spec, inherited)
        log = _open_log(spec, inherited)
    except BadInput as error:
        _refuse(str(error), exit_codes.BAD_INPUT)
    except RendezvousClosed as error:
        _refuse(str(error) or "stopped before the job had begun.", error.exit_code)
    environment.place_sockets_in(folder)

    sidecar.follow(log)
    job = next((each for each in Path(spec.run_folder).parts if each.startswith(f"{spec.run_id}.job")), spec.run_id)
    log.emit("job_started", ranks=spec.ranks, logs=spec.logs.folder, pid=my_guard.pid, job=job)
    if about_other_jobs:
        log.emit("warning", text=about_other_jobs)
    if sidecar.address:
        log.emit("serving_metrics", address=sidecar.address[0], port=sidecar.address[1])
    if spec.ignored_keys:
        log.emit("warning", text=f"these settings have no effect here: {', '.join(spec.ignored_keys)}.")
    node = None
    try:
        node = Node(spec, environment, access, log, my_guard, signals)
        if health_port:
            health_port.follow(node.loop)
        allocation = Allocation(node, inherited) if slurm.is_in_a_job(inherited) else None
        ending = Job(node, _program(), sys.argv[1:]).run()
        ending = allocation.requeue_if_due(ending) if allocation else ending
    except Exception as error:
        traceback.print_exc()
        ending = ExitStatus(
            _INTERNAL_ERROR, f"the launcher itself failed with {type(error).__name__}, and has ended the job."
        )
    _leave(node, log, sidecar, ending)


def _refuse(reason: str, exit_code: int) -> NoReturn:
    console.say(" ".join(reason.splitlines()))
    STDERR.drain(_LAST_LINES)
    os._exit(exit_code)


def _open_log(spec: JobSpec, inherited: Mapping[str, str]) -> EventLog:
    shows_echoes = "SLURM_STEP_ID" not in inherited
    handlers: list[Callable[[Event], None]] = [stacks.handler]
    if spec.settings.log_level <= logging.INFO:
        handlers.append(summary.handler(spec.logs.folder, shows_echoes))
    if spec.logs.event_handler != "null":
        from ft_supervisor.events import elastic

        handlers.append(elastic.handler(spec.logs.event_handler))
    log = EventLog(spec.logs.folder, spec.run_id, has_others=spec.rendezvous is not None)
    log.handlers, log.console = handlers[::-1], console.handler(spec.settings.log_level, shows_echoes)
    log.redactor = Redactor.for_job(spec, inherited)
    return log


def _open_standard_streams() -> None:
    """A closed one would be taken by the next file that is opened, and ranks would print into that."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def _program() -> list[str]:
    """The name alone may find no launcher, or NVIDIA's."""
    if os.path.basename(path := sys.argv[0]) == "__main__.py":
        return [sys.executable, "-m", "ft_supervisor"]
    is_on_path = os.path.realpath(shutil.which("ft_launcher") or "/") == os.path.realpath(path)
    return ["ft_launcher" if is_on_path or os.path.basename(path) != "ft_launcher" else path]


def _leave(node: Node | None, log: EventLog, sidecar: Sidecar, ending: ExitStatus) -> NoReturn:
    deadline = node.stop.deadline if node else math.inf
    for_lines = _LAST_LINES_OF_A_STOP if node and node.stop else _LAST_LINES

    def at_most(seconds: float) -> float:
        return min(seconds, max(deadline - time.monotonic(), _MOMENT))

    tree.end_all(at_most(_LAST_PROCESSES))
    if node is not None:
        node.rdzv.close()
        node.rank_logs.close(time.monotonic() + at_most(for_lines))
    sidecar.deadline = deadline
    log.emit("job_ended", **ending._asdict())
    STDERR.drain(at_most(for_lines))
    os._exit(ending.exit_code)  # Python's own shutdown, with torch loaded, would take much of a short grace period
