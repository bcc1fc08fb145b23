"""One live job per checkpoint folder."""

import errno
import fcntl
import os
import secrets
import socket
from pathlib import Path

from ft_worker.checkpoint.manifest import CheckpointError

_FILE, _SECRET_FILE = ".ft-lock", ".ft-secret"
_TEXT_BYTES = 200


class FolderLock:
    """A POSIX lock: the kernel drops it when its process dies, and forked loader workers do not inherit it.

    The nodes of one `job` share it, so that a frozen one is in nobody's way. They also get one `secret`, which only
    those can learn who can read the folder as its owner.

    Raises CheckpointError if another job holds it. `is_held` is False on a file system that has no locks.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        self.is_held, self.secret = True, b""
        self._fd = os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take(folder, job)
        except BaseException:
            self.release()
            raise

    def guards(self, folder: Path) -> bool:
        return (folder / _FILE).exists() and os.path.samestat(os.fstat(self._fd), os.stat(folder / _FILE))

    def release(self) -> None:
        os.close(self._fd)

    def _take(self, folder: Path, job: str | None) -> None:
        is_alone = self._lock(fcntl.LOCK_EX)
        is_shared = not is_alone and job is not None and self._lock(fcntl.LOCK_SH)
        holder = os.pread(self._fd, _TEXT_BYTES, 0).decode(errors="replace").strip()
        is_ours = job is not None and holder.endswith(f", job {job}")
        if not (is_alone or (is_shared and is_ours)):
            raise CheckpointError(
                f"{folder} is in use by another live job ({holder or 'another process'}). "
                "Stop that job, or give this one its own folder"
            )
        text = f"pid {os.getpid()} on {socket.gethostname()}"
        if job is None:
            try:
                os.pwrite(self._fd, text.ljust(_TEXT_BYTES).encode(), 0)
            except OSError:
                return  # a full disk costs only the holder's name
            return
        if not is_ours:
            _write_secret(folder / _SECRET_FILE)
            os.pwrite(self._fd, f"{text}, job {job}".ljust(_TEXT_BYTES).encode(), 0)
            os.fsync(self._fd)
        self._lock(fcntl.LOCK_SH)
        self.secret = (folder / _SECRET_FILE).read_bytes()

    def _lock(self, kind: int) -> bool:
        try:
            fcntl.lockf(self._fd, kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            self.is_held = False
        return True


def _write_secret(path: Path) -> None:
    path.unlink(missing_ok=True)  # it may be another user's, or open somewhere
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(secrets.token_hex(32))
