"""A file that a rank writes its output to. The rank cannot be given another, so a removed one is copied as it grows."""

import contextlib
import os

from ft_supervisor.events import private_files


class OutputFile:
    def __init__(self, path: str) -> None:
        """Raise OSError if it cannot be made."""
        self._path, self._copied = path, 0
        self._copy: int | None = None
        self._fd = private_files.opener(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def for_rank(self) -> int:
        return os.dup(self._fd)

    def is_whole(self) -> bool:
        if (copy := self._copy) is None:
            return not private_files.is_removed(self._path, self._fd)
        with contextlib.suppress(OSError):
            return os.fstat(self._fd).st_size <= self._copied and not private_files.is_removed(self._path, copy)
        return True

    def mend(self) -> None:
        """Its folder must exist."""
        if private_files.is_removed(self._path, self._fd if self._copy is None else self._copy):
            self._close_copy()
            with contextlib.suppress(OSError):
                self._copy, self._copied = private_files.opener(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 0
        if self._copy is not None:
            self._copied = private_files.copy(self._fd, self._copy, self._copied)

    def close(self) -> None:
        self._close_copy()
        os.close(self._fd)

    def _close_copy(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            os.close(copy)
