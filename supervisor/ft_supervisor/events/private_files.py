"""Log files that only their owner can read: a script's output or traceback may hold its arguments in any form."""

import contextlib
import errno
import os
import stat

_CHUNK = 1 << 20


def opener(path: str, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):  # it may be older, and another user's
        if stat.S_ISREG(mode := os.fstat(fd).st_mode) and mode & 0o077:
            os.fchmod(fd, 0o600)
    return fd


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
