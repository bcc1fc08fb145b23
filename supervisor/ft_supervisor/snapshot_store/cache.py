"""The buffers of one checkpoint folder on this node: its ranks' own, those of earlier seats, and a neighbour's copies.

Any thread may use it.
"""

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ft_worker.checkpoint.folder import FolderLock
from ft_worker.protocol.ipc import BUFFERS_PER_RANK
from ft_worker.snapshot import header
from ft_worker.snapshot.header import RESCUE, Header

SHARED_MEMORY = "/dev/shm"
_SNAPSHOTS, _IMAGES = 3, BUFFERS_PER_RANK - 1  # the records follow the snapshots, and the rescue is last


@dataclass
class _Shelf:
    world: int = 0
    ranks: list[int] = field(default_factory=list)
    files: dict[int, list[int]] = field(default_factory=dict)  # by a rank's place in `ranks`

    def images(self) -> Iterator[tuple[int, int, Header]]:
        """Yield the descriptor, slot and header of each snapshot and record."""
        for files in self.files.values():
            yield from (
                (fd, slot, found) for slot, fd in enumerate(files[:_IMAGES]) if (found := header.read(fd)).stamp
            )

    def rescue(self) -> Iterator[tuple[int, Header]]:
        yield from ((fd, found) for fd in self.files.get(0, [])[_IMAGES:] if (found := header.read(fd)).stamp)

    def close(self) -> None:
        while self.files:
            for fd in self.files.popitem()[1]:
                os.close(fd)


class SnapshotCache:
    def __init__(self, path: Path, lock: FolderLock) -> None:
        self.path, self.lock = path, lock
        self.name = hashlib.sha256(lock.secret).hexdigest()[:32]  # the same on all nodes that share the folder
        self.claims: set[tuple[int, int]] = set()  # the attempt and rank of each `Run` that has not finished
        self.was_removed = False  # the folder or its lock, since the last claim
        self.diverged: set[int] = set()  # the attempts whose state has turned out not to be finite
        self._own, self._former = _Shelf(), list[_Shelf]()
        self._copies: dict[tuple[int, int, int], tuple[int, bytes]] = {}  # by attempt, rank and slot, with world sizes
        self._mutex = threading.Lock()

    def renew(self) -> bool:
        """Make the folder and its lock again if they have gone, and return whether they had."""
        if is_renewed := self.lock.renew():
            self.was_removed = True
        return is_renewed

    def place(self, world: int, ranks: list[int]) -> None:
        """What the node held as other ranks may be the only copy, so it stays."""
        with self._mutex:
            if (world, ranks) != (self._own.world, self._own.ranks):
                self._former.append(self._own)
                self._own = _Shelf(world, ranks)

    def buffers(self, index: int, count: int) -> list[int]:
        """Return descriptors that stay the launcher's. The files start empty, and have no name to leave behind."""
        with self._mutex:
            if count != len(self._own.ranks):
                self._own.close()
                self._own = _Shelf(count, list(range(count)))
            files = self._own.files.setdefault(index, [])
            while len(files) < BUFFERS_PER_RANK:
                with tempfile.TemporaryFile(prefix="ft-", dir=SHARED_MEMORY) as file:
                    files.append(os.dup(file.fileno()))
            return files

    def own_files(self) -> list[list[int]]:
        """Return each rank's buffers, provided that all have written one."""
        files = [self._own.files.get(index, []) for index in range(len(self._own.ranks))]
        return files if all(any(os.fstat(fd).st_size for fd in each) for each in files) else []

    def holdings(self) -> dict[str, Any]:
        """Return this node's part of what `atlas.plans` takes."""
        images, wholes = [], []
        with self._mutex:
            for shelf in (self._own, *self._former):
                snapshots: dict[int, list[Header]] = {}
                for _, slot, found in shelf.images():
                    images.append([found.stamp, found.writer, shelf.world, False])
                    snapshots.setdefault(found.stamp, []).extend([found] * (slot < _SNAPSHOTS))
                wholes += [
                    [each[0], shelf.ranks, False] for each in snapshots.values() if len(each) == len(shelf.ranks)
                ]
                wholes += [[found, shelf.ranks, True] for _, found in shelf.rescue()]
            images += [
                [header.parse(data).stamp, rank, world, True] for (_, rank, _), (world, data) in self._copies.items()
            ]
        return {"images": images, "wholes": wholes}

    def open(self, stamp: int, rank: int) -> int:
        """Return a descriptor, which the caller closes. Raise FileNotFoundError if the node has no such buffer."""
        with self._mutex:
            for shelf in (self._own, *self._former):
                images = [(fd, found) for fd, _, found in shelf.images() if found.writer == rank]
                for fd, found in shelf.rescue() if rank == RESCUE else images:
                    if found.stamp == stamp:
                        return os.dup(fd)
            for (_, owner, _), (_, data) in self._copies.items():
                if (owner, header.parse(data).stamp) == (rank, stamp):
                    with open(os.memfd_create("ft-copy"), "wb") as file:
                        file.write(data)
                        return os.dup(file.fileno())
        raise FileNotFoundError("the node no longer has it")

    def news(self, known: dict[tuple[int, int], int], most_bytes: int) -> list[tuple[int, int, bytes]]:
        """Return the world size, slot and own part of each image whose stamp is not the `known` one, and note it."""
        found = []
        with self._mutex:
            for fd, slot, each in self._own.images():
                if known.get((each.writer, slot)) != each.stamp:
                    known[each.writer, slot] = each.stamp
                    if data := header.without_replicas(fd, each, most_bytes):
                        found.append((self._own.world, slot, data))
        return found

    def keep_copy(self, world: int, slot: int, data: bytes) -> None:
        found = header.parse(data)
        with self._mutex:
            self._copies[found.attempt, found.writer, slot] = world, data

    def prune(self, is_needed: Callable[[Header], bool]) -> None:
        """Free what is neither a buffer of the present ranks nor needed."""
        with self._mutex:
            self._copies = {key: each for key, each in self._copies.items() if is_needed(header.parse(each[1]))}
            for shelf in list(self._former):
                for files in shelf.files.values():
                    for slot, fd in enumerate(files):
                        if not is_needed(header.read(fd)):  # replaced, not cut, since a rank may have it mapped
                            files[slot] = os.memfd_create("ft-empty")
                            os.close(fd)
                if not any(shelf.images()) and not any(shelf.rescue()):
                    shelf.close()
                    self._former.remove(shelf)

    def release(self) -> None:
        self.prune(lambda _: False)
        with self._mutex:
            self._own.close()
