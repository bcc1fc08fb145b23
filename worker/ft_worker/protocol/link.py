"""A rank's connection to its launcher."""

import contextlib
import os
import socket
import time
from typing import Any

from ft_worker.protocol import messages
from ft_worker.protocol.messages import Message

_TIME_TO_MEND = 5.0  # in which the launcher makes a socket again that has been removed

_has_connected = False  # else the socket may be out of sight, as from a container


def is_supervised() -> bool:
    return messages.SOCKET_VARIABLE in os.environ and messages.SENDER_VARIABLE in os.environ  # the template is no rank


def tell(kind: str, **fields: Any) -> None:
    """Send a message that needs no answer. With no launcher, nothing happens."""
    if is_supervised():
        with contextlib.suppress(OSError), _connect() as connection:
            messages.send(connection, _signed(kind, fields))


def ask(kind: str, **fields: Any) -> tuple[Message, list[int]]:
    """Send a message and return the answer with its descriptors. Raise OSError if none comes."""
    with _connect(is_needed=True) as connection:
        messages.send(connection, _signed(kind, fields))
        try:
            return messages.receive(connection)
        except EOFError:
            raise ConnectionError("the launcher did not accept this rank") from None


def open_line(kind: str) -> socket.socket:
    """Send a message, and keep its connection for what the launcher will ask."""
    connection = _connect()
    messages.send(connection, _signed(kind, {}))
    return connection


def close_line(connection: socket.socket) -> None:
    """Wake a thread that waits on the line. Closing it would not, and forked workers hold it too."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _connect(is_needed: bool = False) -> socket.socket:
    global _has_connected
    deadline = time.monotonic() + _TIME_TO_MEND * (is_needed or _has_connected)
    while True:
        try:
            connection, _has_connected = _connect_once(), True
            return connection
        except (FileNotFoundError, ConnectionRefusedError):
            if time.monotonic() >= deadline:
                _has_connected = False
                raise
        time.sleep(0.02)


def _connect_once() -> socket.socket:
    # A connection per message: messages are rare, and no descriptor is left for forks or threads to share.
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(None)
    try:
        connection.connect(os.environ[messages.SOCKET_VARIABLE])
    except OSError:
        connection.close()
        raise
    return connection


def _signed(kind: str, fields: Message) -> Message:
    attempt, rank = os.environ[messages.ATTEMPT_VARIABLE], os.environ[messages.SENDER_VARIABLE]
    return {"kind": kind, "attempt": int(attempt), "rank": int(rank), **fields}
