"""One live job per checkpoint folder."""

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import threading
import time
from pathlib import Path

from ft_worker.checkpoint.folder import create
from ft_worker.checkpoint.manifest import CheckpointError

_FILE, _SECRET_FILE = ".ft-lock", ".ft-secret"
_TEXT_BYTES = 200
_TRIES, _PAUSE = 20, 0.05  # another node of the job may be making the file at the same moment


class FolderLock:
    """A POSIX lock: the kernel drops it when its process dies, and forked loader workers do not inherit it.

    The nodes of one `job` share it, so that a frozen one is in nobody's way. They also get one `secret`, which only
    those can learn who can read the folder as its owner.

    Raises CheckpointError if another job holds it. `is_held` is False on a file system that has no locks.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        self.is_held, self.secret = True, b""
        self._folder, self._job = folder, job
        self._mutex = threading.Lock()
        self._fd: int | None = self._open()

    def guards(self, folder: Path) -> bool:
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), os.stat(folder / _FILE))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE, errno.EBADF):
                return False
            raise

    def renew(self) -> bool:
        """Make the folder and the lock again if they have been removed, and return whether they had been.

        Raises CheckpointError if another job has taken the folder meanwhile.
        """
        with self._mutex:
            if self._fd is None:
                raise CheckpointError(f"this job has let go of {self._folder}")
            if is_lost := not self.guards(self._folder):
                create(self._folder)
                self._reopen()
            elif self.secret and not (self._folder / _SECRET_FILE).exists():
                self._write_secret()
            return is_lost

    def replace(self) -> None:
        """Move to a new file, so that a frozen node's share of the old one keeps nobody out. Live nodes `renew`."""
        with self._mutex:
            if self.guards(self._folder):
                (self._folder / _FILE).unlink()
                self._reopen()

    def release(self) -> None:
        with self._mutex:
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None

    def _reopen(self) -> None:
        assert self._fd is not None
        for left in reversed(range(_TRIES if self._job else 1)):
            try:
                former, self._fd = self._fd, self._open()
            except CheckpointError:
                if not left:
                    raise
                time.sleep(_PAUSE)
            else:
                with contextlib.suppress(OSError):  # on NFS it is stale
                    os.close(former)
                return

    def _open(self) -> int:
        fd = os.open(self._folder / _FILE, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take(fd)
        except BaseException:
            os.close(fd)
            raise
        return fd

    def _take(self, fd: int) -> None:
        job = self._job
        is_alone = self._lock(fd, fcntl.LOCK_EX)
        is_shared = not is_alone and job is not None and self._lock(fd, fcntl.LOCK_SH)
        holder = os.pread(fd, _TEXT_BYTES, 0).decode(errors="replace").strip()
        is_ours = job is not None and holder.endswith(f", job {job}")
        if not (is_alone or (is_shared and is_ours)):
            raise CheckpointError(
                f"{self._folder} is in use by another live job ({holder or 'another process'}). "
                "Stop that job, or give this one its own folder"
            )
        text = f"pid {os.getpid()} on {socket.gethostname()}"
        if job is None:
            with contextlib.suppress(OSError):  # a full disk costs only the holder's name
                os.pwrite(fd, text.ljust(_TEXT_BYTES).encode(), 0)
            return
        if not is_ours:
            self._write_secret()
            os.pwrite(fd, f"{text}, job {job}".ljust(_TEXT_BYTES).encode(), 0)
            os.fsync(fd)
        self._lock(fd, fcntl.LOCK_SH)
        self.secret = self.secret or (self._folder / _SECRET_FILE).read_bytes()

    def _lock(self, fd: int, kind: int) -> bool:
        try:
            fcntl.lockf(fd, kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            self.is_held = False
        return True

    def _write_secret(self) -> None:
        """By a rename, since the file may be another user's, or open somewhere, or another node may be writing it."""
        partial = self._folder / f"{_SECRET_FILE}-{secrets.token_hex(6)}"
        try:
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self.secret or secrets.token_hex(32).encode())
            partial.replace(self._folder / _SECRET_FILE)
        finally:
            partial.unlink(missing_ok=True)
