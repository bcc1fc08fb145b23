"""Makes the launcher's logs and sockets again when they are removed, as by a cleaner of old files."""

import functools
import threading
import time
from collections.abc import Sequence
from typing import Protocol

from ft_supervisor.processes.loop import Loop, in_background

_PERIOD = 0.25


class Repairable(Protocol):
    def is_intact(self) -> bool:
        """Any thread may call this."""

    def repair(self) -> None:
        """Do nothing if it is intact, and do not raise."""


class FileWatchdog:
    def __init__(self, loop: Loop, *groups: Sequence[Repairable]) -> None:
        """Each group is on one file system, and has a thread, since a call to a hung one never returns."""
        self._loop, self._files = loop, [each for group in groups for each in group]
        for group in groups:
            in_background("file-watchdog", functools.partial(self._watch, group))

    def repair(self) -> None:
        for each in self._files:
            each.repair()

    def _watch(self, group: Sequence[Repairable]) -> None:
        while True:
            time.sleep(_PERIOD)
            for each in group:
                if not each.is_intact():
                    is_done = threading.Event()
                    self._loop.call_soon(each.repair)
                    self._loop.call_soon(is_done.set)
                    is_done.wait()
