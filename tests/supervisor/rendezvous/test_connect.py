"""The first connection to a store fails at once, or with its true cause."""

import http.server
import threading

import pytest

from ft_supervisor.config.rendezvous import EtcdSettings, RendezvousSettings
from ft_supervisor.rendezvous import etcd, etcd_gateway
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import StoreLost


@pytest.mark.parametrize(
    ("error", "raised", "text"),
    [(KeyError("a bug"), KeyError, "a bug"), (StoreLost("it refuses"), RendezvousClosed, ":1: it refuses.")],
)
def test_an_error_that_trying_again_cannot_cure_ends_the_wait(monkeypatch, error, raised, text):
    def fail(*_):
        raise error

    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "ERROR")  # or the connector would set it for later tests
    monkeypatch.setattr(etcd, "connect", fail)
    connector = StoreConnector(RendezvousSettings(2, 2, (("127.0.0.1", 1),), backend="etcd", is_host=False))
    with pytest.raises(raised, match=text):
        connector.connect("run", lambda seconds: threading.Event().wait(seconds))


def test_an_endpoint_that_answers_with_other_json_is_no_etcd():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b'HTTP/1.0 404 Not Found\r\n\r\n"no such page"')

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(OSError, match="does not answer as etcd"):
            etcd_gateway.connect([server.server_address], EtcdSettings())
