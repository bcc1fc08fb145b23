"""Writes to standard error from a thread, since Ctrl-S or a pipe that nobody reads blocks a write for good."""

import contextlib
import os
import select
import threading
from collections import deque

from ft_supervisor.processes.loop import in_background

_MAX_WAITING = 1000  # the oldest are dropped. The event log has them all
_WRITE_TIMEOUT = 0.05  # a line is waited for this long, so that it normally comes before what the ranks print next


class StderrWriter:
    _diverted: int | None

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def take_over(self) -> None:
        """Pass on all that this process writes to descriptor 2, torch's native code too. Its forks write directly."""
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self.fd, self._diverted = os.dup(2), reader
        os.dup2(writer, 2)
        os.close(writer)
        in_background("stderr", lambda: self._listen(reader))

    def write(self, data: bytes) -> None:
        with self._changed:
            was_idle = self._is_idle()
            self._collect()
            self._add(data)
            self._changed.wait_for(self._is_idle, _WRITE_TIMEOUT * was_idle)

    def drain(self, timeout: float) -> None:
        with self._changed:
            self._collect()
            self._changed.wait_for(self._is_idle, timeout)

    def _reset(self) -> None:
        self.fd = 2  # the console
        self._diverted = None
        self._waiting = deque[bytes](maxlen=_MAX_WAITING)
        self._changed = threading.Condition()
        self._has_thread = self._is_writing = False

    def _leave_to_parent(self) -> None:
        # `subprocess` may have given the child a file already.
        if self._diverted is not None and os.path.sameopenfile(self._diverted, 2):
            os.dup2(self.fd, 2)
        self._reset()

    def _is_idle(self) -> bool:
        return not (self._waiting or self._is_writing)

    def _add(self, data: bytes) -> None:
        self._waiting.append(data)
        if not self._has_thread:
            self._has_thread = True
            in_background("console", self._work)
        self._changed.notify_all()

    def _collect(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if self._diverted is not None:
                self._add(os.read(self._diverted, 1 << 16))

    def _listen(self, reader: int) -> None:
        poll = select.poll()
        poll.register(reader, select.POLLIN)
        while poll.poll():
            with self._changed:
                self._collect()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._waiting)
                data, self._is_writing = self._waiting.popleft(), True
            with contextlib.suppress(OSError):  # a closed terminal must not end the job
                while data:
                    data = data[os.write(self.fd, data) :]


STDERR = StderrWriter()
