"""After a fault, asks the surviving ranks to copy the newest state to shared memory before they are killed."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable

import msgspec

from ft_supervisor.processes import linux
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import ipc
from ft_worker.protocol.messages import RescueStatus, StartRescue

_TIME_TO_START = 1.0  # a rank that is hung with the GIL held never starts


class Rescuers:
    """The processes of an attempt that have offered a rescue, by pid. It is true while there are any."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._connections: dict[int, tuple[Rank, socket.socket]] = {}
        self._states: dict[int, str] = {}  # "asked", or the kind of the last `RescueStatus`

    def __bool__(self) -> bool:
        return bool(self._connections)

    def add(self, rank: Rank, connection: socket.socket) -> None:
        self._drop(pid := ipc.peer_credentials(connection).pid)
        self._connections[pid] = rank, connection
        self._loop.watch(connection, functools.partial(self._read, pid))

    def rescue(self, culprit: int | None, timeout: float, is_cancelled: Callable[[], object]) -> None:
        """Return once the newest state is complete in shared memory, or no rank can make it so, or the time is up."""
        asked, began = [], time.monotonic()
        for pid, (rank, connection) in self._connections.items():
            if rank.is_alive and not linux.state_of(rank.pid).is_stopped:
                with contextlib.suppress(OSError):  # it has just died
                    ipc.send(connection, StartRescue(kind="rescue", culprit=culprit))
                    self._states[pid] = "asked"
                    asked.append((pid, rank))

        def is_over(*awaited: str) -> bool:
            is_busy = any(rank.is_alive and self._states[pid] in awaited for pid, rank in asked)
            return not is_busy or "succeeded" in self._states.values() or bool(is_cancelled())

        if asked and not self._loop.until(lambda: is_over("asked", "started"), min(_TIME_TO_START, timeout)):
            self._loop.until(lambda: is_over("started"), began + timeout - time.monotonic())

    def close(self) -> None:
        for pid in list(self._connections):
            self._drop(pid)

    def _read(self, pid: int) -> None:
        try:
            raw, _ = ipc.receive(self._connections[pid][1])
            self._states[pid] = msgspec.convert(raw, RescueStatus)["kind"]
        except (EOFError, OSError, ValueError, msgspec.ValidationError):
            self._drop(pid)

    def _drop(self, pid: int) -> None:
        if pid in self._connections:
            _, connection = self._connections.pop(pid)
            self._loop.forget(connection)
            connection.close()
            if self._states.get(pid) != "succeeded":
                self._states[pid] = "failed"
