"""The shuffles of torch's samplers in 4 bytes a sample. Those turn theirs into a list, which takes 48."""

import itertools
from collections.abc import Iterator

import torch
from torch.utils.data import RandomSampler

_AT_ONCE = 4096


def permutation(length: int, generator: torch.Generator) -> torch.Tensor:
    """The order, and what is drawn for it, do not depend on the dtype."""
    dtype = torch.int32 if length < 1 << 31 else torch.int64
    return torch.randperm(length, generator=generator, dtype=dtype, device="cpu")


def values_of(indices: torch.Tensor) -> Iterator[int]:
    parts = (indices[at : at + _AT_ONCE].tolist() for at in range(0, len(indices), _AT_ONCE))
    return itertools.chain.from_iterable(parts)


class CompactRandomSampler:
    """Gives the indices of a `RandomSampler`, and draws what that would from each generator, at the same moments."""

    def __init__(self, original: RandomSampler) -> None:
        self._original = original

    @staticmethod
    def can_replace(sampler: object) -> bool:
        if type(sampler) is not RandomSampler or sampler.replacement:
            return False
        return (torch.get_default_device() if sampler.generator is None else sampler.generator.device).type == "cpu"

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._rounds())

    def _rounds(self) -> Iterator[Iterator[int]]:
        original = self._original
        length, generator = len(original.data_source), original.generator
        if generator is None:
            generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
        for _ in range(original.num_samples // length):
            yield values_of(permutation(length, generator))
        # torch shuffles once more even if no sample is left, which shows in a generator of the script's.
        if original.num_samples % length or generator is original.generator:
            yield values_of(permutation(length, generator)[: original.num_samples % length])
