"""Reads the event logs of a run, live or ended. `upgrade` makes an event of a line from any release."""

import contextlib
import functools
import heapq
import json
import math
import os
from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from types import NoneType
from typing import get_args, get_origin

import msgspec
from msgspec import UNSET, Struct

from ft_supervisor.events.schema import KINDS, Event, Record

_PATTERN = "events*.jsonl"
_HEADER = {"kind": str, "node": str, "attempt": int}
_BYTES_AT_ONCE = 8 << 10
_LONGEST_LINE = 64 << 20  # a crash can leave any length of zeros
_BAD_VALUE = (msgspec.ValidationError, ValueError, OverflowError)
# With an empty value in place of one of these fields, a report would add up wrongly or name the wrong rank.
_ESSENTIAL = {"step", "count", "ago", "paused", "pids", "members", "rank", "busy", "others_busy"}
_fields_of = functools.cache(msgspec.structs.fields)


def log_files(folder: Path | str) -> list[Path]:
    """Return the folder's own logs or, if it has none, those of the folders in it: one for each node."""
    found = sorted(Path(folder).glob(_PATTERN)) or sorted(Path(folder).glob(f"*/{_PATTERN}"))
    files = [each for each in found if each.is_file()]  # a link to a device would be read for ever
    return [each for each in files if os.access(each, os.R_OK)] or files  # users may share a folder


def stream_records(folder: Path | str) -> Iterator[Record]:
    """Yield all nodes' lines by time. Each has `time`, `kind`, `node`, `attempt` and `file`: others are skipped."""
    paths = log_files(folder)
    if len({path.parent for path in paths}) > 1:
        paths = _of_newest_run(paths)
    return heapq.merge(*(_read(path, str(path.relative_to(folder))) for path in paths), key=itemgetter("time"))


def read_records(folder: Path | str) -> list[Record]:
    """Return all lines of a log that is known to be short."""
    return list(stream_records(folder))


def stream_events(folder: Path | str) -> Iterator[Event]:
    return map(upgrade, stream_records(folder))


def upgrade(record: Record) -> Event:
    """Return the event in a line of the log, which may be damaged, or from an earlier or a later release.

    Unknown fields are dropped. A missing or bad field gets an empty value: None where that is allowed, and otherwise
    0, False, "" or []. An event of an unknown kind, or without an essential field, becomes a plain `Event`.
    """
    kind = KINDS.get(str(record["kind"]), Event)
    with contextlib.suppress(*_BAD_VALUE):
        return msgspec.convert(record, kind)
    # Earlier releases lack these fields, for which an empty value would be wrong.
    known = {
        "job": record.get("run"),
        "culprit_node": record["node"],
        "diagnosis": record.get("cause"),
        "is_certain": True,
    }
    record = known | {key: value for key, value in record.items() if value is not None}
    event = _salvage(record, kind) or _salvage(record, Event)
    assert isinstance(event, Event)
    return event


def _salvage(value: object, annotation: object) -> object:
    """Return as much of the value as fits the type, or UNSET, which is false, if nothing does."""
    with contextlib.suppress(*_BAD_VALUE):
        return msgspec.convert(value, annotation)
    if get_origin(annotation) is list and isinstance(value, list):
        return [item for each in value if (item := _salvage(each, get_args(annotation)[0])) is not UNSET]
    struct = get_args(annotation)[0] if NoneType in get_args(annotation) else annotation
    if not (isinstance(value, dict) and isinstance(struct, type) and issubclass(struct, Struct)):
        return UNSET
    fields = {}
    for field in _fields_of(struct):
        if (item := _salvage(value.get(field.name), field.type)) is not UNSET:
            fields[field.name] = item
        elif NoneType in get_args(field.type):
            fields[field.name] = None
        elif field.name in _ESSENTIAL:
            return UNSET
        elif field.required:
            fields[field.name] = field.type()
    return struct(**fields)


def _of_newest_run(paths: list[Path]) -> list[Path]:
    """Keep the folders that have a part in the newest run, since the others may hold any job, as under ft_logs/."""
    lasts = {path: (last["time"], last.get("run")) for path in paths if (last := _last_record(path))}
    _, run = max(lasts.values(), key=itemgetter(0), default=(0, None))
    kept = {
        path.parent
        for path, (_, last_run) in lasts.items()
        if last_run == run or any(each.get("run") == run for each in _read(path))
    }
    return [path for path in paths if path.parent in kept]


def _last_record(path: Path) -> Record | None:
    for start in (max(path.stat().st_size - _BYTES_AT_ONCE, 0), 0):
        if last := deque(_read(path, start=start), maxlen=1):
            return last[0]
    return None


def _read(path: Path, name: str = "", start: int = 0) -> Iterator[Record]:
    for line in _lines(path, start):
        with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
            record = json.loads(line.decode(errors="replace"))
            if math.isfinite(record["time"]) and all(type(record[key]) is kind for key, kind in _HEADER.items()):
                yield record | {"file": name}


def _lines(path: Path, position: int) -> Iterator[bytes]:
    """The file is closed between reads, since a job may have more nodes than a process can have files open."""
    while True:
        try:
            with open(path, "rb") as file:
                file.seek(position)
                data = file.read(_BYTES_AT_ONCE) + file.readline(_LONGEST_LINE)
        except FileNotFoundError:
            return
        if not data:
            return
        position += len(data)
        yield from data.splitlines()
