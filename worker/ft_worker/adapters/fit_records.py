"""What is known of each fit in a place, beside its checkpoints."""

import contextlib
import json
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ft_worker.adapters import record_files
from ft_worker.adapters.fit_start import Start
from ft_worker.adapters.places import Place
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.errors import CheckpointError
from ft_worker.identity.identity import Identity
from ft_worker.protocol import client
from ft_worker.state import tree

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
            found.append(msgspec.json.decode(record_files.read(path), type=Record))
    return sorted(found, key=lambda each: each.number)


def write(place: Place, record: Record) -> None:
    text = msgspec.json.encode(msgspec.structs.replace(record, about={})).decode()
    record_files.write(place.folder / _RECORDS / f"{place.kind}-{record.number}.json", text)


@contextlib.contextmanager
def editing(place: Place) -> Iterator[list[Record]]:
    """Yield the records in the order of their numbers, with one for each checkpoint folder that has none."""
    with record_files.locked(place.folder / _RECORDS / "lock"):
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
            own = CheckpointReader(entry.path, 1).read_rank_file(0)
            progress = tree.join(json.loads(own["progress"]), lambda _: None)
            record.is_finished = progress.get("is_final", False)
            record.identity = Identity.from_text(progress["identity"]) if progress.get("identity") else None
            record.about = tree.join(dict(json.loads(own["state"])["dict"]).get("about"), lambda _: None) or {}
            return


# Which earlier fit a fit is.
#
# A restarted script may skip the fits that it has finished, so the order of its calls decides only between
# equals. A fit
# that is none of the earlier ones is new, unless the job had stopped in another: then it gets that one's folder, where
# the session refuses it if there is state to lose.


@dataclass(frozen=True)
class Choice:
    record: Record | None = None  # None for a new fit
    passed_over: Record | None = None  # the user is to hear of it
    cause: str = ""


def choose(records: list[Record], identity: Identity, start: Start, place: Place) -> Choice:
    free = [each for each in records if each.attempt != place.attempt]
    ours = [each for each in free if place.goes_on or each.launch == place.launch]
    others = [each for each in free if not (place.goes_on or each.launch == place.launch)]

    def best(found: list[Record]) -> Record:
        return max(found, key=lambda each: (*_likeness(each, identity, start), -each.number))

    same = [each for each in ours if not _differences(each, identity)]
    same += [each for each in others if not _objections(each, identity, start)]
    last = max((each for each in records if each.program == place.program), key=lambda each: each.turn, default=None)
    pending = last if last in ours and last and not last.is_finished else None
    finished = [each for each in ours if each.is_finished]
    if same:
        record = best(same)
        if pending or not record.is_finished or not _is_next_after(record, identity, place):
            return Choice(record)
        alike = [each for each in same if not _objections(each, identity, start) and _has_labels(each, start, place)]
        cause = next(iter(_objections(record, identity, start)), "its folders or names differ")
        return Choice(best(alike)) if alike else Choice(None, record, cause)
    if pending and finished and pending.launch == place.launch:
        # With the finished fits the script has skipped their random draws, so it cannot make this one again.
        return Choice(None, pending, _differences(pending, identity)[0])
    if pending:
        return Choice(pending)
    may_go_past = place.run_folder is not None or client.is_supervised()
    behind = [
        each
        for each in finished
        if not (may_go_past and _is_next_after(each, identity, place)) or _has_only_other_shapes(each, identity, start)
    ]
    if behind:
        return Choice(best(behind))
    if left := [each for each in others if not each.is_finished]:
        return Choice(None, left[-1], _objections(left[-1], identity, start)[0])
    return Choice()


def _is_next_after(record: Record, identity: Identity, place: Place) -> bool:
    """Whether the program that made the record may now be at a later fit."""
    is_unchanged = record.identity is not None and not identity.changes(record.identity)
    if record.launch == place.launch:
        return is_unchanged or client.is_supervised()  # a rank that is a shell script may run several commands
    return is_unchanged and place.is_job_unfinished


def _has_labels(record: Record, start: Start, place: Place) -> bool:
    """In a folder that the script has named they do not count, since they include the limits."""
    return record.start is None or place.run_folder is None or record.start.labels == start.labels


def _has_only_other_shapes(record: Record, identity: Identity, start: Start) -> bool:
    """A next fold or trial would have a name, a setting or data of its own. This is a changed configuration."""
    if record.identity is None or record.start is None or record.identity.difference_in_data(identity):
        return False
    is_named_alike = record.start.names == start.names and record.start.settings == start.settings
    return is_named_alike and record.identity.shapes != identity.shapes


def _differences(record: Record, identity: Identity) -> list[str]:
    return identity.differences(record.identity) if record.identity else []


def _objections(record: Record, identity: Identity, start: Start) -> list[str]:
    """Say why this is not the very same fit of the very same program."""
    if record.identity is None:
        is_same = record.about.get("command") == shlex.join(sys.argv)
        return [] if is_same else ["the script's arguments have changed"]
    found = _differences(record, identity) + [f"{each} changed" for each in identity.changes(record.identity)]
    if record.start is not None:
        found += ["its settings differ"] * (record.start.settings != start.settings)
        found += ["it sets out from other weights or random numbers"] * (record.start.weights != start.weights)
    return found


def _likeness(record: Record, identity: Identity, start: Start) -> tuple[int, ...]:
    if record.identity is None or record.start is None:
        return not _objections(record, identity, start), 0, 0, 0
    return (
        record.identity.command == identity.command,
        len(set(record.start.names) & set(start.names)),
        record.start.settings == start.settings,
        record.start.weights == start.weights,
    )
