"""What is known of each fit in a place, beside its checkpoints."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from ft_worker.adapters import notes
from ft_worker.adapters.places import Place
from ft_worker.adapters.start import Start
from ft_worker.checkpoint import folder, tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.reader import OnDisk
from ft_worker.identity.identity import Identity

_RECORDS = ".ft-records"


class Record(msgspec.Struct):
    number: int
    identity: Identity | None = None  # older releases kept none
    start: Start | None = None
    program: str = ""
    launch: str = ""  # the last that has had the state
    attempt: str = ""  # the last that has asked for it
    turn: int = 0  # the highest is the fit that the job had come to
    is_finished: bool = False
    loggers: list[Any] = []
    about: dict[str, Any] = {}  # from an older release's state. It has the command line, so it is never written


def folder_of(place: Place, number: int) -> Path:
    return place.folder / f"{place.kind}-{number}"


def read(place: Place) -> list[Record]:
    found = []
    for path in (place.folder / _RECORDS).glob(f"{place.kind}-*.json"):
        with contextlib.suppress(msgspec.DecodeError, PermissionError):  # its checkpoints then speak for it
            found.append(msgspec.json.decode(notes.read(path), type=Record))
    return sorted(found, key=lambda each: each.number)


def write(place: Place, record: Record) -> None:
    text = msgspec.json.encode(msgspec.structs.replace(record, about={})).decode()
    notes.write(place.folder / _RECORDS / f"{place.kind}-{record.number}.json", text)


@contextlib.contextmanager
def editing(place: Place) -> Iterator[list[Record]]:
    """Yield the records in the order of their numbers, with one for each checkpoint folder that has none."""
    with notes.locked(place.folder / _RECORDS / "lock"):
        known = {each.number: each for each in read(place)}
        for path in place.folder.iterdir():
            if match := re.fullmatch(rf"{place.kind}-(\d+)", path.name):
                record = known.setdefault(number := int(match[1]), Record(number, program=place.program, turn=number))
                if record.identity is None:
                    _fill_from_checkpoint(record, path)
        yield [known[each] for each in sorted(known)]


def has_checkpoint(place: Place, record: Record) -> bool:
    return (path := folder_of(place, record.number)).is_dir() and bool(folder.entries(path))


def _fill_from_checkpoint(record: Record, path: Path) -> None:
    for entry in folder.entries(path) if path.is_dir() else ():
        # A damaged one is the session's to report.
        with contextlib.suppress(OSError, CheckpointError, RuntimeError, ValueError, KeyError, EOFError):
            own = OnDisk(entry.path, 1).read_own(0)
            progress = tree.join(json.loads(own["progress"]), lambda _: None)
            record.is_finished = progress.get("is_final", False)
            record.identity = Identity.from_text(progress["identity"]) if progress.get("identity") else None
            record.about = tree.join(dict(json.loads(own["state"])["dict"]).get("about"), lambda _: None) or {}
            return
