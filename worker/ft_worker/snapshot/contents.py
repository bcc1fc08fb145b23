"""One rank's state at one boundary, read from a buffer: what a checkpoint is written from, or a rank restored from."""

import functools
import io
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.state import divergence, serialize, tree
from ft_worker.state.state import Spec, describe

OwnPiece = tuple[str, tuple[int, ...], torch.Tensor]  # a rank's shard, with its key and offsets


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: torch.Tensor


class RankSnapshot:
    """Its tensors are views of the buffer, and last only until that is written again."""

    def __init__(self, frozen: bytes, table: bytes, odd: bytes, pieces: Iterable[torch.Tensor]) -> None:
        rows, pieces = json.loads(table), iter(pieces)
        found = [[Piece(tuple(offsets), next(pieces)) for offsets, _, _ in places] for _, _, places in rows]
        odd_tensors = torch.load(io.BytesIO(odd), map_location="cpu", weights_only=True) if odd else {}
        stand_ins = [torch.empty(0, device="cpu") for _ in rows]
        numbers = {id(each): number for number, each in enumerate(stand_ins)}
        state, progress, self.notes = serialize.deserialize(frozen, lambda number: stand_ins[number])
        self.values: dict[str, Any] = state  # with stand-ins for tensors
        self.progress: dict[str, Any] = progress
        description = describe(state, lambda stand_in: rows[numbers[id(stand_in)]][0])
        self.outline, self.paths = description.outline, description.paths
        self.specs: dict[str, Spec] = {}
        self.own: dict[str, torch.Tensor] = {}
        self.replicas: dict[str, list[Piece]] = {}
        self.shards: dict[str, list[Piece]] = {}
        for key, stand_in in description.tensors.items():
            number = numbers[id(stand_in)]
            self.specs[key], kind, _ = rows[number]
            if kind in ("replica", "shard"):
                (self.replicas if kind == "replica" else self.shards)[key] = found[number]
            elif number in odd_tensors or found[number]:
                self.own[key] = odd_tensors[number] if kind == "odd" else found[number][0].tensor

    @property
    def shared(self) -> dict[str, list[Piece]]:
        return self.replicas | self.shards

    @functools.cached_property
    def weights(self) -> divergence.Weights:
        return divergence.Weights.from_text(self.notes["weights"])

    def flaw(self) -> str:
        """Say which weight or optimizer state is not finite in this rank's pieces, or return ""."""
        shared = ((key, piece.tensor) for key, pieces in self.shared.items() for piece in pieces)
        return divergence.flaw_among((*shared, *self.own.items()), self.weights.limits_in(self.outline))

    def keep_replicas(self, is_kept: Callable[[str], bool]) -> None:
        """Each node has all replicas, and only one of them may give the pieces of a key."""
        self.replicas = {key: pieces if is_kept(key) else [] for key, pieces in self.replicas.items()}

    def rank_file(self, own_keys: Iterable[str]) -> dict[str, Any]:
        """Return the content of this rank's file in a checkpoint."""
        return {
            "state": json.dumps(self.outline),
            "progress": json.dumps(tree.outline(self.progress, lambda *_: None)),
            "tensors": {key: self.own[key] for key in own_keys},
        }


def pack_odd(tensors: Sequence[torch.Tensor], indices: Sequence[int]) -> bytes:
    if not indices:
        return b""
    file = io.BytesIO()
    torch.save({index: tensors[index].detach().cpu() for index in indices}, file)
    return file.getvalue()


class GlobalSnapshot:
    """The images of one boundary, by rank: of all, or of those that a rank needs."""

    def __init__(self, images: Mapping[int, RankSnapshot], world_size: int) -> None:
        self.images, self.world_size = images, world_size
        self.notes = next(iter(images.values())).notes
        self._pieces: dict[str, dict[tuple[int, ...], torch.Tensor]] = {}
        for image in images.values():
            for key, pieces in image.shared.items():
                self._pieces.setdefault(key, {}).update(each for each in pieces if each.tensor.numel())

    def is_complete(self) -> bool:
        """Say whether the replicas were the same on all ranks, and every piece of them is here."""
        images = self.images.values()
        return len({image.notes["glance"] for image in images}) == 1 and all(
            sum(each.numel() for each in self._pieces[key].values()) == math.prod(image.specs[key]["shape"])
            for image in images
            for key in (image.shared if len(images) == self.world_size else image.replicas)
        )

    def flaw(self) -> str:
        return next(filter(None, (each.flaw() for each in self.images.values())), "")

    def read_rank_file(self, rank: int) -> dict[str, Any]:
        image = self.images[rank]
        content = image.rank_file(image.own)
        return content | {
            "tensors": {key: each.clone() for key, each in content["tensors"].items()},
            "pieces": [(key, *each) for key, some in image.shards.items() for each in some if each.tensor.numel()],
        }

    @torch.no_grad()
    def read_shared(self, targets: dict[str, Any], own_pieces: Sequence[OwnPiece] = ()) -> None:
        own = {(key, corner): tensor for key, corner, tensor in own_pieces}
        for key, target in targets.items():
            if isinstance(target, DTensor):  # laid out as it was, so its shard is one of the pieces
                (offsets,), local = torch_private.shard_offsets(target), target.to_local()
                if local.numel():
                    local.copy_(own.get((key, tuple(offsets)), self._pieces[key][tuple(offsets)]))
                continue
            for corner, piece in self._pieces[key].items():
                put(target, corner, own.get((key, corner), piece))


def put(whole: torch.Tensor, corner: Sequence[int], piece: torch.Tensor) -> None:
    whole[tuple(slice(start, start + size) for start, size in zip(corner, piece.shape, strict=True))].copy_(piece)
