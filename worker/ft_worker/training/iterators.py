"""Refuses a `run.steps` loop that is fed by `next` on a DataLoader's iterator, which a resume would begin anew."""

import gc
import weakref
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ft_worker import torch_private
from ft_worker.training import omissions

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
                indices, count = torch_private.progress_of(each)
                if count and type(indices.sampler if type(indices) is BatchSampler else indices) in _FORGETFUL:
                    self._given[each] = count

    def check(self, step: int) -> None:
        """One that has moved on by the next boundary feeds the training, and is not left over from a peek."""
        if step == self._step or not self._given:
            return
        has_moved = any(torch_private.progress_of(each)[1] > count for each, count in self._given.items())
        self._given.clear()
        if has_moved:
            omissions.refuse(
                "the script takes its batches from a loader's iterator, which would start anew after a resume. Write "
                "`for epoch in run.epochs(count): for batch in run.batches(loader):`, and end both with "
                "`if run.step >= steps: break`"
            )
