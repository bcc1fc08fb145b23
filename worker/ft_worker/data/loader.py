"""Makes passes over a script's loaders that another attempt can pick up in the middle."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from ft_worker import distributed, torch_private
from ft_worker.data.batch_sampler import Cursor, SamplerProxy, SeededBatchSampler
from ft_worker.data.generators import GeneratorStates, OwnGenerators
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.stream import StreamPass, is_stream_cursor
from ft_worker.data.workers import restart_unshielded_workers, shielding_spawned_workers
from ft_worker.errors import CheckpointError
from ft_worker.identity import datasets
from ft_worker.identity.datasets import Fingerprint
from ft_worker.identity.identity import refuse_or_warn_about_data
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree

_MAX_LOOPS = 8  # whose loaders are remembered
_PERSISTENT_STREAM = "random numbers that a stream's persistent workers draw start anew"


@dataclass
class PassState:
    """How a pass began. With a count of batches and a cursor, it can be resumed. Its fields are in checkpoints."""

    first_rng: dict[str, Any]  # a loader draws its workers' seed, and its shuffle, when the pass starts
    order: dict[str, int] | None  # of a resumable sampler
    batch_size: int | None
    reused_workers: bool
    generators: list[NDArray[np.uint8]] = field(default_factory=list)
    sampler_state: object = None
    length: int | None = None
    world_size: int | None = None
    dealt_samples: int = 0  # that all ranks had used when the world size or batch size last changed in this pass
    dealt_batches: int = 0  # by each rank, until then
    first_batch: Fingerprint | None = None
    workers: int = 0  # the number of workers that loaded the first batch
    own: GeneratorStates = field(default_factory=dict)  # of the generators inside the loader's parts


class LoaderPass:
    def __init__(self, source: Iterable[object], epoch: int | None, name: str) -> None:
        """`name` differs for each pass, and goes into the seeds of its workers."""
        self.info, self.epoch, self._name = LoaderInfo(source), epoch, name
        self.is_exhausted = False
        self._sampler: SeededBatchSampler | None = None
        self._source_state: object = None
        self._stream = None if self.info.stateful_stream is None else StreamPass(self.info)

    @functools.cached_property
    def own_generators(self) -> OwnGenerators:
        return OwnGenerators.of(self.info.loader)

    def start(self, was_used_before: bool, *, is_seed_drawn: bool = False) -> Iterator[Any]:
        """`was_used_before` says that an earlier attempt used the loader, so its persistent workers would be running.

        `is_seed_drawn` says that the caller has made the random draw with which a DataLoader begins a pass.
        """
        info = self.info
        info.set_epoch(self.epoch)
        had_workers = restart_unshielded_workers(info.loader) or torch_private.has_live_workers(info.loader)
        self._set_state(
            PassState(
                rng.capture_host(),
                info.resumable_sampler.order_settings() if info.resumable_sampler is not None else None,
                info.batch_size,
                is_seed_drawn or (info.has_persistent_workers and (had_workers or was_used_before)),
                rng.states_of(info.generators),
                None if info.stateful_sampler is None else copy.deepcopy(info.stateful_sampler.state_dict()),
                info.length,
                distributed.world_size(),
                own=self.own_generators.state(),
            )
        )
        if info.resumable_sampler is not None:
            info.resumable_sampler.set_position(0, 0)
        is_restored = info.is_index_based or (self._stream is not None and had_workers)
        if was_used_before and info.workers and info.has_persistent_workers and not is_restored:
            notice_inexact(_PERSISTENT_STREAM, if_drawn=True)
        return self._track(self._iterate(SeededBatchSampler.begin))

    def resume(self, state_text: str, cursor_text: str, done: int, on_progress: Callable[[], None]) -> Iterator[object]:
        """Begin the pass after `done` batches. The caller restores the global generators afterwards."""
        info = self.info
        info.set_epoch(self.epoch)
        restart_unshielded_workers(info.loader)
        self._set_state(state := self._resharded(PassState(**tree.from_text(state_text)), done))
        is_changed = state.dealt_batches == done
        if self._stream is not None and not is_changed and self._stream.load(cursor_text):
            return self._track(self._stream.resume(self._rewind, on_progress), done)
        is_usable = cursor_text and not (is_changed or is_stream_cursor(cursor_text))
        cursor: Cursor = tree.from_text(cursor_text) if is_usable else {}
        skip = done - state.dealt_batches + state.dealt_samples // self._samples_per_step()
        if is_changed and info.resumable_sampler is None:
            notice_inexact(
                "only a DistributedSampler's data can be dealt anew, so this epoch may repeat or miss samples"
            )
        if info.workers and not getattr(info.loader, "in_order", True):
            notice_inexact("the loader has in_order=False")
        if not isinstance(info.loader, DataLoader | Iterator) and state.own.keys() - self.own_generators.found().keys():
            next(iter(info.loader), None)  # which makes the generators that are left to the first use
        self._rewind()
        if info.resumable_sampler is not None:
            own_samples = (done - state.dealt_batches) * (info.batch_size or 1)
            info.resumable_sampler.set_position(state.dealt_samples, own_samples)
            batches = self._iterate(lambda sampler: sampler.begin(done))
        elif info.is_index_based:
            batches = self._iterate(lambda sampler: self._seek(sampler, cursor, done, skip))
        elif info.stateful_source is not None and cursor.get("held") is not None:
            self._source_state = cursor["held"]
            info.stateful_source.load_state_dict(copy.deepcopy(self._source_state))
            batches = self._iterate(SeededBatchSampler.begin)
            if info.workers:
                notice_inexact("random numbers that a stateful loader's workers draw start anew", if_drawn=True)
        else:
            batches = self._replay(skip, on_progress, is_changed)
        return self._track(batches, done)

    def batches_behind(self, done: int) -> int:
        """Return `done` in batches of the present size and number of ranks, rounded up."""
        return done - self._state.dealt_batches - (-self._state.dealt_samples // self._samples_per_step())

    def cursor(self, done: int) -> str:
        if self._stream is not None:
            return self._stream.cursor()
        if self._sampler is not None and self.info.resumable_sampler is None:
            return tree.as_text(self._sampler.cursor(done))
        return tree.as_text({"held": self._source_state}) if self._source_state is not None else ""

    def samples(self, done: int) -> list[int]:
        """Return the dataset's indices of a recent batch, counted from 1. A stream has none."""
        return self._sampler.samples(done) if self._sampler is not None else []

    def _samples_per_step(self) -> int:
        return distributed.world_size() * (self.info.batch_size or 1)

    def _set_state(self, state: PassState) -> None:
        self._state = state
        self.state_text = tree.as_text(vars(state))  # once, since it goes into every snapshot of the pass

    def _resharded(self, saved: PassState, done: int) -> PassState:
        """Return the state for the present number of ranks and batch size."""
        info, size = self.info, distributed.world_size()
        try:
            if info.resumable_sampler is not None and saved.order is not None:
                info.resumable_sampler.check_order_settings(saved.order)
            elif _differ(saved.length, info.length):
                raise ValueError(
                    f"the dataset's length is {info.length}, but the position was saved with {saved.length}"
                )
        except ValueError as error:
            raise CheckpointError(f"cannot resume in mid-epoch: {error}") from None
        order = info.resumable_sampler.order_settings() if info.resumable_sampler is not None else None
        before = saved.order["num_replicas"] if order and saved.order else saved.world_size or size
        now = order["num_replicas"] if order else size
        if (before, saved.batch_size or info.batch_size) == (now, info.batch_size):
            return saved
        used = saved.dealt_samples + (done - saved.dealt_batches) * (saved.batch_size or 1) * before
        return replace(
            saved,
            order=order,
            batch_size=info.batch_size,
            world_size=size,
            dealt_samples=used,
            dealt_batches=done,
            first_batch=None,
        )

    def _rewind(self) -> None:
        rng.restore(self._state.first_rng)
        rng.set_states(self.info.generators, self._state.generators)
        self.own_generators.rewind(self._state.own)

    def _iterate(self, position: Callable[[SeededBatchSampler], None]) -> Iterator[object]:
        info, state = self.info, self._state
        loader: Iterable[object] = info.loader
        # Starting workers draws their seed, which would not have happened had they been kept alive.
        undoes_seed = state.reused_workers and not torch_private.has_live_workers(info.loader)
        if not info.is_index_based:
            with shielding_spawned_workers(info.loader):
                batches = iter(loader) if self._stream is None else self._stream.start()
            if undoes_seed:
                self._rewind()
            return _without_iter(batches)
        drawn_from = (state.generators or [state.first_rng["torch"]])[0]
        seed = f"{xxhash.xxh3_64_hexdigest(drawn_from.tobytes())}/{distributed.rank()}/{self._name}"
        prefetch = info.workers * (info.loader.prefetch_factor or 0)
        sampler = SeededBatchSampler(info.indices, info.stateful_sampler, seed if info.workers else None, prefetch)
        self._sampler = sampler

        # The loader's iterator keeps this list. It is emptied once used, since a cycle would keep the workers alive.
        to_do = [lambda: position(sampler), *[self._rewind] * undoes_seed]
        with torch_private.replace_sampler(info.loader, SamplerProxy) as proxy, shielding_spawned_workers(info.loader):
            proxy.next_pass = _after(to_do, sampler)
            batches = iter(loader)
        next(_after(to_do, ()), None)  # a loader with no workers has not asked for a batch yet
        return batches

    def _seek(self, sampler: SeededBatchSampler, cursor: Cursor, done: int, skip: int) -> None:
        rng_state, generators, stateful = rng.capture_host(), self.info.generators, self.info.stateful_sampler
        states, own = rng.states_of(generators), self.own_generators.state()

        def rewind() -> None:
            self.own_generators.restore(own)
            rng.restore(rng_state)
            rng.set_states(generators, states)
            if stateful is not None and self._state.sampler_state is not None:
                stateful.load_state_dict(copy.deepcopy(self._state.sampler_state))

        if not sampler.seek(done, skip, cursor, rewind) and cursor:
            refuse_or_warn_about_data(
                "the sampler gives other indices than before, so this epoch would repeat or miss samples. "
                "Have it draw from torch's, NumPy's or Python's global generator, or give it a state_dict"
            )

    def _replay(self, count: int, on_progress: Callable[[], None], may_fall_short: bool) -> Iterator[object]:
        info = self.info
        if info.workers and self._state.reused_workers:
            notice_inexact(_PERSISTENT_STREAM, if_drawn=True)
        batches, found, rng_state = self._iterate(SeededBatchSampler.begin), 0, None
        for found, batch in enumerate(itertools.islice(batches, count), 1):
            if found == 1:
                rng_state = rng.digest()
                self._compare_first(batch)
            on_progress()
        if found < count and not may_fall_short:
            raise CheckpointError(f"the loader has {found} batches, but the checkpoint is at batch {count}")
        if rng_state not in (None, rng.digest()):
            notice_inexact(
                "the loader draws from the training's random streams, so its order may have changed", if_drawn=True
            )
        return batches

    def _compare_first(self, batch: object) -> None:
        """Refuse a replayed pass that begins with another batch, as an iterator that was shuffled beforehand may."""
        saved = self._state.first_batch
        if saved and self._state.workers != self.info.workers:
            notice_inexact("a stream has another number of workers, so this epoch may repeat or miss samples")
        elif saved and datasets.difference(datasets.fingerprint(batch), saved):
            advice = ". Give run.batches the loader, not an iterator" * isinstance(self.info.loader, Iterator)
            refuse_or_warn_about_data(
                f"the loader gives other batches than before, so its data or their order differ{advice}"
            )

    def _track(self, batches: Iterator[object], done: int = 0) -> Iterator[object]:
        """Pass the batches on, while moving a progress bar and noting what a resume will need."""
        info = self.info
        progress_bar, stateful_source = info.progress_bar, info.stateful_source if self._stream is None else None
        if progress_bar is not None:
            progress_bar.update(done)
        # The first batch is noted if a resume would read it again. Persistent workers would draw it differently.
        is_first = not (done or info.is_index_based or info.has_persistent_workers)
        is_first &= stateful_source is None and self._stream is None
        for batch in batches:
            if is_first:
                is_first = False
                self._set_state(replace(self._state, first_batch=datasets.fingerprint(batch), workers=info.workers))
            if stateful_source is not None:  # now, since it may be gone once the pass has ended
                self._source_state = copy.deepcopy(stateful_source.state_dict())
            yield batch
            if progress_bar is not None:
                progress_bar.update()
        self.is_exhausted = True
        if progress_bar is not None:
            progress_bar.close()


class SavedLoader(TypedDict, total=False):
    """What a loader carries from one pass to the next. These keys are in checkpoints."""

    generators: list[NDArray[np.uint8]]
    length: int | None
    is_steady: bool  # the last two passes had the same loader and length
    is_exhausted: bool
    seeded_anew: (
        list[bool] | None
    )  # the generators that were newly seeded as the last pass began. None if it was the first
    # For a loader or sampler with a state of its own, how the last pass began and where it ended.
    bookmark: str
    cursor: str
    done: int
    epoch: int | None
    world_size: int


class LoaderStates:
    """Saves and restores what the loader of each of the script's loops carries from one pass to the next."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[LoaderPass, list[torch.Generator], SavedLoader]] = {}  # by loop
        self._pending: dict[str, SavedLoader] = {}  # from an earlier attempt, until the script reaches that loop
        self._restored: list[torch.Generator] = []

    def load_state(self, saved: Mapping[str, SavedLoader]) -> None:
        self._pending = dict(saved)

    def state(self) -> dict[str, SavedLoader]:
        state = dict(self._pending)
        for loop, (last, generators, saved) in self._last.items():
            state[loop] = {"is_exhausted": last.is_exhausted, **saved, "generators": rng.states_of(generators)}
        return state

    def restore(self, loop: str, source: Iterable[object], *, is_under_way: bool, is_late: bool = False) -> bool:
        """Put the loader back as an earlier attempt left it, and return whether one had used it.

        `is_late` says that the script has passed the position, and may have made or seeded the generators since.
        """
        if (saved := self._pending.pop(loop, None)) is None:
            return False
        last = LoaderPass(source, saved.get("epoch"), "")
        length = last.info.length
        if saved.get("is_steady") and _differ(length, saved["length"]):
            raise CheckpointError(f"cannot resume: the dataset's length is {length}, but it was {saved['length']}")
        if "cursor" in saved and not is_under_way and saved["world_size"] == distributed.world_size():
            # Samplers disagree on what their state means between passes, so the end of the last one is played again.
            rng_state, own = rng.capture_host(), last.own_generators.state()
            rest = last.resume(saved["bookmark"], saved["cursor"], saved["done"], lambda: None)
            for _ in rest if saved["is_exhausted"] else ():
                pass
            rng.restore(rng_state)
            last.own_generators.rewind(own)
        generators = last.info.generators
        for at, (generator, state) in enumerate(zip(generators, saved["generators"], strict=False)):
            if not any(generator is each for each in self._restored):  # loaders may share one
                if not (is_late and _begins_anew(last.info, at, saved)):
                    rng.set_states([generator], [state])
                self._restored.append(generator)
        self._last[loop] = last, generators, saved.copy()
        return True

    def keep_as_they_are(self, generators: Iterable[object]) -> None:
        """They have been restored at the position, and the script may seed them anew before it gets to their loops."""
        self._restored += [each for each in generators if isinstance(each, torch.Generator)]

    def resume_pass(
        self, loop: str, current: LoaderPass, state_text: str, cursor: str, done: int, on_progress: Callable[[], None]
    ) -> Iterator[Any]:
        """Begin a pass of which an earlier attempt had finished `done` batches, and return the rest."""
        was_exhausted = loop in self._last and self._last[loop][2].get("is_exhausted")
        self.begin(loop, current, is_resumed=True)
        # The pass replays its own draws, and others may have drawn from its generators since it began.
        states = rng.states_of(self._restored)
        batches = current.resume(state_text, cursor, done, on_progress)
        if was_exhausted:  # a sampler may draw as it ends, and the saved generators have that draw
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        rng.set_states(self._restored, states)
        return batches

    def begin(self, loop: str, current: LoaderPass, *, is_resumed: bool = False) -> None:
        info, last = current.info, self._last.pop(loop, None)
        is_steady = last is not None and last[0].info.loader is info.loader and last[2].get("length") == info.length
        self._last[loop] = current, info.generators, {"length": info.length, "is_steady": is_steady}
        is_later = last is not None and not is_resumed
        earlier = last[2].get("seeded_anew") if last else None
        self._last[loop][2]["seeded_anew"] = list(map(_is_newly_seeded, info.generators)) if is_later else earlier
        if len(self._last) > _MAX_LOOPS:
            del self._last[next(iter(self._last))]

    def end(self, loop: str, done: int) -> None:
        if loop in self._last and done:
            last, _, saved = self._last[loop]
            if last.info.carries_state:
                saved |= {"bookmark": last.state_text, "cursor": last.cursor(done), "done": done, "epoch": last.epoch}
                saved |= {"is_exhausted": last.is_exhausted, "world_size": distributed.world_size()}


def _is_newly_seeded(generator: torch.Generator) -> bool:
    return torch.equal(
        generator.get_state(), torch.Generator(generator.device).manual_seed(generator.initial_seed()).get_state()
    )


def _begins_anew(info: LoaderInfo, at: int, saved: SavedLoader) -> bool:
    """Whether the script seeds a generator for each epoch. Its state cannot show that if the seed never changes."""
    if "seeded_anew" not in saved or info.has_persistent_workers:  # `Run` may have given it the generator
        return False
    generator, seeded_anew = info.generators[at], saved["seeded_anew"]
    rng.set_states([earlier := torch.Generator(generator.device)], [saved["generators"][at]])
    if earlier.initial_seed() != generator.initial_seed():
        return True
    if seeded_anew is None and not _is_newly_seeded(earlier):
        problem = "the generator of a new loader goes on where it was, which is wrong if each epoch seeds it anew"
        notice_inexact(f"{problem}. Make the loader before the loops, or add the epoch to the seed", if_drawn=True)
    return bool(seeded_anew and seeded_anew[at])


def _differ(length: int | None, other: int | None) -> bool:
    return length is not None and other is not None and length != other


def _without_iter(batches: Iterator[object]) -> Iterator[object]:
    """A loader that is its own iterator begins anew with each `iter`, so a `for` must not be given it again."""
    while True:
        try:
            batch = next(batches)
        except StopIteration:
            return
        yield batch


def _after(to_do: list[Callable[[], None]], items: Iterable[object]) -> Iterator[object]:
    while to_do:
        to_do.pop()()
    yield from items
