"""Serves the metrics, and knows whether each Prometheus has seen how the job ended.

Prometheus only pulls, so a launcher that exited at once would look the same whether it had finished or been killed.
"""

import socket
import threading
import time
from http.server import ThreadingHTTPServer
from typing import NamedTuple

from prometheus_client import CollectorRegistry, MetricsHandler

from ft_supervisor.sidecar.client import LONGEST_SCRAPE_INTERVAL
from ft_supervisor.sidecar.metrics import Metrics

_CLIENT_TIMEOUT = 10.0
_OF_A_SCRAPE = "X-Prometheus-Scrape-Timeout-Seconds"  # a header that a browser or curl does not send


class MetricsServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket) -> None:
        """Answer on `listener` from now on. `metrics` must be given each event."""
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.metrics, self.registry = Metrics(), CollectorRegistry()
        self.registry.register(self.metrics)
        self._changed = threading.Condition()
        self._scrapes: dict[str, _Scrape] = {}  # the last from each address
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_: object) -> None:
        """A client that hangs up is no matter for the job's console."""

    def note_scrape(self, address: str, outcome: str | None) -> None:
        with self._changed:
            self._scrapes = {key: each for key, each in self._scrapes.items() if each.is_recent}
            self._scrapes[address] = _Scrape(time.monotonic(), outcome)
            self._changed.notify_all()

    def wait_for_last_scrape(self) -> None:
        """Return once every scraper has seen the job's outcome, if there is one, or is overdue."""
        outcome = self.metrics.outcome
        with self._changed:
            while outcome and any(each.is_recent and each.outcome != outcome for each in self._scrapes.values()):
                self._changed.wait(1.0)


class _Scrape(NamedTuple):
    at: float
    outcome: str | None  # that it has shown

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.at < LONGEST_SCRAPE_INTERVAL


class _Handler(MetricsHandler):
    server: MetricsServer
    timeout = _CLIENT_TIMEOUT

    def do_GET(self) -> None:
        self.registry, outcome = self.server.registry, self.server.metrics.outcome
        super().do_GET()
        if _OF_A_SCRAPE in self.headers:
            self.server.note_scrape(self.client_address[0], outcome)
