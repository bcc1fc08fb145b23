"""The socket on which ranks send their messages. Nothing that arrives on it can end the launcher."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ft_supervisor.events.log import EventLog
from ft_supervisor.processes.listener import Listener
from ft_supervisor.processes.loop import Loop
from ft_worker.protocol import ipc
from ft_worker.protocol.ipc import Message

_MOST_SILENT = 256  # connections that have sent nothing yet


@dataclass(frozen=True)
class Request:
    kind: str
    attempt: int
    rank: int
    fields: Message
    _connection: socket.socket

    @property
    def sender_pid(self) -> int:
        return ipc.peer_of(self._connection)

    def keep_connection(self) -> socket.socket:
        return self._connection.dup()

    def reply(self, fds: Sequence[int] = (), **fields: object) -> None:
        with contextlib.suppress(ConnectionError):  # the sender has died, and its exit will be seen
            ipc.send(self._connection, {"kind": self.kind, **fields}, fds)


class MessageServer:
    def __init__(self, path: str, loop: Loop, log: EventLog) -> None:
        """`path` must be in a folder that only its owner can enter."""
        self.deliver: Callable[[Request], None] = lambda _: None  # it may raise ValueError for a senseless message
        self._loop, self._log = loop, log
        self._silent: dict[socket.socket, None] = {}
        self._warned_in: int | None = None
        self.listener = Listener(path, loop, self._accept)

    def _accept(self) -> None:
        for _ in range(_MOST_SILENT):  # not for ever, or a flood would keep the loop from everything else
            try:
                connection = self.listener.accept()
            except OSError:
                return
            if len(self._silent) >= _MOST_SILENT:
                self._close(next(iter(self._silent)))
            self._silent[connection] = None
            self._loop.watch(connection, functools.partial(self._read, connection))
            self._read(connection)

    def _read(self, connection: socket.socket) -> None:
        try:
            message, fds = ipc.receive(connection)
            for fd in fds:
                os.close(fd)
            fields = ipc.checked_fields(message)
            self.deliver(Request(message["kind"], message["attempt"], message["rank"], fields, connection))
        except BlockingIOError:
            return
        except EOFError:
            pass
        except (ValueError, OSError, OverflowError) as error:
            if self._warned_in != self._log.attempt:
                self._warned_in = self._log.attempt
                self._log.emit("warning", text=f"dropped a message from a rank: {str(error)[:200]}.")
        self._close(connection)

    def _close(self, connection: socket.socket) -> None:
        del self._silent[connection]
        self._loop.forget(connection)
        connection.close()
