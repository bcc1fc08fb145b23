"""One pass over a loader that can be picked up where an earlier attempt left it."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from ft_worker import distributed, torch_private
from ft_worker.data.batch_sampler import SamplerProxy, SeededBatchSampler
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.workers import restart_unshielded_workers, shielding_spawned_workers
from ft_worker.errors import CheckpointError
from ft_worker.identity import datasets
from ft_worker.identity.datasets import Fingerprint
from ft_worker.identity.identity import object_to_data
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree


@dataclass
class PassState:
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
    def read(cls, saved: Any) -> "PassState":
        if isinstance(saved, str):
            return cls(**tree.from_text(saved))
        generator = saved["first_rng"]["loader"]  # format 1
        return cls(**saved, generators=[] if generator is None else [generator])


class LoaderPass:
    def __init__(self, source: Iterable[Any], epoch: int | None, name: str) -> None:
        """`name` is that of the pass, and differs from any other's."""
        self.info, self.epoch, self._name = LoaderInfo(source), epoch, name
        self.is_exhausted = False
        self._dealer: SeededBatchSampler | None = None
        self._held: Any = None

    def start(self, was_used_before: bool, *, is_seed_drawn: bool = False) -> Iterator[Any]:
        """`was_used_before`: by an earlier attempt, whose persistent workers would still be running.

        `is_seed_drawn`: the caller has made the draw with which a DataLoader begins a pass.
        """
        parts = self.info
        self._set_epoch()
        had_workers = restart_unshielded_workers(parts.loader) or torch_private.has_live_workers(parts.loader)
        self._mark(
            PassState(
                rng.capture_host(),
                parts.counted._order() if parts.counted is not None else None,
                parts.batch_size,
                is_seed_drawn or (parts.has_persistent_workers and (had_workers or was_used_before)),
                rng.states_of(parts.generators),
                None if parts.stateful_sampler is None else copy.deepcopy(parts.stateful_sampler.state_dict()),
                parts.length,
                distributed.world_size(),
            )
        )
        if parts.counted is not None:
            parts.counted._deal(0, 0)
        if was_used_before and parts.workers and parts.has_persistent_workers and not parts.is_index_based:
            notice_inexact("random numbers that a stream's persistent workers draw start anew", if_drawn=True)
        return self._shown(self._iterate(SeededBatchSampler.begin))

    def resume(self, bookmark: PassState, cursor_text: str, done: int, heartbeat: Callable[[], None]) -> Iterator[Any]:
        """Begin the pass after `done` batches. The caller restores the random streams afterwards."""
        parts = self.info
        self._set_epoch()
        restart_unshielded_workers(parts.loader)
        self._mark(marked := self._dealt_anew(bookmark, done))
        is_changed = marked.dealt_batches == done
        cursor = tree.from_text(cursor_text) if cursor_text and not is_changed else {}
        skip = (
            done - marked.dealt_batches + marked.dealt_samples // (distributed.world_size() * (parts.batch_size or 1))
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
        elif parts.is_index_based:
            batches = self._iterate(lambda dealer: self._seek(dealer, cursor, done, skip))
        elif parts.holder is not None and cursor.get("held") is not None:
            self._held = cursor["held"]
            parts.holder.load_state_dict(copy.deepcopy(self._held))
            batches = self._iterate(SeededBatchSampler.begin)
            if parts.workers:
                notice_inexact("random numbers that a stateful loader's workers draw start anew", if_drawn=True)
        else:
            batches = self._replay(skip, heartbeat, is_changed)
        return self._shown(batches, done)

    def batches_behind(self, done: int) -> int:
        """Return `done` in batches of the present size and number of ranks, rounded up."""
        samples = distributed.world_size() * (self.info.batch_size or 1)
        return done - self.bookmark.dealt_batches - (-self.bookmark.dealt_samples // samples)

    def cursor(self, done: int) -> str:
        if self._dealer is not None and self.info.counted is None:
            return tree.as_text(self._dealer.cursor(done))
        return tree.as_text({"held": self._held}) if self._held is not None else ""

    def _set_epoch(self) -> None:
        if self.epoch is not None:
            self.info.set_epoch(self.epoch)

    def _mark(self, bookmark: PassState) -> None:
        self.bookmark = bookmark
        self.state_text = tree.as_text(vars(bookmark))  # once, since it goes into every snapshot of the pass

    def _dealt_anew(self, saved: PassState, done: int) -> PassState:
        parts, size = self.info, distributed.world_size()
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
        rng.set_states(self.info.generators, self.bookmark.generators)

    def _iterate(self, position: Callable[[SeededBatchSampler], None]) -> Iterator[Any]:
        parts, bookmark = self.info, self.bookmark
        loader: Iterable[Any] = parts.loader
        # Starting workers draws their seed, which would not have happened had they been kept alive.
        undoes_seed = bookmark.reused_workers and not torch_private.has_live_workers(parts.loader)
        if not parts.is_index_based:
            with shielding_spawned_workers(parts.loader):
                batches = iter(loader)
            if undoes_seed:
                self._rewind()
            return _drawn_from(batches)
        drawn_from = (bookmark.generators or [bookmark.first_rng["torch"]])[0]
        seed = f"{xxhash.xxh3_64_hexdigest(drawn_from.tobytes())}/{distributed.rank()}/{self._name}"
        prefetch = parts.workers * (parts.loader.prefetch_factor or 0)
        self._dealer = dealer = SeededBatchSampler(
            parts.indices, parts.stateful_sampler, seed if parts.workers else None, prefetch
        )

        # Emptied once used. The loader's iterator keeps this list, and a cycle would put off the end of its workers.
        to_do = [lambda: position(dealer), *[self._rewind] * undoes_seed]
        with (
            torch_private.replace_sampler(parts.loader, SamplerProxy) as stand_in,
            shielding_spawned_workers(parts.loader),
        ):
            stand_in.next_pass = _after(to_do, dealer)
            batches = iter(loader)
        next(_after(to_do, ()), None)  # a loader with no workers has not asked for a batch yet
        return batches

    def _seek(self, dealer: SeededBatchSampler, cursor: dict[str, Any], done: int, skip: int) -> None:
        streams, generators, sampler = rng.capture_host(), self.info.generators, self.info.stateful_sampler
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
        parts = self.info
        if parts.workers and self.bookmark.reused_workers:
            notice_inexact("random numbers that a stream's persistent workers draw start anew", if_drawn=True)
        batches, found, streams = self._iterate(SeededBatchSampler.begin), 0, None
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
        if saved and self.bookmark.workers != self.info.workers:
            notice_inexact("a stream has another number of workers, so this epoch may repeat or miss samples")
        elif saved and datasets.difference(datasets.fingerprint(batch), saved):
            advice = ". Give run.batches the loader, not an iterator" * isinstance(self.info.loader, Iterator)
            object_to_data(f"the loader gives other batches than before, so its data or their order differ{advice}")

    def _shown(self, batches: Iterator[Any], done: int = 0) -> Iterator[Any]:
        bar, holder = self.info.bar, self.info.holder
        if bar is not None:
            bar.update(done)
        # Only a pass that would be read again, and not by persistent workers, whose random streams start anew.
        is_first = holder is None and not (done or self.info.is_index_based or self.info.has_persistent_workers)
        for batch in batches:
            if is_first:
                is_first = False
                self._mark(replace(self.bookmark, first_batch=datasets.fingerprint(batch), workers=self.info.workers))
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


# What each of the script's loaders carries from one pass to the next: its generators, and any state of its own.


_MOST = 8  # loops whose loaders are remembered


class LoaderStates:
    def __init__(self) -> None:
        self._passes: dict[
            str, tuple[LoaderPass, dict[str, Any]]
        ] = {}  # the last of each loop, and what is known at its end
        self._unclaimed: dict[str, dict[str, Any]] = {}  # from an earlier attempt, until the script reaches that loop
        self._restored: list[Any] = []

    def resume(self, progress: dict[str, Any]) -> None:
        self._unclaimed = dict(progress.get("loaders", {}))
        if "loaders" not in progress and progress["position"][1] > 0:  # format 1 knew of one loader
            generator = progress["rng"]["loader"]
            self._unclaimed[f"{progress['position'][0]}/0"] = {"generators": [] if generator is None else [generator]}

    def state(self) -> dict[str, Any]:
        state = dict(self._unclaimed)
        for loop, (feed, known) in self._passes.items():
            state[loop] = {"is_exhausted": feed.is_exhausted, **known, "generators": rng.states_of(known["generators"])}
        return state

    def restore(self, loop: str, source: Iterable[Any], *, is_under_way: bool) -> bool:
        """Put the loader back as an earlier attempt left it, and return whether one had used it."""
        if (saved := self._unclaimed.pop(loop, None)) is None:
            return False
        feed = LoaderPass(source, saved.get("epoch"), "")
        if (
            saved.get("is_steady")
            and None not in (saved["length"], feed.info.length)
            and saved["length"] != feed.info.length
        ):
            raise CheckpointError(
                f"cannot resume: the dataset's length is {feed.info.length}, but it was {saved['length']}"
            )
        if "cursor" in saved and not is_under_way and saved["world_size"] == distributed.world_size():
            # Samplers disagree on what their state means between passes, so the end of the last one is played again.
            streams = rng.capture_host()
            rest = feed.resume(PassState.read(saved["bookmark"]), saved["cursor"], saved["done"], lambda: None)
            for _ in rest if saved["is_exhausted"] else ():
                pass
            rng.restore(streams)
        generators = feed.info.generators
        for generator, state in zip(generators, saved["generators"], strict=False):
            if not any(generator is each for each in self._restored):  # loaders may share one
                rng.set_states([generator], [state])
                self._restored.append(generator)
        self._passes[loop] = feed, saved | {"generators": generators}
        return True

    def resume_pass(
        self, loop: str, feed: LoaderPass, bookmark: Any, cursor: str, done: int, sign_of_life: Callable[[], None]
    ) -> Iterator[Any]:
        """Begin a pass of which an earlier attempt had finished `done` batches, and return the rest."""
        was_exhausted = loop in self._passes and self._passes[loop][1].get("is_exhausted")
        self.begin(loop, feed)
        # The pass replays its own draws, and others may have drawn from its generators since it began.
        states = rng.states_of(self._restored)
        batches = feed.resume(PassState.read(bookmark), cursor, done, sign_of_life)
        if was_exhausted:  # a sampler may draw as it ends, and the saved streams have that draw
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        rng.set_states(self._restored, states)
        return batches

    def begin(self, loop: str, feed: LoaderPass) -> None:
        before, known = self._passes.pop(loop, (None, {}))
        is_steady = (
            before is not None and before.info.loader is feed.info.loader and known.get("length") == feed.info.length
        )
        self._passes[loop] = (
            feed,
            {"generators": feed.info.generators, "length": feed.info.length, "is_steady": is_steady},
        )
        if len(self._passes) > _MOST:
            del self._passes[next(iter(self._passes))]

    def end(self, loop: str, done: int) -> None:
        feed, known = self._passes.get(loop, (None, {}))
        if feed is not None and (feed.info.holder is not None or feed.info.stateful_sampler is not None) and done:
            known.update(bookmark=feed.state_text, cursor=feed.cursor(done), done=done, epoch=feed.epoch)
            known.update(is_exhausted=feed.is_exhausted, world_size=distributed.world_size())
