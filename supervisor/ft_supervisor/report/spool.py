"""A list that may grow as long as the log. Once it is long, it is in a temporary file."""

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
        return self._from(0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spool | list) and list(self) == list(other)

    def __getitem__(self, index: int) -> _T:
        return next(self._from(range(len(self))[index]))

    def append(self, item: _T) -> None:
        if len(self._batch) == _BATCH:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            data = pickle.dumps(self._batch)
            self._file.seek(0, os.SEEK_END)
            self._file.write(len(data).to_bytes(8, "little") + data)
            self._batch, self._batches = [], self._batches + 1
        self._batch.append(item)

    def extend(self, items: Iterable[_T]) -> None:
        for item in items:
            self.append(item)

    def latest(self, limit: int) -> Iterator[tuple[int, _T]]:
        """Yield the last items, each after its number. The first of all is number 1."""
        start = max(len(self) - limit, 0)
        return enumerate(self._from(start), start + 1)

    def _from(self, start: int) -> Iterator[_T]:
        position = 0
        for first in range(0, self._batches * _BATCH, _BATCH):
            assert self._file is not None
            self._file.seek(position)
            size = int.from_bytes(self._file.read(8), "little")
            position += 8 + size
            if first + _BATCH > start:
                yield from pickle.loads(self._file.read(size))[max(start - first, 0) :]
        yield from self._batch[max(start - self._batches * _BATCH, 0) :]
