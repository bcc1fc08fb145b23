"""Writes a checkpoint from each rank's snapshot, all ranks together. It appears whole by one rename, or not at all.

The ranks talk through `Peers`, and never through a process group, so this can run beside training, or in the launcher.
"""

import contextlib
import errno
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from ft_worker.checkpoint import dcp_files, dcp_metadata, folder, frozen_files, rollbacks
from ft_worker.checkpoint.division import Division, compact, divide
from ft_worker.checkpoint.folder import Entry
from ft_worker.checkpoint.listing import Listing
from ft_worker.checkpoint.manifest import FROZEN_FILE, FileRecord, Manifest, data_file, rank_file, record_of
from ft_worker.checkpoint.retention import Retention
from ft_worker.checkpoint.synced_file import OnProgress, synced
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, SaveFailed, SharedError
from ft_worker.protocol import client
from ft_worker.snapshot.contents import RankSnapshot
from ft_worker.state.placement import is_plain

# Rank 0 calls it before it changes the folder. It makes the folder again if that has gone, raises if the job has lost
# it, and never returns on a node that is cut off from the others.
ConfirmLock = Callable[[], object]
_Files = dict[str, tuple[int, str]]  # the fields of each one's `FileRecord`

_SMALL_RANK_FILE = 1 << 23  # bytes


class _Written(NamedTuple):
    """What a rank tells rank 0 when it has written its files."""

    files: _Files
    metadata_at: int  # in its data file
    problems: list[tuple[str, bool]]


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


def write(
    peers: Peers,
    snapshot: RankSnapshot,
    root: Path,
    confirm_lock: ConfirmLock,
    on_progress: OnProgress = bool,
    partial: str = "",
    listing: Listing | None = None,
) -> Path:
    """Return the checkpoint's path, or raise as `failing_together` does. The caller has found the state finite.

    On rank 0, `partial` may name a scratch directory in which a save of this snapshot was cut off, and `listing` is
    that of the earlier saves.
    """
    with failing_together(peers, snapshot.step, root):
        division = divide(peers, snapshot)
        while True:
            name, problem, has_made_room = _try_to_write(
                peers, root, snapshot, division, confirm_lock, on_progress, partial, listing or Listing()
            )
            if name:
                return root / name
            if not has_made_room:
                raise SharedError(problem)
            partial = ""


@contextlib.contextmanager
def failing_together(peers: Peers, step: int, root: Path) -> Iterator[None]:
    """Turn any rank's error into SaveFailed on all. It is `Peers.sharing_errors`, so it must end with an exchange."""
    try:
        with peers.sharing_errors():
            yield
    except SharedError as error:
        raise SaveFailed(f"step {step} was not saved in {root}: {error}") from error


def _try_to_write(
    peers: Peers,
    root: Path,
    snapshot: RankSnapshot,
    division: Division,
    confirm_lock: ConfirmLock,
    on_progress: OnProgress,
    partial: str,
    listing: Listing,
) -> tuple[str, str, bool]:
    """Return the checkpoint's name. Or else what went wrong, and whether there is now more room to try again."""
    step, lineage, retention = snapshot.step, snapshot.metadata["lineage"], Retention(*snapshot.metadata["retention"])
    problems = _Problems(peers.rank)

    def make_room() -> bool:
        confirm_lock()
        if removed := retention.make_room(root, lineage):
            client.notice(f"the disk has no room for all checkpoints in {root}, so the oldest go sooner.")
        return removed is not None

    def prepare(_: object) -> list[tuple[str, _Files]]:
        """Give each rank the name of the scratch directory, and its frozen files in the last checkpoint."""
        with problems.collected():
            confirm_lock()
            last = listing.begin(root, lineage, retention, step)
            while last and not partial and _is_short_of_room(last) and make_room():
                pass  # beforehand, since a disk that fills up fails the script's own writes too
            name = partial or folder.scratch_path(root, step).name
            return [(name, each) for each in _frozen_files_by_rank(last, peers.size)]
        return [("", {})] * peers.size

    def commit(by_rank: list[_Written]) -> tuple[str, str, bool]:
        problems.found = [problem for _, _, theirs in by_rank for problem in theirs]
        if not problems.found:
            with problems.collected():
                by_rank = msgspec.convert(by_rank, list[_Written])
                with synced(scratch / ".metadata", on_progress) as file:
                    dcp_metadata.join(file, scratch, division.key_count, [each.metadata_at for each in by_rank])
                files = {name: FileRecord(*record) for each in by_rank for name, record in each.files.items()}
                files[".metadata"] = record_of(scratch / ".metadata")
                for each in filter(FROZEN_FILE.fullmatch, set(os.listdir(scratch)) - files.keys()) if partial else ():
                    (scratch / each).unlink()
                labels, ids = snapshot.metadata["labels"], folder.ids_of(root)
                seen = rollbacks.from_text(snapshot.metadata["rollbacks"])
                manifest = Manifest(step, peers.size, time.time(), files, lineage=lineage, folder=ids, **labels)
                replace(manifest, rollbacks=seen).write(scratch)
                confirm_lock()
                path = listing.commit(scratch, step)
                with contextlib.suppress(OSError, CheckpointError):  # it is committed, and the next save prunes again
                    confirm_lock()
                    # If the training has gone back meanwhile, this one must not push out the one that it needs.
                    if number := rollbacks.read(root).abandons(step, snapshot.metadata):
                        path = folder.abandon(path, number)
                    else:
                        listing.prune(root, lineage, retention, step)
                return path.name, "", False
        with contextlib.suppress(OSError, CheckpointError):  # the first problem is the one to report
            confirm_lock()
            folder.clear_scratch(root)
            return "", problems.found[0][0], any(is_full for _, is_full in problems.found) and make_room()
        return "", problems.found[0][0], False

    written = _Written({}, 0, [])
    name, frozen = peers.deal(None, prepare)
    if name:
        with problems.collected():
            (scratch := root / name).mkdir(exist_ok=True)
            earlier = {root / path: FileRecord(*record) for path, record in frozen.items()}
            stored = frozen_files.store(scratch, peers.rank, snapshot, division, earlier, on_progress)
            written = _write_own_files(scratch, peers.rank, snapshot, division, stored, on_progress)
    return peers.decide(written._replace(problems=problems.found), commit)


def _frozen_files_by_rank(last: Entry | None, size: int) -> list[_Files]:
    by_rank: list[_Files] = [{} for _ in range(size)]
    for name, record in last.manifest.files.items() if last and last.manifest else ():
        if last and (match := FROZEN_FILE.fullmatch(name)) and int(match[1]) < size:
            by_rank[int(match[1])][f"{last.path.name}/{name}"] = record.size, record.xxh3_128
    return by_rank


def _is_short_of_room(last: Entry) -> bool:
    """It goes by what the last checkpoint has added. A quota shows only when a write fails."""
    disk, size = os.statvfs(last.path.parent), 0
    for name, record in last.manifest.files.items() if last.manifest else ():
        with contextlib.suppress(OSError):
            if FROZEN_FILE.fullmatch(name) and (last.path / name).stat().st_nlink > 1:
                continue
        size += record.size
    return disk.f_blocks > 0 and (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize < size


def _write_own_files(
    scratch: Path,
    rank: int,
    snapshot: RankSnapshot,
    division: Division,
    stored: frozen_files.Stored,
    on_progress: OnProgress,
) -> _Written:
    paths = scratch / data_file(rank), scratch / rank_file(rank)
    with synced(paths[0], on_progress) as file:
        metadata_at = dcp_files.write_data(file, snapshot, rank, division, stored.places)
    own, unshared = snapshot.own, set(snapshot.finite_limits.unshared)
    tensors = {key: compact(own[key]) for key in division.own_keys}
    content = snapshot.rank_file(tensors, [(key, offsets, compact(each)) for key, offsets, each in division.own_pieces])
    content["own_weights"] = [key for key in tensors if is_plain(own[key]) and key in unshared]
    content["lineage"] = snapshot.metadata["lineage"]
    with synced(paths[1], on_progress) as file:
        torch.save(content, file)
    if stored.files and paths[1].stat().st_size < _SMALL_RANK_FILE:
        # Its outlines may be most of what this checkpoint adds. torch reads a compressed archive, but writes none.
        smaller = dcp_files.shrink(paths[1].read_bytes(), may_deflate=True)
        with synced(paths[1], on_progress) as file:
            file.write(smaller)
    files = stored.files | {path.name: record_of(path) for path in paths}
    return _Written({name: astuple(record) for name, record in files.items()}, metadata_at, [])
