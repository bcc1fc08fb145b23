"""The launcher's end of the channel to a process that forks standbys: the template, or a rank's set-up fork."""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ft_supervisor.processes.loop import Loop
from ft_worker.protocol import ipc

FORK_DELAY = 0.5  # after an attempt's start, so that the forks do not compete with its ranks
_MOST_SOCKETS = 200  # in one message


@dataclass
class Standby:
    pid: int
    start_socket: socket.socket

    def is_waiting(self) -> bool:
        """Say whether it still holds its socket. One that died before its pid was known has been reaped unnoticed."""
        try:
            return bool(self.start_socket.recv(1, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return True
        except ConnectionError:
            return False


class ForkedStarter:
    """The `RankStarter` that makes ranks of standbys."""

    def __init__(self, standbys: list[Standby], source_table: Callable[[], bytes]) -> None:
        self._standbys, self._source_table = standbys, source_table
        self.leaves_setup_forks = False

    def start(
        self, index: int, command: Sequence[str], variables: Mapping[str, str], streams: dict[int, int], cpus: set[int]
    ) -> int:
        standby = self._standbys[index]
        request = {"kind": "start", "launcher": os.getpid(), "arguments": command[2:], "variables": dict(variables)}
        request |= {"streams": list(streams), "cpus": sorted(cpus), "leaves_setup_fork": self.leaves_setup_forks}
        with (
            contextlib.suppress(ConnectionError),  # it has just died, and the caller sees that as the rank's exit
            standby.start_socket,
            open(ipc.file_of(self._source_table()), "rb", buffering=0) as table,
        ):
            ipc.send(standby.start_socket, request, [table.fileno(), *streams.values()])
        return standby.pid


class TemplateClient:
    """Keeps `count` standbys ready while `may_fork` is set."""

    def __init__(self, channel: socket.socket, count: int, loop: Loop, on_message: Callable[[Any], None]) -> None:
        """`on_message` gets the process's own messages, "closed" after the last, and "full" or "fork_failed"."""
        self.standbys: list[Standby] = []
        self.may_fork = False
        self._channel, self._count, self._loop, self._on_message = channel, count, loop, on_message
        self._sockets: list[socket.socket] = []  # of the fork under way
        loop.watch(channel, self._read_message)

    @property
    def is_full(self) -> bool:
        return len(self.standbys) == self._count

    def fill(self) -> None:
        self.may_fork = True
        self._fork_if_due()

    def take(self) -> list[Standby]:
        taken, self.standbys, self.may_fork = self.standbys, [], False
        return taken

    def send(self, message: Mapping[str, object], fds: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # the process's exit is on the way
            ipc.send(self._channel, message, fds)

    def read_last_messages(self) -> None:
        """They may be seen after the process's exit."""
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self._channel.fileno() >= 0 and self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT):
                self._read_message()

    def close(self) -> None:
        self._loop.forget(self._channel)
        for each in (self._channel, *self._sockets, *(standby.start_socket for standby in self.take())):
            each.close()

    def _fork_if_due(self) -> None:
        if not self.may_fork or self._sockets or self.is_full:
            return
        count = min(self._count - len(self.standbys), _MOST_SOCKETS)
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(count)]
        self._sockets = [ours for ours, _ in pairs]
        self.send({"kind": "fork"}, [theirs.fileno() for _, theirs in pairs])
        for _, theirs in pairs:
            theirs.close()

    def _read_message(self) -> None:
        try:
            message, _ = ipc.receive(self._channel)
        except EOFError:
            self._loop.forget(self._channel)
            message = {"kind": "closed"}
        if message["kind"] == "forked":
            self._on_forked(message["pids"])
        else:
            self._on_message(message)

    def _on_forked(self, pids: list[int]) -> None:
        forked = [Standby(pid, each) for pid, each in zip(pids, self._sockets, strict=False)]
        if len(forked) < len(self._sockets) or not all(each.is_waiting() for each in forked):
            self._on_message({"kind": "fork_failed"})
            return
        self.standbys, self._sockets = self.standbys + forked, []
        for standby in forked:
            self._loop.on_exit(standby.pid, functools.partial(self._on_standby_exit, standby))
        if self.is_full:
            self._on_message({"kind": "full"})
        self._fork_if_due()

    def _on_standby_exit(self, standby: Standby, _status: int) -> None:
        if standby in self.standbys:
            self.standbys.remove(standby)
            standby.start_socket.close()
            self._fork_if_due()
