"""The buffers of one checkpoint folder on this node. Any thread may use it.

They are those of its ranks, those of other ranks that it ran in earlier attempts, and a neighbour's mirrored ones.
"""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ft_worker.checkpoint.lock import FolderLock
from ft_worker.protocol import ipc, messages
from ft_worker.snapshot.header import (
    FIRST_RECORD_SLOT,
    RESCUE,
    RESCUE_SLOT,
    Header,
    Inventory,
    parse_header,
    read_header,
    without_replicas,
)

SHARED_MEMORY = "/dev/shm"


@dataclass
class _BufferSet:
    """The buffers of the ranks that this node runs in one assignment."""

    world_size: int = 0
    ranks: list[int] = field(default_factory=list)
    files: dict[int, list[int]] = field(default_factory=dict)  # by a rank's place in `ranks`

    def snapshots(self) -> Iterator[tuple[int, int, Header]]:
        """Yield the descriptor, slot and header of each snapshot and record."""
        for _, files in sorted(self.files.items()):
            for slot, fd in enumerate(files[:RESCUE_SLOT]):
                if (header := read_header(fd)).sequence:
                    yield fd, slot, header

    def rescue(self) -> Iterator[tuple[int, Header]]:
        yield from ((fd, header) for fd in self.files.get(0, [])[RESCUE_SLOT:] if (header := read_header(fd)).sequence)

    def close(self) -> None:
        while self.files:
            for fd in self.files.popitem()[1]:
                os.close(fd)


class SnapshotCache:
    def __init__(self, path: Path, lock: FolderLock) -> None:
        self.path, self.lock = path, lock
        self.name = hashlib.sha256(lock.secret).hexdigest()[:32]  # the same on all nodes that share the folder
        self.claims = frozenset[tuple[int, int]]()  # the attempt and rank of each `Run` that has not finished
        self.was_removed = False  # the folder or its lock, since the last claim
        self._own, self._former = _BufferSet(), list[_BufferSet]()
        self._mirrored: dict[tuple[int, int, int], tuple[int, bytes]] = {}  # by attempt, rank and slot, with world size
        self._mutex = threading.Lock()

    def renew(self) -> bool:
        """Make the folder and its lock again if they have gone, and return whether they had."""
        if is_renewed := self.lock.renew():
            self.was_removed = True
        return is_renewed

    def assign(self, world_size: int, ranks: list[int]) -> None:
        """Note which ranks this node runs. Buffers of its earlier ranks stay, since they may be the only copy."""
        with self._mutex:
            if (world_size, ranks) != (self._own.world_size, self._own.ranks):
                self._former.append(self._own)
                self._own = _BufferSet(world_size, ranks)

    def buffers(self, index: int, count: int) -> list[int]:
        """Return descriptors that stay the launcher's. The files start empty, and have no name to leave behind."""
        with self._mutex:
            if count != len(self._own.ranks):
                self._own.close()
                self._own = _BufferSet(count, list(range(count)))
            files = self._own.files.setdefault(index, [])
            while len(files) < messages.BUFFERS_PER_RANK:
                with tempfile.TemporaryFile(prefix="ft-", dir=SHARED_MEMORY) as file:
                    files.append(os.dup(file.fileno()))
            return files

    def own_files(self) -> list[list[int]]:
        """Return each rank's buffers, provided that all have written one."""
        files = [self._own.files.get(index, []) for index in range(len(self._own.ranks))]
        return files if all(any(os.fstat(fd).st_size for fd in each) for each in files) else []

    def inventory(self) -> Inventory:
        found = Inventory([], [])
        with self._mutex:
            for each in (self._own, *self._former):
                with_replicas: dict[int, list[Header]] = {}
                for _, slot, header in each.snapshots():
                    found.snapshots.append((header.sequence, header.rank, each.world_size, False))
                    if slot < FIRST_RECORD_SLOT:
                        with_replicas.setdefault(header.sequence, []).append(header)
                complete = (some[0] for some in with_replicas.values() if len(some) == len(each.ranks))
                found.replicas.extend((header, each.ranks, False) for header in complete)
                found.replicas.extend((header, each.ranks, True) for _, header in each.rescue())
            for (_, rank, _), (world_size, data) in self._mirrored.items():
                found.snapshots.append((parse_header(data).sequence, rank, world_size, True))
        return found

    def open(self, sequence: int, rank: int) -> int:
        """Return a descriptor, which the caller closes. Raise FileNotFoundError if the node has no such buffer."""
        with self._mutex:
            for each in (self._own, *self._former):
                snapshots = [(fd, header) for fd, _, header in each.snapshots() if header.rank == rank]
                for fd, header in each.rescue() if rank == RESCUE else snapshots:
                    if header.sequence == sequence:
                        return os.dup(fd)
            for (_, owner, _), (_, data) in self._mirrored.items():
                if (owner, parse_header(data).sequence) == (rank, sequence):
                    return ipc.file_of(data)
        raise FileNotFoundError("the node no longer has it")

    def to_mirror(self, sent: dict[tuple[int, int], int], most_bytes: int) -> list[tuple[int, int, bytes]]:
        """Return the world size, slot and unreplicated part of each snapshot or record that has not been sent.

        `sent` has the last sequence number by rank and slot, and is updated.
        """
        found = []
        with self._mutex:
            for fd, slot, header in self._own.snapshots():
                if sent.get((header.rank, slot)) != header.sequence:
                    sent[header.rank, slot] = header.sequence
                    if data := without_replicas(fd, header, most_bytes):
                        found.append((self._own.world_size, slot, data))
        return found

    def add_mirrored(self, world_size: int, slot: int, data: bytes) -> None:
        header = parse_header(data)
        with self._mutex:
            self._mirrored[header.attempt, header.rank, slot] = world_size, data

    def prune(self, is_needed: Callable[[Header], bool]) -> None:
        """Free what is neither a buffer of the present ranks nor needed."""
        with self._mutex:
            self._mirrored = {key: each for key, each in self._mirrored.items() if is_needed(parse_header(each[1]))}
            for each in list(self._former):
                for files in each.files.values():
                    for slot, fd in enumerate(files):
                        if not is_needed(read_header(fd)):  # not truncated, since a rank may have it mapped
                            files[slot] = os.memfd_create("ft-empty")
                            os.close(fd)
                if not any(each.snapshots()) and not any(each.rescue()):
                    each.close()
                    self._former.remove(each)

    def release(self) -> None:
        self.prune(lambda _: False)
        with self._mutex:
            self._own.close()
