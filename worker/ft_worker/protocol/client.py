"""A rank's connection to its launcher."""

import contextlib
import os
import socket
import sys
import time
from typing import Any

from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message

_TIME_TO_MEND = 5.0  # in which the launcher makes a socket again that has been removed

_has_connected = False  # else the socket may be out of sight, as from a container


def is_supervised() -> bool:
    return ipc.SOCKET_VARIABLE in os.environ and ipc.SENDER_VARIABLE in os.environ  # the template is no rank


def tell(kind: str, **fields: Any) -> None:
    """Send a message that needs no answer. With no launcher, nothing happens."""
    if is_supervised():
        with contextlib.suppress(OSError), _connect() as connection:
            ipc.send(connection, _signed(kind, fields))


def ask(kind: str, **fields: Any) -> tuple[Message, list[int]]:
    """Send a message and return the answer with its descriptors. Raise OSError if none comes."""
    with _connect(is_needed=True) as connection:
        ipc.send(connection, _signed(kind, fields))
        try:
            return ipc.receive(connection)
        except EOFError:
            raise ConnectionError("the launcher did not accept this rank") from None


def open_line(kind: str) -> socket.socket:
    """Send a message, and keep its connection for what the launcher will ask."""
    connection = _connect()
    ipc.send(connection, _signed(kind, {}))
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
        connection.connect(os.environ[ipc.SOCKET_VARIABLE])
    except OSError:
        connection.close()
        raise
    return connection


def _signed(kind: str, fields: Message) -> Message:
    attempt, rank = os.environ[ipc.ATTEMPT_VARIABLE], os.environ[ipc.SENDER_VARIABLE]
    return {"kind": kind, "attempt": int(attempt), "rank": int(rank), **fields}


# What `Run` tells the user. Under `ft_launcher` the launcher logs and prints it; elsewhere the rank prints it.


CONSOLE_LINES = {
    "began": "no checkpoint in {folder}: starting from step 0.",
    "resumed": "resumed from step {step} ({origin}).",
    "saved": "saved step {step} to {path} in {seconds:.2f} s.",
    "warning": "{text}",
    "notice": "{text}",
}
_noticed: set[str] = set()


def report(kind: str, **fields: Any) -> None:
    if is_supervised():
        tell(kind, **fields)
    elif kind != "saved" and fields.get("text") not in _noticed:
        _noticed.update([fields["text"]] if kind == "notice" else [])
        print_line(CONSOLE_LINES[kind].format(**fields))


def notice_inexact(cause: str, *, if_drawn: bool = False) -> None:
    """`if_drawn`: it matters only if random numbers are used there, which cannot be seen."""
    if is_supervised() or os.environ.get("RANK", "0") == "0":
        report("notice", text=f"a resume {'may not be' if if_drawn else 'is not'} exact: {cause}.")


def print_line(line: str) -> None:
    sys.stderr.write(f"ft: {line}\n")
    sys.stderr.flush()
