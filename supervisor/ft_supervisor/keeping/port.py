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
from collections.abc import Callable
from typing import Any

from ft_supervisor.keeping.depot import Depot
from ft_supervisor.processes.threads import in_background
from ft_worker.memory import header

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
    def to(cls, address: str, port: int, depot: Depot) -> "Connection":
        """Raise OSError unless a launcher answers there that has the same folder."""
        self = cls(socket.create_connection((address, port), _PATIENCE))
        try:
            theirs, ours = self._take(_NONCE), secrets.token_bytes(_NONCE)
            self._socket.sendall(depot.name.encode() + ours + _proof(depot, b"guest", theirs + ours))
            if not hmac.compare_digest(self._take(_PROOF), _proof(depot, b"host", theirs + ours)):
                raise PermissionError("it does not know the job's secret")
        except OSError:
            self.close()
            raise
        return self

    def admit(self, find: Callable[[str], Depot | None]) -> Depot:
        self._socket.sendall(ours := secrets.token_bytes(_NONCE))
        hello = self._take(_NAME + _NONCE + _PROOF)
        depot, nonces = find(hello[:_NAME].decode(errors="replace")), ours + hello[_NAME:-_PROOF]
        if depot is None or not hmac.compare_digest(hello[-_PROOF:], _proof(depot, b"guest", nonces)):
            raise PermissionError("it does not know the job's secret")
        self._socket.sendall(_proof(depot, b"host", nonces))
        return depot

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

    def serve(self, depot: Depot) -> None:
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._socket.settimeout(None)
        while True:
            match json.loads(self._receive()):
                case ["holdings"]:
                    self._send(depot.holdings())
                case ["fetch", int(stamp), int(rank)]:
                    self._lend(depot, stamp, rank)
                case ["keep", int(world), int(slot)]:
                    depot.keep_copy(world, slot, self._receive())
                case _:
                    return

    def close(self) -> None:
        self._socket.close()

    def _lend(self, depot: Depot, stamp: int, rank: int) -> None:
        try:
            fd = depot.open(stamp, rank)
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


def serve(listener: socket.socket, find: Callable[[str], Depot | None]) -> None:
    """Answer on threads, for as long as the launcher lives. `find` takes a depot's name."""
    strangers = threading.Semaphore(_MOST_STRANGERS)

    def attend(accepted: socket.socket) -> None:
        with accepted, contextlib.suppress(OSError, ValueError, RecursionError):
            try:
                depot = (connection := Connection(accepted)).admit(find)
            finally:
                strangers.release()
            connection.serve(depot)

    def accept() -> None:
        while strangers.acquire():
            try:
                accepted, _ = listener.accept()
                in_background("lend", lambda accepted=accepted: attend(accepted))  # type: ignore[misc]
            except (OSError, RuntimeError):  # out of descriptors or threads
                strangers.release()
                time.sleep(0.1)

    in_background("port", accept)


def _proof(depot: Depot, role: bytes, nonces: bytes) -> bytes:
    return hmac.digest(depot.lock.secret, role + nonces, "sha256")
