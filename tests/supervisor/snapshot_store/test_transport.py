"""Copying snapshots to the next node."""

import os
import socket
import types

from ft_supervisor.policy.updates import NodeDesc
from ft_supervisor.snapshot_store import transport
from ft_supervisor.snapshot_store.cache import SnapshotCache
from support.runner import wait_until


def test_a_neighbour_that_keeps_refusing_the_copies_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(transport, "_RETRY_PAUSE", 0)
    cache, warnings = SnapshotCache(tmp_path, types.SimpleNamespace(secret=b"secret")), []
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        neighbour = NodeDesc("id", "node-b", 1, address="127.0.0.1", snapshot_port=closed_port.getsockname()[1])
        mirror = transport.Mirror(neighbour, lambda: [cache], warnings.append)
        wait_until(lambda: os.eventfd_write(mirror.wakeup_fd, 1) or warnings)
        mirror.close()
    (warning,) = warnings
    assert "cannot be copied to node node-b" in warning and "refused" in warning
