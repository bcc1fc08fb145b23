"""Finds iterators and loaders around `Run`'s loops whose place a resume could not restore."""

import gc
import itertools
import sys
import traceback
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType, GeneratorType

import torch
import xxhash
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ft_worker.errors import CheckpointError
from ft_worker.protocol.client import notice_inexact
from ft_worker.torch_private import has_live_workers, iterator_progress
from ft_worker.training import heap_scan, missing_state
from ft_worker.training.step_counter import StepCounter

# The iterators that count, with what to write instead.
_COUNTING: dict[type, str] = {
    enumerate: "Write run.enumerate in the place of enumerate",
    itertools.islice: "Leave it out, and begin the loop's body with `if run.batch >= limit: break`",
    zip: "For an index, write run.batch or run.enumerate. For data, write run.batches(zip(...)) or run.batches(loader)",
}
_STARTING_ANEW: tuple[type, ...] = (type(iter(range(0))), type(iter([])), itertools.count, itertools.cycle)
# Any other sampler, and a stream, may know its position, or draw each batch afresh.
_STATELESS_SAMPLERS = (SequentialSampler, RandomSampler, DistributedSampler)


class IteratorCheck:
    """Refuses two kinds of iterator that would start anew after a resume.

    One counts around a training loop of `Run`'s, as `enumerate` does. The other is a DataLoader's own, from which the
    script feeds `run.steps` with `next`.
    """

    def __init__(self) -> None:
        """Call it as `Run` is entered. A generator that is running then holds the whole training."""
        self._outside = {frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))}
        self._checked_places: set[tuple[tuple[CodeType, int], ...]] = set()
        self._loaders_seen_at: int | None = None  # the step
        self._batches_taken = weakref.WeakKeyDictionary[object, int]()  # by then, from each loader's iterator

    def allow_loader_iterators(self) -> None:
        self._loaders_seen_at = 0

    def on_training(self, step: int, *, has_loader: bool) -> None:
        """Call it from inside the loop's generator. It looks once for each place in the script."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]  # this one would make a cycle
        if (place := tuple((each.f_code, each.f_lineno) for each in frames)) in self._checked_places:
            return
        self._checked_places.add(place)
        found = heap_scan.objects_of(lambda kind: kind in _COUNTING or _is_loader_iterator(kind))
        for wrapper in (each for each in found if type(each) in _COUNTING):
            inner = _iterators_in(wrapper)
            if any(self._leads_to_loop(each, frames) for each in inner) and (
                type(wrapper) is not zip or any(map(_starts_anew, inner))
            ):
                problem = f"{type(wrapper).__name__} around a loop of Run's would start anew after a resume"
                raise CheckpointError(f"{problem}. {_COUNTING[type(wrapper)]}")
        if not has_loader and self._loaders_seen_at is None:
            self._loaders_seen_at = step
            for each in (each for each in found if type(each) not in _COUNTING):
                indices, count = iterator_progress(each)
                if count and type(indices.sampler if type(indices) is BatchSampler else indices) in _STATELESS_SAMPLERS:
                    self._batches_taken[each] = count

    def on_boundary(self, steps: StepCounter) -> None:
        """A loader's iterator that has moved on by the next step feeds the training, and is not left from a peek."""
        if not self._batches_taken or steps.total == self._loaders_seen_at:
            return
        has_moved = any(iterator_progress(each)[1] > count for each, count in self._batches_taken.items())
        self._batches_taken.clear()
        if has_moved:
            missing_state.refuse(
                "the script takes its batches from a loader's iterator, which would start anew after a resume. Write "
                "`for epoch in run.epochs(count): for batch in run.batches(loader):`, and end both with "
                "`if run.step >= steps: break`"
            )

    def _leads_to_loop(self, iterator: object, frames: list[FrameType]) -> bool:
        """Whether it reads from the running loop of `Run`'s, directly or through other generators such as tqdm's."""
        if type(iterator) is GeneratorType:
            return iterator.gi_frame in frames and iterator.gi_code not in self._outside
        is_builtin = type(iterator) in (*_COUNTING, map, filter)
        return is_builtin and any(self._leads_to_loop(each, frames) for each in _iterators_in(iterator))


class PersistentLoaders:
    """The loaders with persistent workers and no generator that there were as `Run` was entered.

    Such a loader draws its workers' seed from torch's global generator once in a process, so a restarted script would
    draw once more than an uninterrupted one. A loader that the script passes to `run.batches` gets a generator of its
    own. Any other is not `Run`'s to change, so the user is told when it starts its workers.
    """

    def __init__(self, found: Iterable[DataLoader[object]]) -> None:
        """Call it before anything is loaded, so that the seed is the same in each attempt."""
        persistent = (each for each in found if getattr(each, "persistent_workers", False) and each.generator is None)
        self._loaders = weakref.WeakValueDictionary({id(each): each for each in persistent})
        self._seed = xxhash.xxh3_64_intdigest(torch.get_rng_state().numpy().data)
        self._unstarted: list[weakref.ref[DataLoader[object]]] = []

    def watch_unstarted(self) -> None:
        """Call it at the first loop. The code before that makes the same draws in each attempt."""
        self._unstarted = [weakref.ref(each) for each in self._loaders.values() if not has_live_workers(each)]

    def give_own_generator(self, source: object) -> None:
        """`source` is a loader, or holds one as tqdm and prefetchers do."""
        if loaders := dict(self._loaders):
            self.check()
            for key in [id(source)] if id(source) in loaders else heap_scan.nearest_inside(source, loaders):
                if (loader := self._loaders.pop(key)).generator is None:
                    loader.generator = torch.Generator().manual_seed(self._seed)
            self._unstarted = [each for each in self._unstarted if id(each()) in self._loaders]

    def check(self) -> None:
        for reference in self._unstarted:
            loader = reference()
            if loader is not None and loader.generator is None and has_live_workers(loader):
                self._unstarted = []
                notice_inexact(
                    "a loader with persistent workers that run.batches was not given draws from torch's generator "
                    "again after each restart. Make it with generator=torch.Generator()",
                    if_drawn=True,
                )
                return


def _is_loader_iterator(kind: type) -> bool:
    return getattr(kind, "__module__", "") == DataLoader.__module__ and hasattr(kind, "__next__")


def _iterators_in(wrapper: object) -> list[object]:
    """Return the iterators that it holds, also inside a tuple, which is where `zip` and `map` keep theirs."""
    held = (each for some in gc.get_referents(wrapper) for each in (some if type(some) is tuple else [some]))
    return [each for each in held if hasattr(type(each), "__next__")]


def _starts_anew(iterator: object) -> bool:
    is_loop = type(iterator) is GeneratorType and iterator.gi_code.co_name == "batches" and not iterator.gi_running
    return is_loop or isinstance(iterator, _STARTING_ANEW) or _is_loader_iterator(type(iterator))
