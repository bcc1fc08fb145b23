"""The buffers of all ranks on this node, and which boundaries they hold whole.

A *snapshot* has a rank's share of the replicas and all else of its state. A *record* is a snapshot without the
replicas, and is whole together with the *rescue*, in which one rank has put all of them. Ranks are counted from the
node's first here.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ft_worker.protocol.ipc import BUFFERS_PER_RANK
from ft_worker.snapshot.buffer import Buffer
from ft_worker.snapshot.contents import GlobalSnapshot
from ft_worker.snapshot.header import Header


class Buffers:
    def __init__(self, fds: Sequence[int]) -> None:
        self.all = [Buffer(fd) for fd in fds]
        self.snapshots, self.records, self.rescue = self.all[:3], self.all[3:6], self.all[BUFFERS_PER_RANK - 1]

    def with_stamp(self, stamp: int) -> Buffer | None:
        return next((each for each in self.snapshots + self.records if each.header.stamp == stamp), None)


class Found(NamedTuple):
    header: Header
    is_rescue: bool

    @property
    def origin(self) -> str:
        return f"rescued from rank {self.header.writer}" if self.is_rescue else "snapshot"


class BufferPool:
    def __init__(self, size: int, open_files: Callable[[int], Sequence[int]]) -> None:
        """`open_files` returns descriptors of a rank's buffers, which this object closes."""
        self._size, self._open_files = size, open_files
        self._ranks: dict[int, Buffers] = {}

    def of(self, rank: int) -> Buffers:
        if rank not in self._ranks:
            self._ranks[rank] = Buffers(self._open_files(rank))
        return self._ranks[rank]

    @property
    def rescue(self) -> Buffer:
        return self.of(0).rescue

    def stamps(self, rank: int) -> set[int]:
        """Return the boundaries of which the rank has a snapshot or a record now."""
        return {each.reread().stamp for each in self.of(rank).snapshots + self.of(rank).records} - {0}

    def common_stamps(self) -> set[int]:
        return set.intersection(*map(self.stamps, range(self._size)))

    def highest_stamp(self) -> int:
        return max(self.rescue.reread().stamp, *(max(self.stamps(rank), default=0) for rank in range(self._size)))

    def candidates(self) -> list[Found]:
        """Return what all ranks have finished writing, the newest first."""
        found, snapshots = [], self.of(0).snapshots
        for stamp in sorted(self.common_stamps(), reverse=True):
            if first := next((each for each in snapshots if each.header.stamp == stamp), None):
                found.append(Found(first.header, False))
            elif self.rescue.reread().stamp == stamp:
                found.append(Found(self.rescue.header, True))
        return found

    def wholes(self) -> Iterator[tuple[Found, GlobalSnapshot]]:
        """Yield the candidates that can be trusted. No rank may be writing."""
        for found in self.candidates():
            if (whole := self.read(found)).is_complete():
                yield found, whole

    def read(self, found: Found) -> GlobalSnapshot:
        for rank in range(self._size):
            for each in self.of(rank).all:
                each.reread()
        buffers = [self.of(rank).with_stamp(found.header.stamp) for rank in range(self._size)]
        images = [each.image() for each in buffers if each is not None]
        if found.is_rescue:
            images[0].replicas = self.rescue.image().replicas
        return GlobalSnapshot(dict(enumerate(images)), len(images))

    def close(self) -> None:
        for buffers in self._ranks.values():
            for each in buffers.all:
                each.close()
        self._ranks.clear()


def private_files(_rank: int) -> list[int]:
    """For a rank whose snapshots need not outlive it. These are not limited by the size of /dev/shm."""
    return [os.memfd_create("ft-snapshot") for _ in range(BUFFERS_PER_RANK)]
