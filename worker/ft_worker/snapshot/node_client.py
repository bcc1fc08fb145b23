"""Which ranks share this rank's node, and its requests to the node's launcher about a folder's snapshots."""

import contextlib
import os
from pathlib import Path

from ft_worker.distributed import Peers
from ft_worker.protocol import client
from ft_worker.protocol.messages import FetchSnapshot


class NodeClient:
    def __init__(self, peers: Peers, root: Path, node: str | None) -> None:
        """All ranks call it. `node` tells this node from the others, and is None in a job that can have only one."""
        self.is_multi_node = node is not None
        self.ranks = list(range(peers.size))
        self.number, self.count = 0, 1  # this node's number, and how many there are
        self._folder = str(root)
        self._mirror_fd: int | None = None
        if node is not None:
            numbers = peers.decide(node, _numbered)
            self.number, self.count = numbers[peers.rank], max(numbers) + 1
            self.ranks = [rank for rank, number in enumerate(numbers) if number == self.number]
            _, (self._mirror_fd,) = client.request(
                {"kind": "register_ranks", "folder": self._folder, "world_size": peers.size, "ranks": self.ranks}
            )
        self.index = self.ranks.index(peers.rank)

    def index_of(self, rank: int | None) -> int | None:
        return self.ranks.index(rank) if rank is not None and rank in self.ranks else None

    def open_buffers(self, index: int) -> list[int]:
        count = len(self.ranks)
        return client.request({"kind": "open_buffers", "folder": self._folder, "index": index, "count": count})[1]

    def inventories(self) -> list[object]:
        """A node's first rank returns the node's own. The first node adds those of nodes that no longer run ranks."""
        if self.index:
            return []
        reply, _ = client.request({"kind": "list_snapshots", "folder": self._folder, "with_retired": self.number == 0})
        return reply["nodes"]

    def fetch(self, address: str, port: int, sequence: int, rank: int, *, with_replicas: bool) -> int:
        """Return a descriptor of a buffer of the node at `address`, or of this node if that is empty."""
        message = FetchSnapshot(
            kind="fetch_snapshot",
            folder=self._folder,
            address=address,
            port=port,
            sequence=sequence,
            owner=rank,
            with_replicas=with_replicas,
        )
        reply, fds = client.request(message)
        if not fds:
            raise OSError(reply["problem"])
        return fds[0]

    def prune(self, sequence: int) -> None:
        """Of what the node has kept from earlier attempts, free all but this boundary."""
        if self.is_multi_node and self.index == 0:
            client.send({"kind": "prune_snapshots", "folder": self._folder, "sequence": sequence})

    def release(self) -> None:
        if self.index == 0:
            client.send({"kind": "release_buffers", "folder": self._folder})

    def wake_mirror(self) -> None:
        if self._mirror_fd is not None:
            with contextlib.suppress(OSError):
                os.eventfd_write(self._mirror_fd, 1)

    def close(self) -> None:
        if self._mirror_fd is not None:
            os.close(self._mirror_fd)
            self._mirror_fd = None


def _numbered(nodes: list[str]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(node, len(numbers)) for node in nodes]
