"""Puts a `StreamPass` beneath Accelerate's loader, which reads ahead and may deal the batches out to all ranks."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.stream import StreamPass

_Begin = Callable[[], Iterator[Any]]


class TrainingStream:
    def __init__(self, loader: Any, info: LoaderInfo) -> None:
        """`info` is of the loader inside Accelerate's, or of the script's own."""
        self._loader, self._base, self._pass = loader, info.loader, StreamPass(info)
        self._skip_batches = getattr(loader, "skip_batches", 0)  # after Trainer has loaded a checkpoint of its own
        self._saved, self._restarts = "", 0

    @property
    def is_loaded(self) -> bool:
        return bool(self._saved)

    @property
    def is_exact(self) -> bool:
        return self._pass.is_exact

    def start(self) -> Iterator[Any]:
        return self._through_loader(self._pass.start)

    def cursor(self) -> str:
        return self._pass.cursor()

    def load(self, cursors: list[str], done: int) -> int:
        """Return how many batches `replay` can skip. The cursors are from before the last two fetches."""
        self._saved = cursors[0] if len(cursors) == min(done, 2) > 0 and self._pass.load(cursors[0]) else ""
        return max(done - 2, 0) if self._saved else 0

    def replay(
        self, skip: int, rewind: Callable[[], None], go_on: Callable[[], None], on_progress: Callable[[], None]
    ) -> Iterator[Any]:
        """Return the pass after `skip` batches. `go_on` puts the random generators to where they were then."""
        if not self._pass.load(self._saved):
            return self.start()
        if self._skip_batches:
            self._loader.skip_batches = 0 if skip else self._skip_batches
        if not skip:
            self._restarts += 1
            return self._through_loader(lambda: self._pass.restart(is_new=self._restarts > 1))

        def resume() -> Iterator[Any]:
            # Accelerate has read one batch ahead. It gets its first one again in the place of that, since it fills
            # up the last batch of the epoch from it. One of its batches may be several of the stream's.
            ahead = 0 if self._base is self._loader else self._pass.count // (skip + self._skip_batches + 1)
            first = self._pass.first_batches(ahead, rewind)
            rest = self._pass.resume(rewind, on_progress)
            go_on()
            return itertools.chain(first, rest)

        return self._through_loader(resume)

    def _through_loader(self, begin: _Begin) -> Iterator[Any]:
        return begin() if self._base is self._loader else _through_accelerate(self._loader, begin)


def _through_accelerate(loader: Any, begin: _Begin) -> Iterator[Any]:
    batches = iter(loader)
    loader.base_dataloader = _Beginning(loader, begin)
    yield from batches


class _Beginning:
    """Stands for the loader inside Accelerate's, until that asks for its iterator at the first fetch."""

    def __init__(self, loader: Any, begin: _Begin) -> None:
        self._loader, self._base, self._begin = loader, loader.base_dataloader, begin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __iter__(self) -> Iterator[Any]:
        self._loader.base_dataloader = self._base
        return self._begin()
