"""A folder of checkpoints: their names, the renames by which they appear and disappear whole, and its lock.

The script may keep its own files there under any name, also inside a checkpoint. So nothing here removes a tree: it
removes files by the names that the writer gives them, and then a directory if that has left it empty.
"""

import contextlib
import errno
import fcntl
import functools
import os
import re
import secrets
import socket
import threading
import time
from pathlib import Path
from typing import NamedTuple

import xxhash

from ft_worker.checkpoint.manifest import MANIFEST, Manifest, data_file, rank_file, record_of
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files

# A step is saved again when the state changed without an optimizer step. The serial number keeps both until the
# second is whole, since a directory cannot be replaced in one rename.
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_WRITTEN = re.compile(r"manifest\.json|\.metadata(\.tmp)?|__\d+_0\.distcp|rank-\d{5,}\.pt")
_SET_ASIDE = ".damaged-"
_LOCK_FILE, _SECRET_FILE = ".ft-lock", ".ft-secret"
_HOLDER_BYTES = 200
_TRIES, _PAUSE = 20, 0.05  # another node of the job may be making the lock file at the same moment


class Entry(NamedTuple):
    step: int
    serial: int
    path: Path
    manifest: Manifest | None  # None if it is damaged, or of a later format

    @property
    def has_original_name(self) -> bool:
        """Say whether it is a directory with the name that the writer would have given it."""
        return self.path.name == _name_of(self.step, self.serial) and not self.path.is_symlink()


def entries(folder: Path) -> list[Entry]:
    """Return the folder's checkpoints, of any job, the newest first. A directory of the script's is none."""
    found = []
    for match in filter(None, map(_NAME.fullmatch, os.listdir(folder))):
        path = folder / match[0]
        if (manifest := _manifest(path)) or _was_checkpoint(path):
            found.append(Entry(manifest.step if manifest else int(match[1]), int(match[2] or 0), path, manifest))
    return sorted(found, key=lambda each: each[:3], reverse=True)


def is_checkpoint(path: Path) -> bool:
    """A damaged checkpoint counts too."""
    return _manifest(path) is not None or _was_checkpoint(path)


def locate(path: Path) -> list[Entry]:
    """Return the checkpoint at `path`, or those in the folder at `path`, the newest first."""
    try:
        if is_checkpoint(path):
            return [Entry(0, 0, path, _manifest(path))]
        return entries(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def _name_of(step: int, serial: int) -> str:
    return f"step-{step:08d}.{serial}" if serial else f"step-{step:08d}"


def ids_of(folder: Path) -> list[str]:
    """Return what tells the folder from a copy: its path, and its inode, which outlasts a rename or another mount."""
    return [xxhash.xxh3_64_hexdigest(os.fsencode(os.path.realpath(folder))), str(folder.stat().st_ino)]


def create(folder: Path) -> None:
    folder = Path(os.path.realpath(folder))  # a link's target may be what is missing
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync(each.parent)


def scratch_path(folder: Path) -> Path:
    return folder / f"{_scratch_prefix(folder)}{secrets.token_hex(6)}"


def commit(scratch: Path, step: int) -> Path:
    """Make a finished scratch directory the newest checkpoint of `step`."""
    folder = scratch.parent
    _sync(scratch)
    while True:
        taken = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
        serials = [int(each[2] or 0) for each in taken if each[0].partition(".")[0] == _name_of(step, 0)]
        path = folder / _name_of(step, max(serials, default=-1) + 1)
        try:
            scratch.rename(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR) or not os.path.lexists(path):
                raise  # else the script has just taken the name
        else:
            _sync(folder)
            return path


def remove(entry: Entry) -> None:
    """Files that the script has put into the checkpoint stay where they are, as do those that it has written over."""
    names = [each for each in _files_of(entry) if each == MANIFEST or _is_as_written(entry, each)]
    if set(os.listdir(entry.path)) <= set(names):
        # A half-deleted checkpoint must not have a checkpoint's name.
        scratch = entry.path.rename(scratch_path(entry.path.parent))
        if not _remove_files(scratch, names) and not set(os.listdir(scratch)) <= set(names):
            scratch.rename(entry.path)  # the script has just written there
    else:
        _remove_files(entry.path, names)


def clear_scratch(folder: Path) -> None:
    """Only the holder of the folder's lock may call it."""
    with contextlib.suppress(OSError):
        for path in folder.glob(f"{_scratch_prefix(folder)}*"):
            if path.is_dir() and not path.is_symlink():
                _remove_files(path, list(filter(_WRITTEN.fullmatch, os.listdir(path))))


def set_aside(entry: Entry) -> Path:
    """Rename a damaged checkpoint, so that it is kept for a person to look at but no longer counts."""
    path, names = entry.path, _files_of(entry)
    aside, present = path.with_name(f"{path.name}{_SET_ASIDE}{secrets.token_hex(3)}"), os.listdir(path)
    if set(present) <= set(names):
        return path.rename(aside)
    aside.mkdir()
    for name in filter(present.__contains__, names):
        (path / name).rename(aside / name)
    return aside


def set_aside_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-*{_SET_ASIDE}*"))


def _scratch_prefix(folder: Path) -> str:
    return f".ft-partial-{ids_of(folder)[0]}-"


def _files_of(entry: Entry) -> list[str]:
    """The manifest is last, so that after an interrupted removal it still shows which files are ours."""
    names = entry.manifest.files if entry.manifest else os.listdir(entry.path)
    return [*(each for each in names if _WRITTEN.fullmatch(each) and each != MANIFEST), MANIFEST]


def _is_as_written(entry: Entry, name: str) -> bool:
    assert entry.manifest is not None
    try:
        status, expected = (entry.path / name).lstat(), entry.manifest.files[name]
    except FileNotFoundError:
        return False
    is_older = status.st_mtime_ns <= (entry.path / MANIFEST).stat().st_mtime_ns
    return status.st_size == expected.size and (is_older or record_of(entry.path / name) == expected)


def _remove_files(directory: Path, names: list[str]) -> bool:
    """Return whether the directory has gone with these files."""
    try:
        for name in names:
            (directory / name).unlink(missing_ok=True)
        directory.rmdir()
    except OSError:
        return False
    return True


def _manifest(checkpoint: Path) -> Manifest | None:
    try:
        status = (checkpoint / MANIFEST).stat()
        return _read(checkpoint, status.st_ino, status.st_size, status.st_ctime_ns)
    except (CheckpointError, FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.EIO, errno.EBADMSG):
            return None
        raise  # it may pass, and the checkpoint must not be overlooked meanwhile


@functools.lru_cache(maxsize=1 << 16)
def _read(checkpoint: Path, *_identity: int) -> Manifest:
    return Manifest.read(checkpoint)


def _was_checkpoint(path: Path) -> bool:
    """Say whether a directory with no manifest that can be read has been a checkpoint."""
    try:
        if {rank_file(0), data_file(0)} <= set(os.listdir(path)):
            return True
        with open(path / MANIFEST, "rb") as file:
            return b'"xxh3_128"' in file.read(1 << 16)
    except PermissionError:  # if it were passed over, the job might start from step 0
        return (match := _NAME.fullmatch(path.name)) is not None and len(match[1]) >= 8
    except OSError:
        return False


def _sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class FolderLock:
    """Keeps a second live job out of a folder.

    It is a POSIX lock, so the kernel drops it when its process dies, and forked workers do not inherit it. The nodes
    of one `job` share it, so that a frozen one is in nobody's way. They also get one `secret`, which only those can
    learn who can read the folder as its owner.

    Raises CheckpointError if another job holds it. `is_held` is False on a file system that has no locks.
    """

    def __init__(self, folder: Path, job: str | None = None) -> None:
        self.is_held, self.secret = True, b""
        self._folder, self._job = folder, job
        self._mutex = threading.Lock()
        self._fd: int | None = self._open()

    def guards(self, folder: Path) -> bool:
        try:
            return self._fd is not None and os.path.samestat(os.fstat(self._fd), os.stat(folder / _LOCK_FILE))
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
                (self._folder / _LOCK_FILE).unlink()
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
        fd = os.open(self._folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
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
        holder = os.pread(fd, _HOLDER_BYTES, 0).decode(errors="replace").strip()
        is_ours = job is not None and holder.endswith(f", job {job}")
        if not (is_alone or (is_shared and is_ours)):
            raise CheckpointError(
                f"{self._folder} is in use by another live job ({holder or 'another process'}). "
                "Stop that job, or give this one its own folder"
            )
        text = f"pid {os.getpid()} on {socket.gethostname()}"
        if job is None:
            with contextlib.suppress(OSError):  # a full disk costs only the holder's name
                os.pwrite(fd, text.ljust(_HOLDER_BYTES).encode(), 0)
            return
        if not is_ours:
            self._write_secret()
            os.pwrite(fd, f"{text}, job {job}".ljust(_HOLDER_BYTES).encode(), 0)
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
        """Replace the file whole: it may be another user's, or open somewhere, or being written by another node."""
        files.write_atomically(self._folder / _SECRET_FILE, self.secret or secrets.token_hex(32).encode())
