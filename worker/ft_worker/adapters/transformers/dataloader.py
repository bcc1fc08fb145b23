"""A training's passes over its loader, which can be picked up where an earlier attempt left them.

Unlike a `LoaderPass`, this leaves the workers' seeds alone, so the batches are those that the script gets
under torchrun.
Accelerate's loaders read one batch ahead, in the training's own random streams. So a pass notes those streams at its
start and before its last two fetches. A resumed pass skips up to there, makes both fetches again, and compares the last
batch with the one that it had. If they differ, it reads the pass from its start, and refuses if they still do.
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
from ft_worker.adapters.generators import Generators
from ft_worker.data.batch_sampler import SamplerProxy
from ft_worker.data.introspection import LoaderInfo
from ft_worker.data.workers import restart_unshielded_workers, shielding_spawned_workers
from ft_worker.distributed import Peers
from ft_worker.identity.identity import IdentityCheck
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import rng, tree
from ft_worker.state.rng import RngStateCache
from ft_worker.state.serialize import serialize

Mark = dict[str, Any]  # the random streams, and the counters of the loader's parts

_COMPARED = 4096  # elements of each tensor in a batch
_MOST_PARTS = 16
_NOTHING = object()


@dataclass
class Bookmark:
    start: Mark
    birth: Mark | None = None  # the start of the earlier pass whose persistent workers this one uses
    fetches: list[Mark] = field(default_factory=list)  # before the last two
    done: int = 0
    digest: int = 0  # of the last batch
    is_exhausted: bool = False
    have_workers_drawn: bool = False


class ResumableLoaders:
    def __init__(self, trainer: Any, check: IdentityCheck, sign_of_life: Callable[[], None]) -> None:
        base = _base_of(trainer.callback_handler.train_dataloader)
        loading = _within([getattr(base, "dataset", None), trainer.data_collator], "dataset", "data_collator")
        dealing = _within([base], "batch_sampler", "sampler")
        self.counters = Counters([*loading, *dealing, trainer.eval_dataset])
        self._loading, self._sign_of_life, self._streams = loading, sign_of_life, RngStateCache()
        self._bookmark: Bookmark | None = None
        self._births: dict[int, Mark] = {}  # by loader
        self._draws, self._check = Draws(), check
        self._has_drawn_from_training = False

    def position(self) -> dict[str, Any] | None:
        if self._bookmark is None:
            return None
        has_drawn = self._bookmark.have_workers_drawn or bool(self._draws)
        return vars(self._bookmark) | {"have_workers_drawn": has_drawn}

    def start(self, loader: Any) -> Iterator[Any]:
        base = _base_of(loader)
        restart_unshielded_workers(base)
        if torch_private.has_live_workers(base):
            had_drawn = self._bookmark is not None and self._bookmark.have_workers_drawn
            self._bookmark = Bookmark(self._mark(), self._births.get(id(base)), have_workers_drawn=had_drawn)
        else:
            self._bookmark, self._draws = Bookmark(self._mark()), Draws()
            self._births = {id(base): self._bookmark.start}
        with self._starting_workers(base):
            batches = iter(loader)
        return self._noting(batches, base)

    def resume(self, loader: Any, saved: dict[str, Any]) -> Iterator[Any]:
        """All ranks call it together, since a loader may have collectives. The caller restores the streams after it."""
        base, bookmark, peers = _base_of(loader), Bookmark(**saved), Peers.of_default_group()
        restart_unshielded_workers(base)
        skip = peers.decide(self._skippable(loader, bookmark), min)
        batches, digest = self._reach(loader, bookmark, skip)
        first = digest
        # Other data give the same batch twice. Random numbers from a source that cannot be seen do not.
        for _ in range(2 if skip else 1):
            if peers.decide(digest != bookmark.digest, any):
                first, (batches, digest) = digest, self._reach(loader, bookmark, 0)
        cause = ""
        if getattr(base, "num_workers", 0) and not getattr(base, "in_order", True):
            cause = "the loader has in_order=False"
        elif bookmark.birth and self._may_have_drawn(bookmark):
            cause = "random numbers that persistent workers draw start anew"
        elif digest != bookmark.digest and (digest != first or self._has_drawn_from_training):
            cause = (
                "the loader gave another batch than before, as it does each time, so samples may repeat or be missed"
            )
        if cause:
            notice_inexact(cause)
        if peers.decide(digest != bookmark.digest and not cause, any):
            self._check.refuse_or_warn(["the loader gives another batch than it did at this step"], is_about_data=True)
        if bookmark.is_exhausted:
            next(batches, None)
        self._bookmark, self._births = bookmark, {id(base): bookmark.birth or bookmark.start}
        return self._noting(batches, None)

    def _skippable(self, loader: Any, bookmark: Bookmark) -> int:
        """Return how many batches need not be loaded. Those after them go to the workers that they would have."""
        parts = LoaderInfo(_base_of(loader))
        if not parts.is_index_based or hasattr(loader, "slice_fn"):  # Accelerate's dispatcher loads for all ranks
            return 0
        if parts.workers and self._may_have_drawn(bookmark):
            return 0
        return max(bookmark.done - 3, 0) // (parts.workers or 1) * (parts.workers or 1)

    def _may_have_drawn(self, bookmark: Bookmark) -> bool:
        """What a worker draws from its copy of a dataset's or collator's generator cannot be seen."""
        values = (value for each in self._loading for value in getattr(each, "__dict__", {}).values())
        return bookmark.have_workers_drawn or any(map(Generators.is_generator, values))

    def _reach(self, loader: Any, bookmark: Bookmark, skip: int) -> tuple[Iterator[Any], int]:
        """Return the rest of the pass, and a digest of the batch before it."""
        base, batch = _base_of(loader), _NOTHING
        if torch_private.has_live_workers(base):
            torch_private.end_workers(base)
        with self._starting_workers(base), contextlib.ExitStack() as undo:
            if bookmark.birth:
                self._go_back(bookmark.birth)
                start_workers(base)
            self._go_back(bookmark.start)
            if skip:
                stand_in = undo.enter_context(torch_private.replace_sampler(base, SamplerProxy))
                stand_in.next_pass = _after(skip, stand_in.original)
            batches, after_first = iter(loader), None
            for number in range(skip, bookmark.done):
                if (back := number - bookmark.done) >= -len(bookmark.fetches):
                    if back == -2 and after_first:
                        self._has_drawn_from_training = _shares_streams(after_first, bookmark.fetches[0]["rng"])
                    self._go_back(bookmark.fetches[back])
                batch = next(batches, _NOTHING)
                if number == 0 and LoaderInfo(base).is_stream:
                    after_first = rng.capture_host()
                self._sign_of_life()
        return batches, _digest(batch)

    def _noting(self, batches: Iterator[Any], unstarted: Any) -> Iterator[Any]:
        bookmark = self._bookmark
        assert bookmark is not None
        while True:
            mark = self._mark()
            with self._starting_workers(unstarted):  # Accelerate's loaders do that at the first fetch
                batch, unstarted = next(batches, _NOTHING), None
            if batch is _NOTHING:
                bookmark.is_exhausted = True
                return
            bookmark.fetches, bookmark.done = [*bookmark.fetches[-1:], mark], bookmark.done + 1
            bookmark.digest = _digest(batch)  # now, since `compute_loss` may take things out of it
            yield batch

    @contextlib.contextmanager
    def _starting_workers(self, base: Any) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if isinstance(base, DataLoader) and base.num_workers:
                undo.enter_context(self._draws.watching(base))
                undo.enter_context(shielding_spawned_workers(base))
            yield

    def _mark(self) -> Mark:
        return {"rng": self._streams.capture(), "counters": self.counters.state_dict()}

    def _go_back(self, mark: Mark) -> None:
        rng.restore(mark["rng"])
        self.counters.load_state_dict(mark["counters"])


def start_workers(loader: Any) -> None:
    """Persistent workers draw a seed when they start, which an earlier attempt's had done."""
    if LoaderInfo(base := _base_of(loader)).is_index_based:
        with torch_private.replace_sampler(base, SamplerProxy) as stand_in:
            stand_in.next_pass = iter(())
            iter(base)
    else:
        iter(base)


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


def _shares_streams(after_first: dict[str, Any], expected: dict[str, Any]) -> bool:
    """A shuffle buffer is filled differently if training has drawn from the same stream between the batches."""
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


# State in a loader's parts that have no `state_dict`: its dataset, sampler and collator.


_NUMBERS = (int, float, bool)
_ABSENT = object()
_OWN_PID = "own pid"  # transformers' collators seed their generator anew unless this process has made it


class Counters:
    """The generators of some objects, and their numbers that have changed. It is cheap enough for each batch."""

    def __init__(self, owners: Iterable[Any]) -> None:
        self._tables = [getattr(each, "__dict__", {}) for each in owners]
        self._first = [dict(each) for each in self._tables]

    def state_dict(self) -> list[Any]:
        return [
            (
                _changed_numbers(table, first),
                {key: Generators.state_dict(value) for key, value in table.items() if Generators.is_generator(value)},
            )
            for table, first in zip(self._tables, self._first, strict=True)
        ]

    def load_state_dict(self, saved: list[Any]) -> None:
        for table, first, (numbers, generators) in zip(self._tables, self._first, saved, strict=False):
            if numbers is not None:
                table.update({key: first[key] for key in _changed_numbers(table, first) or () if key in first})
                table.update({key: os.getpid() if value == _OWN_PID else value for key, value in numbers.items()})
            for key in [
                key for key, value in table.items() if Generators.is_generator(value) and key not in generators
            ]:
                table[key] = None  # its owner makes it on first use
            for key, state in generators.items():
                table[key] = Generators.load_state_dict(table.get(key), *state)


def _changed_numbers(table: dict[str, Any], first: dict[str, Any]) -> dict[str, Any] | None:
    """Return None if something else has changed too: the numbers may describe that, as one of a cached shard does."""
    changed = {key: value for key, value in table.items() if value is not first.get(key, _ABSENT)}
    if all(type(value) in _NUMBERS or Generators.is_generator(value) for value in changed.values()):
        numbers = {key: value for key, value in changed.items() if type(value) in _NUMBERS}
        return numbers | {key: _OWN_PID for key in numbers if "pid" in key.lower() and numbers[key] == os.getpid()}
    return None


# Notices whether a loader's workers draw random numbers, without changing what they draw.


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
        self._streams = _digest_of_generators()

    def collate(self, samples: Any) -> Any:
        batch = self.plain_collate(samples)
        if not self._flag.value and _digest_of_generators() != self._streams:
            self._flag.value = True
        return batch


def _digest_of_generators() -> int:
    """Not of CUDA's streams, which a forked worker cannot read."""
    return hash(serialize(rng.capture_host(), is_canonical=True)[0])
