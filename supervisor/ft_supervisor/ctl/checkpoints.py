"""`ftctl checkpoints`. It only reads, so it is safe beside a live job."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich import filesize
from rich.table import Table

from ft_supervisor.ctl.terminal import console_for
from ft_supervisor.events.phrases import clock
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import CheckpointError, Manifest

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
