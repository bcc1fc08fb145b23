"""Sends snapshots between the launchers of a job: when one asks, and as a mirror on the next node.

Both ends of a connection first prove that they know the folder's secret, which never travels. What follows the proof
is neither encrypted nor signed, like the job's own collectives. Only what the ranks have compiled is signed, since it
is code.
"""

import contextlib
import functools
import hashlib
import hmac
import json
import os
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec

from ft_supervisor.policy.updates import NodeDesc
from ft_supervisor.processes.loop import in_background
from ft_supervisor.snapshot_store.cache import SnapshotCache
from ft_supervisor.snapshot_store.compiled import CompiledFiles
from ft_worker.snapshot.header import Inventory, parts_of

_MAX_MIRRORED = 8 << 20  # bytes of one rank's own state
_MAX_COMPILED = 2 << 30  # bytes of one file
_LENGTH = struct.Struct("!Q")
_NONCE = _NAME = _PROOF = 32
_TIMEOUT = 5.0
_MAX_UNAUTHENTICATED = 256
_CHUNK = 1 << 20
_RETRY_PAUSE = 0.2
_FAILURES_TO_WARN = 50  # in a row, which takes longer than it takes to notice that the neighbour is lost


class Connection:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(_TIMEOUT)

    @classmethod
    def to(cls, address: str, port: int, cache: SnapshotCache) -> "Connection":
        """Raise OSError unless a launcher answers there that has the same folder."""
        self = cls(socket.create_connection((address, port), _TIMEOUT))
        try:
            theirs, ours = self._read(_NONCE), secrets.token_bytes(_NONCE)
            self._socket.sendall(cache.name.encode() + ours + _proof(cache, b"guest", theirs + ours))
            if not hmac.compare_digest(self._read(_PROOF), _proof(cache, b"host", theirs + ours)):
                raise PermissionError("it does not know the job's secret")
        except OSError:
            self.close()
            raise
        return self

    def authenticate(self, find: Callable[[str], SnapshotCache | None]) -> SnapshotCache:
        self._socket.sendall(ours := secrets.token_bytes(_NONCE))
        hello = self._read(_NAME + _NONCE + _PROOF)
        cache, nonces = find(hello[:_NAME].decode(errors="replace")), ours + hello[_NAME:-_PROOF]
        if cache is None or not hmac.compare_digest(hello[-_PROOF:], _proof(cache, b"guest", nonces)):
            raise PermissionError("it does not know the job's secret")
        self._socket.sendall(_proof(cache, b"host", nonces))
        return cache

    def inventory(self) -> Inventory:
        self._send(["inventory"])
        try:
            return msgspec.convert(json.loads(self._receive()), Inventory)
        except msgspec.ValidationError as error:
            raise ConnectionError("it has sent what no launcher would") from error

    def fetch(self, sequence: int, rank: int, with_replicas: bool) -> int:
        """Return a descriptor of a copy of the buffer."""
        self._send(["fetch", sequence, rank, with_replicas])
        (left,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if not left:
            raise FileNotFoundError("the node no longer has it")
        with open(os.memfd_create("ft-fetched"), "wb") as file:
            while left:
                left -= file.write(self._read(min(left, _CHUNK)))
            return os.dup(file.fileno())

    def mirror(self, world_size: int, slot: int, data: bytes) -> None:
        self._send(["mirror", world_size, slot], data)

    def compiled(self, cache: SnapshotCache) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each file that the node's ranks have compiled."""
        self._send(["compiled", nonce := secrets.token_hex(_NONCE)])
        while name := json.loads(self._receive()):
            content, signature = self._receive(_MAX_COMPILED), self._receive()
            if not hmac.compare_digest(signature, _signature(cache, nonce, str(name), content)):
                raise PermissionError("a file was changed on the way")
            yield str(name), content

    def serve(self, cache: SnapshotCache, compiled: CompiledFiles | None) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.settimeout(None)
        while True:
            match json.loads(self._receive()):
                case ["inventory"]:
                    self._send(cache.inventory())
                case ["fetch", int(sequence), int(rank), bool(with_replicas)]:
                    self._send_buffer(cache, sequence, rank, with_replicas)
                case ["mirror", int(world_size), int(slot)]:
                    cache.add_mirrored(world_size, slot, self._receive())
                case ["compiled", str(nonce)]:
                    for name, content in compiled.read() if compiled else ():
                        self._send(name, content, _signature(cache, nonce, name, content))
                    self._send(None)
                case _:
                    return

    def close(self) -> None:
        self._socket.close()

    def _send_buffer(self, cache: SnapshotCache, sequence: int, rank: int, with_replicas: bool) -> None:
        try:
            fd = cache.open(sequence, rank)
        except FileNotFoundError:
            self._socket.sendall(_LENGTH.pack(0))
            return
        try:
            parts = parts_of(fd, with_replicas=with_replicas)
            for part in _LENGTH.pack(sum(map(len, parts))), *parts:
                if isinstance(part, bytes):
                    self._socket.sendall(part)
                else:
                    self._send_range(fd, part)
        finally:
            os.close(fd)

    def _send_range(self, fd: int, left: range) -> None:
        while left:
            if not (count := os.sendfile(self._socket.fileno(), fd, left.start, len(left))):
                raise ConnectionError("the buffer has been freed")
            left = left[count:]

    def _send(self, message: object, *more: bytes) -> None:
        frames = [json.dumps(message).encode(), *more]
        self._socket.sendall(b"".join(part for frame in frames for part in (_LENGTH.pack(len(frame)), frame)))

    def _receive(self, limit: int = 3 * _MAX_MIRRORED) -> bytes:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length > limit:
            raise ConnectionError("it has sent more than a launcher would")
        return self._read(length)

    def _read(self, count: int) -> bytes:
        data = memoryview(bytearray(count))
        while count:
            if not (received := self._socket.recv_into(data[-count:])):
                raise ConnectionError("it has closed the connection")
            count -= received
        return bytes(data)


def serve(
    listener: socket.socket, find: Callable[[str], SnapshotCache | None], compiled: CompiledFiles | None = None
) -> None:
    """Answer on threads, for as long as the launcher lives. `find` takes a cache's name."""
    unauthenticated = threading.Semaphore(_MAX_UNAUTHENTICATED)

    def serve_one(accepted: socket.socket) -> None:
        with accepted, contextlib.suppress(OSError, ValueError, RecursionError):
            try:
                cache = (connection := Connection(accepted)).authenticate(find)
            finally:
                unauthenticated.release()
            connection.serve(cache, compiled)

    def accept() -> None:
        while unauthenticated.acquire():
            try:
                accepted, _ = listener.accept()
                in_background("snapshots", functools.partial(serve_one, accepted))
            except (OSError, RuntimeError):  # out of descriptors or threads
                unauthenticated.release()
                time.sleep(0.1)

    in_background("snapshot-port", accept)


def _proof(cache: SnapshotCache, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(cache.lock.secret, role + nonces, "sha256")


def _signature(cache: SnapshotCache, nonce: str, name: str, content: bytes) -> bytes:
    return _proof(cache, b"file", json.dumps([nonce, name]).encode() + hashlib.sha256(content).digest())


class Mirror:
    """Copies what only one rank has, such as its generators' state, to the next node.

    A rank writes to `wakeup_fd` after each snapshot. An object serves one neighbour, so that a wait for a lost one
    never holds up the copies for the next.
    """

    def __init__(
        self, neighbour: NodeDesc | None, caches: Callable[[], Iterable[SnapshotCache]], warn: Callable[[str], None]
    ) -> None:
        self.neighbour, self._warn, self._failures = neighbour, warn, 0
        self.wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC)
        self._caches, self._is_open = caches, True
        self._connections: dict[SnapshotCache, tuple[Connection, dict[tuple[int, int], int]]] = {}  # with what was sent
        if neighbour is not None:
            # The thread has a descriptor of its own, since it may end before or after `close` does.
            in_background("mirror", functools.partial(self._run, neighbour, os.dup(self.wakeup_fd)))

    def close(self) -> None:
        self._is_open = False
        os.eventfd_write(self.wakeup_fd, 1)
        os.close(self.wakeup_fd)

    def _run(self, neighbour: NodeDesc, wakeup_fd: int) -> None:
        while os.eventfd_read(wakeup_fd) and self._is_open:
            for cache in self._caches():
                try:
                    self._send(cache, neighbour)
                    self._failures = 0
                except (OSError, ValueError) as error:  # the neighbour is lost, or has not claimed the folder yet
                    self._failures += 1
                    if self._failures == _FAILURES_TO_WARN:
                        cost = "If this node is lost, the job goes back to its last checkpoint"
                        self._warn(f"snapshots cannot be copied to node {neighbour.name}: {error}. {cost}.")
                    if cache in self._connections:
                        self._connections.pop(cache)[0].close()
                    time.sleep(_RETRY_PAUSE)
        for connection, _ in self._connections.values():
            connection.close()
        os.close(wakeup_fd)

    def _send(self, cache: SnapshotCache, neighbour: NodeDesc) -> None:
        if cache not in self._connections:
            self._connections[cache] = Connection.to(neighbour.address, neighbour.snapshot_port, cache), {}
        connection, sent = self._connections[cache]
        for each in cache.to_mirror(sent, _MAX_MIRRORED):
            connection.mirror(*each)
