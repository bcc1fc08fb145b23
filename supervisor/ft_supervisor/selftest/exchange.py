"""Carries messages between the nodes of a self-test, through a store.

The launchers meet at the same store, so a self-test needs no port that a job would not need.
"""

import concurrent.futures
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.control.actions import Failed
from ft_supervisor.errors import BadInput
from ft_supervisor.processes import file_limit
from ft_supervisor.processes.loop import in_background
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import StoreLost

_T = TypeVar("_T")
_POLL = 0.05
_TIME_TO_LEAVE = 10.0


class Exchange:
    """Each call raises Failed if the store, or the node that it waits for, is silent for too long."""

    def __init__(self, settings: RendezvousSettings, timeout: float) -> None:
        if settings.backend == "etcd":
            raise BadInput("the nodes of a self-test meet through c10d, and not through etcd")
        file_limit.raise_own()  # this process may come to host the store
        self.count, self._timeout = settings.max_nodes, timeout
        self._connector = StoreConnector(replace(settings, key=f"selftest-{settings.key}", join_timeout=timeout))
        try:
            self._connector.connect("selftest", time.sleep)
        except RendezvousClosed as error:
            raise Failed(str(error)) from None
        assert self._connector.store is not None
        self._store, self._prefix = self._connector.store, self._connector.prefix
        self.number = settings.node_rank or 0
        if settings.node_rank is None:
            self.number = self._call(lambda: self._store.count(f"{self._prefix}nodes")) - 1
        if self.number >= self.count:
            raise BadInput(f"a self-test has no spares, and {self.count} nodes have come to {settings.name} already")

    def send(self, topic: str, value: object) -> None:
        self._call(lambda: self._store.put(f"{self._prefix}{topic}/{self.number}", codec.encode(value)))

    def receive(self, topic: str, node: int, kind: type[_T], timeout: float) -> _T:
        key, deadline = f"{self._prefix}{topic}/{node}", time.monotonic() + timeout
        while not self._call(lambda: self._store.has(key)):
            if time.monotonic() > deadline:
                raise Failed(f"node {node} of {self.count} has not answered in {timeout:g} s")
            time.sleep(_POLL)
        return codec.decode(self._call(lambda: self._store.wait([key]))[0], kind)

    def leave(self) -> None:
        """The store ends with its host, which therefore waits for the others."""
        with contextlib.suppress(Failed):
            self.send("left", True)
            for node in range(self.count) if self._connector.hosts_store else ():
                self.receive("left", node, bool, _TIME_TO_LEAVE)

    def _call(self, operation: Callable[[], _T]) -> _T:
        try:
            return in_background("store", operation, catches=(StoreLost,)).result(self._timeout)
        except (StoreLost, concurrent.futures.TimeoutError) as error:
            cause = str(error) or "it does not answer"
            raise Failed(f"lost the store at {self._connector.settings.name}: {cause}") from None
