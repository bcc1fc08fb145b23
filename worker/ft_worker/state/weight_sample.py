"""Looks at a few of the weights in each step, which takes microseconds and never waits for a GPU.

A NaN in the loss reaches nearly all weights in the same step, and one in a single weight reaches the loss in the next.
"""

import math
from collections.abc import Sequence

import torch

from ft_worker import torch_private
from ft_worker.state.placement import is_plain

_TENSORS, _ELEMENTS = 8, 16
_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class WeightSample:
    def __init__(self) -> None:
        self._weights: list[torch.Tensor] = []
        self._addresses: list[int] = []
        self._views: list[torch.Tensor] = []
        self._sum = torch.zeros((), device="cpu")

    def take(self, weights: Sequence[torch.Tensor]) -> None:
        """Choose among `weights`, all of which must be finite in a healthy training."""
        usable = [each for each in weights if _is_usable(_shard_of(each))]
        usable = [each for each in usable if each.device == usable[-1].device]
        self._weights = usable[:: -math.ceil(len(usable) / _TENSORS) or 1]
        if self._weights and self._weights[0].is_cuda:
            self._sum = self._sum.pin_memory()

    def look(self) -> None:
        """On a GPU, `is_non_finite` shows the result only once the work that is queued has been done."""
        shards = list(map(_shard_of, self._weights))
        if (addresses := [each.data_ptr() for each in shards]) != self._addresses:
            self._addresses, usable = addresses, filter(_is_usable, shards)
            self._views = [each.detach().as_strided((min(each.numel(), _ELEMENTS),), (1,)) for each in usable]
        if self._views:
            total = torch.cat(self._views).sum(dtype=torch.float32)
            self._sum = total if total.is_cpu else self._sum.copy_(total, non_blocking=total.is_cuda)

    def is_non_finite(self) -> bool:
        return not math.isfinite(self._sum.item())


def _shard_of(weight: torch.Tensor) -> torch.Tensor:
    return torch_private.local_shards(weight)[0]


def _is_usable(shard: torch.Tensor) -> bool:
    """An empty shard has no address, and nor has one whose memory has been given back."""
    return is_plain(shard) and shard.dtype in _DTYPES and shard.numel() > 0 and shard.data_ptr() != 0
