"""One pass over a loader that can be picked up where an earlier attempt left it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from ft_worker import collectives, torch_private
from ft_worker.checkpoint import rng, tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.data.anatomy import Anatomy
from ft_worker.data.dealer import Dealer, StandIn
from ft_worker.data.workers import restart_unshielded_workers, shielding_spawned_workers
from ft_worker.identity import datasets
from ft_worker.identity.check import object_to_data
from ft_worker.identity.datasets import Fingerprint
from ft_worker.protocol.reports import notice_inexact


@dataclass
class Bookmark:
    """How a pass began. With a count of batches and a cursor, another attempt can go on from it."""

    first_rng: dict[str, Any]  # a loader draws its workers' seed, and its shuffle, when the pass starts
    order: dict[str, Any] | None  # of a resumable sampler
    batch_size: int | None
    reused_workers: bool
    generators: list[Any] = field(default_factory=list)
    sampler_state: Any = None
    length: int | None = None
    world_size: int | None = None
    dealt_samples: int = 0  # used by all ranks before their number, or the batch size, last changed in this pass
    dealt_batches: int = 0  # by each rank, until then
    first_batch: Fingerprint | None = None
    workers: int = 0  # that have made it

    @classmethod
    def read(cls, saved: Any) -> "Bookmark":
        if isinstance(saved, str):
            return cls(**tree.from_text(saved))
        generator = saved["first_rng"]["loader"]  # format 1
        return cls(**saved, generators=[] if generator is None else [generator])


class Feed:
    def __init__(self, source: Iterable[Any], epoch: int | None, name: str) -> None:
        """`name` is that of the pass, and differs from any other's."""
        self.parts, self.epoch, self._name = Anatomy(source), epoch, name
        self.is_exhausted = False
        self._dealer: Dealer | None = None
        self._held: Any = None

    def start(self, was_used_before: bool, *, is_seed_drawn: bool = False) -> Iterator[Any]:
        """`was_used_before`: by an earlier attempt, whose persistent workers would still be running.

        `is_seed_drawn`: the caller has made the draw with which a DataLoader begins a pass.
        """
        parts = self.parts
        self._set_epoch()
        had_workers = restart_unshielded_workers(parts.loader) or torch_private.has_live_workers(parts.loader)
        self._mark(
            Bookmark(
                rng.capture_host(),
                parts.counted._order() if parts.counted is not None else None,
                parts.batch_size,
                is_seed_drawn or (parts.has_persistent_workers and (had_workers or was_used_before)),
                rng.states_of(parts.generators),
                None if parts.stateful_sampler is None else copy.deepcopy(parts.stateful_sampler.state_dict()),
                parts.length,
                collectives.world_size(),
            )
        )
        if parts.counted is not None:
            parts.counted._deal(0, 0)
        if was_used_before and parts.workers and parts.has_persistent_workers and not parts.deals_indices:
            notice_inexact("random numbers that a stream's persistent workers draw start anew", if_drawn=True)
        return self._shown(self._iterate(Dealer.begin))

    def resume(self, bookmark: Bookmark, cursor_text: str, done: int, heartbeat: Callable[[], None]) -> Iterator[Any]:
        """Begin the pass after `done` batches. The caller restores the random streams afterwards."""
        parts = self.parts
        self._set_epoch()
        restart_unshielded_workers(parts.loader)
        self._mark(marked := self._dealt_anew(bookmark, done))
        is_changed = marked.dealt_batches == done
        cursor = tree.from_text(cursor_text) if cursor_text and not is_changed else {}
        skip = (
            done - marked.dealt_batches + marked.dealt_samples // (collectives.world_size() * (parts.batch_size or 1))
        )
        if is_changed and parts.counted is None:
            notice_inexact(
                "only a DistributedSampler's data can be dealt anew, so this epoch may repeat or miss samples"
            )
        if parts.workers and not getattr(parts.loader, "in_order", True):
            notice_inexact("the loader has in_order=False")
        self._rewind()
        if parts.counted is not None:
            parts.counted._deal(marked.dealt_samples, (done - marked.dealt_batches) * (parts.batch_size or 1))
            batches = self._iterate(lambda dealer: dealer.begin(done))
        elif parts.deals_indices:
            batches = self._iterate(lambda dealer: self._seek(dealer, cursor, done, skip))
        elif parts.holder is not None and cursor.get("held") is not None:
            self._held = cursor["held"]
            parts.holder.load_state_dict(copy.deepcopy(self._held))
            batches = self._iterate(Dealer.begin)
            if parts.workers:
                notice_inexact("random numbers that a stateful loader's workers draw start anew", if_drawn=True)
        else:
            batches = self._replay(skip, heartbeat, is_changed)
        return self._shown(batches, done)

    def batches_behind(self, done: int) -> int:
        """Return `done` in batches of the present size and number of ranks, rounded up."""
        samples = collectives.world_size() * (self.parts.batch_size or 1)
        return done - self.bookmark.dealt_batches - (-self.bookmark.dealt_samples // samples)

    def cursor(self, done: int) -> str:
        if self._dealer is not None and self.parts.counted is None:
            return tree.as_text(self._dealer.cursor(done))
        return tree.as_text({"held": self._held}) if self._held is not None else ""

    def _set_epoch(self) -> None:
        if self.epoch is not None:
            self.parts.set_epoch(self.epoch)

    def _mark(self, bookmark: Bookmark) -> None:
        self.bookmark = bookmark
        self.bookmark_text = tree.as_text(vars(bookmark))  # once, since it goes into every snapshot of the pass

    def _dealt_anew(self, saved: Bookmark, done: int) -> Bookmark:
        parts, size = self.parts, collectives.world_size()
        try:
            if parts.counted is not None and saved.order is not None:
                parts.counted._check_order(saved.order)
            elif None not in (saved.length, parts.length) and saved.length != parts.length:
                raise ValueError(
                    f"the dataset's length is {parts.length}, but the position was saved with {saved.length}"
                )
        except ValueError as error:
            raise CheckpointError(f"cannot resume in mid-epoch: {error}") from None
        order = parts.counted._order() if parts.counted is not None else None
        before = saved.order["num_replicas"] if order and saved.order else saved.world_size or size
        if (before, saved.batch_size or parts.batch_size) == (
            order["num_replicas"] if order else size,
            parts.batch_size,
        ):
            return saved
        used = saved.dealt_samples + (done - saved.dealt_batches) * (saved.batch_size or 1) * before
        return replace(
            saved,
            order=order,
            batch_size=parts.batch_size,
            world_size=size,
            dealt_samples=used,
            dealt_batches=done,
            first_batch=None,
        )

    def _rewind(self) -> None:
        rng.restore(self.bookmark.first_rng)
        rng.set_states(self.parts.generators, self.bookmark.generators)

    def _iterate(self, position: Callable[[Dealer], None]) -> Iterator[Any]:
        parts, bookmark = self.parts, self.bookmark
        loader: Iterable[Any] = parts.loader
        # Starting workers draws their seed, which would not have happened had they been kept alive.
        undoes_seed = bookmark.reused_workers and not torch_private.has_live_workers(parts.loader)
        if not parts.deals_indices:
            with shielding_spawned_workers(parts.loader):
                batches = iter(loader)
            if undoes_seed:
                self._rewind()
            return _drawn_from(batches)
        drawn_from = (bookmark.generators or [bookmark.first_rng["torch"]])[0]
        seed = f"{xxhash.xxh3_64_hexdigest(drawn_from.tobytes())}/{collectives.rank()}/{self._name}"
        prefetch = parts.workers * (parts.loader.prefetch_factor or 0)
        self._dealer = dealer = Dealer(parts.indices, parts.stateful_sampler, seed if parts.workers else None, prefetch)

        # Emptied once used. The loader's iterator keeps this list, and a cycle would put off the end of its workers.
        to_do = [lambda: position(dealer), *[self._rewind] * undoes_seed]
        with torch_private.dealing_from(parts.loader, StandIn) as stand_in, shielding_spawned_workers(parts.loader):
            stand_in.next_pass = _after(to_do, dealer)
            batches = iter(loader)
        next(_after(to_do, ()), None)  # a loader with no workers has not asked for a batch yet
        return batches

    def _seek(self, dealer: Dealer, cursor: dict[str, Any], done: int, skip: int) -> None:
        streams, generators, sampler = rng.capture_host(), self.parts.generators, self.parts.stateful_sampler
        states = rng.states_of(generators)

        def rewind() -> None:
            rng.restore(streams)
            rng.set_states(generators, states)
            if sampler is not None and self.bookmark.sampler_state is not None:
                sampler.load_state_dict(copy.deepcopy(self.bookmark.sampler_state))

        if not dealer.seek(done, skip, cursor, rewind) and cursor:
            object_to_data(
                "the sampler gives other indices than before, so this epoch would repeat or miss samples. "
                "Have it draw from torch's, NumPy's or Python's global generator, or give it a state_dict"
            )

    def _replay(self, count: int, heartbeat: Callable[[], None], may_fall_short: bool) -> Iterator[Any]:
        parts = self.parts
        if parts.workers and self.bookmark.reused_workers:
            notice_inexact("random numbers that a stream's persistent workers draw start anew", if_drawn=True)
        batches, found, streams = self._iterate(Dealer.begin), 0, None
        for found, batch in enumerate(itertools.islice(batches, count), 1):
            if found == 1:
                streams = rng.digest()
                self._compare_first(batch)
            heartbeat()
        if found < count and not may_fall_short:
            raise CheckpointError(f"the loader has {found} batches, but the checkpoint is at batch {count}")
        if streams not in (None, rng.digest()):
            notice_inexact(
                "the loader draws from the training's random streams, so its order may have changed", if_drawn=True
            )
        return batches

    def _compare_first(self, batch: Any) -> None:
        """A pass that is read again must begin with the same batch. An iterator may have drawn its order elsewhere."""
        saved = self.bookmark.first_batch
        if saved and self.bookmark.workers != self.parts.workers:
            notice_inexact("a stream has another number of workers, so this epoch may repeat or miss samples")
        elif saved and datasets.difference(datasets.fingerprint(batch), saved):
            advice = ". Give run.batches the loader, not an iterator" * isinstance(self.parts.loader, Iterator)
            object_to_data(f"the loader gives other batches than before, so its data or their order differ{advice}")

    def _shown(self, batches: Iterator[Any], done: int = 0) -> Iterator[Any]:
        bar, holder = self.parts.bar, self.parts.holder
        if bar is not None:
            bar.update(done)
        # Only a pass that would be read again, and not by persistent workers, whose random streams start anew.
        is_first = holder is None and not (done or self.parts.deals_indices or self.parts.has_persistent_workers)
        for batch in batches:
            if is_first:
                is_first = False
                self._mark(replace(self.bookmark, first_batch=datasets.fingerprint(batch), workers=self.parts.workers))
            if holder is not None:  # now, since it may no longer be had once the pass has ended
                self._held = copy.deepcopy(holder.state_dict())
            yield batch
            if bar is not None:
                bar.update()
        self.is_exhausted = True
        if bar is not None:
            bar.close()


def _drawn_from(batches: Iterator[Any]) -> Iterator[Any]:
    """A loader that is its own iterator begins anew with each `iter`, so a `for` must not be given it again."""
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        yield batch


def _after(to_do: list[Callable[[], None]], items: Iterable[Any]) -> Iterator[Any]:
    while to_do:
        to_do.pop()()
    yield from items
