"""Copying snapshots to another node."""

import contextlib
import os
import socket
import types

import pytest
import torch

from ft_supervisor.policy.updates import NodeDesc
from ft_supervisor.snapshot_store import transport
from ft_supervisor.snapshot_store.cache import SnapshotCache
from ft_supervisor.snapshot_store.compiled import CompiledFiles
from ft_worker.snapshot.buffer import Buffer, Capture
from ft_worker.snapshot.device import Device
from ft_worker.snapshot.header import Header
from ft_worker.state.placement import Layout
from ft_worker.state.serialize import serialize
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


def test_a_node_that_has_the_replicas_fetches_only_a_ranks_own_state(tmp_path):
    cache = SnapshotCache(tmp_path, types.SimpleNamespace(secret=b"secret"))
    state = {
        "first": torch.rand(3),
        "replica": torch.rand(2**20),
        "last": torch.rand(5),
        "sparse": torch.eye(2).to_sparse(),
    }
    data, tensors = serialize((state, {"step": 1}, {}))
    with contextlib.closing(Buffer(os.dup(cache.buffers(0, 1)[0]))) as buffer:
        buffer.write(
            Capture(Header(7), data, tensors, []), Layout(tensors, {1}, 0, 1, "snapshot"), Device(), lambda: True
        )
    listener = socket.create_server(("127.0.0.1", 0))  # it is served for as long as the process lives
    transport.serve(listener, lambda _: cache)
    with contextlib.closing(transport.Connection.to(*listener.getsockname(), cache)) as connection:
        whole, own = (Buffer(connection.fetch(7, 0, with_replicas)) for with_replicas in (True, False))
    assert os.fstat(own.fd).st_size < 8192
    assert torch.equal(whole.read().replicas["replica"][0].tensor, state.pop("replica"))
    for each in whole, own:
        torch.testing.assert_close(each.read().own, state, rtol=0, atol=0)
        each.close()
    cache.release()


def test_compiled_files_reach_a_peer_only_whole_and_signed(tmp_path):
    cache, other = (SnapshotCache(tmp_path, types.SimpleNamespace(secret=each)) for each in (b"secret", b"other"))
    here, name = CompiledFiles(tmp_path / "here"), f"0/{'a' * 64}.artifact"
    here.add(name, b"code")
    (tmp_path / "here" / "compiled" / f"{name}.1234abcd").write_bytes(b"being written")
    listener = socket.create_server(("127.0.0.1", 0))
    transport.serve(listener, lambda _: cache, here)
    with contextlib.closing(transport.Connection.to(*listener.getsockname(), cache)) as connection:
        assert list(connection.compiled(cache)) == [(name, b"code")]
        with pytest.raises(PermissionError, match="changed on the way"):
            next(connection.compiled(other))
    with pytest.raises(ConnectionError):
        transport.Connection.to(*listener.getsockname(), other)
    with pytest.raises(ValueError, match="no rank would write"):
        here.add(f"../{name}", b"code")
