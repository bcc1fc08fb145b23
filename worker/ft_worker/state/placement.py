"""Which ranks have each tensor of the state, which pieces of it a rank copies, and where in a buffer each goes.

A tensor is a *replica* (the same on all ranks, which split the work of copying it), a *shard* of a distributed tensor,
the rank's *own*, or *opaque*: sparse, quantized or of a subclass, and so not one block of memory.
"""

import itertools
import json
import math
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.state import tree
from ft_worker.state.state import info_of

# A snapshot has this rank's share of the replicas and all else, a record no replicas, and the rescue only replicas.
Content = Literal["snapshot", "record", "rescue"]
_Cut = slice | int | None  # selects a piece of a tensor: some rows, one of the local shards, or all of it

_traits = operator.attrgetter("__class__", "shape", "dtype")
_ALIGNMENT = 64
_SPLIT_ABOVE = 1 << 20  # bytes. A smaller replica goes whole to the rank that has least
_LEADING = 64  # elements of each parameter, in the quick digest
_ALL_BELOW, _SAMPLE = 1 << 23, 4096  # fewer elements in all are hashed whole. Else a sample of each tensor, and its sum


class QuickDigest:
    """A digest of the start of each tensor. It keeps its views of them for as long as their memory is the same."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._on_host: list[memoryview] = []
        self._on_devices: dict[torch.device, list[torch.Tensor]] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> int:
        if (addresses := [each.data_ptr() for each in tensors]) != self._addresses:
            views = list(map(leading_bytes, tensors))
            self._addresses, self._on_host = addresses, [each.numpy().data for each in views if each.is_cpu]
            self._on_devices = {each.device: [] for each in views if not each.is_cpu}
            for each in views:
                self._on_devices.get(each.device, []).append(each)
        fetched = [torch.cat(views).cpu().numpy().data for views in self._on_devices.values()]
        return xxhash.xxh3_64_intdigest(b"".join(self._on_host + fetched))


class Replicas:
    """The tensors that are the same on all ranks, so that ranks can share the copying, and one can supply another.

    DDP's parameters and their optimizer state should be, and nothing else is taken to be, however equal it looks.
    `ReplicaCheck` sees whether they are: a script may step between all-reduces, and an optimizer may shard its state.
    """

    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._parameters = [each for each in parameters if is_plain(each) and each.numel()]
        self.expected = {id(each) for each in parameters}  # whatever the digests go on to show
        self._optimizers = list(optimizers)
        self._quick_digest = QuickDigest()

    def __bool__(self) -> bool:
        return bool(self._parameters)

    @property
    def parameters(self) -> list[torch.Tensor]:
        return self._parameters

    def addresses(self) -> set[int]:
        moments = filter(is_plain, state_tensors(self._optimizers, self._parameters))
        return {each.data_ptr() for each in (*self._parameters, *moments)}

    def quick_digest(self) -> int:
        """Return a digest of the start of each parameter. It is cheap enough for every snapshot."""
        return self._quick_digest.of(self._parameters)

    def trust_only(self, parameters: bool, optimizer_state: bool) -> bool:
        """Stop treating as replicas what the digests show to differ. Return whether that changes anything."""
        is_less = bool(self) and (not parameters or (bool(self._optimizers) and not optimizer_state))
        self._parameters = self._parameters if parameters else []
        self._optimizers = self._optimizers if parameters and optimizer_state else []
        return is_less

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        """These may differ between ranks from now on."""
        gone = set(map(id, parameters))
        self._parameters = [each for each in self._parameters if id(each) not in gone]
        self.expected -= gone


def state_tensors(
    optimizers: Iterable[torch.optim.Optimizer], parameters: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Return what the optimizers keep for these parameters."""
    entries = (entry for each in optimizers for entry in map(each.state.get, parameters) if isinstance(entry, dict))
    return [each for entry in entries for each in entry.values() if isinstance(each, torch.Tensor)]


class Shares:
    """Divides replicas among the ranks of a node. The same tensors in the same order are always divided alike."""

    def __init__(self, size: int) -> None:
        self._loads = [0] * size

    def add(self, tensor: torch.Tensor) -> list[list[tuple[slice | None, list[int]]]]:
        """Return, by rank, its piece if it has one: the rows, or None for all of the tensor, and the offsets."""
        size, zeros = len(self._loads), [0] * tensor.dim()
        if tensor.nbytes > _SPLIT_ABOVE and len(tensor) >= size:
            starts = [len(tensor) * each // size for each in range(size + 1)]
            return [[(slice(start, stop), [start, *zeros[1:]])] for start, stop in itertools.pairwise(starts)]
        owner = self._loads.index(min(self._loads))
        self._loads[owner] += tensor.nbytes + 4096  # each copy has a fixed cost too
        return [[(None, zeros)] if rank == owner else [] for rank in range(size)]


class Layout:
    """The pieces that one rank copies into a buffer.

    `table` is JSON with a row for each tensor: its `TensorInfo`, its kind, and for each piece its offsets in the
    tensor, its shape and its position in the buffer. The info of a frozen tensor also has `is_frozen`. One that is
    *tied* to an earlier tensor, by being the same memory, has no pieces, and its info has that row's number, `tied_to`.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        replicas: Collection[int],
        rank: int,
        size: int,
        content: Content,
        frozen: Collection[int] = (),
    ) -> None:
        """`replicas` has the indices of the tensors that are the same on all `size` ranks."""
        self.positions: list[int] = []  # of the pieces, in the buffer
        self.nbytes, self.frozen = 0, frozen
        self.frozen_pieces: list[int] = []  # their numbers among the `sources`
        self.replica_indices: list[int] = []
        self.opaque_indices: list[int] = []
        self._signature = list(map(_traits, tensors))
        self._pieces: list[tuple[int, _Cut]] = []
        self._size, shares = size, Shares(size)
        self._ties: list[tuple[int, int]] = []
        rows, firsts = list[list[object]](), dict[object, int]()
        for index, tensor in enumerate(tensors):
            kind, info = _kind(tensor, index in replicas), dict[str, object](info_of(tensor))
            if index in frozen:
                info["is_frozen"] = True
            if (view := _view_of(tensor)) and (first := firsts.setdefault((kind, view), index)) != index:
                self._ties.append((first, index))
                self.replica_indices += [index] * (kind == "replica")
                rows.append([info | {"tied_to": first}, kind, []])
                continue
            cuts: list[tuple[_Cut, list[int]]] = []
            if kind == "replica":
                self.replica_indices.append(index)
                if content != "record":
                    cuts += shares.add(tensor)[rank] if content == "snapshot" else [(None, [0] * tensor.dim())]
            elif content != "rescue":
                self.opaque_indices += [index] * (kind == "opaque")
                cuts = [(None, [0] * tensor.dim())] * (kind == "own")
                cuts += list(enumerate(torch_private.shard_offsets(tensor))) if kind == "shard" else []
            rows.append([info, kind, [self._add(tensor, index, *cut) for cut in cuts]])
        self.table = json.dumps(rows).encode()
        self._distinct = self._count_distinct(tensors)

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        """A new tie between replicas changes the ranks' shares, so they must all notice it at the same boundary."""
        if list(map(_traits, tensors)) != self._signature or self._count_distinct(tensors) != self._distinct:
            return False
        pairs = ((tensors[first], tensors[other]) for first, other in self._ties)
        return all(one is other or (_view_of(one) or False) == _view_of(other) for one, other in pairs)

    def sources(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the live pieces, in the order of `pieces_in`."""
        return [tensors[index] if cut is None else _piece(tensors[index], cut) for index, cut in self._pieces]

    def _count_distinct(self, tensors: Sequence[torch.Tensor]) -> int:
        return len({tensors[index].data_ptr() for index in self.replica_indices}) if self._size > 1 else 0

    def _add(self, tensor: torch.Tensor, index: int, cut: _Cut, offsets: list[int]) -> tuple[list[int], list[int], int]:
        piece, at = tensor if cut is None else _piece(tensor, cut), self.nbytes
        self.frozen_pieces += [len(self._pieces)] * (index in self.frozen)
        self._pieces.append((index, cut))
        self.positions.append(at)
        self.nbytes += -(-piece.nbytes // _ALIGNMENT) * _ALIGNMENT
        return offsets, list(piece.shape), at


def pieces_in(memory: memoryview, table: bytes) -> list[torch.Tensor]:
    """Return a tensor over `memory` for each piece in a layout's table."""
    pieces = []
    for info, _, places in json.loads(table):
        dtype = tree.dtype_named(info["dtype"])
        for _, shape, at in places:
            if count := math.prod(shape):
                pieces.append(torch.frombuffer(memory, dtype=dtype, count=count, offset=at).view(shape))
            else:
                pieces.append(torch.empty(shape, dtype=dtype, device="cpu"))
    return pieces


def is_plain(tensor: torch.Tensor) -> bool:
    """Say whether it is an ordinary dense tensor, whose values can be copied as they lie in memory."""
    is_dense = tensor.layout == torch.strided if type(tensor) in (torch.Tensor, torch.nn.Parameter) else False
    return is_dense and not tensor.is_quantized and not tensor.is_nested


def leading_bytes(tensor: torch.Tensor, elements: int = _LEADING) -> torch.Tensor:
    """Return a view of the bytes of the first elements in a tensor's memory, whatever its strides."""
    flat = tensor.detach().resolve_conj().resolve_neg().as_strided((min(tensor.numel(), elements),), (1,))
    return flat.view(torch.uint8)


def leading_bytes_by_device(tensors: Iterable[torch.Tensor]) -> list[bytes]:
    """Return the first bytes of the tensors, with one copy from each device. They show a write through `.data`."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for each in tensors:
        by_device.setdefault(each.device, []).append(leading_bytes(each))
    return [torch.cat(some).cpu().numpy().tobytes() for some in by_device.values()]


def _kind(tensor: torch.Tensor, is_replica: bool) -> str:
    if isinstance(tensor, DTensor | torch_private.Shards):
        return "shard"
    if not is_plain(tensor):
        return "opaque"
    return "replica" if tensor.numel() and is_replica else "own"


def _view_of(tensor: torch.Tensor) -> tuple[object, ...] | None:
    """Return what is equal for two tensors only if they show the same memory in the same way, or None."""
    if isinstance(tensor, DTensor):
        local = _view_of(torch_private.local_shards(tensor)[0])
        return local and (local, tensor.shape, id(tensor.device_mesh), tensor.placements)
    if not (is_plain(tensor) and tensor.numel()):
        return None
    signs = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), signs


def _piece(tensor: torch.Tensor, cut: slice | int) -> torch.Tensor:
    return tensor.detach()[cut] if isinstance(cut, slice) else torch_private.local_shards(tensor)[cut]


def digest_of(tensors: Sequence[torch.Tensor]) -> str:
    """Every element enters it, and it is the same on any device."""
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
