"""One pass over a loader that can be picked up where an earlier attempt left it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from ft_worker import torch_private
from ft_worker.checkpoint import rng
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.data.sampler import ResumableDistributedSampler
from ft_worker.data.workers import shielding_spawned_workers


@dataclass
class Bookmark:
    """What a pass needs, besides a count of batches, to go on in another attempt. It is saved with each rank."""

    first_rng: dict[str, Any]  # a loader draws its workers' seed, and its shuffle, when the pass starts
    order: dict[str, Any] | None  # of a resumable sampler
    batch_size: int | None
    reused_workers: bool


class Feed:
    def __init__(self, loader: Iterable[Any], epoch: int | None) -> None:
        self._loader = loader
        self._sampler, self._batch_size = _resumable_sampler(loader)
        self.generator = getattr(loader, "generator", None)
        if epoch is not None:
            for owner in _epoch_owners(loader):
                owner.set_epoch(epoch)
        order = self._sampler._order() if self._sampler is not None else None
        reused_workers = torch_private.has_live_workers(loader)
        self.bookmark = Bookmark(rng.capture_host(self.generator), order, self._batch_size, reused_workers)

    def start(self, *, keep_rng: bool = False) -> Iterator[Any]:
        """Begin the pass. With `keep_rng`, do not let the start of persistent workers draw from the random streams."""
        if self._sampler is not None:
            self._sampler.start_sample_idx = 0
        batches = self._iterate()
        if keep_rng and torch_private.has_live_workers(self._loader) and not self.bookmark.reused_workers:
            self.bookmark.reused_workers = True
            rng.restore(self.bookmark.first_rng, self.generator)
        return batches

    def resume(self, bookmark: Bookmark, done: int, heartbeat: Callable[[], None]) -> Iterator[Any]:
        """Begin the pass after `done` batches. The caller restores the random streams afterwards."""
        self._check(bookmark)
        self.bookmark = bookmark
        rng.restore(bookmark.first_rng, self.generator)
        if self._sampler is not None and self._batch_size is not None:
            self._sampler.start_sample_idx = done * self._batch_size
            return self._iterate()
        batches = self._iterate()
        if bookmark.reused_workers:
            rng.restore(bookmark.first_rng, self.generator)
        for count in range(done):
            try:
                next(batches)
            except StopIteration:
                raise CheckpointError(
                    f"the loader has {count} batches, but the checkpoint is at batch {done}"
                ) from None
            heartbeat()
        return batches

    def _iterate(self) -> Iterator[Any]:
        with shielding_spawned_workers(self._loader):
            return iter(self._loader)

    def _check(self, saved: Bookmark) -> None:
        if self._sampler is None or saved.order is None:
            return
        try:
            self._sampler._check_order(saved.order)
        except ValueError as error:
            raise CheckpointError(f"cannot resume in mid-epoch: {error}") from None
        if saved.batch_size != self._batch_size:
            raise CheckpointError(
                f"cannot resume in mid-epoch: the batch size is {self._batch_size}, "
                f"but the position was saved with {saved.batch_size}"
            )


def _resumable_sampler(loader: Iterable[Any]) -> tuple[ResumableDistributedSampler | None, int | None]:
    """Return the loader's resumable sampler and the samples in a batch, if batches can be skipped by counting."""
    if isinstance(loader, DataLoader):
        batching = loader.batch_sampler
        if batching is None and isinstance(loader.sampler, ResumableDistributedSampler):
            return loader.sampler, 1
        if type(batching) is BatchSampler and isinstance(batching.sampler, ResumableDistributedSampler):
            return batching.sampler, batching.batch_size
    return None, None


def _epoch_owners(loader: Iterable[Any]) -> list[Any]:
    batching = getattr(loader, "batch_sampler", None)
    candidates = [loader, getattr(loader, "sampler", None), batching, getattr(batching, "sampler", None)]
    return list({id(each): each for each in candidates if hasattr(each, "set_epoch")}.values())
