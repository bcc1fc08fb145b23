"""`ftctl checkpoints`. It only reads, so it is safe beside a live job."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from rich import filesize
from rich.table import Table

from ft_supervisor.config import values
from ft_supervisor.terminal import console_for
from ft_supervisor.text import clock
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.errors import CheckpointError

Row = dict[str, Any]


def add_command(commands: Any) -> None:
    parser = commands.add_parser("checkpoints", help="list or verify checkpoints")
    actions = parser.add_subparsers(dest="action", required=True)
    for name, act, meaning in (
        ("list", _list, "show each checkpoint's step, ranks, size and age, from its manifest"),
        (
            "verify",
            _verify,
            "read every file against its checksum, and exit with 1 if a checkpoint is damaged or there is none",
        ),
    ):
        action = actions.add_parser(name, help=meaning, description=meaning)
        action.add_argument("path", type=Path, help="a checkpoint, or a folder of them")
        action.add_argument("--json", action="store_true", help="print a JSON list")
        action.set_defaults(act=act)


def _list(arguments: argparse.Namespace) -> int:
    _print(arguments.path, _rows(arguments.path, reads_files=False), "not verified", arguments.json)
    return 0


def _verify(arguments: argparse.Namespace) -> int:
    rows = _rows(arguments.path, reads_files=True)
    _print(arguments.path, rows, "valid", arguments.json)
    return 0 if rows and not any(row["problem"] for row in rows) else 1


def _rows(path: Path, reads_files: bool) -> list[Row]:
    rows = []
    for checkpoint in (each.path for each in folder.locate(path)):
        row: Row = dict.fromkeys(("step", "world_size", "bytes", "created", "metric", "is_permanent", "problem")) | {
            "path": str(checkpoint)
        }
        try:
            manifest = Manifest.read(checkpoint)
            size = sum(record.size for record in manifest.files.values())
            row.update(step=manifest.step, world_size=manifest.world_size, bytes=size, created=manifest.created)
            row.update(metric=manifest.metric, is_permanent=manifest.is_permanent)
            if reads_files:
                manifest.verify(checkpoint)
        except (CheckpointError, OSError) as error:
            row["problem"] = str(error)
        if folder.is_checkpoint(checkpoint):  # else a live job has just pruned it
            rows.append(row)
    return rows


def _print(path: Path, rows: list[Row], without_problem: str, as_json: bool) -> None:
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    table = Table("checkpoint", "step", "ranks", "size", "saved", "metric", "state", box=None, pad_edge=False)
    for row in rows:
        facts = ["?"] * 5
        if row["step"] is not None:
            saved = clock(row["created"])
            facts = [str(row["step"]), str(row["world_size"]), filesize.decimal(row["bytes"]), saved]
            facts.append("" if row["metric"] is None else f"{row['metric']:g}")
        state = (
            f"unusable: {row['problem']}"
            if row["problem"]
            else without_problem + ", kept for good" * row["is_permanent"]
        )
        table.add_row(Path(row["path"]).name, *facts, state, style="red" if row["problem"] else None)
    console = console_for()
    console.print(table if rows else f"{path} holds no checkpoint.")
    for damaged in folder.set_aside_in(path):
        console.print(f"{damaged.name} was found damaged by a job, and set aside.")


# `ftctl export`: a checkpoint as one plain file.


def add_export_command(commands: Any) -> None:
    meaning = "write a checkpoint as one file, for torch.load or, with its tensors only, for safetensors"
    parser = commands.add_parser("export", help=meaning, description=meaning)
    parser.add_argument("path", type=Path, help="a checkpoint, or a folder, of which the newest valid one is taken")
    parser.add_argument("file", type=Path, help="ends in .pt or .safetensors")
    parser.add_argument("--only", metavar="NAME", help="one entry of Run's state, such as model")
    parser.add_argument("--best", choices=["min", "max"], help="take the checkpoint with this metric instead")
    parser.add_argument("--rank", type=int, metavar="N", help="take this rank's part, such as a stage of a pipeline")
    parser.set_defaults(act=_export)


def _export(arguments: argparse.Namespace) -> int:
    export(arguments.path, arguments.file, arguments.only, arguments.best, arguments.rank)
    return 0


def export(
    source: Path, target: Path, only: str | None, best: Literal["min", "max"] | None, rank: int | None = None
) -> None:
    """Raise CheckpointError, and leave `target` as it was, unless the whole file can be written."""
    if target.suffix not in (".pt", ".pth", ".safetensors"):
        raise CheckpointError(f"{target} must end in .pt or .safetensors")
    if not target.absolute().parent.is_dir():
        raise CheckpointError(f"there is no folder {target.parent}")
    import torch

    from ft_worker import load_checkpoint

    state = load_checkpoint(source, best=best, rank=rank)
    if only is not None:
        if only not in state:
            hint = f"; did you mean {values.nearest(only, state)}?" if state else ""
            raise CheckpointError(f"the checkpoint has no state {only!r}{hint}")
        state = state[only]
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if target.suffix == ".safetensors":
            from safetensors.torch import save_file

            tensors, seen = {}, set()
            for key, each in _leaves(state):
                if isinstance(each, torch.Tensor):
                    dense = each.to_dense().contiguous()
                    tensors[key] = dense.clone() if dense.data_ptr() in seen else dense  # it refuses tied weights
                    seen.add(dense.data_ptr())
            save_file(tensors, partial, metadata={"format": "pt"})
        else:
            torch.save(state, partial)
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except Exception as error:  # safetensors and torch each have their own for a full disk
        raise CheckpointError(f"cannot write {target}: {' '.join(str(error).split())}") from error
    finally:
        partial.unlink(missing_ok=True)


def _leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
