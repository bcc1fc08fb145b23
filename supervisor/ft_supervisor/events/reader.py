"""Reads the event logs of a run, live or ended, from any release."""

import heapq
import json
import math
import os
from collections import deque
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from ft_supervisor.events.log import Event

_PATTERN = "events*.jsonl"
_COMMON = {"kind": str, "node": str, "attempt": int}
_BYTES_AT_ONCE = 8 << 10
_LONGEST_LINE = 64 << 20  # a crash can leave any length of zeros


def log_files(folder: Path | str) -> list[Path]:
    """Return the folder's own logs or, if it has none, those of the folders in it: one for each node."""
    found = sorted(Path(folder).glob(_PATTERN)) or sorted(Path(folder).glob(f"*/{_PATTERN}"))
    files = [each for each in found if each.is_file()]  # a link to a device would be read for ever
    return [each for each in files if os.access(each, os.R_OK)] or files  # users may share a folder


def stream_events(folder: Path | str) -> Iterator[Event]:
    """Yield all nodes' events by time. Each has `time`, `kind`, `node` and `attempt`: other lines are skipped.

    `file` is added, since launchers on one host have the same `node` until they have met.
    """
    paths = log_files(folder)
    if len({path.parent for path in paths}) > 1:
        paths = _of_one_run(paths)
    return heapq.merge(*(_read(path, str(path.relative_to(folder))) for path in paths), key=itemgetter("time"))


def read_events(folder: Path | str) -> list[Event]:
    """For a log that is known to be short."""
    return list(stream_events(folder))


def _of_one_run(paths: list[Path]) -> list[Path]:
    """Keep the folders that have a part in the newest run, since the others may hold any job, as under ft_logs/."""
    lasts = {path: (last["time"], last.get("run")) for path in paths if (last := _last_event(path))}
    _, run = max(lasts.values(), key=itemgetter(0), default=(0, None))
    kept = {
        path.parent
        for path, (_, last_run) in lasts.items()
        if last_run == run or any(each.get("run") == run for each in _read(path))
    }
    return [path for path in paths if path.parent in kept]


def _last_event(path: Path) -> Event | None:
    for start in (max(path.stat().st_size - _BYTES_AT_ONCE, 0), 0):
        if last := deque(_read(path, start=start), maxlen=1):
            return last[0]
    return None


def _read(path: Path, name: str = "", start: int = 0) -> Iterator[Event]:
    for line in _lines(path, start):
        try:
            event = json.loads(line.decode(errors="replace"))
            if math.isfinite(event["time"]) and all(type(event[key]) is kind for key, kind in _COMMON.items()):
                event["file"] = name
                yield event
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            continue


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
