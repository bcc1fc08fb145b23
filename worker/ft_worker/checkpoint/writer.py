"""Writes a checkpoint, on all ranks together. It appears whole by one rename, or not at all.

DCP keeps one copy of each key, whichever rank it comes from. So a plain tensor goes to DCP only where it is the same
as rank 0's. A rank's buffers, and whatever else differs, go to that rank's own file.
"""

import contextlib
import json
import os
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch.distributed.checkpoint.planner import SavePlan
from torch.distributed.tensor import DTensor

from ft_worker.checkpoint import folder, tree
from ft_worker.checkpoint.manifest import FileRecord, Manifest, rank_file, record_of
from ft_worker.checkpoint.state import Capture
from ft_worker.peers import Peers


class SaveFailed(OSError):
    """A checkpoint was not written. All ranks raise it, and the folder is as it was."""


def write(peers: Peers, root: Path, step: int, capture: Capture, progress: dict[str, Any], keep: int) -> Path:
    """Save `capture`, and `progress`, which is this rank's place in the run. Return the checkpoint's path."""
    digests = {key: _digest(tensor) if peers.size > 1 else "" for key, tensor in _dense(capture.tensors).items()}
    name, first_rank = peers.broadcast([folder.scratch_path(root).name, digests])
    scratch = root / name
    shared = {key for key, digest in digests.items() if first_rank.get(key) == digest}
    shared |= {key for key, tensor in capture.tensors.items() if isinstance(tensor, DTensor)}

    problems: list[str] = []
    files: dict[str, Any] = {}
    with _noting(problems, peers.rank):
        _write_shared(peers, scratch, capture, shared)
        _write_own(scratch / rank_file(peers.rank), capture, shared, progress)
        written = [scratch / rank_file(peers.rank), *scratch.glob(f"__{peers.rank}_*.distcp")]
        written += [scratch / ".metadata"] if peers.rank == 0 else []
        files = {path.name: asdict(record_of(path)) for path in written}

    def commit(reports: list[Any]) -> tuple[str, list[str]]:
        problems = [problem for _, theirs in reports for problem in theirs]
        if not problems:
            with _noting(problems, 0):
                records = {name: FileRecord(**record) for theirs, _ in reports for name, record in theirs.items()}
                Manifest(step, peers.size, time.time(), records).write(scratch)
                path = folder.commit(scratch, step)
                with contextlib.suppress(OSError):  # the new checkpoint stands, and the next save prunes again
                    folder.prune(root, keep)
                return path.name, []
        folder.clear_scratch(root)
        return "", problems

    name, problems = peers.decide([files, problems], commit)
    if problems:
        raise SaveFailed(f"step {step} was not saved in {root}: {problems[0]}")
    return root / str(name)


@contextlib.contextmanager
def _noting(problems: list[str], rank: int) -> Iterator[None]:
    """Turn a failed write into a line in `problems`, so that this rank still meets the others."""
    try:
        yield
    except dcp.CheckpointException as error:
        failed_rank, (cause, _) = min(error.failures.items())
        problems.append(f"rank {failed_rank}: {_first_cause(cause)}")
    except (OSError, RuntimeError) as error:
        if not isinstance(_first_cause(error), OSError):
            raise
        problems.append(f"rank {rank}: {_first_cause(error)}")


def _first_cause(error: BaseException) -> BaseException:
    # torch.save hides a full disk behind an error about its zip file.
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return cause or error


def _dense(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the plain tensors that DCP can hold."""
    return {
        key: tensor
        for key, tensor in tensors.items()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    }


def _digest(tensor: torch.Tensor) -> str:
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return f"{tensor.dtype}{list(tensor.shape)}{xxhash.xxh3_128_hexdigest(flat.view(torch.uint8).numpy().data)}"


class _Planner(dcp.DefaultSavePlanner):
    """Saves state that is flat already, and records the paths by which torch's own tools nest it again."""

    def __init__(self, paths: dict[str, tree.Path]) -> None:
        super().__init__(flatten_state_dict=False)
        self._paths = paths

    def create_local_plan(self) -> SavePlan:
        return replace(super().create_local_plan(), planner_data=self._paths)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], dcp.Metadata]:
        paths = {key: path for plan in all_plans for key, path in plan.planner_data.items()}
        plans, metadata = super().create_global_plan([replace(plan, planner_data=None) for plan in all_plans])
        return plans, replace(metadata, planner_data=paths)


def _write_shared(peers: Peers, scratch: Path, capture: Capture, shared: set[str]) -> None:
    flat: dict[str, Any] = {}
    paths: dict[str, tree.Path] = {}
    for path, value in _leaves(capture.values):
        if (
            peers.rank == 0
            and not isinstance(value, torch.Tensor)
            and (key := tree.key_of(path)) not in capture.tensors
        ):
            flat[key], paths[key] = value, path  # for torch's tools only: our reader takes these from the outline
    for key, tensor in capture.tensors.items():
        if key in shared:
            flat[key], paths[key] = tensor.detach(), _as_dcp_path(capture.values, capture.paths[key])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        dcp.save(flat, storage_writer=dcp.FileSystemWriter(scratch), planner=_Planner(paths), no_dist=peers.size == 1)


def _leaves(value: Any, path: tree.Path = ()) -> Iterator[tuple[tree.Path, Any]]:
    """Walk state as DCP does: into dicts, and into lists that hold dicts or tensors."""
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


def _write_own(path: Path, capture: Capture, shared: set[str], progress: dict[str, Any]) -> None:
    content = {
        "state": json.dumps(capture.outline),
        "progress": json.dumps(tree.outline(progress, lambda *_: None)),
        # A copy, because saving a view would save all of its base.
        "tensors": {
            key: each.detach().to("cpu", copy=True) for key, each in capture.tensors.items() if key not in shared
        },
    }
    with open(path, "wb") as file:
        torch.save(content, file)
        file.flush()
        os.fsync(file.fileno())
