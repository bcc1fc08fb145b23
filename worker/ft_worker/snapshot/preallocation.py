"""Gets the rescue's buffer its memory before there is a fault. That takes several times as long as the copy into it."""

import contextlib
import os
import threading

from ft_worker.snapshot.pool import BufferPool
from ft_worker.snapshot.room import NoRoom

_BYTES_AT_ONCE = 16 << 20  # a rescue that begins meanwhile waits for this much. A smaller buffer is not worth a thread
_LOWEST_PRIORITY = 19


class Preallocation:
    """It only ever makes the file longer, and writes nothing, so any rank may begin a rescue meanwhile."""

    def __init__(self, pool: BufferPool, size: int) -> None:
        """It does nothing unless that leaves room for both snapshots, each of which is about `size` on the node."""
        self._is_cancelled, self._thread = False, None
        first, fd = pool.of(0), pool.rescue.fd
        if size <= max(_BYTES_AT_ONCE, os.fstat(fd).st_size):
            return
        missing = sum(os.fstat(each.fd).st_size == 0 for each in first.snapshots[:2])
        with contextlib.suppress(NoRoom):
            first.room.check(fd, (1 + missing) * size)
            self._thread = threading.Thread(target=self._fill, args=[fd, size], name="ft-preallocate", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._is_cancelled = True
        if self._thread is not None:
            self._thread.join()

    def _fill(self, fd: int, size: int) -> None:
        with contextlib.suppress(OSError):  # as in a sandbox
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        with contextlib.suppress(OSError):  # the rescue tries again
            for position in range(0, size, _BYTES_AT_ONCE):
                if not self._is_cancelled:
                    os.posix_fallocate(fd, position, min(_BYTES_AT_ONCE, size - position))
