"""Measures how long a rank waits for the others. Steps take equally long on all ranks, and only this tells them apart.

It sees DDP's wait for its gradients and its buffers, and the main thread's wait for any other collective that blocks
the CPU. On a GPU it is the stream that waits, so there DDP's waits are timed by CUDA events, which are read later.
"""

import math
import threading
from collections import deque
from time import perf_counter

import torch

from ft_worker import torch_private

# Timing a step costs 20 us, so only this share is timed. It is irrational, so that no periodic work lines up with it.
_SHARE = 1 / math.pi
_MAX_UNREAD = 8  # steps. The CPU is seldom more than one ahead of the stream
_MAX_EVENTS = 64  # in a step


class WaitTimer:
    def __init__(self) -> None:
        self.is_on = False
        self._seconds = self._since = self._phase = 0.0
        self._events: list[torch.cuda.Event] = []  # of this step, in pairs
        self._unread = deque[list[torch.cuda.Event]](maxlen=_MAX_UNREAD)
        self._first_event: torch.cuda.Event | None = None
        torch_private.around_ddps_waits(self, self._marks_for)
        torch_private.around_waits_for_work(self, self._begin_if_main, self._end_if_main)

    def take(self) -> float:
        """Return the seconds of waiting in the step that has just ended or, on a GPU, in an earlier one. Else 0."""
        self._phase = phase = self._phase % 1 + _SHARE
        self.is_on = phase >= 1
        seconds, self._seconds = self._seconds, 0.0
        return self._take_from_device(seconds) if self._events or self._unread else seconds

    def _marks_for(self, device: str) -> tuple[torch_private.Mark, torch_private.Mark]:
        return (self._begin_on_device, self._end_on_device) if device == "cuda" else (self._begin, self._end)

    def _begin(self) -> None:
        self._since = perf_counter()

    def _end(self) -> None:
        if self._since:  # otherwise a wait inside this one has been counted already
            self._seconds += perf_counter() - self._since
            self._since = 0.0

    def _begin_if_main(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._begin()

    def _end_if_main(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._end()

    def _begin_on_device(self) -> None:
        self._first_event = _record() if len(self._events) < _MAX_EVENTS else None

    def _end_on_device(self) -> None:
        if self._first_event and (last := _record()):
            self._events += self._first_event, last

    def _take_from_device(self, on_host: float) -> float:
        if self._events:
            self._unread.append(self._events)
            self._events = []
        try:
            if torch.cuda.is_current_stream_capturing() or not self._unread[0][-1].query():
                return 0.0
            events = self._unread.popleft()
            milliseconds: float = sum(a.elapsed_time(b) for a, b in zip(events[::2], events[1::2], strict=True))
        except RuntimeError:  # the script meets a broken device at its own next call
            self._unread.clear()
            return 0.0
        return on_host + milliseconds / 1000


def _record() -> torch.cuda.Event | None:
    try:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record()
    except RuntimeError:
        return None
    return event
