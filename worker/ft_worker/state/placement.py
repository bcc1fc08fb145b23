"""Which pieces of the state's tensors a rank copies, and where in a buffer each goes.

A tensor is a *replica* (the same on all ranks, which split the work), a *shard* of a distributed tensor, the rank's
*own*, or *odd*: sparse, quantized or of a subclass, and so not a block of memory.
"""

import json
import math
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal

import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.state import tree
from ft_worker.state.state import spec_of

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


# Which tensors are the same on all ranks, so that ranks can share the copying, and one can stand in for another.
#
# DDP's parameters and their optimizer state should be, and nothing else is taken to be, however equal it looks. Digests
# then check that they are: a script may step between all-reduces, and an optimizer may shard its state.


_GLANCE = 64  # elements of each parameter, at each step
_ALL_BELOW, _SAMPLE = 1 << 23, 4096  # elements in all that are hashed whole; else of each tensor, beside its sum


class Replicas:
    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._parameters = [each for each in parameters if is_plain(each) and each.numel()]
        self.expected = {id(each) for each in parameters}  # whatever the digests go on to show
        self._optimizers = list(optimizers)
        self._addresses: list[int] = []
        self._on_host: list[memoryview] = []
        self._on_devices: dict[torch.device, list[torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def addresses(self) -> set[int]:
        return {each.data_ptr() for each in (*self._parameters, *self._optimizer_state())}

    def glance(self) -> int:
        """Return a digest of the start of each parameter. It is cheap enough for every snapshot."""
        if (addresses := [each.data_ptr() for each in self._parameters]) != self._addresses:
            heads = list(map(leading_bytes, self._parameters))
            self._addresses, self._on_host = addresses, [each.numpy().data for each in heads if each.is_cpu]
            self._on_devices = {each.device: [] for each in heads if not each.is_cpu}
            for each in heads:
                self._on_devices.get(each.device, []).append(each)
        fetched = [torch.cat(heads).cpu().numpy().data for heads in self._on_devices.values()]
        return xxhash.xxh3_64_intdigest(b"".join(self._on_host + fetched))

    def digests(self) -> list[str]:
        """Return a closer look at the parameters, and one at the optimizer state."""
        return [_digest(self._parameters), _digest(list(self._optimizer_state()))]

    def trust_only(self, parameters: bool, optimizer_state: bool) -> bool:
        """Return whether this is less than before."""
        is_less = bool(self) and (not parameters or (bool(self._optimizers) and not optimizer_state))
        self._parameters = self._parameters if parameters else []
        self._optimizers = self._optimizers if parameters and optimizer_state else []
        return is_less

    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        for optimizer in self._optimizers:
            for parameter in self._parameters:
                values = optimizer.state.get(parameter, {}).values()
                yield from (each for each in values if isinstance(each, torch.Tensor) and is_plain(each))


def leading_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the first bytes of a tensor's memory, whatever its strides."""
    flat = tensor.detach().resolve_conj().resolve_neg().as_strided((min(tensor.numel(), _GLANCE),), (1,))
    return flat.view(torch.uint8)


def _digest(tensors: list[torch.Tensor]) -> str:
    digest, is_small = xxhash.xxh3_128(), sum(each.numel() for each in tensors) < _ALL_BELOW
    for tensor in tensors:
        flat = tensor.detach().reshape(-1)
        digest.update(str(tensor.shape).encode())
        if flat.stride() != (1,) or flat.is_conj() or flat.is_neg():
            flat = flat.clone(memory_format=torch.contiguous_format)
        if not is_small and len(flat) > 2 * _SAMPLE:
            # A sum of the bits, which wraps round, reads every element without taking it off its device.
            bits = flat.view({1: torch.int8, 2: torch.int16, 4: torch.int32}.get(flat.itemsize, torch.int64))
            digest.update(str(bits.sum(dtype=bits.dtype).item()).encode())
            flat = torch.cat([flat[:_SAMPLE], flat[:: len(flat) // 256]])
        digest.update(flat.cpu().view(torch.uint8).numpy().data)
    return digest.hexdigest()
