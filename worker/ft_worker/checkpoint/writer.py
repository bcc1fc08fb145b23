"""Writes a checkpoint from each rank's image, all ranks together. It appears whole by one rename, or not at all.

DCP keeps one copy of each key. So a rank's own tensor goes to DCP only from rank 0, and another rank's goes to that
rank's file if it differs. The ranks talk through `Peers`, and never through a process group, so this can run beside
training, or in the launcher.
"""

import contextlib
import functools
import io
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

from ft_worker import torch_private
from ft_worker.checkpoint import folder, tree
from ft_worker.checkpoint.manifest import FileRecord, Manifest, rank_file, record_of
from ft_worker.checkpoint.retention import Retention
from ft_worker.memory.image import Image, Piece
from ft_worker.memory.layout import is_plain
from ft_worker.peers import Peers

Item = dict[str, Any]  # an entry of a `.distcp` file, as JSON


class SaveFailed(OSError):
    """A checkpoint was not written. All ranks raise it, and the folder is as it was."""


def write(peers: Peers, root: Path, image: Image, gate: Callable[[], object]) -> Path:
    """Return the checkpoint's path. `gate` is called before it appears, and never returns on a node that is cut off."""
    digests = {key: _digest(each) if peers.size > 1 else "" for key, each in image.own.items() if is_plain(each)}
    corners = [[key, piece.offsets] for key, pieces in image.shards.items() for piece in pieces if piece.tensor.numel()]
    name, first_digests, copies = peers.decide([digests, corners], lambda everyone: _plan(root, everyone))
    scratch, step = root / name, image.progress["step"]
    problems: list[str] = []
    files: dict[str, Any] = {}
    items: list[Item] = []
    with _noting(problems, peers.rank):
        scratch.mkdir(exist_ok=True)
        pieces = image.shared
        if peers.rank == 0:
            pieces |= {key: [Piece((0,) * image.own[key].dim(), image.own[key])] for key in digests}
        skipped = {(key, tuple(corner)) for key, corner in copies[peers.rank]}
        written = scratch / f"__{peers.rank}_0.distcp", scratch / rank_file(peers.rank)
        with _synced(written[0]) as file:
            items = [
                *_write_pieces(file, image, pieces, skipped),
                *(_write_leaves(file, image) if peers.rank == 0 else ()),
            ]
        own = image.rank_file(key for key in image.own if key not in digests or digests[key] != first_digests.get(key))
        with _synced(written[1]) as file:
            torch.save(own | {"tensors": {key: _alone(each) for key, each in own["tensors"].items()}}, file)
        files = {path.name: asdict(record_of(path)) for path in written}

    def commit(reports: list[Any]) -> tuple[str, list[str]]:
        problems = [problem for _, _, theirs in reports for problem in theirs]
        if not problems:
            with _noting(problems, 0):
                _write_metadata(scratch, [theirs for _, theirs, _ in reports], image.shared)
                records = {name: FileRecord(**record) for theirs, _, _ in reports for name, record in theirs.items()}
                records[".metadata"] = record_of(scratch / ".metadata")
                Manifest(step, peers.size, time.time(), records, **image.notes["labels"]).write(scratch)
                gate()
                path = folder.commit(scratch, step)
                with contextlib.suppress(OSError):  # the new checkpoint stands, and the next save prunes again
                    folder.prune(root, Retention(*image.notes["retention"]).kept(folder.entries(root)))
                return path.name, []
        folder.clear_scratch(root)
        return "", problems

    name, problems = peers.decide([files, items, problems], commit)
    if problems:
        raise SaveFailed(f"step {step} was not saved in {root}: {problems[0]}")
    return root / str(name)


def _plan(root: Path, everyone: list[Any]) -> list[Any]:
    """Return the scratch directory's name, rank 0's digests, and each rank's shards that a lower rank has too."""
    seen, copies = set[tuple[str, tuple[int, ...]]](), []
    for _, corners in everyone:
        theirs = {(key, tuple(corner)) for key, corner in corners}
        copies.append(list(theirs & seen))
        seen |= theirs
    return [folder.scratch_path(root).name, everyone[0][0], copies]


@contextlib.contextmanager
def _noting(problems: list[str], rank: int) -> Iterator[None]:
    """Turn a failed write into a line in `problems`, so that this rank still meets the others."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OSError):
            cause = cause.__context__  # torch.save hides a full disk behind an error about its zip file
        problems.append(f"rank {rank}: {cause or repr(error)}")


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


def _write_pieces(file: BinaryIO, image: Image, pieces: dict[str, list[Piece]], skipped: set[Any]) -> Iterator[Item]:
    for key, some in pieces.items():
        spec, path = image.specs[key], _as_dcp_path(image.values, image.paths[key])
        for corner, tensor in some:
            if (key, corner) not in skipped and (tensor.numel() or 0 in spec["shape"]):
                start = file.tell()
                if tensor.dim() == 0 and tensor.dtype == torch.float32 and (number := tensor.item()) > 0:
                    file.write(_saved_count(number))
                else:
                    torch.save(_alone(tensor), file)
                box = {"dtype": spec["dtype"], "shape": spec["shape"], "corner": corner, "sizes": list(tensor.shape)}
                yield {"key": key, "path": path, "start": start, "end": file.tell(), **box}


def _write_leaves(file: BinaryIO, image: Image) -> Iterator[Item]:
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


@functools.lru_cache(maxsize=4)
def _saved_count(number: float) -> bytes:
    """An optimizer keeps the same step count for every parameter, and that is a quarter of a checkpoint's tensors."""
    file = io.BytesIO()
    torch.save(torch.tensor(number, dtype=torch.float32, device="cpu"), file)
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
        value = value[step] if is_dict else list(value)[step]
    return tuple(steps)
