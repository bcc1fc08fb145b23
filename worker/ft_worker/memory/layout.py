"""Which pieces of the state's tensors a rank copies, and where in a buffer each goes.

A tensor is a *replica* (the same on all ranks, which split the work), a *shard* of a distributed tensor, the rank's
*own*, or *odd*: sparse, quantized or of a subclass, and so not a block of memory.
"""

import json
import math
import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint import tree
from ft_worker.checkpoint.state import spec_of

Holds = Literal["share", "no replicas", "only replicas"]

_traits = operator.attrgetter("__class__", "shape", "dtype")
_ALIGNMENT = 64
_SPLIT_ABOVE = 1 << 20  # bytes. A smaller replica goes whole to the rank that has least


class Layout:
    def __init__(self, tensors: Sequence[torch.Tensor], replicas: Collection[int], rank: int, size: int, holds: Holds):
        """`replicas` has the indices of the tensors that are the same on all `size` ranks."""
        self.nbytes = 0
        self.replica_indices: list[int] = []
        self.odd_indices: list[int] = []
        self._signature = _signature(tensors)
        self._picks: list[tuple[int, slice | int | None]] = []  # a tensor, and its rows or which local shard
        self._loads = [0] * size
        rows = []
        for index, tensor in enumerate(tensors):
            kind = _kind(tensor, index in replicas)
            cuts: list[tuple[slice | int | None, list[int]]] = []
            if kind == "replica":
                self.replica_indices.append(index)
                if holds != "no replicas":
                    cuts = self._share(tensor, rank) if holds == "share" else [(None, [0] * tensor.dim())]
            elif holds != "only replicas":
                self.odd_indices += [index] * (kind == "odd")
                cuts = [(None, [0] * tensor.dim())] * (kind == "own")
                cuts += list(enumerate(torch_private.shard_offsets(tensor))) if kind == "shard" else []
            rows.append([spec_of(tensor), kind, [self._place(tensor, index, *cut) for cut in cuts]])
        self.table = json.dumps(rows).encode()

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        return _signature(tensors) == self._signature

    def sources(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the live pieces, in the order of `pieces_in`."""
        return [tensors[index] if cut is None else _piece(tensors[index], cut) for index, cut in self._picks]

    def _share(self, tensor: torch.Tensor, rank: int) -> list[tuple[slice | int | None, list[int]]]:
        size, zeros = len(self._loads), [0] * tensor.dim()
        if tensor.nbytes > _SPLIT_ABOVE and len(tensor) >= size:
            start, stop = (len(tensor) * each // size for each in (rank, rank + 1))
            return [(slice(start, stop), [start, *zeros[1:]])]
        owner = self._loads.index(min(self._loads))
        self._loads[owner] += tensor.nbytes + 4096  # each copy has a fixed cost too
        return [(None, zeros)] if owner == rank else []

    def _place(self, tensor: torch.Tensor, index: int, cut: slice | int | None, offsets: list[int]) -> list[Any]:
        piece, at = tensor if cut is None else _piece(tensor, cut), self.nbytes
        self._picks.append((index, cut))
        self.nbytes += -(-piece.nbytes // _ALIGNMENT) * _ALIGNMENT
        return [offsets, list(piece.shape), at]


def pieces_in(memory: memoryview, table: bytes) -> list[torch.Tensor]:
    """Return a tensor over `memory` for each piece in a layout's table."""
    pieces = []
    for spec, _, places in json.loads(table):
        dtype = tree.dtype_named(spec["dtype"])
        for _, shape, at in places:
            if count := math.prod(shape):
                pieces.append(torch.frombuffer(memory, dtype=dtype, count=count, offset=at).view(shape))
            else:
                pieces.append(torch.empty(shape, dtype=dtype, device="cpu"))
    return pieces


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided if type(tensor) in (torch.Tensor, torch.nn.Parameter) else False
    return is_dense and not tensor.is_quantized and not tensor.is_nested


def _kind(tensor: torch.Tensor, is_replica: bool) -> str:
    if isinstance(tensor, DTensor | torch_private.Shards):
        return "shard"
    if not is_plain(tensor):
        return "odd"
    return "replica" if tensor.numel() and is_replica else "own"


def _piece(tensor: torch.Tensor, cut: slice | int) -> torch.Tensor:
    return tensor.detach()[cut] if isinstance(cut, slice) else torch_private.local_shards(tensor)[cut]


def _signature(tensors: Sequence[torch.Tensor]) -> list[object]:
    return list(map(_traits, tensors))
