"""TensorBoard's event files: finds the one that this process writes, and cuts undone events from the others."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

IsUndone = Callable[[Any], bool]  # of an event, which has a `step` and a `wall_time`

PATTERN = "events.out.tfevents.*"
_HEADER, _FOOTER = struct.Struct("<QI"), 4  # around an event: its length and a checksum, and another checksum


def own_file(folder: Path) -> Path | None:
    own = folder.glob(f"{PATTERN}.{os.getpid()}.*")
    return max(own, key=lambda each: (each.stat().st_mtime_ns, each.name), default=None)


def cut_after(folder: Path, time: float) -> None:
    """Cut the events that earlier processes have written since then."""
    for path in set(folder.glob(PATTERN)) - {own_file(folder)}:
        cut(path, lambda event: event.wall_time > time)


def cut(path: Path, is_undone: IsUndone) -> None:
    """Take the undone events off a file's end, and one that was left unfinished."""
    from tensorboard.compat.proto.event_pb2 import Event

    with open(path, "r+b") as file:
        size, starts = os.fstat(file.fileno()).st_size, [0]
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length = _HEADER.unpack(header)[0]
            if not length or (end := file.tell() + length + _FOOTER) > size:  # a crashed node may leave zeros
                break
            starts.append(file.seek(end))
        while len(starts) > 2:  # the first event gives the file's version
            start = file.seek(starts[-2] + _HEADER.size)
            if not is_undone(Event.FromString(file.read(starts[-1] - _FOOTER - start))):
                break
            starts.pop()
        if starts[-1] < size:
            file.truncate(starts[-1])
