"""The launcher's side: starts the sidecar, and writes events to it without ever waiting, except for the last."""

import contextlib
import fcntl
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict

import msgspec

from ft_supervisor import network
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.events.log import EventLog
from ft_supervisor.events.schema import Record
from ft_supervisor.policy.notifications import Speaker, speaker
from ft_supervisor.processes.guard import Guard
from ft_supervisor.rendezvous.handler import RendezvousHandler

COMMANDS_DONE, SCRAPED = b"c", b"s"  # what the sidecar says after the last event
LONGEST_SCRAPE_INTERVAL = 65.0  # Prometheus's default, and time to spare
_PIPE_BYTES = 1 << 20
_MAX_UNSENT_BYTES = 16 << 20
_EXIT_TIMEOUT = 5.0  # for the event command to get through the last events
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import ft_supervisor.sidecar.main as m; m.main()"


def _listen(host: str, port: int) -> socket.socket:
    return network.listen_or_refuse(host, port, f"cannot serve metrics on {host}:{port}", ". See --ft-metrics-port")


class Sidecar:
    """Make it before the guard, so that it is outside the tree that a restart ends, and outlives a killed launcher."""

    def __init__(self, spec: JobSpec, environment: dict[str, str]) -> None:
        """Start a process only if the settings need one. Raise BadInput if the metrics' port cannot be opened."""
        settings = spec.settings
        listener = _listen(*settings.metrics_port) if settings.metrics_port else None
        self.address: tuple[str, int] | None = listener.getsockname()[:2] if listener else None
        self.deadline = math.inf  # of a stop
        self._unsent = bytearray()
        self._news = b""
        self._is_gone = self._has_warned = False
        self._is_needed = bool(listener or settings.event_command or settings.notify)
        self._speaker = Speaker() if settings.notify else None
        if self._is_needed:
            fd = listener.detach() if listener else None
            self._start(fd, environment)
            # Not as arguments, which all users can read: a command may hold a token, and the URL is one.
            given = {"command": settings.event_command, "timeout": settings.event_command_timeout}
            self._send({**given, "listener": fd, "webhook": settings.notify, "is_single_node": not spec.rendezvous})

    def follow(self, log: EventLog) -> None:
        """Send it the log's events from now on."""
        if self._is_needed:
            log.exporters.append(lambda record: self._export(record, log))
            log.send_sample = (lambda sample: self._send(msgspec.to_builtins(sample))) if self.address else None

    def follow_nodes(self, rdzv: RendezvousHandler) -> None:
        """Keep it told of what it is to post for the whole job, since it cannot ask once this process has died."""

        def on_update(*_: object) -> None:
            if (new := speaker(rdzv.job_state, rdzv.this_node)) != self._speaker:
                self._speaker = new
                self._send({"kind": "speaker", "fields": asdict(new)})

        if self._speaker and not rdzv.is_single_node:
            rdzv.listeners.insert(0, on_update)

    def wait_for_last_scrape(self, guard: Guard) -> None:
        """Call it after the last event. It returns at once unless Prometheus scrapes this launcher.

        A signal ends the wait, except that a scheduler may signal a job that is already stopping.
        """

        def is_interrupted() -> bool:
            numbers = guard.take_signals()
            return signal.SIGINT in numbers or bool(numbers and self.deadline == math.inf)

        if self.address:
            self._wait_for(SCRAPED, LONGEST_SCRAPE_INTERVAL, is_interrupted)

    def _start(self, listener: int | None, environment: dict[str, str]) -> None:
        # Isolated, so that no file in the working folder stands in for a library.
        path = [each for each in sys.path if each not in ("", os.getcwd())]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _START, json.dumps(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=[] if listener is None else [listener],
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._pipe, self._replies = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._pipe, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if listener is not None:
            os.close(listener)

    def _export(self, record: Record, log: EventLog) -> None:
        self._send(record)
        if is_last := record["kind"] == "job_ended":
            # A write still works while a process is dying, so only the reply shows that it has had every event.
            self._wait_for(COMMANDS_DONE, _EXIT_TIMEOUT)
        if self._is_gone and COMMANDS_DONE not in self._news and not self._has_warned:
            self._has_warned = True
            outcome = "It has missed the job's end" if is_last else "The job goes on"
            log.warn(f"the process that notifies, serves metrics and runs the event command has died. {outcome}.")

    def _wait_for(self, news: bytes, timeout: float, is_interrupted: Callable[[], bool] = bool) -> None:
        deadline = min(time.monotonic() + timeout, self.deadline)
        poll = select.poll()
        poll.register(self._replies, select.POLLIN)
        while news not in self._news and time.monotonic() < deadline and not is_interrupted():
            self._write()
            if poll.poll(10):
                if not (reply := os.read(self._replies, 2)):
                    self._is_gone = True
                    return
                self._news += reply

    def _send(self, message: Record) -> None:
        if len(self._unsent) < _MAX_UNSENT_BYTES:
            self._unsent += f"{json.dumps(message)}\n".encode()
        self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._pipe, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._is_gone = True
            self._unsent.clear()
