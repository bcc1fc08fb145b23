"""Decides which rank writes what into a checkpoint.

DCP keeps one copy of each piece of a tensor. Of a shard that several ranks hold, the lowest writes that copy, and a
rank's own tensor goes to DCP only from rank 0. What differs from the copy in DCP goes to the rank's own file.

A large job has millions of pieces. So a rank describes each by a row of numbers, rank 0 compares them with NumPy, which
leaves the GIL to the training, and each rank is told only about its own.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from ft_worker.distributed import Peers
from ft_worker.snapshot.contents import Piece, RankSnapshot
from ft_worker.state.placement import is_plain, leading_bytes
from ft_worker.state.restore import OwnPiece

_Table = NDArray[np.uint64]


class Division(NamedTuple):
    """One rank's work."""

    key_count: int  # of the tensors in DCP, which are numbered from 0
    first_keys: dict[str, int]  # those that no lower rank has, with their numbers
    pieces: list[tuple[str, int, Piece]]  # for its data file, with their keys and numbers
    own_keys: list[str]  # for its own file, as are the shards
    own_pieces: list[OwnPiece]


def divide(peers: Peers, snapshot: RankSnapshot) -> Division:
    """All ranks call it. It raises OSError on a rank that has a tensor which the pieces of all ranks do not cover."""
    plain = {key: each for key, each in snapshot.own.items() if is_plain(each)}
    held = _pieces_of(snapshot, plain if peers.rank == 0 else {})
    rows = [_describe(snapshot, key, piece, peers.rank) for key, piece in held]
    (key_count, *_), *verdicts = _table(peers.deal(_bytes_of(rows), _compare_places), 4).tolist()
    first_keys, pieces, repeated = {}, [], []
    for (key, piece), (number, is_first, is_whole, holders), row in zip(held, verdicts, rows, strict=True):
        if not is_whole:
            raise OSError(f"the ranks' pieces of {key!r} do not make a whole, since their states differ in structure")
        if is_first:
            first_keys[key] = number
        if piece is not None and holders == 1:
            pieces.append((key, number, piece))
        elif piece is not None:
            repeated.append(((key, number, piece), (row[1], *divmod(digest_of(piece.tensor), 1 << 64))))
    own_pieces = []
    copies = _table(peers.deal(_bytes_of([row for _, row in repeated]), _compare_copies), 2).tolist()
    for ((key, number, piece), _), (is_first, is_same) in zip(repeated, copies, strict=True):
        if is_first:
            pieces.append((key, number, piece))
        elif not is_same:
            own_pieces.append((key, *piece))
    digests = {key: digest_of(each) if peers.size > 1 else 0 for key, each in plain.items()}
    first = peers.broadcast(digests)
    own_keys = [key for key in snapshot.own if key not in digests or digests[key] != first.get(key)]
    return Division(key_count, first_keys, pieces, own_keys, own_pieces)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """torch.save would write all of a view's base. A snapshot's tensors have none, and are not copied."""
    tensor = tensor.detach().cpu()
    is_view = is_plain(tensor) and (tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous())
    return tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor


def _pieces_of(snapshot: RankSnapshot, own: dict[str, torch.Tensor]) -> list[tuple[str, Piece | None]]:
    """A tensor of which the rank has nothing is listed with None, so that it is missed if no rank has it."""
    held: list[tuple[str, Piece | None]] = []
    for key, some in (snapshot.shared | {key: [Piece((0,) * each.dim(), each)] for key, each in own.items()}).items():
        is_empty = 0 in snapshot.infos[key]["shape"]
        held += [(key, each) for each in some if each.tensor.numel() or is_empty] or [(key, None)]
    return held


def _describe(snapshot: RankSnapshot, key: str, piece: Piece | None, rank: int) -> tuple[int, ...]:
    """Return numbers for the tensor and for the place in it, and the sizes of the piece and of the tensor.

    Only a shard can be in the same place as another rank's. Two numbers that are equal by chance fail one save.
    """
    place = key, piece and piece.offsets, key in snapshot.shards or rank
    numbers = (xxhash.xxh3_64_intdigest(ascii(each).encode(), snapshot.step) for each in (key, place))
    return *numbers, piece.tensor.numel() if piece else 0, math.prod(snapshot.infos[key]["shape"])


def _compare_places(by_rank: list[bytes]) -> list[bytes]:
    """Give each row its tensor's number, whether it is that tensor's first row, whether the tensor is covered, and how
    many ranks hold the piece. A row with the count of tensors comes before them.
    """
    keys, places, sizes, whole_sizes = _table(b"".join(by_rank), 4).T
    _, first_rows, numbers = np.unique(keys, return_index=True, return_inverse=True)
    _, written, at, holders = np.unique(places, return_index=True, return_inverse=True, return_counts=True)
    covered = np.bincount(numbers[written], sizes[written].astype(float), len(first_rows))
    columns = numbers, first_rows[numbers] == np.arange(len(keys)), covered[numbers] == whole_sizes, holders[at]
    head = _bytes_of([(len(first_rows), 0, 0, 0)])
    return [head + each for each in _split(np.column_stack(columns), by_rank, 4)]


def _compare_copies(by_rank: list[bytes]) -> list[bytes]:
    """Each row has a place and a digest. Say whether it is the first in that place, and whether it equals the first."""
    rows = _table(b"".join(by_rank), 3)
    _, first_rows, at = np.unique(rows[:, 0], return_index=True, return_inverse=True)
    columns = first_rows[at] == np.arange(len(rows)), (rows == rows[first_rows[at]]).all(axis=1)
    return _split(np.column_stack(columns), by_rank, 3)


def _table(data: bytes, width: int) -> _Table:
    return np.frombuffer(data, np.uint64).reshape(-1, width)


def _bytes_of(rows: object) -> bytes:
    return np.asarray(rows, np.uint64).tobytes()


def _split(results: _Table, by_rank: list[bytes], width: int) -> list[bytes]:
    ends = np.cumsum([len(_table(each, width)) for each in by_rank])
    return list(map(_bytes_of, np.split(results, ends[:-1])))


def digest_of(tensor: torch.Tensor) -> int:
    digest = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(leading_bytes(compact(tensor), tensor.numel()).numpy().data)
    return digest.intdigest()
