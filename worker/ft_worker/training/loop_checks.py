"""Refuses a loop of `Run`'s inside an iterator that counts, since that would count from 0 again after a resume."""

import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ft_worker import torch_private
from ft_worker.errors import CheckpointError
from ft_worker.training import missing_state

_WRAPPERS = (enumerate, itertools.islice, zip)
_STARTING_ANEW: tuple[type, ...] = (type(iter(range(0))), type(iter([])), itertools.count, itertools.cycle)
_ADVICE: dict[type, str] = {
    enumerate: "Write run.enumerate in the place of enumerate",
    itertools.islice: "Leave it out, and begin the loop's body with `if run.batch >= limit: break`",
    zip: "For an index, write run.batch or run.enumerate. For data, write run.batches(zip(...)) or run.batches(loader)",
}


class Wrappers:
    def __init__(self) -> None:
        """Call it as `Run` is entered. A generator that is running then holds the whole training."""
        self._outside = {each.f_code for each in _stack()}
        self._checked: set[tuple[Any, ...]] = set()

    def check(self) -> None:
        """Call it from inside the loop's generator. It looks once for each place in the script."""
        frames = list(_stack())[1:]  # with this one among them, they would be a cycle
        if (place := tuple((each.f_code, each.f_lineno) for each in frames)) in self._checked:
            return
        self._checked.add(place)
        for wrapper in [each for each in gc.get_objects() if type(each) in _WRAPPERS]:
            inner = _iterators_in(wrapper)
            if any(self._leads_to_loop(each, frames) for each in inner) and (
                type(wrapper) is not zip or any(map(_starts_anew, inner))
            ):
                raise CheckpointError(
                    f"{type(wrapper).__name__} around a loop of Run's would start anew after a resume. "
                    + _ADVICE[type(wrapper)]
                )

    def _leads_to_loop(self, iterator: Any, frames: list[FrameType]) -> bool:
        """It may go through other generators, such as tqdm's."""
        if type(iterator) is GeneratorType:
            return iterator.gi_frame in frames and iterator.gi_code not in self._outside
        is_plain = type(iterator) in (*_WRAPPERS, map, filter)
        return is_plain and any(self._leads_to_loop(each, frames) for each in _iterators_in(iterator))


def _iterators_in(wrapper: Any) -> list[Any]:
    """`zip` and `map` keep theirs in a tuple. So do `zip` and `enumerate` their last result, which has none."""
    held = (each for some in gc.get_referents(wrapper) for each in (some if type(some) is tuple else [some]))
    return [each for each in held if hasattr(type(each), "__next__")]


def _starts_anew(iterator: Any) -> bool:
    is_loop = type(iterator) is GeneratorType and iterator.gi_code.co_name == "batches" and not iterator.gi_running
    return is_loop or isinstance(iterator, _STARTING_ANEW) or type(iterator).__module__ == DataLoader.__module__


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


# Refuses a `run.steps` loop that is fed by `next` on a DataLoader's iterator, which a resume would begin anew.


# Any other sampler, and a stream, may know its position, or draw each batch afresh.
_FORGETFUL = (SequentialSampler, RandomSampler, DistributedSampler)


class OwnIterators:
    def __init__(self) -> None:
        self._step: int | None = None
        self._given = weakref.WeakKeyDictionary[Any, int]()

    def ignore(self) -> None:
        self._step = 0

    def look(self, step: int) -> None:
        """Call it at a boundary. It looks only once."""
        if self._step is not None:
            return
        self._step, everything = step, gc.get_objects()
        kinds = {kind for kind in set(map(type, everything)) if kind.__module__ == DataLoader.__module__}
        for each in everything:
            if type(each) in kinds and hasattr(each, "__next__"):
                indices, count = torch_private.iterator_progress(each)
                if count and type(indices.sampler if type(indices) is BatchSampler else indices) in _FORGETFUL:
                    self._given[each] = count

    def check(self, step: int) -> None:
        """One that has moved on by the next boundary feeds the training, and is not left over from a peek."""
        if step == self._step or not self._given:
            return
        has_moved = any(torch_private.iterator_progress(each)[1] > count for each, count in self._given.items())
        self._given.clear()
        if has_moved:
            missing_state.refuse(
                "the script takes its batches from a loader's iterator, which would start anew after a resume. Write "
                "`for epoch in run.epochs(count): for batch in run.batches(loader):`, and end both with "
                "`if run.step >= steps: break`"
            )
