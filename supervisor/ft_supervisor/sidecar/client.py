"""The launcher's side: starts the sidecar, and writes events to it without ever waiting, except for the last."""

import contextlib
import fcntl
import json
import math
import os
import select
import socket
import subprocess
import sys
import time

import msgspec

from ft_supervisor import network
from ft_supervisor.config.settings import Settings
from ft_supervisor.errors import BadInput
from ft_supervisor.events.log import Event, EventLog

_PIPE_BYTES = 1 << 20
_MOST_UNSENT = 16 << 20
_LAST_EVENTS = 5.0  # for the command, as the launcher exits


def _listen(address: tuple[str, int] | None) -> socket.socket | None:
    if address is None:
        return None
    try:
        return network.listen(*address)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else "the address is unknown"
        raise BadInput(f"cannot serve metrics on {address[0]}:{address[1]}: {cause}. See --ft-metrics-port") from None


class Sidecar:
    """Make it before the guard, so that it is outside the tree that a restart ends. It exits when its input closes."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        """Start a process only if the settings need one. Raise BadInput if the metrics' port cannot be had."""
        listener = _listen(settings.metrics_port)
        self.address: tuple[str, int] | None = listener.getsockname()[:2] if listener else None
        self.deadline = math.inf  # of a stop
        self._unsent = bytearray()
        self._is_needed = bool(listener or settings.event_command)
        if self._is_needed:
            fd = listener.fileno() if listener else None
            self._start(listener, environment)
            # Not as arguments, which all users can read: a command may hold a token.
            self._send({"listener": fd, "command": settings.event_command, "timeout": settings.event_command_timeout})

    def follow(self, log: EventLog) -> None:
        if self._is_needed:
            log.handlers.insert(0, self._view)  # so that what it may print comes before the launcher's last line
            log.send_sample = (lambda sample: self._send(msgspec.to_builtins(sample))) if self.address else None

    def _start(self, listener: socket.socket | None, environment: dict[str, str]) -> None:
        # Isolated, so that no file in the working folder stands in for a library.
        start = (
            "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import ft_supervisor.sidecar.main as m; m.main()"
        )
        path = [each for each in sys.path if each not in ("", os.getcwd())]
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", start, json.dumps(path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            pass_fds=[listener.fileno()] if listener else [],
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._pipe, self._exit = self._process.stdin.fileno(), self._process.stdout.fileno()
        os.set_blocking(self._pipe, False)
        with contextlib.suppress(OSError):
            fcntl.fcntl(self._pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        if listener:
            listener.close()

    def _view(self, event: Event) -> None:
        self._send(event)
        if event["kind"] == "job_ended":
            self._see_out(min(time.monotonic() + _LAST_EVENTS, self.deadline))

    def _send(self, message: Event) -> None:
        if len(self._unsent) < _MOST_UNSENT:
            self._unsent += f"{json.dumps(message)}\n".encode()
        self._write()

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._pipe, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # it has died, and the job goes on
            self._unsent.clear()

    def _see_out(self, deadline: float) -> None:
        poll = select.poll()
        poll.register(self._exit, select.POLLIN)
        while not poll.poll(10) and time.monotonic() < deadline:
            self._write()
