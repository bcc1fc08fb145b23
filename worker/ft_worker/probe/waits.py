"""Measures how long a rank waits for the others. Steps take equally long on all ranks, and only this tells them apart.

It sees DDP's wait for its gradients and its buffers, and the main thread's wait for any other collective that blocks
the CPU. On a GPU it is the stream that waits, so there DDP's waits are timed by CUDA events, which are read later.
"""

import functools
import math
import threading
from collections import deque
from time import perf_counter

import torch
import torch.distributed as dist

from ft_worker import torch_private

# Timing a step costs 20 us, so only this share is timed. It is irrational, so that no periodic work lines up with it.
_SHARE = 1 / math.pi
_MAX_UNREAD = 8  # steps. The CPU is seldom more than one ahead of the stream
_MAX_EVENTS = 64  # in a step


class WaitTimer:
    def __init__(self, is_for_nccl: bool) -> None:
        """Timing patches torch's internals, so it waits for the default group, which shows whether NCCL is in use."""
        self.is_on = self._is_installed = False
        self._is_for_nccl = is_for_nccl
        self._seconds = self._since = self._phase = 0.0
        self._events: list[torch.cuda.Event] = []  # of this step, in pairs
        self._unread = deque[list[torch.cuda.Event]](maxlen=_MAX_UNREAD)
        self._first_event: torch.cuda.Event | None = None
        self._device = torch.device("cpu")  # of the events
        torch_private.on_default_group(lambda *_: self._install())

    def take(self) -> float:
        """Return the seconds of waiting in the step that has just ended or, on a GPU, in an earlier one. Else 0."""
        self._phase = phase = self._phase % 1 + _SHARE
        self.is_on = phase >= 1
        seconds, self._seconds = self._seconds, 0.0
        return self._take_from_device(seconds) if self._events or self._unread else seconds

    def _install(self) -> None:
        if not self._is_installed and self._may_time(None):
            self._is_installed = True
            torch_private.around_ddps_waits(self, self._marks_for)
            torch_private.around_waits_for_work(self, self._begin_if_main, self._end_if_main)

    def _may_time(self, group: dist.ProcessGroup | None) -> bool:
        return self._is_for_nccl or "nccl" not in dist.get_backend_config(group)

    def _marks_for(self, group: dist.ProcessGroup, device: torch.device) -> torch_private.Marks | None:
        if not self._may_time(group):
            return None
        if device.type != "cuda":
            return self._begin, self._end
        return functools.partial(self._begin_on, device), functools.partial(self._end_on, device)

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

    def _begin_on(self, device: torch.device) -> None:
        self._first_event = _record(device) if len(self._events) < _MAX_EVENTS else None

    def _end_on(self, device: torch.device) -> None:
        if self._first_event and (last := _record(device)):
            self._events += self._first_event, last
            self._device = device

    def _take_from_device(self, on_host: float) -> float:
        if self._events:
            self._unread.append(self._events)
            self._events = []
        try:
            with torch.cuda.device(self._device):
                if torch.cuda.is_current_stream_capturing() or not self._unread[0][-1].query():
                    return 0.0
                events = self._unread.popleft()
                milliseconds: float = sum(a.elapsed_time(b) for a, b in zip(events[::2], events[1::2], strict=True))
        except RuntimeError:  # the script meets a broken device at its own next call
            self._unread.clear()
            return 0.0
        return on_host + milliseconds / 1000


def _record(device: torch.device) -> torch.cuda.Event | None:
    """A script need not set the current device, and any call on another one would make a context there."""
    try:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                return None
            event = torch.cuda.Event(enable_timing=True)
            event.record()
    except RuntimeError:
        return None
    return event
