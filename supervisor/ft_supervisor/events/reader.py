"""Reads the event logs of a run, live or ended, from any release."""

import json
import math
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from ft_supervisor.events.log import Event

PATTERN = "events*.jsonl"
_COMMON = {"kind": str, "node": str, "attempt": int}


def read_events(folder: Path | str) -> list[Event]:
    """Return all nodes' events by time. Each has `time`, `kind`, `node` and `attempt`: other lines are skipped.

    `file` is added, since launchers on one host have the same `node` until they have met.
    """
    events = [event for path in sorted(Path(folder).glob(PATTERN)) if path.is_file() for event in _read(path)]
    events.sort(key=itemgetter("time"))  # each file is one sorted run, so this is a merge
    return events


def _read(path: Path) -> Iterator[Event]:
    name = path.name
    with open(path, encoding="utf-8", errors="replace") as file:
        for line in file:
            try:
                event = json.loads(line)
                if math.isfinite(event["time"]) and all(type(event[key]) is kind for key, kind in _COMMON.items()):
                    event["file"] = name
                    yield event
            except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
                continue
