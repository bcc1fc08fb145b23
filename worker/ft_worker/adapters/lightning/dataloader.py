"""The training loaders of a fit, as passes that can be picked up where an earlier attempt left them."""

import operator
from collections.abc import Callable, Iterator, Sized
from typing import Any

from ft_worker import torch_private
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.loader import LoaderPass, LoaderStates
from ft_worker.errors import CheckpointError
from ft_worker.state import rng
from ft_worker.state.rng import RngStateCache

# Where a loader is in its epoch: the passes begun, the batches taken from the last, how that began, and its cursor.
LoaderPosition = tuple[int, int, str, str] | None


class ResumableLoaders:
    def __init__(self, on_progress: Callable[[], None]) -> None:
        """`on_progress` is called for each batch that a resume reads again, so that the rank does not look hung."""
        self.states, self.on_progress = LoaderStates(), on_progress
        self.loads: dict[str, str] = {}  # for "train" and "val": the conditions in which the script last made them
        self.rng_at_position: dict[str, Any] | None = None
        self.yields_nothing = False  # while Lightning begins passes that must not touch the loaders yet
        self._wrapped: list[_EpochLoader] = []
        self._resume_at: list[LoaderPosition] | None = None  # for the next epoch to be iterated
        self._used_before: list[Any] = []
        self._rng = RngStateCache()
        self._before_fetch: dict[str, Any] = {}

    @property
    def batch_size(self) -> int | None:
        return self._wrapped[0].info.batch_size if self._wrapped else None

    def wrap(self, loaders: list[Any], epoch: int) -> list["_EpochLoader"]:
        """Return what an epoch iterates over in the place of `loaders`."""
        saved, self._resume_at = self._resume_at or [None] * len(loaders), None
        if len(saved) != len(loaders):
            raise CheckpointError(f"cannot resume: the fit has {len(loaders)} training loaders, and had {len(saved)}")
        self._wrapped = [_EpochLoader(self, each, index, epoch, saved[index]) for index, each in enumerate(loaders)]
        return self._wrapped

    def before_fetch_ahead(self) -> None:
        """Lightning reads one batch ahead of a loader with no length, so its position is that before the last fetch."""
        self._before_fetch = self.position(is_ahead=False) | {"rng": self._rng.capture()}

    def position(self, is_ahead: bool) -> dict[str, Any]:
        return self._before_fetch if is_ahead else {"marks": [each.position() for each in self._wrapped], "rng": None}

    def end_epoch(self) -> None:
        for each in self._wrapped:
            each.end_pass()

    def restore(self, loaders: list[Any], position: dict[str, Any] | None) -> None:
        """Put the loaders back as they were. With a `position`, the next epoch to be iterated begins there."""
        self.yields_nothing = False
        self._resume_at, self.rng_at_position = (position["marks"], position["rng"]) if position else (None, None)
        for index, loader in enumerate(loaders):
            if torch_private.has_live_workers(loader) and LoaderInfo(loader).has_persistent_workers:
                torch_private.end_workers(loader)
            if self.states.restore(_key(index), loader, is_under_way=position is not None):
                self._used_before.append(loader)

    def pop_earlier_use(self, loader: Any) -> bool:
        """Say whether an earlier attempt has used the loader. Only its first pass in this attempt is told so."""
        found = any(loader is each for each in self._used_before)
        self._used_before = [each for each in self._used_before if each is not loader]
        return found

    def last_samples(self) -> list[int]:
        """Return the indices of the batch that was last fetched, if there is one loader and it has a length."""
        return self._wrapped[0].last_samples() if len(self._wrapped) == 1 else []

    def batches_behind(self) -> int:
        return max(each.batches_behind() for each in self._wrapped)


class _EpochLoader:
    """One loader in one epoch. Beside a longer loader it makes several passes."""

    def __init__(self, owner: ResumableLoaders, loader: Any, index: int, epoch: int, saved: LoaderPosition) -> None:
        self.info = LoaderInfo(loader)
        self._owner, self._loader, self._key, self._epoch, self._saved = owner, loader, _key(index), epoch, saved
        self._pass: LoaderPass | None = None
        self._passes = self._done = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer has the loader itself."""
        return operator.getitem, ([self._loader], 0)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved, None
        if self._owner.yields_nothing:
            return iter(())
        return _Batches(self._counting(self._start() if saved is None else self._resume(*saved)))

    def position(self) -> LoaderPosition:
        if self._pass is None or not self._done:
            return None
        return self._passes, self._done, self._pass.state_text, self._pass.cursor(self._done)

    def batches_behind(self) -> int:
        return self._pass.batches_behind(self._done) if self._pass else 0

    def last_samples(self) -> list[int]:
        return self._pass.samples(self._done) if self._pass and isinstance(self.info.indices, Sized) else []

    def end_pass(self) -> None:
        if self._pass is not None:
            self._owner.states.end(self._key, self._done)

    def _new_pass(self) -> LoaderPass:
        self._pass = LoaderPass(self._loader, None, f"{self._epoch}/{self._key}/{self._passes}")
        return self._pass

    def _begin_pass(self) -> LoaderPass:
        self._owner.states.begin(self._key, new := self._new_pass())
        return new

    def _start(self) -> Iterator[Any]:
        self.end_pass()
        self._pass, self._passes, self._done = None, self._passes + 1, 0
        if self.info.is_index_based and not self.info.workers:
            # Such a loader shuffles when its first batch is asked for, and hooks and other loaders may draw until then.
            torch_private.draw_worker_seed(self._loader)
            return self._start_at_first_batch()
        return self._begin_pass().start(self._owner.pop_earlier_use(self._loader))

    def _start_at_first_batch(self) -> Iterator[Any]:
        yield from self._begin_pass().start(False, is_seed_drawn=True)

    def _resume(self, passes: int, done: int, pass_state: str, cursor: str) -> Iterator[Any]:
        owner, self._passes, self._done = self._owner, passes, done
        owner.pop_earlier_use(self._loader)
        batches = owner.states.resume_pass(self._key, self._new_pass(), pass_state, cursor, done, owner.on_progress)
        if owner.rng_at_position:
            rng.restore(owner.rng_at_position)
        return batches

    def _counting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self._done += 1
            yield batch


class _Batches(Iterator[Any]):
    """A copy of the Trainer has None in its place, as Lightning arranges for a loader's own iterator."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _key(index: int) -> str:
    return f"0/{index}"
