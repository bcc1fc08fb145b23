"""Finds log files that were removed while they are open, as by a cleaner of old files, and copies them back."""

import contextlib
import errno
import os

_CHUNK = 1 << 20


def is_removed(path: str, fd: int) -> bool:
    """Say whether the path no longer names the open file."""
    try:
        return not os.path.samestat(os.stat(path), os.fstat(fd))
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ESTALE)


def copy(source: int, target: int, offset: int = 0) -> int:
    """Append what `source` has from `offset` on, and return how far that came. A removed file can be read, too."""
    with contextlib.suppress(OSError):
        end = os.fstat(source).st_size
        while offset < end and (data := os.pread(source, min(_CHUNK, end - offset), offset)):
            offset += os.write(target, data)
    return offset
