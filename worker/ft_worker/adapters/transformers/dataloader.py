"""A training's passes over its loader, which can be picked up where an earlier attempt left them.

Unlike a `LoaderPass`, this leaves the workers' seeds alone, so the batches are those that the script gets under
torchrun. Accelerate's loaders read one batch ahead, and draw from the training's own random generators to do so. So a
pass records those generators at its start and before its last two fetches. A resumed pass skips up to there, makes both
fetches again, and compares the last batch with the one that it had. If they differ, it reads the pass from its start,
and refuses if they still do.
"""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch.utils.data import DataLoader

from ft_worker import torch_private
from ft_worker.adapters.transformers.streams import TrainingStream
from ft_worker.data.batch_sampler import SamplerProxy
from ft_worker.data.generators import OwnGenerators
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.worker_states import States
from ft_worker.data.workers import restart_unshielded_workers, shielding_spawned_workers
from ft_worker.distributed import Peers
from ft_worker.identity.identity import IdentityCheck
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree
from ft_worker.state.implicit_state import generator_state, is_generator, restore_generator
from ft_worker.state.rng import RngStateCache
from ft_worker.state.serialize import serialize
from ft_worker.training.second_loaders import SecondLoaders

_Point = dict[str, Any]  # the random generators, and the attributes of the loader's parts

_COMPARED = 4096  # elements of each tensor in a batch
_MOST_PARTS = 16
_NOTHING = object()
_NUMBERS = (int, float, bool)
_OWN_PID = "own pid"  # transformers' collators seed their generator anew unless this process has made it


@dataclass
class _PassState:
    """The names of the fields are keys in checkpoints."""

    start: _Point
    birth: _Point | None = None  # the start of the earlier pass whose persistent workers this one uses
    fetches: list[_Point] = field(default_factory=list)  # before the last two
    done: int = 0
    digest: int = 0  # of the last batch
    is_exhausted: bool = False
    have_workers_drawn: bool = False
    cursors: list[str] = field(default_factory=list)  # of a stream that has a state, before the last two fetches
    workers: tuple[int, dict[int, States]] | None = None  # their number, and their states after some counts of batches


class ResumableLoaders:
    def __init__(
        self, trainer: Any, check: IdentityCheck, watcher: SecondLoaders, on_progress: Callable[[], None]
    ) -> None:
        base = _base_of(trainer.callback_handler.train_dataloader)
        loading = _within([getattr(base, "dataset", None), trainer.data_collator], "dataset", "data_collator")
        sampling = _within([base], "batch_sampler", "sampler")
        self.attributes = LoaderAttributes([*loading, *sampling, trainer.eval_dataset])
        self._loading, self._on_progress, self._rng = loading, on_progress, RngStateCache()
        self._state: _PassState | None = None
        self._stream: TrainingStream | None = None
        self._worker_starts: dict[int, _Point] = {}  # by loader
        self._draws, self._check = _WorkerDraws(), check
        self._has_drawn_from_training = False
        self._given: States | None = None  # to the workers of a resumed pass, which had begun with `_first_states`
        self._first_states: States = {}
        self._watcher, self._base, self._own = watcher, base, OwnGenerators.of(base)

    def position(self) -> dict[str, Any] | None:
        if self._state is None:
            return None
        has_drawn = self._state.have_workers_drawn or bool(self._draws)
        return vars(self._state) | {"have_workers_drawn": has_drawn, "workers": self._workers_at(self._state.done)}

    def _workers_at(self, done: int) -> tuple[int, dict[int, States]] | None:
        """Return the states from which a resume may begin. For a stream there are none."""
        if (states := self._watcher.workers_of(self._base)) is None:
            return None
        skip = _whole_rounds(done, count := self._base.num_workers)
        first = self._first_states if states.first is self._given else states.first
        return count, {skip: states.after(skip), 0: first}

    def batches_done(self) -> int:
        return self._state.done if self._state else 0

    def start(self, loader: Any) -> Iterator[Any]:
        self._base = base = _base_of(loader)
        restart_unshielded_workers(base)
        if torch_private.has_live_workers(base):
            had_drawn = self._state is not None and self._state.have_workers_drawn
            self._state = _PassState(self._point(), self._worker_starts.get(id(base)), have_workers_drawn=had_drawn)
        else:
            self._state, self._draws = _PassState(self._point()), _WorkerDraws()
            self._worker_starts = {id(base): self._state.start}
        self._stream = _stream_of(loader)
        with self._starting_workers(base):
            batches = self._stream.start() if self._stream else iter(loader)
        return self._recording(batches, base)

    def resume(self, loader: Any, saved: dict[str, Any]) -> Iterator[Any]:
        """All ranks call it, since a loader may have collectives. The caller then restores the generators."""
        base, state, peers = _base_of(loader), _PassState(**saved), Peers.of_default_group()
        restart_unshielded_workers(base)
        self._base = base
        has_other_workers = (state.workers or (0,))[0] not in (0, getattr(base, "num_workers", 0))
        state.workers = None if has_other_workers else state.workers
        self._stream = stream = _stream_of(loader)
        skip = peers.decide(stream.load(state.cursors, state.done) if stream else self._skippable(loader, state), min)
        batches, digest = self._replay(loader, state, skip)
        if stream and peers.decide(not stream.is_exact, any):  # it has tried its start too, and has said so
            state.digest = digest
        first = digest
        # Other data give the same batch twice. Random numbers from a source that cannot be seen do not.
        for _ in range(0 if has_other_workers else 2 if skip else 1):
            if peers.decide(digest != state.digest, any):
                first, (batches, digest) = digest, self._replay(loader, state, 0)
        cause = ""
        if getattr(base, "num_workers", 0) and not getattr(base, "in_order", True):
            cause = "the loader has in_order=False"
        elif has_other_workers and digest != state.digest:
            cause = "the loader has another number of workers, which draw other random numbers"
        elif state.birth and not (state.workers or (stream and stream.is_loaded)) and self._may_have_drawn(state):
            cause = "random numbers that persistent workers draw start anew"
        elif digest != state.digest and (digest != first or self._has_drawn_from_training):
            cause = (
                "the loader gave another batch than before, as it does each time, so samples may repeat or be missed"
            )
        if cause:
            notice_inexact(cause)
        if peers.decide(digest != state.digest and not cause, any):
            self._check.refuse_or_warn(["the loader gives another batch than it did at this step"], is_about_data=True)
        if state.is_exhausted:
            next(batches, None)
        self._state, self._worker_starts = state, {id(base): state.birth or state.start}
        return self._recording(batches, None)

    def _skippable(self, loader: Any, state: _PassState) -> int:
        """Return how many batches need not be loaded. Those after them go to the workers that they would have."""
        info = LoaderInfo(_base_of(loader))
        if not info.is_index_based or hasattr(loader, "slice_fn"):  # Accelerate's dispatcher loads for all ranks
            return 0
        if info.workers and not state.workers and self._may_have_drawn(state):
            return 0
        return _whole_rounds(state.done, info.workers)

    def _may_have_drawn(self, state: _PassState) -> bool:
        """Whether workers may have drawn random numbers. Draws from a dataset's or collator's generator are unseen."""
        values = (value for each in self._loading for value in getattr(each, "__dict__", {}).values())
        return state.have_workers_drawn or any(map(is_generator, values))

    def _replay(self, loader: Any, state: _PassState, skip: int) -> tuple[Iterator[Any], int]:
        """Return the rest of the pass, and a digest of the batch before it."""
        base, batch = _base_of(loader), _NOTHING
        if torch_private.has_live_workers(base):
            torch_private.end_workers(base)
        with self._starting_workers(base), contextlib.ExitStack() as undo:
            stream = self._stream
            if state.birth and not stream:
                self._go_back(state.birth)
                start_workers(base)
            self._go_back(state.start)
            if state.workers:
                self._given, self._first_states = dict(state.workers[1][skip]), state.workers[1][0]
                self._watcher.give_workers(base, self._given, skip)
            if skip and not stream:
                proxy = undo.enter_context(torch_private.replace_sampler(base, SamplerProxy))
                proxy.next_pass = _after(skip, proxy.original)
            rewind, go_on = lambda: self._go_back(state.start), lambda: self._go_back(state.fetches[0])
            batches = stream.replay(skip, rewind, go_on, self._on_progress) if stream else iter(loader)
            after_first = None
            for number in range(skip, state.done):
                if (back := number - state.done) >= -len(state.fetches):
                    if back == -2 and after_first:
                        self._has_drawn_from_training = _shares_generators(after_first, state.fetches[0]["rng"])
                    self._go_back(state.fetches[back])
                batch = next(batches, _NOTHING)
                if number == 0 and LoaderInfo(base).is_stream:
                    after_first = rng.capture_host()
                self._on_progress()
        return batches, _digest(batch)

    def _recording(self, batches: Iterator[Any], unstarted: Any) -> Iterator[Any]:
        state = self._state
        assert state is not None
        while True:
            point, cursor = self._point(), self._stream.cursor() if self._stream else ""
            with self._starting_workers(unstarted):  # Accelerate's loaders do that at the first fetch
                batch, unstarted = next(batches, _NOTHING), None
            if batch is _NOTHING:
                state.is_exhausted = True
                return
            state.fetches, state.done = [*state.fetches[-1:], point], state.done + 1
            if self._stream:  # before the first fetch it has no place yet, so that one's is taken after it
                state.cursors = [*state.cursors[-1:], cursor if state.done > 1 else self._stream.cursor()]
            state.digest = _digest(batch)  # now, since `compute_loss` may take things out of it
            yield batch

    @contextlib.contextmanager
    def _starting_workers(self, base: Any) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if isinstance(base, DataLoader) and base.num_workers:
                if LoaderInfo(base).is_stream and not self._stream:  # the others' workers send their states
                    undo.enter_context(self._draws.watching(base))
                undo.enter_context(shielding_spawned_workers(base))
            yield

    def _point(self) -> _Point:
        return {"rng": self._rng.capture(), "counters": self.attributes.state_dict(), "own": self._own.state()}

    def _go_back(self, point: _Point) -> None:
        rng.restore(point["rng"])
        self.attributes.load_state_dict(point["counters"])
        self._own.restore(point.get("own", {}))


def start_workers(loader: Any) -> None:
    """Start a loader's persistent workers, so that they do not draw their seed again after the resume."""
    if LoaderInfo(base := _base_of(loader)).is_index_based:
        with torch_private.replace_sampler(base, SamplerProxy) as proxy:
            proxy.next_pass = iter(())
            iter(base)
    else:
        iter(base)


def _stream_of(loader: Any) -> TrainingStream | None:
    info = LoaderInfo(_base_of(loader))
    return None if info.stateful_stream is None else TrainingStream(loader, info)


def _whole_rounds(done: int, workers: int) -> int:
    return max(done - 3, 0) // (workers or 1) * (workers or 1)


def _base_of(loader: Any) -> Any:
    """Return the loader inside Accelerate's."""
    return getattr(loader, "base_dataloader", loader)


def _within(owners: list[Any], *names: str) -> list[Any]:
    """Return the objects, and what they hold under these names, and so on."""
    found = [each for each in owners if each is not None]
    for owner in found:
        for each in map(getattr(owner, "__dict__", {}).get, names):
            if each is not None and len(found) < _MOST_PARTS and not any(each is other for other in found):
                found.append(each)
    return found


def _after(count: int, indices: Any) -> Iterator[Any]:
    yield from itertools.islice(indices, count, None)


def _shares_generators(after_first: dict[str, Any], expected: dict[str, Any]) -> bool:
    """A shuffle buffer is filled differently if training has drawn from the same generator between the batches."""
    for name, now in rng.capture_host().items():
        if tree.as_text(now) not in (tree.as_text(after_first[name]), tree.as_text(expected[name])):
            cause = "the loader draws from the training's random streams, so its order may have changed"
            notice_inexact(cause, if_drawn=True)
            return True
    return False


def _digest(batch: Any) -> int:
    digest = xxhash.xxh3_64()

    def add(value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested:
            head = value.detach().reshape(-1)[:_COMPARED].cpu().clone(memory_format=torch.contiguous_format)
            digest.update(head.view(torch.uint8).numpy().tobytes())
        elif isinstance(value, Mapping | list | tuple):
            for each in value.values() if isinstance(value, Mapping) else value:
                add(each)
        elif type(value) in (int, float, str):
            digest.update(ascii(value).encode())

    add(batch)
    return digest.intdigest()


class LoaderAttributes:
    """The state of a dataset, sampler or collator: its generators, and those of its numbers that have changed.

    They have no `state_dict`. This is cheap enough for each batch.
    """

    def __init__(self, owners: Iterable[Any]) -> None:
        self._tables = [getattr(each, "__dict__", {}) for each in owners]
        self._first = [dict(each) for each in self._tables]

    def state_dict(self) -> list[Any]:
        return [
            (
                _changed_numbers(table, first),
                {key: generator_state(value) for key, value in table.items() if is_generator(value)},
            )
            for table, first in zip(self._tables, self._first, strict=True)
        ]

    def load_state_dict(self, saved: list[Any]) -> None:
        for table, first, (numbers, generators) in zip(self._tables, self._first, saved, strict=False):
            if numbers is not None:
                table.update({key: first[key] for key in _changed_numbers(table, first) or () if key in first})
                table.update({key: os.getpid() if value == _OWN_PID else value for key, value in numbers.items()})
            made_later = [key for key in table if is_generator(table[key]) and key not in generators]
            table.update(dict.fromkeys(made_later))  # their owner makes them on first use
            for key, state in generators.items():
                table[key] = restore_generator(table.get(key), *state)


def _changed_numbers(table: dict[str, Any], first: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if something else has changed too: the numbers may describe that, as one of a cached shard does."""
    changed = {key: value for key, value in table.items() if value is not first.get(key, _NOTHING)}
    if all(type(value) in _NUMBERS or is_generator(value) for value in changed.values()):
        numbers = {key: value for key, value in changed.items() if type(value) in _NUMBERS}
        return numbers | {key: _OWN_PID for key in numbers if "pid" in key.lower() and numbers[key] == os.getpid()}
    return None


class _WorkerDraws:
    """Notices whether a loader's workers draw random numbers, without changing what they draw."""

    def __init__(self) -> None:
        self._flag: Any = None  # in memory that the workers share

    def __bool__(self) -> bool:
        return self._flag is not None and bool(self._flag.value)

    @contextlib.contextmanager
    def watching(self, loader: Any) -> Iterator[None]:
        """Watch the workers that a DataLoader starts in this scope. Each gets a copy of this object."""
        if self._flag is None:
            self._flag = multiprocessing.RawValue("b")
        self._own_init, self._own_collate = loader.worker_init_fn, loader.collate_fn
        loader.worker_init_fn, loader.collate_fn = self._init, self._collate
        try:
            yield
        finally:
            loader.worker_init_fn, loader.collate_fn = self._own_init, self._own_collate

    def _init(self, worker: int) -> None:
        if self._own_init is not None:
            self._own_init(worker)
        self._at_init = _digest_of_generators()

    def _collate(self, samples: Any) -> Any:
        batch = self._own_collate(samples)
        if not self._flag.value and _digest_of_generators() != self._at_init:
            self._flag.value = True
        return batch


def _digest_of_generators() -> int:
    """Not of CUDA's generators, which a forked worker cannot read."""
    return hash(serialize(rng.capture_host(), is_canonical=True)[0])
