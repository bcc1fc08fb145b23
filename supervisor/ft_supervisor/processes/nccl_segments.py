"""The files in /dev/shm that NCCL removes only on a clean exit. Each communicator has tens of megabytes for each rank.

Their names do not say whose they are, and a dead process can no longer tell. So they are noted while their owners live.
"""

import contextlib
import os
from collections.abc import Callable, Iterable

import psutil

from ft_supervisor.processes import linux


class NcclSegments:
    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._own: set[str] = set()

    def note(self, owners: Callable[[], Iterable[psutil.Process]]) -> None:
        """It looks at `owners` only if there is a new file, which its maker has open from the first moment."""
        paths = set()
        with contextlib.suppress(OSError):
            paths = {f"/dev/shm/{name}" for name in os.listdir("/dev/shm") if name.startswith("nccl-")}
        new, self._seen = paths - self._seen, paths
        self._own &= paths
        if new:
            self._own.update(path for each in owners() for path in linux.used_files(each.pid) if path in new)

    def remove(self) -> None:
        """Call it once the owners are dead."""
        while self._own:
            with contextlib.suppress(OSError):
                os.unlink(self._own.pop())
