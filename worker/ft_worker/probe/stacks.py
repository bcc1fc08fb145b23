"""What the probe's thread reads when the launcher asks: the stacks of the rank's threads, and its collectives."""

import gc
import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from datetime import timedelta
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from ft_worker.protocol.messages import PendingCollective, ThreadStack
from ft_worker.protocol.torch_calls import waiting_call

_MAX_THREADS, _INNER_FRAMES, _OUTER_FRAMES = 24, 24, 16
_MAX_CHARACTERS = 20_000  # each may take six bytes of a message
_MAX_PENDING, _MAX_SHAPES, _MAX_GROUPS = 8, 4, 64
_PEER = re.compile(r"(?:->|<-)(\d+)$")  # as in "nccl:recv 0<-1", by the ranks' numbers in the group

_Json = dict[str, Any]


def current_stacks() -> dict[int, list[FrameType]]:
    """Return the frames of each other thread, the innermost first.

    Python 3.11 makes the object for a frame on first use, and may collect garbage in the midst of that. The other
    thread can then run on and leave the frame, whose memory is read all the same. Or the process deadlocks.
    """
    is_paused = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if is_paused:
        gc.disable()
    try:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # its own would make a cycle
        return {ident: stack_from(frame) for ident, frame in frames.items()}
    finally:
        if is_paused:
            gc.enable()


def stack_from(frame: FrameType | None) -> list[FrameType]:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


class StackReader:
    """It also counts the forward passes that it finds. A global hook would put every module on its slow path."""

    def __init__(self) -> None:
        self.forwards = 0
        self.calls = 0  # in which the main thread may wait for other ranks
        self.joining = 0  # the size of the default group, if the last stack was in `init_process_group`
        self.joining_timeout = 0.0  # the one that it was given
        self._main = threading.get_ident()
        self._has_run = [True, False]

    def read(self) -> list[ThreadStack]:
        frames = current_stacks()
        names = {each.ident: each.name for each in threading.enumerate()}
        threads, room = list[ThreadStack](), _MAX_CHARACTERS
        for ident in sorted(frames, key=lambda each: each != self._main)[:_MAX_THREADS]:
            stack = self._walk(frames[ident])
            if ident == self._main:
                self._find_calls(stack)
            del stack[_OUTER_FRAMES:-_INNER_FRAMES]
            lines = [(each.f_code.co_filename[-300:], each.f_lineno or 0, each.f_code.co_name[:80]) for each in stack]
            if (room := room - sum(len(file) + len(name) for file, _, name in lines)) < 0:
                break
            threads.append({"name": names.get(ident, "native")[:80], "frames": lines})
        return threads

    def is_blocked(self) -> bool:
        """Say whether the main thread has run no Python since the last call. A loop is always found on one line too.

        The main thread makes a pending call before its next instruction. This one is in C, so no tracer sees it.
        """
        if not self._has_run[0]:
            return True
        if ctypes := sys.modules.get("ctypes"):  # torch imports it
            self._has_run.reverse()
            if ctypes.pythonapi["Py_AddPendingCall"](ctypes.pythonapi.PyList_Reverse, ctypes.py_object(self._has_run)):
                self._has_run.reverse()  # the queue is full
        return False

    def _walk(self, stack: list[FrameType]) -> list[FrameType]:
        """Return the stack, outermost first, and count the forward passes in it that are new."""
        for frame in stack:
            if frame.f_code.co_filename.endswith("/torch/nn/modules/module.py"):
                self.forwards += _is_new(frame)
        return stack[::-1]

    def _find_calls(self, stack: list[FrameType]) -> None:
        self.joining, self.joining_timeout = 0, 0.0
        for frame in stack:
            if name := waiting_call(frame.f_code.co_filename, frame.f_code.co_name):
                self.calls += _is_new(frame)
            if name == "init_process_group":
                sizes = str(frame.f_locals.get("world_size")), os.environ.get("WORLD_SIZE", "")
                self.joining = next((int(each) for each in sizes if each.isdecimal()), 0)
                if isinstance(timeout := frame.f_locals.get("timeout"), timedelta):
                    self.joining_timeout = timeout.total_seconds()


def _is_new(frame: FrameType) -> bool:
    """The flag marks a call as seen. To keep the frame instead would keep its tensors."""
    is_new, frame.f_trace_lines = frame.f_trace_lines, False
    return is_new


class Collectives(NamedTuple):
    group_size: int
    finished: int
    pending: list[PendingCollective]
    groups: dict[str, int]
    error: str = ""  # why the others may be incomplete


class FlightRecorder:
    """Reads from torch's flight recorder how many collectives the rank has finished, and which it waits for."""

    torch_private: ModuleType | None = None  # set once the script has imported torch: a side thread must not import

    def __init__(self) -> None:
        self.uses_nccl = False
        self._status: _Json = {}  # torch's counts, by backend and group
        self._pending: list[PendingCollective] | None = None

    def read(self, is_thorough: bool) -> Collectives:
        """The entries take long to read, so unless `is_thorough` that waits until the counts have stood still."""
        size, groups = self._group_size(), dict[str, int]()
        try:
            records = self._dump(with_entries=False) if size else {}
            self.uses_nccl = any("nccl" in backend and each.get("begun") for backend, each in records.items())
            status = {backend: each["pg_status"] for backend, each in records.items() if each.get("pg_status")}
            is_still = status == self._status
            self._status, self._pending = status, self._pending if is_still else None
            pending = self._from_counts() if self._pending is None else self._pending
            if size and (is_thorough or (is_still and pending and self._pending is None)):
                pending, groups = _from_entries(self._dump(with_entries=True))
                # An entry is retired just after it is counted. NCCL's may end with no change of count.
                self._pending = pending if is_still and not self.uses_nccl else None
            done = sum(int(each["last_completed_collective"]) for counts in status.values() for each in counts.values())
        except (RuntimeError, ValueError, LookupError, TypeError, AttributeError) as error:
            size = self._group_size()  # it is no error if the script has just destroyed its group
            return Collectives(size, 0, [], {}, repr(error)[:200] if size else "")
        groups = groups if len(groups) <= _MAX_GROUPS else {}
        return Collectives(size, done, pending[:_MAX_PENDING], groups, _why_empty(records))

    def _group_size(self) -> int:
        return self.torch_private.group_size() if self.torch_private else 0

    def _dump(self, with_entries: bool) -> dict[str, _Json]:
        records: dict[str, _Json] = self.torch_private.flight_records(with_entries) if self.torch_private else {}
        if not any("pg_status" in each for each in records.values()):
            raise LookupError("this version of torch reports no counts of collectives")
        return records

    def _from_counts(self) -> list[PendingCollective]:
        return [
            _pending(f"{backend}:", group, max(done, 0) + 1)
            for backend, groups in self._status.items()
            for group, counts in groups.items()
            if (done := int(counts["last_completed_collective"])) < int(counts["last_enqueued_collective"])
        ]


def _why_empty(records: Mapping[str, _Json]) -> str:
    """Name a backend that has run collectives of which its recorder knows nothing."""
    for backend, record in records.items():
        # gloo counts sends, which it never records. NCCL may count its first collective before it has connected.
        has_records = record.get("pg_config" if backend == "gloo" else "pg_status")
        if not has_records and max(record.get("begun", {}).values(), default=0) > 1:
            return f"it has no record of {backend[:40]}'s collectives"
    return ""


def _from_entries(records: Mapping[str, _Json]) -> tuple[list[PendingCollective], dict[str, int]]:
    """Return what is pending, the oldest first, and the number of the last finished collective in each group."""
    groups = {f"{backend}:{name[:80]}": 0 for backend, record in records.items() for name in record.get("begun", ())}
    found = []
    for backend, record in records.items():
        for entry in record.get("entries", ()):
            if _has_ended(entry) and not entry["is_p2p"] and (key := f"{backend}:{_group_of(entry)}") in groups:
                groups[key] = max(groups[key], entry["collective_seq_id"])
        found += [(entry, record["pg_config"]) for entry in _unfinished(record.get("entries", ()))]
    found.sort(key=lambda each: each[0]["time_created_ns"])
    return [_from_entry(*each) for each in found[:_MAX_PENDING]], groups


def _unfinished(entries: Iterable[_Json]) -> Iterable[_Json]:
    """The parts of a batch are never retired. An entry for the whole batch follows them, and stands for them all."""
    by_group: dict[str, list[_Json]] = {}
    for entry in entries:
        earlier = by_group.setdefault(_group_of(entry), [])
        if not _has_ended(entry):
            earlier.append(entry)
        elif entry["profiling_name"].endswith(":coalesced"):
            earlier.clear()
    return (entry for each in by_group.values() for entry in each)


def _has_ended(entry: _Json) -> bool:
    """`retired` is always right on gloo, where counts and states lag on an idle rank."""
    return bool(entry["retired"] or entry["state"] == "completed")


def _group_of(entry: _Json) -> str:
    return str(entry["process_group"][0][:80])


def _from_entry(entry: _Json, configs: Mapping[str, _Json]) -> PendingCollective:
    name, group = entry["profiling_name"][:80], _group_of(entry)
    found = _pending(name, group, entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"])
    found["shapes"], found["timeout"] = entry["input_sizes"][:_MAX_SHAPES], entry["timeout_ms"] / 1000
    if (peer := _PEER.search(name)) and (members := json.loads(configs.get(group, {}).get("ranks", "[]"))):
        found["peer"] = members[int(peer[1])]
    return found


def _pending(name: str, group: str, number: int) -> PendingCollective:
    return {"name": name, "group": group, "number": number, "shapes": [], "peer": None, "timeout": None}
