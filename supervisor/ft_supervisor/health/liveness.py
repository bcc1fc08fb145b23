"""torchrun's health-check port. It says whether the launcher's event loop turns, and nothing else.

torch defines the variable and the 60 s, and leaves the server to each site. This one speaks enough HTTP for a probe.
"""

import contextlib
import math
import os
import selectors
import socket
import threading
import time
from collections.abc import Mapping

from ft_supervisor import network
from ft_supervisor.config import command_line, values
from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.errors import BadInput
from ft_supervisor.processes.loop import Loop

VARIABLE = "TORCHELASTIC_HEALTH_CHECK_PORT"
_LONGEST_SILENCE = 60.0
_MOST_CLIENTS = 32


class LivenessServer:
    def __init__(self, host: str, port: int, longest_silence: float = _LONGEST_SILENCE) -> None:
        """Raise BadInput if it cannot listen. An empty `host` is every address."""
        self._longest_silence = longest_silence
        self._turned_at = math.inf  # start-up takes as long as it takes
        self._clients: list[socket.socket] = []
        try:
            self._listener = network.listen(host, port)
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            cause = os.strerror(number) if number > 0 else "no such address"
            raise BadInput(f"{VARIABLE}: cannot listen on {host or '*'}:{port}: {cause}") from None
        self._listener.setblocking(False)

    def serve(self) -> None:
        """Answer from a thread, which a stuck loop does not hold up."""
        threading.Thread(target=self._run, name="ft-health-port", daemon=True).start()

    def follow(self, loop: Loop) -> None:
        def note_turn() -> None:
            self._turned_at = time.monotonic()
            loop.after(self._longest_silence / 10, note_turn)

        note_turn()

    def _run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._listener, selectors.EVENT_READ)
        while True:
            ready = {key.fileobj for key, _ in selector.select()}
            # Clients that say nothing are dropped, oldest first, so they cannot keep a probe out.
            for client in [each for each in self._clients if each in ready] or self._clients[:-_MOST_CLIENTS]:
                self._clients.remove(client)
                selector.unregister(client)
                with client, contextlib.suppress(OSError):
                    client.recv(65536)
                    client.send(self._response())
            if self._listener in ready:
                try:
                    client, _ = self._listener.accept()
                except OSError:
                    time.sleep(0.05)  # with no descriptor left, the listener stays readable
                    continue
                client.setblocking(False)
                self._clients.append(client)
                selector.register(client, selectors.EVENT_READ)

    def _response(self) -> bytes:
        is_alive = time.monotonic() - self._turned_at <= self._longest_silence
        status = b"200 OK" if is_alive else b"503 Service Unavailable"
        return b"HTTP/1.1 %b\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status


def open_for(spec: JobSpec, environment: Mapping[str, str]) -> LivenessServer | None:
    """Return None unless the variable asks for one."""
    if not (port := environment.get(VARIABLE)):
        return None
    usual = (spec.rendezvous.local_address or "") if spec.rendezvous else "127.0.0.1"
    host = spec.settings.health_port_host.strip("[]") or usual
    return LivenessServer(host, command_line.read(values.integer(1, 65535), port, VARIABLE))
