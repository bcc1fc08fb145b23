"""Reads the stacks of a rank's threads from a side thread, and counts the forward passes that it finds in them.

A global forward hook would put every module on its slow path. Looking costs nothing while nobody asks.
"""

import sys
import threading
from types import FrameType

from ft_worker.protocol.messages import Message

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
