"""torchrun's health-check port. It says whether the launcher's event loop is running, and nothing else.

torch defines the variable and the 60 s, and leaves the server to each site.
"""

import contextlib
import http.server
import math
import socket
import threading
import time
from collections.abc import Mapping

from ft_supervisor import network
from ft_supervisor.config import command_line, values
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.processes.loop import Loop, in_background

VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"
_MAX_CLIENTS = 32


class LivenessServer(http.server.ThreadingHTTPServer):
    def __init__(self, host: str, port: int, longest_silence: float = 60.0) -> None:
        """Raise BadInput if it cannot listen. An empty `host` is every address."""
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.socket.close()  # it would be IPv4 only, and binding it would look this machine's name up
        self.socket = network.listen_or_refuse(host, port, f"{VARIABLE}: cannot listen on {host or '*'}:{port}")
        self._longest_silence = longest_silence
        self._loop_ran_at = math.inf  # start-up takes as long as it takes
        self._clients: list[socket.socket] = []
        self._lock = threading.Lock()

    @property
    def is_alive(self) -> bool:
        return time.monotonic() - self._loop_ran_at <= self._longest_silence

    def serve(self) -> None:
        """Answer from threads, which a stuck loop does not hold up."""
        in_background("health-port", lambda: self.serve_forever(poll_interval=3600))

    def follow(self, loop: Loop) -> None:
        self._loop_ran_at = time.monotonic()
        loop.after(self._longest_silence / 10, lambda: self.follow(loop))

    def get_request(self) -> tuple[socket.socket, object]:
        """Clients that say nothing are dropped, oldest first, so they cannot keep a probe out."""
        try:
            client, address = self.socket.accept()
        except OSError:
            time.sleep(0.05)  # with no descriptor left, the listener stays readable
            raise
        with self._lock:
            self._clients.append(client)
            if len(self._clients) > _MAX_CLIENTS:
                with contextlib.suppress(OSError):
                    self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        return client, address

    def close_request(self, request: object) -> None:
        assert isinstance(request, socket.socket)
        with self._lock, contextlib.suppress(ValueError), request:
            self._clients.remove(request)


class _Handler(http.server.BaseHTTPRequestHandler):
    server: LivenessServer

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # the client has gone
            super().handle()

    def parse_request(self) -> bool:
        """Every method and path gets the same answer, so nothing is left to dispatch."""
        if super().parse_request():
            self.send_response_only(200 if self.server.is_alive else 503)
            self.end_headers()
        return False

    def log_message(self, *_: object) -> None:
        """A malformed request is not worth a line on the job's console."""


def open_for(spec: JobSpec, environment: Mapping[str, str]) -> LivenessServer | None:
    """Return None unless the variable asks for one."""
    if not (port := environment.get(VARIABLE)):
        return None
    usual = (spec.rendezvous.local_address or "") if spec.rendezvous else "127.0.0.1"
    host = spec.settings.health_port_host.strip("[]") or usual
    return LivenessServer(host, command_line.read(values.integer(1, 65535), port, VARIABLE))
