"""`ftctl checkpoints`. It only reads checkpoints, so it is safe beside a live job."""

import json
from collections.abc import Callable
from pathlib import Path

import msgspec
from rich import filesize
from rich.table import Table

from ft_supervisor.ctl import checkpoint_folders
from ft_supervisor.terminal import console_for, one_line
from ft_supervisor.text import clock
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.errors import CheckpointError


class _Row(msgspec.Struct, kw_only=True):
    """What `--json` prints for a checkpoint. If its manifest cannot be read, only `problem` and `path` are set."""

    step: int | None = None
    world_size: int | None = None
    bytes: int | None = None
    created: float | None = None
    metric: float | None = None
    is_permanent: bool | None = None
    is_abandoned: bool = False
    problem: str | None = None
    path: str


def show(path: Path, verify: bool, as_json: bool) -> int:
    folders = checkpoint_folders.find(path)
    rows = [_row(entry.path, verify) for each in reversed(folders) for entry in folder.locate(each)]
    abandoned = (entry.path for each in reversed(folders) for entry in folder.abandoned_in(each))
    rows += (msgspec.structs.replace(_row(each, verify), is_abandoned=True) for each in abandoned)
    rows = [each for each in rows if folder.is_checkpoint(Path(each.path))]  # a live job may have just pruned one
    if as_json:
        print(json.dumps(msgspec.to_builtins(rows), indent=1))
    else:
        console = console_for()

        def name_of(checkpoint: Path) -> str:
            return one_line(checkpoint.name if folders == [path] else checkpoint)

        table = _table(rows, "valid" if verify else "not verified", name_of)
        lines = checkpoint_folders.frameworks_own(path)
        if rows or not lines:
            console.print(table if rows else f"{path} holds no checkpoint.")
        for line in lines:
            console.print(one_line(line), soft_wrap=True)
        for damaged in (each for parent in folders for each in folder.set_aside_in(parent)):
            console.print(f"{name_of(damaged)} was found damaged by a job, and set aside.")
    return 1 if verify and (not rows or any(row.problem for row in rows)) else 0


def _row(checkpoint: Path, verify: bool) -> _Row:
    row = _Row(path=str(checkpoint))
    try:
        manifest = Manifest.read(checkpoint)
        row.step, row.world_size, row.created = manifest.step, manifest.world_size, manifest.created
        row.bytes = sum(record.size for record in manifest.files.values())
        row.metric, row.is_permanent = manifest.metric, manifest.is_permanent
        if verify:
            manifest.verify(checkpoint)
    except (CheckpointError, OSError) as error:
        row.problem = str(error)
    return row


def _table(rows: list[_Row], good_state: str, name_of: Callable[[Path], str]) -> Table:
    table = Table("checkpoint", "step", "ranks", "size", "saved", "metric", "state", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for row in rows:
        facts = ["?"] * 5
        if row.bytes is not None and row.created is not None:
            metric = "" if row.metric is None else f"{row.metric:g}"
            facts = [str(row.step), str(row.world_size), filesize.decimal(row.bytes), clock(row.created), metric]
        fate = ", abandoned" if row.is_abandoned else ", kept for good" * bool(row.is_permanent)
        state = f"unusable: {row.problem}" if row.problem else good_state + fate
        table.add_row(name_of(Path(row.path)), *facts, state, style="red" if row.problem else None)
    return table
