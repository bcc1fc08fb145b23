"""A tensor of a snapshot or a checkpoint that has not been read yet. Any part of it can be read into a live tensor."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.errors import CheckpointError
from ft_worker.state import tree

Offsets = tuple[int, ...]  # of a piece's first element in the whole tensor


class OnDisk(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...

    def read_into(self, target: torch.Tensor, starts: Sequence[int]) -> None:
        """Fill `target` with the elements from `starts` on."""


Values = torch.Tensor | OnDisk  # of one piece


@dataclass
class SavedTensor:
    spec: tree.TensorSpec
    pieces: Callable[[], Mapping[Offsets, Values]]  # they do not overlap
    opaque: torch.Tensor | None = None  # one that is sparse, quantized or of a subclass has been read already

    @property
    def dtype(self) -> torch.dtype:
        return tree.dtype_named(self.spec["dtype"])

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return all of it, in new memory."""
        if self.opaque is not None:
            return self.opaque.to(device)
        self.read_into(whole := torch.empty(self.spec["shape"], dtype=self.dtype, device=device))
        return whole

    def read_into(self, target: torch.Tensor) -> None:
        """Fill a tensor of the same shape. Of a distributed tensor, that is this rank's shards."""
        if not isinstance(target, (DTensor, torch_private.Shards)):
            self.read_part(target, [0] * target.dim())
            return
        for shard, at in zip(torch_private.local_shards(target), torch_private.shard_offsets(target), strict=True):
            self.read_part(shard, at)

    def read_part(self, target: torch.Tensor, offsets: Sequence[int]) -> None:
        """Fill `target` with the elements from `offsets` on, from each piece that has some of them."""
        if not (missing := target.numel()):
            return
        pieces, target = self.pieces(), target.detach() if target.requires_grad else target
        if (same := pieces.get(tuple(offsets))) is not None and same.shape == target.shape:  # the usual case
            copy_values(target, same, [0] * len(offsets))
            return
        ends = _plus(offsets, target.shape)
        for at, piece in pieces.items():
            starts = list(map(max, offsets, at))
            sizes = _minus(list(map(min, ends, _plus(at, piece.shape))), starts)
            if min(sizes) > 0:
                copy_values(part_of(target, _minus(starts, offsets), sizes), piece, _minus(starts, at))
                missing -= math.prod(sizes)
        if missing:
            raise CheckpointError(f"it lacks a part of {self.spec['key']!r}")


def copy_values(target: torch.Tensor, piece: Values, starts: Sequence[int]) -> None:
    if isinstance(piece, torch.Tensor):
        target.copy_(part_of(piece, starts, target.shape))
    else:
        piece.read_into(target, starts)


def part_of(tensor: torch.Tensor, starts: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor if tensor.shape == tuple(sizes) else tensor[tuple(map(slice, starts, _plus(starts, sizes)))]


def _plus(some: Sequence[int], others: Sequence[int]) -> list[int]:
    return [one + other for one, other in zip(some, others, strict=True)]


def _minus(some: Sequence[int], others: Sequence[int]) -> list[int]:
    return [one - other for one, other in zip(some, others, strict=True)]
