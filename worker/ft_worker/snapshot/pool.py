"""Finds complete snapshots: in the buffers of this node's ranks, or by a plan in those of several nodes."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ft_worker.distributed import Peers
from ft_worker.snapshot.buffer import Buffer
from ft_worker.snapshot.contents import GlobalSnapshot, RankSnapshot
from ft_worker.snapshot.header import FIRST_RECORD_SLOT, RESCUE, RESCUE_SLOT, Header, LoadPlan, ReplicaSource
from ft_worker.snapshot.room import Room

OpenBuffer = Callable[[int, int, int], int]  # from a node, a sequence number and a rank to a descriptor, or OSError


class RankBuffers:
    def __init__(self, fds: Sequence[int], room: Room) -> None:
        self.room, self.all = room, [Buffer(fd, room.allocate) for fd in fds]
        self.snapshots, self.records = self.all[:FIRST_RECORD_SLOT], self.all[FIRST_RECORD_SLOT:RESCUE_SLOT]

    def with_sequence(self, sequence: int) -> Buffer | None:
        return next((each for each in self.all[:RESCUE_SLOT] if each.header.sequence == sequence), None)


class Candidate(NamedTuple):
    """A boundary that all ranks have finished writing."""

    header: Header
    is_rescue: bool

    @property
    def origin(self) -> str:
        return f"rescued from rank {self.header.rank}" if self.is_rescue else "snapshot"


class BufferPool:
    """The buffers of all ranks on this node. Ranks are counted from the node's first here."""

    def __init__(self, size: int, open_files: Callable[[int], Sequence[int]]) -> None:
        """`open_files` returns descriptors of a rank's buffers, which this object closes."""
        self._size, self._open_files = size, open_files
        self._ranks: dict[int, RankBuffers] = {}
        self._room = Room(lambda: [[each.fd for each in self.of(rank).all] for rank in range(size)])

    def of(self, rank: int) -> RankBuffers:
        if rank not in self._ranks:
            self._ranks[rank] = RankBuffers(self._open_files(rank), self._room)
        return self._ranks[rank]

    @property
    def rescue(self) -> Buffer:
        return self.of(0).all[RESCUE_SLOT]

    def sequences(self, rank: int) -> set[int]:
        """Return the boundaries of which the rank has a snapshot or a record now."""
        return {each.reread().sequence for each in self.of(rank).all[:RESCUE_SLOT]} - {0}

    def common_sequences(self) -> set[int]:
        return set.intersection(*map(self.sequences, range(self._size)))

    def highest_sequence(self) -> int:
        return max({self.rescue.reread().sequence}.union(*map(self.sequences, range(self._size))))

    def candidates(self) -> list[Candidate]:
        """The newest is first."""
        found, snapshots = [], self.of(0).snapshots
        for sequence in sorted(self.common_sequences(), reverse=True):
            if first := next((each for each in snapshots if each.header.sequence == sequence), None):
                found.append(Candidate(first.header, False))
            elif self.rescue.reread().sequence == sequence:
                found.append(Candidate(self.rescue.header, True))
        return found

    def read(self, candidate: Candidate) -> GlobalSnapshot:
        for rank in range(self._size):
            for each in self.of(rank).all:
                each.reread()
        buffers = [self.of(rank).with_sequence(candidate.header.sequence) for rank in range(self._size)]
        snapshots = [each.read() for each in buffers if each is not None]
        if candidate.is_rescue:
            snapshots[0].replicas = self.rescue.read().replicas
        return GlobalSnapshot(dict(enumerate(snapshots)), len(snapshots))

    def close(self) -> None:
        """The buffers stay listed, so that a thread that is still reserving one does not open them again."""
        for each in (each for rank in self._ranks.values() for each in rank.all if each.fd >= 0):
            each.close()


def gather(
    plan: LoadPlan, ranks: Collection[int], source: ReplicaSource | None, open_buffer: OpenBuffer
) -> GlobalSnapshot:
    """Return the snapshots of `ranks` from any node, with the replicas if there is a `source` to take them from."""

    def read(node: int, rank: int) -> RankSnapshot:
        with contextlib.closing(Buffer(open_buffer(node, plan.header.sequence, rank))) as buffer:
            return buffer.read()

    snapshots = {rank: read(plan.holders[rank], rank) for rank in ranks}
    with_share = source.ranks if source and not source.is_rescue else []
    for rank, snapshot in snapshots.items():
        if rank not in with_share or (source and plan.holders[rank] != source.node):
            snapshot.keep_replicas(lambda _: False)
    first = next(iter(snapshots.values()))
    if source and first.replicas:
        if source.is_rescue:
            first.replicas = read(source.node, RESCUE).replicas
        for rank in with_share:
            if rank not in snapshots or plan.holders[rank] != source.node:
                snapshots[rank] = read(source.node, rank)
    return GlobalSnapshot(snapshots, len(plan.holders))


def is_consistent(peers: Peers, digests: list[int | None]) -> bool:
    """Say whether all peers have gathered the same replicas. A digest of None marks a snapshot that is of no use."""
    found = peers.decide(digests, lambda by_peer: list({each for some in by_peer for each in some}))
    return len(found) == 1 and found != [None]
