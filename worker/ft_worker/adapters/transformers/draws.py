"""Notices whether a loader's workers draw random numbers, without changing what they draw."""

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

from ft_worker.checkpoint import rng
from ft_worker.memory.freeze import freeze


class Draws:
    def __init__(self) -> None:
        self._flag: Any = None  # in memory that the workers share

    def __bool__(self) -> bool:
        return self._flag is not None and bool(self._flag.value)

    @contextlib.contextmanager
    def watching(self, loader: Any) -> Iterator[None]:
        """Watch the workers that a DataLoader starts in this scope."""
        if self._flag is None:
            self._flag = multiprocessing.RawValue("b")
        spy = _Spy(self._flag, loader.worker_init_fn, loader.collate_fn)
        loader.worker_init_fn, loader.collate_fn = spy.start, spy.collate
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = spy.plain_start, spy.plain_collate


class _Spy:
    def __init__(self, flag: Any, start: Any, collate: Any) -> None:
        self._flag, self.plain_start, self.plain_collate = flag, start, collate
        self._streams: int | None = None

    def start(self, worker: int) -> None:
        if self.plain_start is not None:
            self.plain_start(worker)
        self._streams = _digest()

    def collate(self, samples: Any) -> Any:
        batch = self.plain_collate(samples)
        if not self._flag.value and _digest() != self._streams:
            self._flag.value = True
        return batch


def _digest() -> int:
    """Not of CUDA's streams, which a forked worker cannot read."""
    return hash(freeze(rng.capture_host(), is_canonical=True)[0])
