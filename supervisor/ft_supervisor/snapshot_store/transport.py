"""The port on which launchers lend each other state. Both ends first prove that they know the folder's secret.

The secret never travels. What follows the proof is neither encrypted nor signed, like the job's own collectives.
"""

import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ft_supervisor.policy.updates import NodeDesc
from ft_supervisor.processes.loop import in_background
from ft_supervisor.snapshot_store.cache import SnapshotCache
from ft_worker.snapshot import header

MOST_MIRRORED = 8 << 20  # bytes of one rank's own state
_LENGTH = struct.Struct("!Q")
_NONCE = _NAME = _PROOF = 32
_PATIENCE = 5.0
_MOST_STRANGERS = 256
_CHUNK = 1 << 20


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_PATIENCE)

    @classmethod
    def to(cls, address: str, port: int, cache: SnapshotCache) -> "Connection":
        """Raise OSError unless a launcher answers there that has the same folder."""
        self = cls(socket.create_connection((address, port), _PATIENCE))
        try:
            theirs, ours = self._take(_NONCE), secrets.token_bytes(_NONCE)
            self._socket.sendall(cache.name.encode() + ours + _proof(cache, b"guest", theirs + ours))
            if not hmac.compare_digest(self._take(_PROOF), _proof(cache, b"host", theirs + ours)):
                raise PermissionError("it does not know the job's secret")
        except OSError:
            self.close()
            raise
        return self

    def admit(self, find: Callable[[str], SnapshotCache | None]) -> SnapshotCache:
        self._socket.sendall(ours := secrets.token_bytes(_NONCE))
        hello = self._take(_NAME + _NONCE + _PROOF)
        cache, nonces = find(hello[:_NAME].decode(errors="replace")), ours + hello[_NAME:-_PROOF]
        if cache is None or not hmac.compare_digest(hello[-_PROOF:], _proof(cache, b"guest", nonces)):
            raise PermissionError("it does not know the job's secret")
        self._socket.sendall(_proof(cache, b"host", nonces))
        return cache

    def holdings(self) -> dict[str, Any]:
        self._send(["holdings"])
        return dict(json.loads(self._receive()))

    def fetch(self, stamp: int, rank: int) -> int:
        """Return a descriptor of a copy of the buffer."""
        self._send(["fetch", stamp, rank])
        (left,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if not left:
            raise FileNotFoundError("the node no longer has it")
        with open(os.memfd_create("ft-borrowed"), "wb") as file:
            while left:
                left -= file.write(self._take(min(left, _CHUNK)))
            return os.dup(file.fileno())

    def mirror(self, world: int, slot: int, data: bytes) -> None:
        self._send(["keep", world, slot], data)

    def serve(self, cache: SnapshotCache) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.settimeout(None)
        while True:
            match json.loads(self._receive()):
                case ["holdings"]:
                    self._send(cache.holdings())
                case ["fetch", int(stamp), int(rank)]:
                    self._lend(cache, stamp, rank)
                case ["keep", int(world), int(slot)]:
                    cache.keep_copy(world, slot, self._receive())
                case _:
                    return

    def close(self) -> None:
        self._socket.close()

    def _lend(self, cache: SnapshotCache, stamp: int, rank: int) -> None:
        try:
            fd = cache.open(stamp, rank)
        except FileNotFoundError:
            self._socket.sendall(_LENGTH.pack(0))
            return
        try:
            size, sent = header.read(fd).size, 0
            self._socket.sendall(_LENGTH.pack(size))
            while sent < size and (count := os.sendfile(self._socket.fileno(), fd, sent, size - sent)):
                sent += count
        finally:
            os.close(fd)

    def _send(self, message: object, *more: bytes) -> None:
        frames = [json.dumps(message).encode(), *more]
        self._socket.sendall(b"".join(part for frame in frames for part in (_LENGTH.pack(len(frame)), frame)))

    def _receive(self) -> bytes:
        (length,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if length > 3 * MOST_MIRRORED:
            raise ConnectionError("it has sent more than a launcher would")
        return self._take(length)

    def _take(self, count: int) -> bytes:
        data = memoryview(bytearray(count))
        while count:
            if not (received := self._socket.recv_into(data[-count:])):
                raise ConnectionError("it has closed the connection")
            count -= received
        return bytes(data)


def serve(listener: socket.socket, find: Callable[[str], SnapshotCache | None]) -> None:
    """Answer on threads, for as long as the launcher lives. `find` takes a depot's name."""
    strangers = threading.Semaphore(_MOST_STRANGERS)

    def attend(accepted: socket.socket) -> None:
        with accepted, contextlib.suppress(OSError, ValueError, RecursionError):
            try:
                cache = (connection := Connection(accepted)).admit(find)
            finally:
                strangers.release()
            connection.serve(cache)

    def accept() -> None:
        while strangers.acquire():
            try:
                accepted, _ = listener.accept()
                in_background("lend", lambda accepted=accepted: attend(accepted))  # type: ignore[misc]
            except (OSError, RuntimeError):  # out of descriptors or threads
                strangers.release()
                time.sleep(0.1)

    in_background("port", accept)


def _proof(cache: SnapshotCache, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(cache.lock.secret, role + nonces, "sha256")


# Copies what only one rank has, such as its random streams, to the next node. A rank rings when it has written.


_REST = 0.2  # after a failure


class Mirror:
    """It serves one neighbour, so a wait for a lost one never holds up the copies for the next."""

    def __init__(self, neighbour: NodeDesc | None, caches: Callable[[], Iterable[SnapshotCache]]) -> None:
        self.neighbour = neighbour
        self.bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._depots, self._is_open = caches, True
        self._lines: dict[
            SnapshotCache, tuple[Connection, dict[tuple[int, int], int]]
        ] = {}  # with the stamps that were sent
        if neighbour is not None:
            in_background("mirror", lambda: self._run(neighbour))

    def close(self) -> None:
        self._is_open = False
        if self.neighbour is None:
            os.close(self.bell)
        else:
            os.eventfd_write(self.bell, 1)

    def _run(self, neighbour: NodeDesc) -> None:
        while os.eventfd_read(self.bell) and self._is_open:
            for cache in self._depots():
                try:
                    self._send(cache, neighbour)
                except (OSError, ValueError):
                    with contextlib.suppress(KeyError):
                        self._lines.pop(cache)[0].close()
                    time.sleep(_REST)
        for connection, _ in self._lines.values():
            connection.close()
        os.close(self.bell)

    def _send(self, cache: SnapshotCache, neighbour: NodeDesc) -> None:
        if cache not in self._lines:
            self._lines[cache] = Connection.to(neighbour.address, neighbour.snapshot_port, cache), {}
        connection, known = self._lines[cache]
        for each in cache.news(known, MOST_MIRRORED):
            connection.mirror(*each)
