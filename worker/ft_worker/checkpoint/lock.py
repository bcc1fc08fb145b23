"""The lock that keeps a second live job out of a folder of checkpoints.

A mount with `nolock`, `local_lock` or `localflock` keeps its locks to itself, and nothing that one node can see proves
that the others' do not. So the holder also touches the file all the time, and writes its name there. A newcomer stays
out while the file is fresh, and a holder that finds another name there has lost the folder.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ft_worker.checkpoint import disk, file_system
from ft_worker.checkpoint.folder import create
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files

LOCK_FILE, _SECRET_FILE = ".ft-lock", ".ft-secret"
STALE_AFTER = 10.0  # seconds
_TOUCH_EVERY = 1.0
_FIELD_BYTES = 200
_TRIES, _PAUSE = 20, 0.05  # another node of the job may be making the lock file at the same moment


class _Holder(NamedTuple):
    """The content of the lock file."""

    text: str = ""  # for people. It ends with the job, if that has several nodes
    token: str = ""  # tells one holder from another
    machine: str = ""  # on which the process has `pid`
    pid: str = ""

    @classmethod
    def parse(cls, data: bytes) -> "_Holder":
        text, rest = (each.decode(errors="replace") for each in (data[:_FIELD_BYTES], data[_FIELD_BYTES:]))
        return cls(text.strip(), *rest.split()[:3])

    def __bytes__(self) -> bytes:
        return b"".join(each.encode()[:_FIELD_BYTES].ljust(_FIELD_BYTES) for each in (self.text, " ".join(self[1:])))


def token_in(folder: Path) -> str:
    """Not for the process that holds the lock, which would drop it by closing the file."""
    return _Holder.parse((folder / LOCK_FILE).read_bytes()).token


class FolderLock:
    """A POSIX lock, so the kernel drops it when its process dies, and forked workers do not inherit it.

    The nodes of one `job` share it, so that a frozen one is in nobody's way. They also get one `secret`, which only
    those can learn who can read the folder as its owner.

    Raises CheckpointError if another job holds it, and BlockingIOError if one has touched it within `STALE_AFTER`,
    and so may be alive. It does not wait to find out.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        self.secret = b""
        self.token = ""  # in the file. With a full disk it may still be an earlier holder's
        self._folder, self._job = folder, job
        self._mutex = threading.Lock()
        self._fd: int | None = self._open()
        self._is_released = threading.Event()
        threading.Thread(target=self._keep_fresh, name="ft-lock", daemon=True).start()

    def guards(self, folder: Path) -> bool:
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), os.stat(folder / LOCK_FILE))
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
            elif _holder_of(self._fd).token != self.token:
                with _as_refusal():
                    self._take(self._fd)
            elif self.secret and not (self._folder / _SECRET_FILE).exists():
                self._write_secret()
            return is_lost

    def replace(self) -> None:
        """Move to a new file, so that a frozen node's share of the old one keeps nobody out. Live nodes `renew`."""
        with self._mutex:
            if self.guards(self._folder):
                (self._folder / LOCK_FILE).unlink()
                self._reopen()

    def release(self) -> None:
        self._is_released.set()
        with self._mutex:
            if self._fd is not None:
                with contextlib.suppress(OSError):
                    if self._job is None and _holder_of(self._fd).token == self.token:
                        os.ftruncate(self._fd, 0)  # so that the next job need not wait
                fd, self._fd = self._fd, None
                with contextlib.suppress(OSError):
                    os.close(fd)

    def _keep_fresh(self) -> None:
        while not self._is_released.wait(_TOUCH_EVERY):
            with self._mutex, contextlib.suppress(OSError):
                if self._fd is not None and _holder_of(self._fd).token == self.token:
                    os.utime(self._fd)

    def _reopen(self) -> None:
        assert self._fd is not None
        for left in reversed(range(_TRIES if self._job else 1)):
            try:
                with _as_refusal():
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
        fd = os.open(self._folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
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
        holder = _holder_of(fd)
        is_ours = job is not None and holder.text.endswith(f", job {job}")
        refusal = (
            f"{self._folder} is in use by another live job ({holder.text or 'another process'}). "
            "Stop that job, or give this one its own folder"
        )
        if not (is_alone or (is_shared and is_ours)):
            raise CheckpointError(refusal)
        if not is_ours and self._may_be_alive(holder, fd):
            raise BlockingIOError(errno.EAGAIN, refusal)
        text = f"pid {os.getpid()} on {socket.gethostname()}" + (f", job {job}" if job else "")
        own = _Holder(text, files.digest(job) if job else secrets.token_hex(8), _this_machine(), str(os.getpid()))
        if job is None:
            with contextlib.suppress(OSError):  # a full disk costs only the holder's name
                os.pwrite(fd, bytes(own), 0)
                os.fdatasync(fd)
        else:
            if not is_ours:
                self._write_secret()
                os.pwrite(fd, bytes(own), 0)
                os.fsync(fd)
            self._lock(fd, fcntl.LOCK_SH)
            self.secret = self.secret or (self._folder / _SECRET_FILE).read_bytes()
        self.token = _holder_of(fd).token

    def _may_be_alive(self, holder: _Holder, fd: int) -> bool:
        """A job of several nodes outlives the process that wrote its name, but a local disk has only local holders."""
        if not holder.token:
            return False
        is_only_here = ", job " not in holder.text or file_system.is_local(self._folder)
        if holder.machine == _this_machine() and is_only_here and not _is_another_process(holder.pid):
            return False
        return file_system.now_in(self._folder) - os.fstat(fd).st_mtime < STALE_AFTER

    def _lock(self, fd: int, kind: int) -> bool:
        """On a file system without locks it succeeds."""
        try:
            fcntl.lockf(fd, kind | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                return False
            if error.errno != errno.ENOLCK and disk.is_failure(error):
                raise
        return True

    def _write_secret(self) -> None:
        """Replace the file whole: it may be another user's, or open somewhere, or being written by another node."""
        files.write_atomically(self._folder / _SECRET_FILE, self.secret or secrets.token_hex(32).encode())


def _holder_of(fd: int) -> _Holder:
    return _Holder.parse(os.pread(fd, 2 * _FIELD_BYTES, 0))


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except BlockingIOError as error:
        raise CheckpointError(error.strerror) from None


def _this_machine() -> str:
    """Processes with the same value have one kernel, and so the same locks, whatever their containers."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _is_another_process(pid: str) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess, ValueError):
        return int(pid) != os.getpid() and psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False
