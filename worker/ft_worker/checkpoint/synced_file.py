"""A checkpoint's file as it is written: it tells of its progress, and goes on from what a killed writer has left."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

OnProgress = Callable[[int], object]  # it is given a count of bytes, and may raise to end the write

_WRITE_BYTES = 1 << 20
# The page cache can take a whole checkpoint, and one fsync at its end would look like a hung disk for minutes.
_SYNC_BYTES = 128 << 20


@contextlib.contextmanager
def synced(path: Path, on_progress: OnProgress) -> Iterator[BinaryIO]:
    """On leaving, the disk has exactly what was written. If the file began with the same bytes, those have stayed."""
    with open(path, "r+b" if (is_there := path.exists()) else "wb", buffering=0) as opened:
        try:
            with io.BufferedWriter(raw := _File(opened, is_there, on_progress)) as file:
                yield file
                file.flush()
                raw.finish()
        except Exception:
            # After a failed fsync, the page cache may show bytes that the disk lacks. Nobody must go on from those.
            with contextlib.suppress(OSError):
                opened.truncate(0)
            raise


class _File(io.RawIOBase):
    def __init__(self, file: io.FileIO, is_comparing: bool, on_progress: OnProgress) -> None:
        self._file, self._is_comparing, self._on_progress = file, is_comparing, on_progress
        self.name = file.name
        self._position = self._synced = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        """An injected fault cuts a file short, and goes back to write it again."""
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (offset, whence) != (0, os.SEEK_CUR):
            self._stop_comparing()
            self._position = self._file.seek(offset, whence)
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._stop_comparing()
        return self._file.truncate(size)

    def write(self, data: "ReadableBuffer") -> int:
        """It may take only a part, and the buffered writer then calls again."""
        part = memoryview(data)[:_WRITE_BYTES]
        count = self._skip(part) or self._file.write(part)
        self._position += count
        if self._position - self._synced >= _SYNC_BYTES:
            self._sync()
        self._on_progress(count)
        return count

    def finish(self) -> None:
        self._stop_comparing()
        self._sync()

    def _skip(self, part: memoryview) -> int:
        """Return how many of these bytes the file has already."""
        if self._is_comparing:
            if (there := self._file.read(len(part))) and there == part[: len(there)].tobytes():
                return len(there)
            self._stop_comparing()
        return 0

    def _stop_comparing(self) -> None:
        if self._is_comparing:
            self._is_comparing = False
            self._file.truncate(self._file.seek(self._position))

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = self._position
