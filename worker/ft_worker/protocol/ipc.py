"""Sends and receives JSON objects and file descriptors on a Unix socket, one object in each packet."""

import json
import os
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ft_worker.protocol.messages import Reply

MAX_BYTES = 128 * 1024
_MAX_FDS = 250  # the kernel passes 253 at most


class Credentials(NamedTuple):
    pid: int
    uid: int
    gid: int


def send(connection: socket.socket, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [json.dumps(message).encode()], fds)


def send_reply(connection: socket.socket, reply: Reply | None = None, fds: Sequence[int] = ()) -> None:
    send(connection, {"kind": "reply", **(reply or {})}, fds)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return the next object, which has a "kind", and its descriptors. The caller knows or checks its type.

    Raise EOFError once the other end has closed, and ValueError for a packet that is no such object.
    """
    try:
        data, fds, _, _ = socket.recv_fds(connection, MAX_BYTES, _MAX_FDS)
    except ConnectionError as error:
        raise EOFError from error
    try:
        if not data:
            raise EOFError
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            raise ValueError("it is not JSON") from None
        if not isinstance(message, dict) or not isinstance(message.get("kind"), str):
            raise ValueError("it is not an object with a kind")
    except (EOFError, ValueError):
        for fd in fds:
            socket.close(fd)
        raise
    return message, fds


def file_of(content: bytes) -> int:
    """Return the descriptor of a file in memory, for what is too large for a message. The caller closes it."""
    fd = os.memfd_create("ft-content")
    os.pwrite(fd, content, 0)
    return fd


def peer_credentials(connection: socket.socket) -> Credentials:
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return Credentials(*struct.unpack("iII", packed))
