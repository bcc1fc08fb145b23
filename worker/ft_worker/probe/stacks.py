"""What the probe's thread reads when the launcher asks: the stacks of the rank's threads, and its collectives."""

import os
import sys
import threading
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ft_worker.protocol.messages import PendingCollective, ThreadStack

_MAX_THREADS, _INNER_FRAMES, _OUTER_FRAMES = 24, 24, 16
_MAX_CHARACTERS = 20_000  # each may take six bytes of a message
_MAX_PENDING, _MAX_SHAPES = 8, 4


class StackReader:
    """It also counts the forward passes that it finds. A global hook would put every module on its slow path."""

    def __init__(self) -> None:
        self.forwards = 0
        self._main = threading.get_ident()

    def read(self) -> list[ThreadStack]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        names = {each.ident: each.name for each in threading.enumerate()}
        threads, room = list[ThreadStack](), _MAX_CHARACTERS
        for ident in sorted(frames, key=lambda each: each != self._main)[:_MAX_THREADS]:
            stack = self._walk(frames[ident])
            del stack[_OUTER_FRAMES:-_INNER_FRAMES]
            lines = [(each.f_code.co_filename[-300:], each.f_lineno or 0, each.f_code.co_name[:80]) for each in stack]
            if (room := room - sum(len(file) + len(name) for file, _, name in lines)) < 0:
                break
            threads.append({"name": names.get(ident, "native")[:80], "frames": lines})
        return threads

    def _walk(self, frame: FrameType | None) -> list[FrameType]:
        """Return the stack, outermost first, and count the forward passes in it that are new."""
        stack = []
        while frame is not None:
            # The flag marks a call as seen. To keep the frame instead would keep its tensors.
            if frame.f_trace_lines and frame.f_code.co_filename.endswith("/torch/nn/modules/module.py"):
                frame.f_trace_lines = False
                self.forwards += 1
            stack.append(frame)
            frame = frame.f_back
        return stack[::-1]


class Collectives(NamedTuple):
    group_size: int
    finished: int
    pending: list[PendingCollective]
    error: str = ""  # why `finished` and `pending` are unknown


class FlightRecorder:
    """Reads from torch's flight recorder how many collectives the rank has finished, and which it waits for."""

    torch_private: ModuleType | None = None  # set once the script has imported torch: a side thread must not import

    def __init__(self) -> None:
        self._status: dict[str, Any] = {}  # torch's counts, by backend and group
        self._pending: list[PendingCollective] | None = None

    @property
    def uses_nccl(self) -> bool:
        return "nccl" in self._status

    def read(self, is_thorough: bool) -> Collectives:
        """The entries take long to read, so unless `is_thorough` that waits until the counts have stood still."""
        size = self._group_size()
        try:
            status = self._dump("pg_status") if size else {}
            is_still = status == self._status
            self._status, self._pending = status, self._pending if is_still else None
            if self._pending is not None:
                pending = self._pending
            elif (pending := self._from_counts()) and (is_thorough or is_still):
                pending = self._from_entries()
                # An entry is retired just after it is counted. NCCL's are few, and may end with no change of count.
                self._pending = pending if is_still and not self.uses_nccl else None
            done = sum(int(each["last_completed_collective"]) for groups in status.values() for each in groups.values())
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            size = self._group_size()  # it is no error if the script has just destroyed its group
            return Collectives(size, 0, [], repr(error)[:200] if size else "")
        return Collectives(size, done, pending[:_MAX_PENDING])

    def _group_size(self) -> int:
        return self.torch_private.group_size() if self.torch_private else 0

    def _dump(self, part: str) -> dict[str, Any]:
        records = self.torch_private.flight_records(with_entries=part == "entries") if self.torch_private else {}
        if not any("pg_status" in each for each in records.values()):
            raise LookupError("this version of torch reports no counts of collectives")
        return {backend: record[part] for backend, record in records.items() if record.get(part)}

    def _from_entries(self) -> list[PendingCollective]:
        """`retired` is the one sign that is always right: counts and states lag on an idle rank."""
        return [
            {
                "name": entry["profiling_name"][:80],
                "group": entry["process_group"][0][:80],
                "number": entry["collective_seq_id"],
                "shapes": entry["input_sizes"][:_MAX_SHAPES],
            }
            for entries in self._dump("entries").values()
            for entry in entries
            if not entry["retired"]
        ]

    def _from_counts(self) -> list[PendingCollective]:
        """With TORCH_NCCL_BLOCKING_WAIT nothing is ever counted as finished, and every rank would seem to wait."""
        blocking = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") or os.environ.get("NCCL_BLOCKING_WAIT", "")
        return [
            {"name": f"{backend}:", "group": group, "number": done + 1, "shapes": []}
            for backend, groups in self._status.items()
            if backend != "nccl" or blocking.lower() not in ("1", "y", "yes", "t", "true")
            for group, counts in groups.items()
            if (done := max(int(counts["last_completed_collective"]), 0)) < int(counts["last_enqueued_collective"])
        ]
