"""Writes a checkpoint from each rank's image, all ranks together. It appears whole by one rename, or not at all.

DCP keeps one copy of each key. So a rank's own tensor goes to DCP only from rank 0, and another rank's goes to that
rank's file if it differs. So does a shard that is not the copy of a lower rank's that it should be. The ranks talk
through `Peers`, and never through a process group, so this can run beside training, or in the launcher.
"""

import contextlib
import errno
import functools
import io
import json
import math
import os
import random
import time
import zlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from ft_worker import torch_private
from ft_worker.checkpoint import folder
from ft_worker.checkpoint import retention as lineage
from ft_worker.checkpoint.manifest import FileRecord, Manifest, rank_file, record_of
from ft_worker.checkpoint.retention import Retention
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.protocol.client import report
from ft_worker.snapshot.contents import Piece, RankSnapshot
from ft_worker.state import tree
from ft_worker.state.divergence import NonFinite
from ft_worker.state.placement import is_plain

Item = dict[str, Any]  # an entry of a `.distcp` file, as JSON


@dataclass
class _Copies:
    """What this rank has that a lower rank has too."""

    first_digests: dict[str, str]  # of rank 0's own tensors
    digests: dict[str, str]  # of this rank's
    shards: dict[tuple[str, tuple[int, ...]], bool]  # by key and corner: whether it has the same content


@dataclass
class _Problems:
    rank: int
    found: list[tuple[str, bool]] = field(default_factory=list)  # each with whether it is a full disk

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """Turn a failed write into a line, so that this rank still meets the others."""
        try:
            yield
        except Exception as error:
            cause: BaseException | None = error
            while cause is not None and not isinstance(cause, OSError | CheckpointError):
                cause = cause.__context__  # torch.save hides a full disk behind an error about its zip file
            # By the system's own words, since an injected fault must cost no checkpoint.
            is_full = getattr(cause, "strerror", "") in map(os.strerror, (errno.ENOSPC, errno.EDQUOT))
            self.found.append((f"rank {self.rank}: {cause or repr(error)}", is_full))


def write(peers: Peers, root: Path, image: RankSnapshot, gate: Callable[[], object]) -> Path:
    """Return the checkpoint's path, or raise SaveFailed or NonFinite.

    Rank 0 calls `gate` before it changes the folder. That makes the folder again if it has gone, raises if the job has
    lost it, and never returns on a node that is cut off.
    """
    if flaw := peers.first_problem(image.flaw()):
        raise NonFinite(flaw)
    copies = _compare(peers, image)
    while True:
        name, problem, has_made_room = _try(peers, root, image, copies, gate)
        if name:
            return root / name
        if not has_made_room:
            raise SaveFailed(f"step {image.progress['step']} was not saved in {root}: {problem}")


def _compare(peers: Peers, image: RankSnapshot) -> _Copies:
    digests = {key: _digest(each) if peers.size > 1 else "" for key, each in image.own.items() if is_plain(each)}
    shards = {(key, corner): each for key, some in image.shards.items() for corner, each in some if each.numel()}

    def repeated(everyone: list[Any]) -> list[Any]:
        counts = Counter((key, tuple(corner)) for _, corners in everyone for key, corner in corners)
        return [everyone[0][0], [place for place, count in counts.items() if count > 1]]

    def likeness(everyone: list[Any]) -> list[Any]:
        first: dict[int, tuple[int, str]] = {}
        for rank, theirs in enumerate(everyone):
            for number, digest in theirs:
                first.setdefault(number, (rank, digest))
        return [first[number] for number in range(len(first))]

    first_digests, listed = peers.decide([digests, list(shards)], repeated)
    places = [(key, tuple(corner)) for key, corner in listed]
    mine = {number: _digest(shards[place]) for number, place in enumerate(places) if place in shards}
    first = peers.decide(list(mine.items()), likeness) if places else []
    later = {places[at]: digest == first[at][1] for at, digest in mine.items() if first[at][0] != peers.rank}
    return _Copies(first_digests, digests, later)


def _try(
    peers: Peers, root: Path, image: RankSnapshot, copies: _Copies, gate: Callable[[], object]
) -> tuple[str, str, bool]:
    """Return the checkpoint's name. Or else what went wrong, and whether there is now more room to try again."""
    step, retention, own_lineage = image.progress["step"], Retention(*image.notes["retention"]), image.notes["lineage"]
    problems = _Problems(peers.rank)

    def make_room() -> bool:
        gate()
        if removed := retention.make_room(root, own_lineage):
            report("notice", text=f"the disk has no room for all checkpoints in {root}, so the oldest go sooner.")
        return removed is not None

    def prepare(_: object) -> str:
        with problems.noted():
            gate()
            while _is_short_of_room(root, own_lineage) and make_room():
                pass  # beforehand, since a disk that fills up fails the script's own writes too
            return folder.scratch_path(root).name
        return ""

    def commit(reports: list[Any]) -> tuple[str, str, bool]:
        problems.found = [problem for _, _, theirs in reports for problem in theirs]
        if not problems.found:
            with problems.noted():
                _write_metadata(scratch, [theirs for _, theirs, _ in reports], image.shared)
                records = {name: FileRecord(**record) for theirs, _, _ in reports for name, record in theirs.items()}
                records[".metadata"] = record_of(scratch / ".metadata")
                about = {**image.notes["labels"], "lineage": own_lineage, "folder": folder.marks(root)}
                Manifest(step, peers.size, time.time(), records, **about).write(scratch)
                gate()
                path = folder.commit(scratch, step)
                with contextlib.suppress(OSError, CheckpointError):  # it stands, and the next save prunes again
                    gate()
                    retention.prune(root, own_lineage, step)
                    folder.clear_scratch(root)
                return path.name, "", False
        with contextlib.suppress(OSError, CheckpointError):
            gate()
            folder.clear_scratch(root)
            return "", problems.found[0][0], any(is_full for _, is_full in problems.found) and make_room()
        return "", problems.found[0][0], False

    files: dict[str, Any] = {}
    items: list[Item] = []
    if name := peers.decide(None, prepare):
        with problems.noted():
            (scratch := root / name).mkdir(exist_ok=True)
            files, items = _write_own_files(scratch, peers.rank, image, copies)
    outcome: tuple[str, str, bool] = peers.decide([files, items, problems.found], commit)
    return outcome


def _is_short_of_room(root: Path, own_lineage: str) -> bool:
    """It goes by the size of the last checkpoint. A quota shows only when a write fails."""
    disk, last = os.statvfs(root), next((each.manifest for each in lineage.removable(root, own_lineage)), None)
    size = sum(each.size for each in last.files.values()) if last else 0
    return disk.f_blocks > 0 and (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize < size


def _write_own_files(
    scratch: Path, rank: int, image: RankSnapshot, copies: _Copies
) -> tuple[dict[str, Any], list[Item]]:
    pieces, digests = image.shared, copies.digests
    if rank == 0:
        pieces |= {key: [Piece((0,) * image.own[key].dim(), image.own[key])] for key in digests}
    written = scratch / f"__{rank}_0.distcp", scratch / rank_file(rank)
    with _synced(written[0]) as file:
        items = [*_write_pieces(file, image, pieces, copies.shards), *(_write_leaves(file, image) if rank == 0 else ())]
    differing = [key for key in image.own if key not in digests or digests[key] != copies.first_digests.get(key)]
    own, unshared = image.rank_file(differing), set(image.weights.unshared)
    own["tensors"] = {key: _alone(each) for key, each in own["tensors"].items()}
    own["pieces"] = [
        (key, corner, _alone(each))
        for key, some in image.shards.items()
        for corner, each in some
        if not copies.shards.get((key, corner), True)
    ]
    own["own_weights"] = [key for key in differing if key in digests and key in unshared]
    own["lineage"] = image.notes["lineage"]
    with _synced(written[1]) as file:
        torch.save(own, file)
    return {path.name: asdict(record_of(path)) for path in written}, items


@contextlib.contextmanager
def _synced(path: Path) -> Iterator[BinaryIO]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save would write all of a view's base. A snapshot's tensors have none, and are not copied."""
    tensor = tensor.detach().cpu()
    is_view = is_plain(tensor) and (tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous())
    return tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor


def _digest(tensor: torch.Tensor) -> str:
    flat = _alone(tensor).resolve_conj().resolve_neg().as_strided((tensor.numel(),), (1,))
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data)}"


def _write_pieces(
    file: BinaryIO, image: RankSnapshot, pieces: dict[str, list[Piece]], skipped: Container[Any]
) -> Iterator[Item]:
    for key, some in pieces.items():
        spec, path = image.specs[key], _as_dcp_path(image.values, image.paths[key])
        for corner, tensor in some:
            if (key, corner) not in skipped and (tensor.numel() or 0 in spec["shape"]):
                start = file.tell()
                if tensor.nbytes <= MOST_BYTES and (archive := saved(tensor.detach().cpu().contiguous())):
                    file.write(archive)
                else:
                    torch.save(_alone(tensor), file)
                box = {"dtype": spec["dtype"], "shape": spec["shape"], "corner": corner, "sizes": list(tensor.shape)}
                yield {"key": key, "path": path, "start": start, "end": file.tell(), **box}


def _write_leaves(file: BinaryIO, image: RankSnapshot) -> Iterator[Item]:
    """These are for torch's tools only. Our reader takes all but tensors from the outline."""
    for path, value in _leaves(image.values):
        if (key := tree.key_of(path)) not in image.specs:
            start = file.tell()
            file.write(_saved(json.dumps(tree.outline(value, lambda *_: None))))
            yield {"key": key, "path": path, "start": start, "end": file.tell()}


@functools.lru_cache(maxsize=256)
def _saved(outline: str) -> bytes:
    file = io.BytesIO()
    torch.save(tree.join(json.loads(outline), lambda _: None), file)
    return file.getvalue()


def _write_metadata(scratch: Path, items_by_rank: list[list[Item]], needed: Iterable[str]) -> None:
    entries: dict[str, Any] = {}
    results, paths = [], {}
    for rank, items in enumerate(items_by_rank):
        for item in items:
            key, length = item["key"], item["end"] - item["start"]
            paths[key], index = tuple(item["path"]), MetadataIndex(key, item.get("corner"))
            if "corner" in item:
                properties = TensorProperties(tree.dtype_named(item["dtype"]))
                entry = entries.setdefault(key, dcp.TensorStorageMetadata(properties, torch.Size(item["shape"]), []))
                entry.chunks.append(dcp.ChunkStorageMetadata(torch.Size(item["corner"]), torch.Size(item["sizes"])))
            else:
                entries[key] = dcp.BytesStorageMetadata()
            results.append(
                WriteResult(index, length, torch_private.dcp_place(f"__{rank}_0.distcp", item["start"], length))
            )
    for key in {*needed, *entries}:
        entry = entries.get(key)
        if entry is None or sum(each.sizes.numel() for each in getattr(entry, "chunks", ())) != _size_of(entry):
            raise OSError(f"the ranks' pieces of {key!r} do not make a whole, since their states differ in structure")
    storage = dcp.FileSystemWriter(scratch)
    storage.set_up_storage_writer(is_coordinator=True)
    storage.finish(dcp.Metadata(entries, planner_data=paths), [results])


def _size_of(entry: object) -> int:
    return entry.size.numel() if isinstance(entry, dcp.TensorStorageMetadata) else 0


def _leaves(value: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    """Walk state as DCP does, into dicts and into lists that hold dicts or tensors, and yield what holds no tensor."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif isinstance(value, list | tuple) and any(isinstance(item, dict | torch.Tensor) for item in value):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    elif not _holds_tensors(value):
        yield path, value


def _holds_tensors(value: Any) -> bool:
    found: list[tree.Path] = []
    tree.outline(value, lambda path, _: found.append(path))
    return bool(found)


def _as_dcp_path(value: Any, path: tree.Path) -> tree.Path:
    """In DCP's paths an int is a place in a list, and every key of a dict is a string."""
    steps = []
    for step in path:
        is_dict = isinstance(value, dict)
        steps.append(str(step) if is_dict else step)
        value = value[step] if is_dict else (value if isinstance(value, list | tuple) else list(value))[step]
    return tuple(steps)


# Gives `torch.save`'s bytes for a small tensor in a twentieth of its time, so that a stop can save 50,000 of them.
#
# The archives of two tensors of one dtype and shape differ only in the values and their checksum.


MOST_BYTES = 4096


def saved(tensor: torch.Tensor) -> bytes | None:
    """Take a contiguous tensor on the CPU. Return None if this release's archives are not as expected."""
    if (mould := _mould(tensor.dtype, tensor.shape)) is None:
        return None
    values = tensor.resolve_conj().resolve_neg().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
    return mould[0] + values + _checksum(values).join(mould[1:])


@functools.lru_cache(maxsize=256)
def _mould(dtype: torch.dtype, shape: torch.Size) -> list[bytes] | None:
    """Return the archive of such a tensor, cut at its values, and at their checksum in the entry and the directory."""
    values = random.Random(0).randbytes(math.prod(shape) * dtype.itemsize)
    if len(values) < 4 or dtype == torch.bool:  # too few bytes to be found again, or not any bytes will do
        return None
    torch.save(torch.frombuffer(bytearray(values), dtype=dtype).view(shape).clone(), file := io.BytesIO())
    head, *rest = file.getvalue().split(values)
    tails = rest[0].split(_checksum(values)) if len(rest) == 1 else []
    return [head, *tails] if len(tails) == 3 and _checksum(values) not in head else None


def _checksum(values: bytes) -> bytes:
    return zlib.crc32(values).to_bytes(4, "little")
