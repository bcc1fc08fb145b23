"""The training loaders of a fit, as passes that can be picked up where an earlier attempt left them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker import torch_private
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.loader import LoaderPass, LoaderStates
from ft_worker.errors import CheckpointError
from ft_worker.state import rng
from ft_worker.state.rng import RngStateCache


class ResumableLoaders:
    def __init__(self, sign_of_life: Callable[[], None]) -> None:
        self.feeds, self.sign_of_life = LoaderStates(), sign_of_life
        self.streams_at_position: dict[str, Any] | None = None
        self.is_parked = False  # a resumed fit is on its way to its position, and Lightning's own passes are empty
        self._taps: list[_Tap] = []
        self._marks: list[Any] | None = None  # for the next pass to begin at
        self._used_before: list[Any] = []
        self._streams = RngStateCache()
        self._before_fetch: dict[str, Any] = {}

    @property
    def batch_size(self) -> int | None:
        return self._taps[0].info.batch_size if self._taps else None

    def taps(self, loaders: list[Any], epoch: int) -> list["_Tap"]:
        """Return what an epoch iterates over in the place of `loaders`."""
        marks, self._marks = self._marks or [None] * len(loaders), None
        if len(marks) != len(loaders):
            raise CheckpointError(f"cannot resume: the fit has {len(loaders)} training loaders, and had {len(marks)}")
        self._taps = [
            _Tap(self, loader, index, epoch, mark)
            for index, (loader, mark) in enumerate(zip(loaders, marks, strict=True))
        ]
        return self._taps

    def note_fetch(self) -> None:
        """Lightning reads one batch ahead of a loader with no length, so its position is that before the last fetch."""
        self._before_fetch = {"marks": self._mark(), "rng": self._streams.capture()}

    def position(self, is_ahead: bool) -> dict[str, Any]:
        return self._before_fetch if is_ahead else {"marks": self._mark(), "rng": None}

    def end_epoch(self) -> None:
        for each in self._taps:
            each.end_pass()

    def take_up(self, loaders: list[Any], position: dict[str, Any] | None) -> None:
        """Put the loaders back as they were. With a `position`, the next epoch to be iterated begins there."""
        self.is_parked, self._marks = False, position["marks"] if position else None
        self.streams_at_position = position["rng"] if position else None
        for index, loader in enumerate(loaders):
            if torch_private.has_live_workers(loader) and LoaderInfo(loader).has_persistent_workers:
                torch_private.end_workers(loader)
            if self.feeds.restore(_key(index), loader, is_under_way=position is not None):
                self._used_before.append(loader)

    def take_earlier_use(self, loader: Any) -> bool:
        """Say whether an earlier attempt has used the loader. Only its first pass in this attempt is told so."""
        found = any(loader is each for each in self._used_before)
        self._used_before = [each for each in self._used_before if each is not loader]
        return found

    def batches_behind(self) -> int:
        return max(each.batches_behind() for each in self._taps)

    def _mark(self) -> list[Any]:
        return [each.mark() for each in self._taps]


class _Tap:
    """One loader in one epoch. Beside a longer loader it makes several passes."""

    def __init__(self, supply: ResumableLoaders, loader: Any, index: int, epoch: int, mark: Any) -> None:
        self.info = LoaderInfo(loader)
        self._supply, self._loader, self._key, self._epoch, self._saved = supply, loader, _key(index), epoch, mark
        self._feed: LoaderPass | None = None
        self._passes = self._done = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer has the loader itself."""
        return operator.getitem, ([self._loader], 0)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        if self._supply.is_parked:
            return iter(())
        if saved is not None:
            return _Pass(self._counting(self._resume(*saved)))
        self.end_pass()
        self._feed, self._passes, self._done = None, self._passes + 1, 0
        if self.info.is_index_based and not self.info.workers:
            # Such a loader shuffles when its first batch is asked for, and hooks and other loaders may draw until then.
            torch_private.draw_worker_seed(self._loader)
            return _Pass(self._counting(self._start_later()))
        return _Pass(self._counting(self._begin().start(self._supply.take_earlier_use(self._loader))))

    def mark(self) -> Any:
        if self._feed is None or not self._done:
            return None
        return self._passes, self._done, self._feed.state_text, self._feed.cursor(self._done)

    def batches_behind(self) -> int:
        return self._feed.batches_behind(self._done) if self._feed else 0

    def end_pass(self) -> None:
        if self._feed is not None:
            self._supply.feeds.end(self._key, self._done)

    def _new_feed(self) -> LoaderPass:
        self._feed = LoaderPass(self._loader, None, f"{self._epoch}/{self._key}/{self._passes}")
        return self._feed

    def _begin(self) -> LoaderPass:
        self._supply.feeds.begin(self._key, feed := self._new_feed())
        return feed

    def _start_later(self) -> Iterator[Any]:
        yield from self._begin().start(False, is_seed_drawn=True)

    def _resume(self, passes: int, done: int, bookmark: str, cursor: str) -> Iterator[Any]:
        supply, self._passes, self._done = self._supply, passes, done
        supply.take_earlier_use(self._loader)
        batches = supply.feeds.resume_pass(self._key, self._new_feed(), bookmark, cursor, done, supply.sign_of_life)
        if supply.streams_at_position:
            rng.restore(supply.streams_at_position)
        return batches

    def _counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._done += 1
            yield batch


class _Pass(Iterator[Any]):
    """A copy of the Trainer has None in its place, as Lightning arranges for a loader's own iterator."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _key(index: int) -> str:
    return f"0/{index}"
