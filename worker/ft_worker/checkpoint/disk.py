"""Tells a disk that fails from one that answers. "There is no such file" is an answer, and an I/O error is none.

A network file system fails with EIO, ESTALE or a timeout while its server is away. That says nothing about the files,
so no caller may take a `DiskError` for a checkpoint that is absent or damaged.
"""

import contextlib
import errno
import fnmatch
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from ft_worker.errors import DiskError

_T = TypeVar("_T")

PATIENCE = 20.0  # seconds
ABOUT_THE_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NOT_ALLOWED = (errno.EACCES, errno.EPERM, errno.EROFS)
# gcsfuse gives EMFILE for a directory that it will not rename.
NOT_SUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EXDEV, errno.EMFILE, errno.EBADF)


def is_failure(error: OSError) -> bool:
    return error.errno not in (None, *ABOUT_THE_PATH, *_NO_ROOM, *_NOT_ALLOWED, *NOT_SUPPORTED)


def retry(path: str | os.PathLike[str], operation: Callable[[], _T]) -> _T:
    """Repeat an operation on `path` while the disk fails, and raise DiskError if that goes on for `PATIENCE`."""
    deadline, pause = None, 0.01
    while True:
        try:
            return operation()
        except Exception as error:
            cause = os_error_in(error)
            if cause is None or isinstance(cause, DiskError) or not is_failure(cause):
                raise
            deadline = deadline or time.monotonic() + PATIENCE  # a first try that has hung is not the last
            if time.monotonic() >= deadline:
                raise DiskError(cause.errno, cause.strerror, os.fspath(path)) from error
        time.sleep(pause := min(2 * pause, 1.0))


def os_error_in(error: BaseException | None) -> OSError | None:
    """torch hides the error of a file behind one about its zip format."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return error


@contextlib.contextmanager
def suppress_answers(*others: type[Exception]) -> Iterator[None]:
    """As `contextlib.suppress(OSError, *others)`, but it lets a failure of the disk through."""
    try:
        yield
    except OSError as error:
        if is_failure(error):
            raise
    except others:
        pass


def glob(folder: Path, pattern: str) -> list[Path]:
    """Match the names in one folder. Depending on the release, `Path.glob` takes a failure for an empty folder."""
    with suppress_answers():
        return [folder / name for name in fnmatch.filter(retry(folder, lambda: os.listdir(folder)), pattern)]
    return []


def exists(path: str | os.PathLike[str]) -> bool:
    """`os.path.exists` takes a failure for a no."""
    with suppress_answers():
        return bool(retry(path, lambda: os.stat(path)))
    return False
