"""Gets buffers their memory while a core is idle. That takes several times as long as the copy into them."""

import contextlib
import os
import threading

from ft_worker.snapshot.pool import BufferPool, RankBuffers
from ft_worker.snapshot.room import NoRoom

_BYTES_AT_ONCE = 16 << 20  # a write that begins meanwhile waits for this much. A smaller buffer is not worth a thread
_LOWEST_PRIORITY = 19


class Preallocation:
    """It only ever makes the files longer, and writes nothing, so any rank may begin a rescue meanwhile."""

    def __init__(self, fds: list[int], size: int) -> None:
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._fill, args=[fds, size], name="ft-preallocate", daemon=True)
        if fds:
            self._thread.start()

    @classmethod
    def of_snapshots(cls, buffers: RankBuffers, size: int) -> "Preallocation":
        """Close it before a snapshot is written, since a buffer may then be freed."""
        fds = []
        with contextlib.suppress(NoRoom):  # the first snapshot reports it
            for each in buffers.snapshots[:2]:
                buffers.room.claim(each.fd, size)
                fds.append(each.fd)
        return cls(fds, size)

    @classmethod
    def of_rescue(cls, pool: BufferPool, size: int) -> "Preallocation":
        """It does nothing unless that leaves room for both snapshots, each of which is about `size` on the node."""
        first, fd = pool.of(0), pool.rescue.fd
        if size > max(_BYTES_AT_ONCE, os.fstat(fd).st_size):
            missing = sum(os.fstat(each.fd).st_size == 0 for each in first.snapshots[:2])
            with contextlib.suppress(NoRoom):
                first.room.check(fd, (1 + missing) * size)
                return cls([fd], size)
        return cls([], size)

    @property
    def is_over(self) -> bool:
        return not self._thread.is_alive()

    def close(self) -> None:
        self._is_cancelled = True
        if not self.is_over:
            self._thread.join()

    def _fill(self, fds: list[int], size: int) -> None:
        with contextlib.suppress(OSError):  # as in a sandbox
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        with contextlib.suppress(OSError):  # the first write tries again
            for fd in fds:
                for position in range(0, size, _BYTES_AT_ONCE):
                    if not self._is_cancelled:
                        os.posix_fallocate(fd, position, min(_BYTES_AT_ONCE, size - position))
