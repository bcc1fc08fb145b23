"""What can be done with snapshots without torch: read a buffer's header, and index what all nodes hold.

A buffer holds the header, the tensors' pieces, the serialized state, the table of pieces, and the opaque tensors.
The ranks of each node share a whole copy of the replicas. What only one rank has is also mirrored on the next node.
"""

import functools
import json
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ft_worker.protocol.messages import BUFFERS_PER_RANK

FORMAT = struct.Struct("=8q")
FIRST_RECORD_SLOT, RESCUE_SLOT = 5, BUFFERS_PER_RANK - 1  # a rank's buffers hold snapshots, records, and the rescue
RESCUE = -1  # in the place of a rank, it names the buffer with the rescued replicas
_ATTEMPT_SHIFT = 32


class Header(NamedTuple):
    sequence: int = 0  # the same on all ranks at one boundary, and higher at any later one. Zero in an empty buffer
    step: int = 0
    is_for_disk: int = 0  # a checkpoint is due from this snapshot, and has not been committed yet
    rank: int = 0
    tensor_bytes: int = 0
    state_bytes: int = 0
    table_bytes: int = 0
    opaque_bytes: int = 0

    @property
    def size(self) -> int:
        return FORMAT.size + sum(self[4:])

    @property
    def attempt(self) -> int:
        return self.sequence >> _ATTEMPT_SHIFT


def first_sequence_of(attempt: int) -> int:
    """A node that was lost may come back with numbers that nobody else has seen, so each attempt has its own range."""
    return attempt << _ATTEMPT_SHIFT


def read_header(fd: int) -> Header:
    return parse_header(os.pread(fd, FORMAT.size, 0))


def parse_header(data: bytes) -> Header:
    return Header(*FORMAT.unpack_from(data)) if len(data) >= FORMAT.size else Header()


def without_replicas(fd: int, header: Header, most_bytes: int) -> bytes | None:
    """Copy what only this rank has out of a buffer. Return None if that is too much, or the rank wrote meanwhile."""
    table = _read_table(fd, header)
    if read_header(fd).sequence != header.sequence or (own := _own_pieces(table, header.tensor_bytes)).has_shards:
        return None
    if max(sum(map(len, own.spans)), header.size - FORMAT.size - header.tensor_bytes) > most_bytes:
        return None
    parts = _parts_with(table, header)
    data = b"".join(each if isinstance(each, bytes) else os.pread(fd, len(each), each.start) for each in parts)
    return data if read_header(fd).sequence == header.sequence else None


def parts_of(fd: int, *, with_replicas: bool) -> Sequence[bytes | range]:
    """Return what a copy of a buffer consists of: ranges of the file, and bytes that take the place of others."""
    header = read_header(fd)
    return [range(header.size)] if with_replicas else _parts_with(_read_table(fd, header), header)


def _read_table(fd: int, header: Header) -> bytes:
    return os.pread(fd, header.table_bytes, FORMAT.size + header.tensor_bytes + header.state_bytes)


def _parts_with(table: bytes, header: Header) -> list[bytes | range]:
    own, at = _own_pieces(table, header.tensor_bytes), FORMAT.size + header.tensor_bytes
    smaller = header._replace(tensor_bytes=sum(map(len, own.spans)), table_bytes=len(own.table))
    state, opaque = range(at, at + header.state_bytes), range(header.size - header.opaque_bytes, header.size)
    return [FORMAT.pack(*smaller), *own.spans, state, own.table, opaque]


class _OwnPieces(NamedTuple):
    table: bytes  # without the replicas' pieces
    spans: list[range]  # of the file, with all other pieces
    has_shards: bool


@functools.lru_cache(maxsize=256)
def _own_pieces(table: bytes, tensor_bytes: int) -> _OwnPieces:
    rows = json.loads(table)
    pieces = [(kind, place) for _, kind, places in rows for place in places]
    ends = [FORMAT.size + place[2] for _, place in pieces[1:]] + [FORMAT.size + tensor_bytes]
    spans, size = list[range](), 0
    for (kind, place), end in zip(pieces, ends, strict=False):
        if kind != "replica":
            start, place[2] = FORMAT.size + place[2], size
            size += end - start
            spans.append(range(spans.pop().start if spans and spans[-1].stop == start else start, end))
    table = json.dumps([[spec, kind, places * (kind != "replica")] for spec, kind, places in rows]).encode()
    return _OwnPieces(table, spans, any(kind == "shard" for _, kind, _ in rows))


class Inventory(NamedTuple):
    """What one node holds of a checkpoint folder's snapshots, and where other nodes can fetch them."""

    snapshots: list[tuple[int, int, int, bool]]  # records too: sequence, rank, world size, and whether it is mirrored
    replicas: list[tuple[Header, list[int], bool]]  # complete sets: the node's ranks then, and whether it is a rescue
    address: str = ""
    port: int = 0


class ReplicaSource(NamedTuple):
    """A node that has all replicas of a boundary: in the snapshots of `ranks`, or in its rescue."""

    node: int
    is_rescue: bool
    ranks: list[int]

    def supplies(self, node: int, rank: int) -> bool:
        """Say whether the replicas in that buffer of that node are to be used."""
        return node == self.node and (rank == RESCUE if self.is_rescue else rank in self.ranks)


class LoadPlan(NamedTuple):
    """Where each part of one boundary's state is. A node is known by its place in the list of inventories."""

    header: Header
    holders: list[int]  # by rank: the node that has its snapshot or record
    sources: list[ReplicaSource]

    def source_for(self, node: int, first_rank: int) -> ReplicaSource:
        """Best is the node itself, and then the one whose buffers it must fetch anyway."""
        by_node = {each.node: each for each in reversed(self.sources)}
        return by_node.get(node) or by_node.get(self.holders[first_rank]) or self.sources[node % len(self.sources)]


def load_plans(nodes: Sequence[Inventory]) -> list[LoadPlan]:
    """Plan for each boundary of which every part is somewhere, the newest first. Mirrors and rescues come last."""
    world_sizes: dict[int, int] = {}
    holders: dict[int, dict[int, int]] = {}
    snapshots = [(row[3], node, row[:3]) for node, each in enumerate(nodes) for row in each.snapshots]
    for _, node, (sequence, rank, world_size) in sorted(snapshots):
        world_sizes[sequence] = world_size
        holders.setdefault(sequence, {}).setdefault(rank, node)
    plans: dict[int, LoadPlan] = {}
    replicas = [(row[2], node, row[:2]) for node, each in enumerate(nodes) for row in each.replicas]
    for is_rescue, node, (header, ranks) in sorted(replicas):
        if len(by_rank := holders.get(header.sequence, {})) == world_sizes.get(header.sequence):
            plan = plans.setdefault(header.sequence, LoadPlan(header, [by_rank[each] for each in sorted(by_rank)], []))
            plan.sources.append(ReplicaSource(node, is_rescue, ranks))
    return [plans[sequence] for sequence in sorted(plans, reverse=True)]
