"""The state in a buffer, parsed. A checkpoint is written from it, and a rank is restored from it."""

import functools
import io
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

import torch

from ft_worker.state import tree
from ft_worker.state.divergence import FiniteLimits, find_non_finite
from ft_worker.state.packing import pack
from ft_worker.state.placement import Shares
from ft_worker.state.restore import OwnPiece, RankFile
from ft_worker.state.serialize import deserialize
from ft_worker.state.state import ATTRIBUTES, describe


class Labels(TypedDict, total=False):
    """The fields of `Manifest` that say why a checkpoint was saved."""

    metric: float | None
    is_permanent: bool
    is_named: bool


class Metadata(TypedDict):
    """What is needed to check a snapshot and write its checkpoint, even once its rank has died."""

    quick_digest: int  # of the replicas, from `ReplicaCheck.digest`
    finite_limits: str  # `FiniteLimits`, as JSON
    labels: Labels
    retention: tuple[int, int, Literal["min", "max"], int]
    lineage: str
    rollbacks: str  # that the state has seen, as JSON
    attempt: int
    began: float  # when that attempt began to train


class Piece(NamedTuple):
    offsets: tuple[int, ...]
    tensor: torch.Tensor


class RankSnapshot:
    """One rank's state at one boundary. Its tensors are views of the buffer, valid until that is written again."""

    metadata: Metadata
    progress: dict[str, object]
    values: dict[str, object]  # the state, with placeholders for tensors

    def __init__(self, data: bytes, table: bytes, opaque: bytes | memoryview, pieces: Iterable[torch.Tensor]) -> None:
        rows, pieces = json.loads(table), iter(pieces)
        found = [[Piece(tuple(offsets), next(pieces)) for offsets, _, _ in places] for _, _, places in rows]
        frozen = {number for number, (info, _, _) in enumerate(rows) if info.pop("is_frozen", False)}
        firsts = [info.pop("tied_to", number) for number, (info, _, _) in enumerate(rows)]
        found = [found[first] for first in firsts]
        placeholders = [torch.empty(0, device="cpu") for _ in rows]
        numbers = {id(each): number for number, each in enumerate(placeholders)}
        values, progress, self.metadata = deserialize(data, placeholders.__getitem__)
        self.values = {name: pack(each) for name, each in values.items() if name != ATTRIBUTES or each}
        self.progress, self.step = progress, int(progress["step"])
        description = describe(self.values, lambda placeholder: rows[numbers[id(placeholder)]][0])
        self.outline, self.paths = description.outline, description.paths
        self.infos: dict[str, tree.TensorInfo] = {}
        self._opaque = opaque
        self._own: dict[str, torch.Tensor | int] = {}  # an opaque tensor by its number
        self.replicas: dict[str, list[Piece]] = {}
        self.shards: dict[str, list[Piece]] = {}
        self.frozen: set[str] = set()  # the keys of those that will probably not change
        self._first_keys: dict[str, str] = {}  # tied tensors have the same
        key_of_row: dict[int, str] = {}
        for key, placeholder in description.tensors.items():
            number = numbers[id(placeholder)]
            self._first_keys[key] = key_of_row.setdefault(firsts[number], key)
            if number in frozen:
                self.frozen.add(key)
            self.infos[key], kind, _ = rows[number]
            if kind in ("replica", "shard"):
                (self.replicas if kind == "replica" else self.shards)[key] = found[number]
            elif (kind == "opaque" and opaque) or found[number]:
                self._own[key] = number if kind == "opaque" else found[number][0].tensor

    @functools.cached_property
    def own(self) -> dict[str, torch.Tensor]:
        return self.read_own()

    def read_own(self) -> dict[str, torch.Tensor]:
        """The opaque tensors are new copies."""
        opaque = torch.load(io.BytesIO(self._opaque), map_location="cpu", weights_only=True) if self._opaque else {}
        return {key: opaque[each] if isinstance(each, int) else each for key, each in self._own.items()}

    @property
    def shared(self) -> dict[str, list[Piece]]:
        return self.replicas | self.shards

    @functools.cached_property
    def finite_limits(self) -> FiniteLimits:
        return FiniteLimits(*json.loads(self.metadata["finite_limits"]))

    def find_non_finite(self, share: int = 0, shares: int = 1) -> str:
        """Say which weight or optimizer state is not finite in this rank's pieces, or return "".

        Ranks that read the same replicas split the work on them by taking a share each.
        """

        def share_of(key: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.view(-1).tensor_split(shares)[share] if shares > 1 and key in self.replicas else tensor

        shared = ((key, share_of(key, piece.tensor)) for key, pieces in self.shared.items() for piece in pieces)
        return find_non_finite((*shared, *self.read_own().items()), self.finite_limits.for_outline(self.outline))

    def keep_replicas(self, is_kept: Callable[[str], bool]) -> None:
        """Drop the pieces of all other replicas. Each node has all replicas, and only one may supply each key."""
        self.replicas = {key: some if is_kept(self._first_keys[key]) else [] for key, some in self.replicas.items()}

    def rank_file(self, tensors: dict[str, torch.Tensor], pieces: Sequence[OwnPiece]) -> RankFile:
        progress = json.dumps(tree.outline(self.progress))
        return {"state": json.dumps(self.outline), "progress": progress, "tensors": tensors, "pieces": pieces}


def pack_opaque(tensors: Sequence[torch.Tensor], indices: Sequence[int]) -> bytes:
    if not indices:
        return b""
    torch.save({index: tensors[index].detach().cpu() for index in indices}, file := io.BytesIO())
    return file.getvalue()


class GlobalSnapshot:
    """The snapshots of one boundary, by rank: those of all ranks, or those that one rank needs to be restored."""

    def __init__(self, ranks: Mapping[int, RankSnapshot], world_size: int) -> None:
        self.ranks, self.world_size = ranks, world_size
        self.metadata = next(iter(ranks.values())).metadata
        self._pieces: dict[str, dict[tuple[int, ...], torch.Tensor]] = {}
        for snapshot in ranks.values():
            for key, pieces in snapshot.shared.items():
                self._pieces.setdefault(key, {}).update(each for each in pieces if each.tensor.numel())

    def quick_digest(self) -> int | None:
        """Return the digest of the replicas, or None if they differed between the ranks."""
        digests = {each.metadata["quick_digest"] for each in self.ranks.values()}
        return digests.pop() if len(digests) == 1 else None

    def is_complete(self) -> bool:
        """Say whether the replicas were the same on all ranks, and every piece of them is here."""
        return self.quick_digest() is not None and all(
            sum(each.numel() for each in self._pieces[key].values()) == math.prod(snapshot.infos[key]["shape"])
            for snapshot in self.ranks.values()
            for key in (snapshot.shared if len(self.ranks) == self.world_size else snapshot.replicas)
        )

    def find_non_finite(self, share: int = 0, shares: int = 1) -> str:
        return next(filter(None, (each.find_non_finite(share, shares) for each in self.ranks.values())), "")

    def share_rescued_replicas(self) -> None:
        """Divide them as in a snapshot, so that each rank finds its frozen pieces in the last checkpoint."""
        whole, shares = next(iter(self.ranks.values())).replicas, Shares(len(self.ranks))
        if any(each.replicas.keys() != whole.keys() for each in self.ranks.values()):
            return
        distinct = {id(piece.tensor): piece.tensor for (piece,) in whole.values()}
        pieces = {
            at: [
                [Piece(tuple(offsets), each[rows] if rows else each) for rows, offsets in cuts]
                for cuts in shares.add(each)
            ]
            for at, each in distinct.items()
        }
        for number, snapshot in enumerate(self.ranks.values()):
            snapshot.replicas = {key: pieces[id(piece.tensor)][number] for key, (piece,) in whole.items()}

    def read_rank_file(self, rank: int) -> RankFile:
        snapshot = self.ranks[rank]
        pieces = [(key, *each) for key, some in snapshot.shards.items() for each in some if each.tensor.numel()]
        return snapshot.rank_file(snapshot.read_own(), pieces)

    def pieces_of(self, key: str) -> dict[tuple[int, ...], torch.Tensor]:
        return self._pieces[key]

    def close(self) -> None:
        """The buffers stay mapped for as long as there are views of them."""
