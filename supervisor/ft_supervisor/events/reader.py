"""Reads the event logs of a run, live or ended, from any release."""

import json
import math
import os
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from ft_supervisor.events.log import Event

_PATTERN = "events*.jsonl"
_COMMON = {"kind": str, "node": str, "attempt": int}


def log_files(folder: Path | str) -> list[Path]:
    """Return the folder's own logs or, if it has none, those of the folders in it: one for each node."""
    found = sorted(Path(folder).glob(_PATTERN)) or sorted(Path(folder).glob(f"*/{_PATTERN}"))
    return [each for each in found if each.is_file()]  # a link to a device would be read for ever


def read_events(folder: Path | str) -> list[Event]:
    """Return all nodes' events by time. Each has `time`, `kind`, `node` and `attempt`: other lines are skipped.

    `file` is added, since launchers on one host have the same `node` until they have met.
    """
    paths = log_files(folder)
    events = [event for path in paths for event in _read(path, str(path.relative_to(folder)))]
    events.sort(key=itemgetter("time"))  # each file is one sorted run, so this is a merge
    return events if len({path.parent for path in paths}) < 2 else _of_one_run(events)


def _of_one_run(events: list[Event]) -> list[Event]:
    """Keep the folders that have a part in the newest run, since the others may hold any job, as under ft_logs/."""
    homes = {name: os.path.dirname(name) for name in {each["file"] for each in events}}
    run = events[-1].get("run") if events else None
    kept = {homes[each["file"]] for each in events if each.get("run") == run}
    return [each for each in events if homes[each["file"]] in kept]


def _read(path: Path, name: str) -> Iterator[Event]:
    with open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                event = json.loads(line)
                if math.isfinite(event["time"]) and all(type(event[key]) is kind for key, kind in _COMMON.items()):
                    event["file"] = name
                    yield event
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                continue
