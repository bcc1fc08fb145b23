"""Reads the stacks of a rank's threads from a side thread, and counts the forward passes that it finds in them.

A global forward hook would put every module on its slow path. Looking costs nothing while nobody asks.
"""

import os
import sys
import threading
from types import FrameType
from typing import Any

from ft_worker.protocol.ipc import Message

_MOST_THREADS, _INNER, _OUTER = 24, 24, 16
_ROOM = 20_000  # characters, each of which may take six bytes of a message


class Stacks:
    def __init__(self) -> None:
        self._main = threading.get_ident()
        self._forwards = 0

    def look(self) -> Message:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        names = {each.ident: each.name for each in threading.enumerate()}
        threads, room = [], _ROOM
        for ident in sorted(frames, key=lambda each: each != self._main)[:_MOST_THREADS]:
            stack = _outermost_first(frames[ident])
            self._note_forwards(stack)
            kept = stack if len(stack) <= _INNER + _OUTER else stack[:_OUTER] + stack[-_INNER:]
            lines = [(each.f_code.co_filename[-300:], each.f_lineno or 0, each.f_code.co_name[:80]) for each in kept]
            if (room := room - sum(len(file) + len(name) for file, _, name in lines)) < 0:
                break
            threads.append({"name": names.get(ident, "native")[:80], "frames": lines})
        return {"threads": threads, "forwards": self._forwards}

    def _note_forwards(self, stack: list[FrameType]) -> None:
        for frame in stack:
            # The flag marks a call as seen. To keep the frame instead would keep its tensors.
            if frame.f_trace_lines and frame.f_code.co_filename.endswith("/torch/nn/modules/module.py"):
                frame.f_trace_lines = False
                self._forwards += 1


def _outermost_first(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack[::-1]


# Reads from torch's flight recorder how many collectives a rank has finished, and which it waits for.


_MOST_PENDING, _MOST_SHAPES = 8, 4


class Recorder:
    source: Any = None  # `torch_private`, once the script has imported torch. A side thread must import nothing

    def __init__(self) -> None:
        self._status: dict[str, Any] = {}
        self._pending: list[Message] | None = None

    def look(self, is_thorough: bool) -> Message:
        """The entries take long to read, so unless `is_thorough` that waits until the counts have stood still."""
        try:
            size = self.source.group_size() if self.source else 0
            status = self._read("pg_status") if size else {}
            is_still = status == self._status
            self._status, self._pending = status, self._pending if is_still else None
            if self._pending is not None:
                pending = self._pending
            elif (pending := self._from_counts()) and (is_thorough or is_still):
                pending = self._from_entries()
                # An entry is retired just after it is counted. NCCL's are few, and may end with no change of count.
                self._pending = pending if is_still and "nccl" not in status else None
            done = sum(int(each["last_completed_collective"]) for groups in status.values() for each in groups.values())
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError):  # the group has just gone, say
            size, done, pending = 0, 0, []
        return {
            "has_torch": self.source is not None,
            "group_size": size,
            "uses_nccl": "nccl" in self._status,
            "collectives": done,
            "pending": pending[:_MOST_PENDING],
        }

    def _read(self, part: str) -> dict[str, Any]:
        records = self.source.flight_records(with_entries=part == "entries")
        return {backend: record[part] for backend, record in records.items() if record.get(part)}

    def _from_entries(self) -> list[Message]:
        """`retired` is the one sign that is always right: counts and states lag on an idle rank."""
        return [
            {
                "name": entry["profiling_name"][:80],
                "group": entry["process_group"][0][:80],
                "number": entry["collective_seq_id"],
                "shapes": entry["input_sizes"][:_MOST_SHAPES],
            }
            for entries in self._read("entries").values()
            for entry in entries
            if not entry["retired"]
        ]

    def _from_counts(self) -> list[Message]:
        """With TORCH_NCCL_BLOCKING_WAIT nothing is ever counted as finished, and every rank would seem to wait."""
        return [
            {"name": f"{backend}:", "group": group, "number": done + 1, "shapes": []}
            for backend, groups in self._status.items()
            if backend != "nccl" or not _do_waits_block()
            for group, counts in groups.items()
            if (done := max(int(counts["last_completed_collective"]), 0)) < int(counts["last_enqueued_collective"])
        ]


def _do_waits_block() -> bool:
    value = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
    return value.lower() in ("1", "y", "yes", "t", "true")
