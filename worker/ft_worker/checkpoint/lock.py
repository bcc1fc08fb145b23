"""One live job per checkpoint folder."""

import errno
import fcntl
import os
import socket
from pathlib import Path

from ft_worker.checkpoint.manifest import CheckpointError

_FILE = ".ft-lock"


class FolderLock:
    """A POSIX lock: the kernel drops it when its process dies, and forked loader workers do not inherit it.

    Raises CheckpointError if another process holds it. `is_held` is False on a file system that has no locks.
    """

    def __init__(self, folder: Path) -> None:
        self.is_held = True
        self._fd = os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(self._fd, 200).decode(errors="replace").strip() or "another process"
                self.release()
                raise CheckpointError(
                    f"{folder} is in use by another live job ({holder}). Stop that job, or give this one its own folder"
                ) from None
            self.is_held = False
            return
        try:
            os.pwrite(self._fd, f"pid {os.getpid()} on {socket.gethostname()}".ljust(200).encode(), 0)
        except OSError:
            return  # a full disk costs only the holder's name

    def guards(self, folder: Path) -> bool:
        return (folder / _FILE).exists() and os.path.samestat(os.fstat(self._fd), os.stat(folder / _FILE))

    def release(self) -> None:
        os.close(self._fd)
