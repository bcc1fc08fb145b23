"""`ResumableDistributedSampler`."""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from ft_worker import collectives


class ResumableDistributedSampler(DistributedSampler[int]):
    """`DistributedSampler`'s arguments and order, from any point in an epoch.

    Under `Run` there is nothing to call: it sets the epoch and the position. Without `Run`, either save `state_dict`,
    or set `start_sample_idx`. With no process group, the sampler acts as the only rank.

    `len()` is always that of a whole epoch, so that schedules derived from it are the same after a resume.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        num_replicas = collectives.world_size() if num_replicas is None else num_replicas
        rank = collectives.rank() if rank is None else rank
        super().__init__(dataset, num_replicas, rank, shuffle, seed, drop_last)
        self._start = 0  # of the next pass
        self._position = 0  # of the pass under way, or of the last one
        self._start_is_for_any_epoch = False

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
            self._start = self._position = 0
        super().set_epoch(epoch)

    def __iter__(self) -> Iterator[int]:
        # A generator, because DataLoader makes iterators that it never reads, and they must not use up the offset.
        start, self._start, self._start_is_for_any_epoch = self._start, 0, False
        self._position = start
        for self._position, index in enumerate(list(super().__iter__())[start:], start + 1):
            yield index

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the number of samples handed out in it.

        Loader workers take samples before they are trained on. With workers and without `Run`, set
        `start_sample_idx` after loading, from your own count of finished batches.
        """
        return {"epoch": self.epoch, "start_sample_idx": self._position, **self._order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. Raise ValueError if it was saved by a sampler with another order."""
        self._check_order(state)
        self.epoch = state["epoch"]
        self.start_sample_idx = state["start_sample_idx"]
        self._start_is_for_any_epoch = False

    def _order(self) -> dict[str, Any]:
        """Return what, besides the epoch and the rank, decides the order of samples."""
        return {
            "dataset_length": len(self.dataset),  # type: ignore[arg-type]
            "num_replicas": self.num_replicas,
            "shuffle": self.shuffle,
            "seed": self.seed,
            "drop_last": self.drop_last,
        }

    def _check_order(self, saved: Mapping[str, Any]) -> None:
        for key, value in self._order().items():
            if saved.get(key) != value:
                raise ValueError(f"the sampler's {key} is {value}, but the position was saved with {saved.get(key)}")
