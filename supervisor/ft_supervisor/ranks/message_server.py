"""The socket on which ranks send their messages, and the check of each message against its type.

Nothing that arrives on the socket can end the launcher.
"""

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, get_args

import msgspec

from ft_supervisor.events.log import EventLog
from ft_supervisor.processes.listener import Listener
from ft_supervisor.processes.loop import Loop
from ft_worker.protocol import ipc
from ft_worker.protocol.messages import RankMessage, Reply, Sender

_Message = TypeVar("_Message")


class MessageParser(Generic[_Message]):
    """Checks messages against a union of `TypedDict`s, which msgspec cannot tell apart by itself."""

    def __init__(self, union: object) -> None:
        self._types: dict[str, type[_Message]] = {
            kind: each for each in get_args(union) for kind in get_args(each.__annotations__["kind"])
        }

    def parse(self, raw: dict[str, object]) -> _Message:
        """Return the message with only the fields of its type. Raise msgspec.ValidationError if it does not fit."""
        if (kind := str(raw.get("kind"))) not in self._types:
            raise msgspec.ValidationError(f"its kind {kind[:40]!r} is unknown")
        return msgspec.convert(raw, self._types[kind])


_RANK_MESSAGES = MessageParser[RankMessage](RankMessage)


@dataclass(frozen=True)
class Request:
    """Where a message has come from, and the way to reply to it."""

    attempt: int
    rank: int  # that the launcher started. The sender may be a descendant of it
    _connection: socket.socket

    @property
    def sender_pid(self) -> int:
        return ipc.peer_credentials(self._connection).pid

    def keep_connection(self) -> socket.socket:
        """Return a connection that stays open after the handler has returned. The caller closes it."""
        return self._connection.dup()

    def send_reply(self, reply: Reply | None = None, fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # the sender has died, and its exit will be seen
            ipc.send_reply(self._connection, reply, fds)


class MessageServer:
    def __init__(self, path: str, loop: Loop, log: EventLog) -> None:
        """`path` must be in a folder that only its owner can enter."""
        self.handler: Callable[[RankMessage, Request], None] = lambda *_: None  # raises ValueError to drop a message
        self._log = log
        self._warned_in: int | None = None
        self.listener = Listener(path, loop, self._read)

    def _read(self, connection: socket.socket) -> None:
        try:
            raw, fds = ipc.receive(connection)
            for fd in fds:
                os.close(fd)
            message, sender = _RANK_MESSAGES.parse(raw), msgspec.convert(raw, Sender)
            self.handler(message, Request(sender["attempt"], sender["rank"], connection))
        except BlockingIOError:
            raise  # nothing has come yet
        except EOFError:
            pass
        except (ValueError, OSError, OverflowError, msgspec.ValidationError) as error:
            if self._warned_in != self._log.attempt:
                self._warned_in = self._log.attempt
                self._log.warn(f"dropped a message from a rank: {str(error)[:200]}.")
        connection.close()
