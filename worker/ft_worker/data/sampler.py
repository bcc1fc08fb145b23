"""`ResumableDistributedSampler`. Users' pickles hold this module's path and the sampler's attribute names."""

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Dataset, DistributedSampler

from ft_worker import distributed
from ft_worker.data.shuffle import permutation, values_of

_MANY_RANKS = 4  # from here on a rank copies its part of the order, which is small, so that the rest is freed
_instances: "weakref.WeakSet[ResumableDistributedSampler]" = weakref.WeakSet()


def set_epoch_of_all(epoch: int) -> None:
    for each in _instances:
        each.set_epoch(epoch)


class ResumableDistributedSampler(DistributedSampler[int]):
    """`DistributedSampler`'s arguments and order, from any point in an epoch.

    Under `Run` there is nothing to call: it sets the epoch and the position. Without `Run`, either save `state_dict`,
    or set `start_sample_idx`. With no process group, the sampler acts as the only rank.

    `len()` is always that of a whole epoch, so that schedules derived from it are the same after a resume.
    """

    def __init__(
        self,
        dataset: Dataset[object],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = distributed.world_size() if num_replicas is None else num_replicas
        rank = distributed.rank() if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self._start = 0  # of the next pass
        self._position = 0  # of the pass under way, or of the last one
        self._start_is_for_any_epoch = False
        # How many samples of the epoch another number of ranks has used, for the next pass and for the one under way.
        self._next_dealt = self._dealt = 0
        _instances.add(self)

    @property
    def start_sample_idx(self) -> int:
        """How many of this rank's samples the next pass skips. The pass after it starts from 0 again."""
        return self._start

    @start_sample_idx.setter
    def start_sample_idx(self, index: int) -> None:
        index = operator.index(index)
        if index < 0:
            raise ValueError(f"start_sample_idx is {index}, and cannot be negative")
        # "Batches done times batch size" overshoots after a short last batch.
        self._start = self._position = min(index, self.num_samples)
        self._start_is_for_any_epoch = True  # scripts set it both before and after they call `set_epoch`

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch and not self._start_is_for_any_epoch:
            self.set_position(0, 0)
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        # A generator, because DataLoader makes iterators that it never reads, and they must not use up the offset.
        start, self._start, self._start_is_for_any_epoch = self._start, 0, False
        self._position, self._dealt, self._next_dealt = start, self._next_dealt, 0
        for position, index in enumerate(self._indices_from(start), start + 1):
            self._position = position
            yield index

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the number of samples handed out in it.

        Loader workers take samples before they are trained on. With workers and without `Run`, set
        `start_sample_idx` after loading, from your own count of finished batches.
        """
        return {"epoch": self.epoch, "start_sample_idx": self._position, "dealt": self._dealt, **self.order_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. With another number of ranks, the rest of the epoch is shared out anew.

        Raise ValueError if it was saved by a sampler with another order.
        """
        self.check_order_settings(state)
        self.epoch, dealt, start = state["epoch"], state.get("dealt", 0), state["start_sample_idx"]
        if state["num_replicas"] != self.num_replicas:
            dealt, start = dealt + start * state["num_replicas"], 0
        self.set_position(dealt, start)

    def set_position(self, used: int, start: int) -> None:
        """Have the next pass share out what follows the epoch's first `used` samples, and skip `start` of its own."""
        self._next_dealt = self._dealt = used
        self._start = self._position = min(start, self.num_samples)
        self._start_is_for_any_epoch = False

    def _indices_from(self, start: int) -> Iterator[int]:
        """Ranks take turns along one order, so at a boundary they have used up a prefix of it."""
        length, size, dealt = len(self.dataset), self.num_replicas, self._dealt  # type: ignore[arg-type]
        rest = max(length - dealt, 0)
        count = rest // size if self.drop_last else -(-rest // size)
        is_stock = getattr(super().__iter__, "__func__", None) is DistributedSampler.__iter__
        if not (dealt or (is_stock and count == self.num_samples)):  # a mixin's order, or the dataset has been resized
            return itertools.islice(super().__iter__(), start, None)
        places = range(dealt + self.rank, dealt + count * size, size)[start:]
        inside = range(places.start, min(places.stop, length), size)
        padding = [each % length for each in places[len(inside) :]]
        if not self.shuffle:
            return itertools.chain(inside, padding)
        order = permutation(length, torch.Generator().manual_seed(self.seed + self.epoch))
        own = order[inside.start : inside.stop : size]
        own = own.clone() if size >= _MANY_RANKS else own
        return itertools.chain(values_of(own), order[padding].tolist())

    def order_settings(self) -> dict[str, int]:
        """Return what, besides the epoch and the rank, decides the order of samples."""
        return {
            "dataset_length": len(self.dataset),  # type: ignore[arg-type]
            "num_replicas": self.num_replicas,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
        }

    def check_order_settings(self, saved: Mapping[str, object]) -> None:
        for key, value in self.order_settings().items():
            if saved.get(key) != value and key != "num_replicas":
                raise ValueError(f"the sampler's {key} is {value}, but the position was saved with {saved.get(key)}")
