"""What a loader is made of, as far as that decides how it can resume."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ft_worker import torch_private
from ft_worker.data.sampler import ResumableDistributedSampler


class LoaderInfo:
    def __init__(self, source: Iterable[Any]) -> None:
        self.bar: Any = source if hasattr(source, "iterable") and hasattr(source, "update") else None  # tqdm's
        self.loader: Any = source if self.bar is None else self.bar.iterable
        loader: Any = self.loader
        batching, dataset = getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None)
        self.workers: int = getattr(loader, "num_workers", 0)
        self.is_stream = isinstance(dataset, IterableDataset)
        samplers = [batching, getattr(batching, "sampler", None), getattr(loader, "sampler", None)]
        self._parts = list({id(each): each for each in (loader, *samplers) if each is not None}.values())
        self._parts += [dataset] * self.is_stream

        # The object whose state holds the position, if that is not a sampler. With workers, only their copies move.
        candidates = [loader, *[dataset] * (self.is_stream and not self.workers)]
        self.holder: Any = next(filter(_is_stateful, candidates), None)
        self.is_index_based = torch_private.is_stock_loader(loader) and not self.is_stream and self.holder is None
        self.indices: Any = (batching if batching is not None else loader.sampler) if self.is_index_based else None
        self.batch_size: int | None = getattr(batching, "batch_size", None)
        self.length = len(dataset) if self.is_index_based and hasattr(dataset, "__len__") else None  # type: ignore[arg-type]
        self.counted = self._counted() if self.is_index_based else None
        self.stateful_sampler: Any = None
        if self.is_index_based and self.counted is None:
            others = (each for each in samplers if not isinstance(each, ResumableDistributedSampler))
            self.stateful_sampler = next(filter(_is_stateful, others), None)

    @property
    def generators(self) -> list[torch.Generator]:
        found = (each for part in self._parts for each in getattr(part, "__dict__", {}).values())
        return list({id(each): each for each in found if isinstance(each, torch.Generator)}.values())

    @property
    def batch_count(self) -> int | None:
        """None unless it is known without running a sampler of the script's, which may draw random numbers."""
        if type(self.loader) in (list, tuple, range):
            return len(self.loader)
        parts = [self.indices, *([self.indices.sampler] if type(self.indices) is BatchSampler else [])]
        is_stock = all(type(each).__module__.startswith(("torch.", "ft_worker.")) for each in parts)
        return len(self.indices) if is_stock and self.length is not None else None

    @property
    def has_persistent_workers(self) -> bool:
        return isinstance(self.loader, DataLoader) and self.loader.persistent_workers

    def set_epoch(self, epoch: int) -> None:
        for each in self._parts:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _counted(self) -> ResumableDistributedSampler | None:
        """Return a sampler that can start anywhere, if the batches are plain runs of its samples."""
        is_batched = type(self.indices) is BatchSampler
        sampler = self.indices.sampler if is_batched else self.indices
        if type(sampler) is DistributedSampler:
            arguments = sampler.num_replicas, sampler.rank, sampler.shuffle, sampler.seed, sampler.drop_last
            twin = ResumableDistributedSampler(sampler.dataset, *arguments)
            twin.set_epoch(sampler.epoch)
            self._parts.append(sampler := twin)
            self.indices = BatchSampler(twin, self.indices.batch_size, self.indices.drop_last) if is_batched else twin
        if not isinstance(sampler, ResumableDistributedSampler):
            return None
        self.batch_size = self.batch_size or 1
        return sampler


def _is_stateful(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
