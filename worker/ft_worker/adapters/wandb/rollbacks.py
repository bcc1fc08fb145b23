"""Finds the rows of a wandb run that a rollback has abandoned.

A script numbers its rows as it likes. So a file beside the journal says at which row each step of the training began to
be logged. The rollbacks are read from the checkpoints' folder, since one may have been made while no job ran.
"""

import contextlib
import os
import struct
from pathlib import Path

from ft_worker.adapters.wandb import journal
from ft_worker.adapters.wandb.records import Record
from ft_worker.protocol import files
from ft_worker.protocol.messages import Rollback

_ENTRY = struct.Struct("<qq?")  # the training's step, the row's step, and whether the script has named that
_LATE = 2  # steps, by which a NaN that the script has logged may be found later


class RowIndex:
    def __init__(self, rows: str) -> None:
        """`rows` is the path of the run's journal."""
        self._path, self._last = Path(rows).with_suffix(".index"), -1

    def add(self, step: int, row: int, is_named: bool) -> None:
        if step != self._last:
            with open(self._path, "ab", opener=files.open_private) as file:
                file.write(_ENTRY.pack(step, row, is_named))
            self._last = step

    def first_after(self, step: int) -> tuple[int, bool] | None:
        """Return the first row of any later step, and whether the script has named it with `step=`."""
        return next(((row, is_named) for at, row, is_named in self._entries() if at > step), None)

    def forget_from(self, row: int) -> None:
        kept = next((count for count, entry in enumerate(self._entries()) if entry[1] >= row), None)
        self._last = -1
        if kept is not None:
            os.truncate(self._path, kept * _ENTRY.size)

    def _entries(self) -> list[tuple[int, int, bool]]:
        with contextlib.suppress(FileNotFoundError):
            data = self._path.read_bytes()
            return list(_ENTRY.iter_unpack(data[: len(data) - len(data) % _ENTRY.size]))
        return []


def made_in(checkpoints: str) -> list[tuple[str, Rollback]]:
    """Return each rollback in this folder, after a name for it."""
    if not checkpoints:
        return []
    from ft_worker.checkpoint import rollbacks  # a plain script's environment may lack its imports

    history = rollbacks.read(Path(checkpoints))
    return [(f"{history.lineage}/{number}", each) for number, each in enumerate(history.rollbacks)]


def latest_in(checkpoints: str) -> str:
    return next((name for name, _ in reversed(made_in(checkpoints))), "")


def first_abandoned(record: Record) -> tuple[int, bool] | None:
    """As `RowIndex.first_after`, for the rollbacks since the attempt of this record began."""
    new = list[Rollback]()
    for name, each in made_in(record.checkpoints):
        new = [] if name == record.rollback else [*new, each]
    if not (new and record.rows):
        return None
    index, step = RowIndex(record.rows), min(each.to_step for each in new)
    found = [index.first_after(step)]
    if any(each.cause == "non_finite" for each in new) and (earlier := index.first_after(step - _LATE)):
        row = journal.first_not_finite(record, earlier[0])
        found.append(None if row is None else (row, earlier[1]))
    return min(filter(None, found), default=None)
