"""The wandb runs that a rank has begun under the run id, and which of them a call of `wandb.init` continues.

A restarted script may skip the runs that it has completed, so the order of its calls says nothing. They are known by
their arguments instead, and in doubt a call begins a new run: two runs can be shown together, but one cannot be split.
"""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from ft_worker.adapters import notes


@dataclass
class Call:
    """Each field is a digest, since a config may hold secrets."""

    place: str  # the program, the process and the project
    details: str  # the run's name, group, job type and config, and the program's arguments
    floats: str  # those in the config


@dataclass
class Record:
    id: str
    call: Call
    attempt: str  # the last one that used it
    is_finished: bool = False
    launch: str = ""


def to_continue(records: list[Record], call: Call, attempt: str, is_restart: bool) -> Record | None:
    found = [each for each in records if each.call == call]
    latest = [each for each in records if each.attempt == records[-1].attempt]
    # Names and folders often hold the time or a new uuid, so the only run of the last attempt need not match.
    if not found and len(latest) == 1 and not latest[0].is_finished and latest[0].call.place == call.place:
        is_another_trial = is_restart and latest[0].call.floats != call.floats  # drawn by the same command
        found = [] if is_another_trial else latest
    return found[0] if len(found) == 1 and found[0].attempt != attempt else None


def put(records: list[Record], record: Record) -> None:
    records[:] = [*(each for each in records if each.id != record.id), record]


@contextlib.contextmanager
def editing(path: str) -> Iterator[list[Record]]:
    """Yield the file's records, in the order of their last use, and save them afterwards."""
    with notes.locked(Path(f"{path}.lock")):
        records = _read(path)
        yield records
        notes.write(Path(path), json.dumps([asdict(each) for each in records]))


def _read(path: str) -> list[Record]:
    try:
        with open(path) as file:
            return [Record(**row | {"call": Call(**row["call"])}) for row in json.load(file)]
    except FileNotFoundError:
        return []
