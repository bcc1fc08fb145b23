"""A list that may grow as long as the log. Once it is long, it is in a temporary file."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import IO, Generic, TypeVar

_T = TypeVar("_T")
_BATCH = 512


class Spool(Generic[_T]):
    def __init__(self) -> None:
        self._batch: list[_T] = []
        self._file: IO[bytes] | None = None
        self._batches = 0  # in the file

    def __len__(self) -> int:
        return self._batches * _BATCH + len(self._batch)

    def __iter__(self) -> Iterator[_T]:
        position = 0
        for _ in range(self._batches):
            assert self._file is not None
            self._file.seek(position)  # another iterator may have moved it
            batch, position = pickle.load(self._file), self._file.tell()
            yield from batch
        yield from self._batch

    def append(self, item: _T) -> None:
        if len(self._batch) == _BATCH:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.seek(0, os.SEEK_END)
            pickle.dump(self._batch, self._file)
            self._batch, self._batches = [], self._batches + 1
        self._batch.append(item)

    def extend(self, items: Iterable[_T]) -> None:
        for item in items:
            self.append(item)

    def latest(self, limit: int) -> Iterator[tuple[int, _T]]:
        """Yield the last items, each after its number. The first of all is number 1."""
        return itertools.islice(enumerate(self, 1), max(len(self) - limit, 0), None)
