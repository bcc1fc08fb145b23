"""A check that makes system calls, which a file system or a driver may never return from."""

import os
import threading
import time
from collections.abc import Callable

from ft_supervisor.health.check import Answer
from ft_supervisor.processes.loop import Loop

_BETWEEN_LOOKS = 0.1


class ThreadedCheck:
    def __init__(self, name: str, look: Callable[[], Answer], patience: float, loop: Loop) -> None:
        """Links flap and file servers fail over, so "unhealthy" counts only once it has lasted for `patience`."""
        self.name, self._look, self._patience = name, look, patience
        self._answer: Answer | None = None
        self._is_running = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        loop.watch(self._bell, self._hear)

    def start(self) -> None:
        if not self._is_running:  # a thread that still hangs answers for this time too
            self._answer, self._is_running = None, True
            threading.Thread(target=self._run, name="ft-health", daemon=True).start()

    def answer(self) -> Answer | None:
        return None if self._is_running else self._answer

    def abandon(self) -> None:
        """A thread cannot be killed."""

    def _run(self) -> None:
        deadline = time.monotonic() + self._patience
        while (answer := self._look()).verdict == "unhealthy" and time.monotonic() < deadline:
            time.sleep(_BETWEEN_LOOKS)
        self._answer = answer
        os.eventfd_write(self._bell, 1)

    def _hear(self) -> None:
        os.eventfd_read(self._bell)
        self._is_running = False
