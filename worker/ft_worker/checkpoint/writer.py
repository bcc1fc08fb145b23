"""Writes a checkpoint from each rank's snapshot, all ranks together. It appears whole by one rename, or not at all.

DCP keeps one copy of each key. So a rank's own tensor goes to DCP only from rank 0, and another rank's goes to that
rank's file if it differs. So does a shard that should be a copy of a lower rank's, and is not. The ranks talk through
`Peers`, and never through a process group, so this can run beside training, or in the launcher.
"""

import contextlib
import errno
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import torch
import xxhash

from ft_worker.checkpoint import dcp_files, folder
from ft_worker.checkpoint.dcp_files import compact
from ft_worker.checkpoint.manifest import FileRecord, Manifest, data_file, rank_file, record_of
from ft_worker.checkpoint.retention import Retention, removable
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.protocol import client
from ft_worker.snapshot.contents import Piece, RankSnapshot
from ft_worker.state.placement import is_plain, leading_bytes

# Rank 0 calls it before it changes the folder. It makes the folder again if that has gone, raises if the job has lost
# it, and never returns on a node that is cut off from the others.
ConfirmLock = Callable[[], object]
_Place = tuple[str, tuple[int, ...]]  # a shard's key and offsets


class _Written(NamedTuple):
    """What a rank tells rank 0 when it has written its files."""

    files: dict[str, tuple[int, str]]  # the fields of each one's `FileRecord`
    items: list[dcp_files.Item]
    problems: list[tuple[str, bool]]


class _Duplicates(NamedTuple):
    """What this rank has that a lower rank has too."""

    first_digests: dict[str, str]  # of rank 0's own tensors
    digests: dict[str, str]  # of this rank's
    shards: dict[_Place, bool]  # whether each has the same content as the lower rank's


@dataclass
class _Problems:
    rank: int
    found: list[tuple[str, bool]] = field(default_factory=list)  # each with whether it is a full disk

    @contextlib.contextmanager
    def collected(self) -> Iterator[None]:
        """Turn a failed write into a text, so that this rank still takes part in the next exchange."""
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError | CheckpointError):
                cause = cause.__context__  # torch.save hides a full disk behind an error about its zip file
            # By the text and not the errno, so that an injected full disk does not make us remove a checkpoint.
            is_full = getattr(cause, "strerror", "") in map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
            self.found.append((f"rank {self.rank}: {cause or repr(error)}", is_full))


def write(peers: Peers, snapshot: RankSnapshot, root: Path, confirm_lock: ConfirmLock) -> Path:
    """Return the checkpoint's path, or raise SaveFailed. The caller has checked that the state is finite."""
    duplicates = _find_duplicates(peers, snapshot)
    while True:
        name, problem, has_made_room = _try_to_write(peers, root, snapshot, duplicates, confirm_lock)
        if name:
            return root / name
        if not has_made_room:
            raise SaveFailed(f"step {snapshot.step} was not saved in {root}: {problem}")


def _find_duplicates(peers: Peers, snapshot: RankSnapshot) -> _Duplicates:
    digests = {key: _digest(each) if peers.size > 1 else "" for key, each in snapshot.own.items() if is_plain(each)}
    shards = {(key, at): each for key, some in snapshot.shards.items() for at, each in some if each.numel()}

    def repeated(by_rank: list[tuple[dict[str, str], list[_Place]]]) -> tuple[dict[str, str], list[_Place]]:
        counts = Counter((key, tuple(offsets)) for _, places in by_rank for key, offsets in places)
        return by_rank[0][0], [place for place, count in counts.items() if count > 1]

    def first_holders(by_rank: list[list[tuple[int, str]]]) -> list[tuple[int, str]]:
        first: dict[int, tuple[int, str]] = {}
        for rank, theirs in enumerate(by_rank):
            for number, digest in theirs:
                first.setdefault(number, (rank, digest))
        return [first[number] for number in range(len(first))]

    first_digests, listed = peers.decide((digests, list(shards)), repeated)
    places = [(key, tuple(offsets)) for key, offsets in listed]
    mine = {number: _digest(shards[place]) for number, place in enumerate(places) if place in shards}
    first = peers.decide(list(mine.items()), first_holders) if places else []
    later = {places[at]: digest == first[at][1] for at, digest in mine.items() if first[at][0] != peers.rank}
    return _Duplicates(first_digests, digests, later)


def _try_to_write(
    peers: Peers, root: Path, snapshot: RankSnapshot, duplicates: _Duplicates, confirm_lock: ConfirmLock
) -> tuple[str, str, bool]:
    """Return the checkpoint's name. Or else what went wrong, and whether there is now more room to try again."""
    step, lineage, retention = snapshot.step, snapshot.metadata["lineage"], Retention(*snapshot.metadata["retention"])
    problems = _Problems(peers.rank)

    def make_room() -> bool:
        confirm_lock()
        if removed := retention.make_room(root, lineage):
            client.notice(f"the disk has no room for all checkpoints in {root}, so the oldest go sooner.")
        return removed is not None

    def prepare(_: object) -> str:
        with problems.collected():
            confirm_lock()
            while _is_short_of_room(root, lineage) and make_room():
                pass  # beforehand, since a disk that fills up fails the script's own writes too
            return folder.scratch_path(root).name
        return ""

    def commit(by_rank: list[_Written]) -> tuple[str, str, bool]:
        problems.found = [problem for _, _, theirs in by_rank for problem in theirs]
        if not problems.found:
            with problems.collected():
                by_rank = msgspec.convert(by_rank, list[_Written])
                dcp_files.write_metadata(scratch, [each.items for each in by_rank], snapshot.shared)
                files = {name: FileRecord(*record) for each in by_rank for name, record in each.files.items()}
                files[".metadata"] = record_of(scratch / ".metadata")
                labels, ids = snapshot.metadata["labels"], folder.ids_of(root)
                Manifest(step, peers.size, time.time(), files, lineage=lineage, folder=ids, **labels).write(scratch)
                confirm_lock()
                path = folder.commit(scratch, step)
                with contextlib.suppress(OSError, CheckpointError):  # it is committed, and the next save prunes again
                    confirm_lock()
                    retention.prune(root, lineage, step)
                    folder.clear_scratch(root)
                return path.name, "", False
        with contextlib.suppress(OSError, CheckpointError):  # the first problem is the one to report
            confirm_lock()
            folder.clear_scratch(root)
            return "", problems.found[0][0], any(is_full for _, is_full in problems.found) and make_room()
        return "", problems.found[0][0], False

    written = _Written({}, [], [])
    if name := peers.decide(None, prepare):
        with problems.collected():
            (scratch := root / name).mkdir(exist_ok=True)
            written = _write_own_files(scratch, peers.rank, snapshot, duplicates)
    return peers.decide(written._replace(problems=problems.found), commit)


def _is_short_of_room(root: Path, lineage: str) -> bool:
    """It goes by the size of the last checkpoint. A quota shows only when a write fails."""
    disk, last = os.statvfs(root), next((each.manifest for each in removable(root, lineage)), None)
    size = sum(each.size for each in last.files.values()) if last else 0
    return disk.f_blocks > 0 and (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize < size


def _write_own_files(scratch: Path, rank: int, snapshot: RankSnapshot, duplicates: _Duplicates) -> _Written:
    pieces, own, digests = snapshot.shared, snapshot.own, duplicates.digests
    if rank == 0:
        pieces |= {key: [Piece((0,) * own[key].dim(), own[key])] for key in digests}
    paths = scratch / data_file(rank), scratch / rank_file(rank)
    with _synced(paths[0]) as file:
        items = list(dcp_files.write_pieces(file, snapshot, pieces, duplicates.shards))
        items += dcp_files.write_leaves(file, snapshot) if rank == 0 else ()
    differing = [key for key in own if key not in digests or digests[key] != duplicates.first_digests.get(key)]
    differing_shards = [
        (key, offsets, compact(each))
        for key, some in snapshot.shards.items()
        for offsets, each in some
        if not duplicates.shards.get((key, offsets), True)
    ]
    content = snapshot.rank_file({key: compact(own[key]) for key in differing}, differing_shards)
    unshared = set(snapshot.finite_limits.unshared)
    content["own_weights"] = [key for key in differing if key in digests and key in unshared]
    content["lineage"] = snapshot.metadata["lineage"]
    with _synced(paths[1]) as file:
        torch.save(content, file)
    return _Written({path.name: astuple(record_of(path)) for path in paths}, items, [])


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _digest(tensor: torch.Tensor) -> str:
    values = leading_bytes(compact(tensor), tensor.numel()).numpy().data
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(values)}"
