"""Copies what only one rank has, such as its random streams, to the next node. A rank rings when it has written."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable

from ft_supervisor.keeping import port
from ft_supervisor.keeping.depot import Depot
from ft_supervisor.keeping.port import Connection
from ft_supervisor.policy.orders import Card
from ft_supervisor.processes.threads import in_background

_REST = 0.2  # after a failure


class Mirror:
    """It serves one neighbour, so a wait for a lost one never holds up the copies for the next."""

    def __init__(self, neighbour: Card | None, depots: Callable[[], Iterable[Depot]]) -> None:
        self.neighbour = neighbour
        self.bell = os.eventfd(0, os.EFD_CLOEXEC)
        self._depots, self._is_open = depots, True
        self._lines: dict[Depot, tuple[Connection, dict[tuple[int, int], int]]] = {}  # with the stamps that were sent
        if neighbour is not None:
            in_background("mirror", lambda: self._run(neighbour))

    def close(self) -> None:
        self._is_open = False
        if self.neighbour is None:
            os.close(self.bell)
        else:
            os.eventfd_write(self.bell, 1)

    def _run(self, neighbour: Card) -> None:
        while os.eventfd_read(self.bell) and self._is_open:
            for depot in self._depots():
                try:
                    self._send(depot, neighbour)
                except (OSError, ValueError):
                    with contextlib.suppress(KeyError):
                        self._lines.pop(depot)[0].close()
                    time.sleep(_REST)
        for connection, _ in self._lines.values():
            connection.close()
        os.close(self.bell)

    def _send(self, depot: Depot, neighbour: Card) -> None:
        if depot not in self._lines:
            self._lines[depot] = Connection.to(neighbour.address, neighbour.memory_port, depot), {}
        connection, known = self._lines[depot]
        for each in depot.news(known, port.MOST_MIRRORED):
            connection.mirror(*each)
