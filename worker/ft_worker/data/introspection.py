"""What a loader is made of, as far as that decides how it can resume."""

from collections.abc import Iterable, Sized
from typing import Any, Protocol, TypeGuard

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ft_worker import torch_private
from ft_worker.data.sampler import ResumableDistributedSampler
from ft_worker.data.shuffle import CompactRandomSampler


class Stateful(Protocol):
    def state_dict(self) -> object: ...
    def load_state_dict(self, state: object, /) -> object: ...


class LoaderInfo:
    def __init__(self, source: Iterable[object]) -> None:
        self.progress_bar: Any = source if hasattr(source, "iterable") and hasattr(source, "update") else None  # tqdm's
        loader: Any = source if self.progress_bar is None else self.progress_bar.iterable
        self.loader = loader
        batching, dataset = getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None)
        self.workers: int = getattr(loader, "num_workers", 0)
        self.is_stream = isinstance(dataset, IterableDataset)
        samplers = [batching, getattr(batching, "sampler", None), getattr(loader, "sampler", None)]
        self._parts = list({id(each): each for each in (loader, *samplers) if each is not None}.values())
        self._parts += [dataset] * self.is_stream

        # The object whose state holds the position, if that is not a sampler. With workers, only their copies move.
        candidates = [loader, *[dataset] * (self.is_stream and not self.workers)]
        self.stateful_source: Stateful | None = next(filter(is_stateful, candidates), None)
        self.stateful_stream = self._find_stateful_stream(dataset)
        self.is_index_based = (
            torch_private.is_stock_loader(loader) and not self.is_stream and self.stateful_source is None
        )
        self.indices: Any = (batching if batching is not None else loader.sampler) if self.is_index_based else None
        self.batch_size: int | None = getattr(batching, "batch_size", None)
        self.length = len(dataset) if self.is_index_based and isinstance(dataset, Sized) else None
        self.resumable_sampler = self._find_resumable_sampler() if self.is_index_based else None
        self.stateful_sampler: Stateful | None = None
        if self.is_index_based and self.resumable_sampler is None:
            others = (each for each in samplers if not isinstance(each, ResumableDistributedSampler))
            self.stateful_sampler = next(filter(is_stateful, others), None)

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
        is_builtin = all(type(each).__module__.startswith(("torch.", "ft_worker.")) for each in parts)
        return len(self.indices) if is_builtin and self.length is not None else None

    @property
    def has_persistent_workers(self) -> bool:
        return isinstance(self.loader, DataLoader) and self.loader.persistent_workers

    @property
    def carries_state(self) -> bool:
        """Whether a pass leaves a state behind that the next one may go on from."""
        if self.stateful_stream is not None:
            return not self.workers or self.has_persistent_workers
        return self.stateful_source is not None or self.stateful_sampler is not None

    def set_epoch(self, epoch: int | None) -> None:
        for each in self._parts:
            if epoch is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def _find_stateful_stream(self, dataset: object) -> object:
        """Return the stream that a `StreamPass` can follow. A loader that reads in its own way keeps its own state."""
        loader = self.loader
        if isinstance(loader, IterableDataset):
            return loader if is_stateful(loader) else None
        is_torchdatas = getattr(getattr(type(loader), "__iter__", None), "__module__", "").startswith("torchdata.")
        if isinstance(loader, DataLoader) and (torch_private.is_stock_loader(loader) or is_torchdatas):
            can_follow = not self.workers or getattr(loader, "in_order", True)
        else:
            can_follow = not (self.workers or is_stateful(loader))
        # Persistent workers carry their random generators and their copy of the stream from pass to pass.
        has_state = is_stateful(dataset) or (self.has_persistent_workers and not is_stateful(loader))
        return dataset if can_follow and self.is_stream and has_state else None

    def _find_resumable_sampler(self) -> ResumableDistributedSampler | None:
        """Return a sampler that can start anywhere, if the batches are plain runs of its samples.

        In `indices`, torch's own samplers give way to ours of the same order.
        """
        old, is_batched = self.indices, type(self.indices) is BatchSampler
        sampler = original = old.sampler if is_batched else old
        if type(original) is DistributedSampler:
            arguments = original.num_replicas, original.rank, original.shuffle, original.seed, original.drop_last
            self._parts.append(sampler := ResumableDistributedSampler(original.dataset, *arguments))
            sampler.set_epoch(original.epoch)
        elif CompactRandomSampler.can_replace(original):
            sampler = CompactRandomSampler(original)
        if sampler is not original:
            self.indices = BatchSampler(sampler, old.batch_size, old.drop_last) if is_batched else sampler
        if not isinstance(sampler, ResumableDistributedSampler):
            return None
        self.batch_size = self.batch_size or 1
        return sampler


def is_stateful(part: object) -> TypeGuard[Stateful]:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
