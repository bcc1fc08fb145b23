"""Deals with the iterators and loaders around `Run`'s loops that would not resume exactly by themselves."""

import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType, GeneratorType

import torch
import xxhash
from torch.utils.data import DataLoader

from ft_worker.attributes.loader_iterators import held_by
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files
from ft_worker.protocol.client import notice_inexact
from ft_worker.torch_private import has_live_workers
from ft_worker.training import heap_scan
from ft_worker.training.dataset_check import fingerprint_of

# The iterators that count, with what to write instead.
_COUNTING: dict[type, str] = {
    enumerate: "Write run.enumerate in the place of enumerate",
    itertools.islice: "Leave it out, and begin the loop's body with `if run.batch >= limit: break`",
    zip: "For an index, write run.batch or run.enumerate. For data, write run.batches(zip(...)) or run.batches(loader)",
}
_STARTING_ANEW: tuple[type, ...] = (type(iter(range(0))), type(iter([])), itertools.count, itertools.cycle)


class IteratorCheck:
    """Refuses an iterator that counts around a training loop of `Run`'s, as `enumerate` does. It would start anew."""

    def __init__(self) -> None:
        """Call it as `Run` is entered. A generator that is running then holds the whole training."""
        self._outside = {id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe(1))}
        self._checked_places: set[tuple[tuple[str, int], ...]] = set()

    def on_training(self, is_also_wanted: Callable[[type], bool]) -> list[object]:
        """Call it from inside the loop's generator. It looks once for each place in the script.

        A walk of the heap is slow, so it returns the objects of other kinds that it has met, if it has looked.
        """
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # this one would make a cycle
        if (place := tuple((each.f_code.co_filename, each.f_lineno) for each in frames)) in self._checked_places:
            return []
        self._checked_places.add(place)
        found = heap_scan.objects_of(lambda kind: kind in _COUNTING or is_also_wanted(kind))
        for wrapper in (each for each in found if type(each) in _COUNTING):
            inner = _iterators_in(wrapper)
            if any(self._leads_to_loop(each, frames) for each in inner) and (
                type(wrapper) is not zip or any(map(_starts_anew, inner))
            ):
                problem = f"{type(wrapper).__name__} around a loop of Run's would start anew after a resume"
                raise CheckpointError(f"{problem}. {_COUNTING[type(wrapper)]}")
        return [each for each in found if type(each) not in _COUNTING]

    def _leads_to_loop(self, iterator: object, frames: list[FrameType]) -> bool:
        """Whether it reads from the running loop of `Run`'s, directly or through other generators such as tqdm's."""
        if type(iterator) is GeneratorType:
            return iterator.gi_frame in frames and id(iterator.gi_code) not in self._outside
        is_builtin = type(iterator) in (*_COUNTING, map, filter)
        return is_builtin and any(self._leads_to_loop(each, frames) for each in _iterators_in(iterator))


class PersistentLoaders:
    """The loaders with persistent workers and no generator that there were as `Run` was entered.

    Such a loader draws its workers' seed from torch's global generator once in a process, so a restarted script would
    draw once more than an uninterrupted one. A loader that the script passes to `run.batches` gets a generator of its
    own. For the others, each saved state of the global generators says which had started their workers. A resume lends
    those a generator until they have started them again.
    """

    def __init__(self, found: Iterable[DataLoader[object]]) -> None:
        """Call it before anything is loaded, so that the seed and the keys are the same in each attempt."""
        persistent = [each for each in found if getattr(each, "persistent_workers", False) and each.generator is None]
        self._seed = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data)
        self._not_given = weakref.WeakValueDictionary({id(each): each for each in persistent})
        self._lent: list[DataLoader[object]] = []
        keys = list(map(_key_of, persistent))
        self._by_key = dict(zip(keys, map(weakref.ref, persistent), strict=True))
        # A resume could not tell which of two equal loaders had started, so neither may draw from the global generator.
        self._set_started({key for key in keys if keys.count(key) > 1})
        for key, loader in zip(keys, persistent, strict=True):
            if key in self._started:
                loader.generator = self._new_generator()

    def state(self) -> dict[str, list[str]]:
        """Return the entry to save beside the state of the global generators, if there are any such loaders."""
        for key in self._unstarted:
            if has_live_workers(self._by_key[key]()):
                self._set_started({*self._started, key})
        return {"started_loaders": self._started} if self._by_key else {}

    def resume(self, started: list[str] | None) -> None:
        """`started` is None in the state of older releases, under which no loader drew from the global generator."""
        self._set_started({*self._started, *(key for key in self._by_key if started is None or key in started)})
        if not self._by_key.keys() >= set(started or ()):
            notice_inexact(
                "a loader with persistent workers is not as it was, and draws from torch's generator again. "
                "Make it with generator=torch.Generator()",
                if_drawn=True,
            )

    def lend_generators(self, started: list[str] | None) -> None:
        """Call it wherever the global generators are restored, with the entry that was saved beside them."""
        self.take_back_generators()
        for key, reference in self._by_key.items():
            loader, had_started = reference(), started is None or key in started
            if loader is not None and loader.generator is None and had_started and not has_live_workers(loader):
                loader.generator = self._new_generator()
                self._lent.append(loader)

    def take_back_generators(self, *, only_used: bool = False) -> None:
        for loader in self._lent:
            if not only_used or has_live_workers(loader):
                loader.generator, self._lent = None, [each for each in self._lent if each is not loader]

    def give_own_generator(self, source: object) -> None:
        """`source` is a loader, or holds one as tqdm and prefetchers do."""
        if loaders := dict(self._not_given):
            for key in [id(source)] if id(source) in loaders else heap_scan.nearest_inside(source, loaders):
                if (loader := self._not_given.pop(key)).generator is None or loader in self._lent:
                    loader.generator = self._new_generator()
                    self._lent = [each for each in self._lent if each is not loader]

    def _set_started(self, keys: set[str]) -> None:
        """Note the loaders that have started their workers, in this attempt or an earlier one."""
        self._started, self._unstarted = sorted(keys), [key for key in self._by_key if key not in keys]

    def _new_generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)


def _key_of(loader: DataLoader[object]) -> str:
    """Return what a restart knows a loader by. Floats count roughly, since their last bits may differ there."""
    data = [(name, *part[:2], f"{part[3]:.4g}") for name, part in sorted(fingerprint_of(loader.dataset).items())]
    return files.digest([data, type(loader.sampler).__name__, loader.batch_size, loader.num_workers])


def _is_loader_iterator(kind: type) -> bool:
    return getattr(kind, "__module__", "") == DataLoader.__module__ and hasattr(kind, "__next__")


def _iterators_in(wrapper: object) -> list[object]:
    """Return the iterators that it holds, also inside a tuple, which is where `zip` and `map` keep theirs."""
    return [each for each in held_by(wrapper) if hasattr(type(each), "__next__")]


def _starts_anew(iterator: object) -> bool:
    is_loop = type(iterator) is GeneratorType and iterator.gi_code.co_name == "batches" and not iterator.gi_running
    return is_loop or isinstance(iterator, _STARTING_ANEW) or _is_loader_iterator(type(iterator))
