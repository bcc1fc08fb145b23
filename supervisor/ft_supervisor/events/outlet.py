"""Writes to the console from a thread, since Ctrl-S or a pipe that nobody reads blocks a write for good."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable

from ft_supervisor.processes.threads import in_background

_MOST_WAITING = 1000  # the oldest are dropped. The event log has them all
_PATIENCE = 0.05  # so that on a console that works, a line comes before what the ranks print next


class Outlet:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, write: Callable[[], object]) -> None:
        with self._changed:
            was_idle = self._is_idle()
            self._waiting.append(write)
            if not self._has_thread:
                self._has_thread = True
                in_background("console", self._work)
            self._changed.notify_all()
            self._changed.wait_for(self._is_idle, _PATIENCE * was_idle)

    def drain(self, patience: float) -> None:
        with self._changed:
            self._changed.wait_for(self._is_idle, patience)

    def _reset(self) -> None:
        self._waiting = deque[Callable[[], object]](maxlen=_MOST_WAITING)
        self._changed = threading.Condition()
        self._has_thread = self._is_writing = False

    def _is_idle(self) -> bool:
        return not (self._waiting or self._is_writing)

    def _work(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                write, self._is_writing = self._waiting.popleft(), True
            with contextlib.suppress(Exception):  # a closed terminal must not end the job
                write()


OUTLET = Outlet()
