"""Which of the ranks share this rank's node, and what it asks of its launcher because there are other nodes."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ft_worker.distributed import Peers
from ft_worker.protocol import client


class NodeClient:
    def __init__(self, peers: Peers, root: Path, node: str | None) -> None:
        """All ranks call it. `node` tells this node from the others, and is None in a job that can have only one."""
        self.has_others = node is not None
        self.ranks = list(range(peers.size))
        self.number, self.count = 0, 1  # of this node, and of all
        self._folder = str(root)
        self._mirror: int | None = None
        if node is not None:
            numbers = peers.decide(node, _numbered)
            self.number, self.count = numbers[peers.rank], max(numbers) + 1
            self.ranks = [rank for rank, number in enumerate(numbers) if number == self.number]
            (self._mirror,) = client.ask("place", folder=self._folder, world=peers.size, ranks=self.ranks)[1]
        self.index = self.ranks.index(peers.rank)

    def index_of(self, rank: int | None) -> int | None:
        return self.ranks.index(rank) if rank is not None and rank in self.ranks else None

    def buffers(self, index: int) -> list[int]:
        return client.ask("buffers", folder=self._folder, owner=index, size=len(self.ranks))[1]

    def holdings(self) -> list[dict[str, Any]]:
        """Return, on a node's first rank, its own. The first node adds those of nodes that have given up their seat."""
        if self.index:
            return []
        return list(client.ask("holdings", folder=self._folder, with_retired=self.number == 0)[0]["holdings"])

    def borrow(self, address: str, port: int, stamp: int, rank: int) -> int:
        answer, fds = client.ask("borrow", folder=self._folder, address=address, port=port, stamp=stamp, owner=rank)
        if not fds:
            raise OSError(answer["problem"])
        return fds[0]

    def settle(self, stamp: int) -> None:
        """Of what the node has kept from earlier attempts, only this boundary is needed any more."""
        if self.has_others and self.index == 0:
            client.tell("settled", folder=self._folder, stamp=stamp)

    def release(self) -> None:
        if self.index == 0:
            client.tell("release", folder=self._folder)

    def count_divergence(self, attempt: int) -> int:
        """Note that this attempt's state is not finite, and return of how many that is known. With no launcher, 0."""
        if not client.is_supervised():
            return 0
        return int(client.ask("diverged", folder=self._folder, during=attempt)[0]["count"])

    def wake_mirror(self) -> None:
        if self._mirror is not None:
            with contextlib.suppress(OSError):
                os.eventfd_write(self._mirror, 1)

    def close(self) -> None:
        if self._mirror is not None:
            os.close(self._mirror)
            self._mirror = None


def _numbered(nodes: list[str]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(node, len(numbers)) for node in nodes]
