"""`ft_launcher`: checks everything that it was given, and only then builds the objects that run the job."""

import functools
import io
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
from ft_supervisor.agent.shutdown import ExitStatus, Shutdown
from ft_supervisor.config import log_root, other_launchers, run_folder, slurm
from ft_supervisor.config.job_spec import JobSpec, job_spec
from ft_supervisor.control.server import ControlServer
from ft_supervisor.errors import BadInput
from ft_supervisor.events import console, schema, stacks
from ft_supervisor.events.log import EventLog
from ft_supervisor.events.redaction import Redactor
from ft_supervisor.events.stderr import STDERR
from ft_supervisor.health import liveness
from ft_supervisor.monitor.progress import ProgressMonitor
from ft_supervisor.node import open_files
from ft_supervisor.node.attempt_store import AttemptStores
from ft_supervisor.node.file_watchdog import FileWatchdog
from ft_supervisor.node.node import Node
from ft_supervisor.processes import file_limit, guard, tree
from ft_supervisor.processes.loop import ThreadFailed
from ft_supervisor.ranks.environment import Environment
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.report import summary
from ft_supervisor.sidecar.client import Sidecar
from ft_supervisor.slurm import Allocation
from ft_worker.protocol import exit_codes

_LONGEST_SOCKET_FOLDER = 70  # a socket's path has 107 bytes at most
# Seconds that the exit waits for killed processes, and for the console. A stop may shorten each to `_MIN_TIMEOUT`.
_KILL_TIMEOUT, _OUTPUT_TIMEOUT, _OUTPUT_TIMEOUT_IN_A_STOP, _MIN_TIMEOUT = 3.5, 5.0, 1.0, 0.2


def main(tell_caller: Callable[[schema.Event], None] | None = None) -> NoReturn:
    """`tell_caller` comes from `ft_supervisor.launch`. It gets each event, and a `JobEnded` for a refusal too."""
    refuse = functools.partial(_refuse, tell_caller)
    inherited = dict(os.environ)  # before an import adds to it
    _open_standard_streams()
    # Signals are blocked until the guard runs. A thread that a library starts before then keeps them blocked.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        arguments, inherited = other_launchers.expand(sys.argv[1:], inherited)
        os.environ.update(inherited)  # the health checks must see the GPUs that such a launcher has chosen
        spec = job_spec(arguments, inherited)
        environment = Environment(spec, inherited)
        liveness_server = liveness.open_for(spec, inherited)
        store_access = (
            StoreConnector.for_job(spec, inherited)
            if spec.rendezvous
            else AttemptStores(spec.store_host, spec.store_port, environment.shares_store)
        )
        sidecar = Sidecar(spec, inherited)  # first, since the event command is to inherit the user's limit
        about_open_files = open_files.check(spec, file_limit.raise_own())
    except BadInput as error:
        refuse(str(error), exit_codes.BAD_INPUT)

    temporary = tempfile.gettempdir()
    folder = tempfile.mkdtemp(
        prefix="ft-", dir=temporary if len(os.fsencode(temporary)) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    )
    signals = [number for number in spec.stop_signals if signal.getsignal(number) is not signal.SIG_IGN]
    my_guard = guard.split(signals, clean_up=lambda: shutil.rmtree(folder, ignore_errors=True))
    STDERR.take_over()
    if liveness_server:
        liveness_server.serve()
    try:
        if isinstance(store_access, StoreConnector) and spec.is_run_id_new:  # use the first node's run id
            store_access.connect(spec.run_id, my_guard.is_signalled_within)
            spec = job_spec(arguments, inherited, store_access.run_id)
        if spec.logs.temporary_root:
            log_root.make(spec.logs.temporary_root)
        spec, about_other_jobs = run_folder.claim(spec, inherited)
        environment = Environment(spec, inherited)
        log = _open_log(spec, inherited)
        log.tell_caller = tell_caller
    except BadInput as error:
        refuse(str(error), exit_codes.BAD_INPUT)
    except RendezvousClosed as error:
        refuse(str(error) or "stopped before the job had begun.", spec.exit_code_for(error.exit_code))
    except Exception as error:
        refuse(_report_bug(error), exit_codes.INTERNAL_ERROR)
    environment.place_sockets_in(folder)

    sidecar.follow(log)
    job = next((each for each in Path(spec.run_folder).parts if each.startswith(f"{spec.run_id}.job")), spec.run_id)
    log.emit(schema.JobStarted(ranks=spec.ranks, logs=spec.logs.folder, pid=my_guard.pid, job=job))
    for warning in filter(None, (about_other_jobs, about_open_files)):
        log.warn(warning)
    if sidecar.address:
        log.emit(schema.ServingMetrics(*sidecar.address))
    if spec.ignored_keys:
        log.warn(f"these settings have no effect here: {', '.join(spec.ignored_keys)}.")
    node = None
    try:
        node = Node(spec, environment, store_access, log, my_guard, signals)
        sidecar.follow_nodes(node.rdzv)
        if liveness_server:
            liveness_server.follow(node.loop)
        status = _run_job(node, inherited)
    except Exception as error:
        status = ExitStatus(exit_codes.INTERNAL_ERROR, _report_bug(error))
    _exit(node, log, sidecar, my_guard, status)


def _run_job(node: Node, inherited: Mapping[str, str]) -> ExitStatus:
    control, progress = ControlServer(node), ProgressMonitor(node)
    files = FileWatchdog(node.loop, [node.message_server.listener, control.listener], [node.log, node.rank_logs])
    allocation = Allocation(node, inherited) if slurm.is_in_a_job(inherited) else None
    status = Job(node, control, progress, files, Shutdown(node, control.injector, _program(), sys.argv[1:])).run()
    result = node.rdzv.job_state.last_result
    if node.spec.is_in_a_jobs_pod and status.exit_code == exit_codes.UNRECOVERABLE and not (result and result.give_up):
        status = status._replace(exit_code=exit_codes.UNHEALTHY)  # a Job's policy sees only the code
    return allocation.requeue_if_due(status) if allocation else status


def _report_bug(error: Exception) -> str:
    """Print its traceback, and return the launcher's last line."""
    traceback.print_exception(error)
    return f"the launcher itself failed with {type(error).__name__}, and has ended the job."


def _refuse(tell_caller: Callable[[schema.Event], None] | None, reason: str, exit_code: int) -> NoReturn:
    if tell_caller:
        tell_caller(schema.JobEnded(exit_code, reason, False))
    console.say(" ".join(reason.splitlines()))
    STDERR.drain(_OUTPUT_TIMEOUT)
    os._exit(exit_code)


def _open_log(spec: JobSpec, inherited: Mapping[str, str]) -> EventLog:
    shows_echoes, handlers = not slurm.is_in_a_step(inherited), []
    if spec.logs.event_handler != "null":  # first, since bad input must leave no log folder behind
        from ft_supervisor.events import elastic  # it imports torch

        handlers.append(elastic.handler(spec.logs.event_handler))
    log = EventLog(spec.logs.folder, spec.run_id, has_others=spec.rendezvous is not None)
    log.handlers += handlers
    if spec.settings.log_level <= logging.INFO:
        log.handlers.append(summary.handler(spec.logs.folder, shows_echoes))
    log.handlers.append(stacks.handler)
    log.console = console.handler(spec.settings.log_level, shows_echoes)
    log.redactor = Redactor.for_job(spec, inherited)
    return log


def _open_standard_streams() -> None:
    """Open those that are closed. Their numbers would be taken by other files, and ranks would print into those."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def _program() -> list[str]:
    """Return how to start this launcher again. The name alone may find no launcher, or NVIDIA's."""
    if os.path.basename(path := sys.argv[0]) == "__main__.py":
        return [sys.executable, "-m", "ft_supervisor"]
    is_on_path = os.path.realpath(shutil.which("ft_launcher") or "/") == os.path.realpath(path)
    return ["ft_launcher" if is_on_path or os.path.basename(path) != "ft_launcher" else path]


def _exit(node: Node | None, log: EventLog, sidecar: Sidecar, my_guard: guard.Guard, status: ExitStatus) -> NoReturn:
    deadline = node.stop.deadline if node else math.inf
    output_timeout = _OUTPUT_TIMEOUT_IN_A_STOP if node and node.stop else _OUTPUT_TIMEOUT

    def at_most(seconds: float) -> float:
        return min(seconds, max(deadline - time.monotonic(), _MIN_TIMEOUT))

    tree.end_all(at_most(_KILL_TIMEOUT))
    if node is not None:
        try:
            node.rdzv.close()
        except ThreadFailed:  # the job has ended already, and keeps its exit code
            traceback.print_exc()
        node.rank_logs.close(time.monotonic() + at_most(output_timeout))
    sidecar.deadline = deadline
    log.emit(schema.JobEnded(status.exit_code, status.summary, status.closes_job))
    if not (node and node.stop.is_urgent):
        sidecar.wait_for_last_scrape(my_guard)
    STDERR.drain(at_most(output_timeout))
    # Python's own shutdown, with torch loaded, would take much of a short grace period.
    os._exit(node.spec.exit_code_for(status.exit_code) if node else status.exit_code)
