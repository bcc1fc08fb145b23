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
FIRST_RECORD_SLOT, RESCUE_SLOT = 3, BUFFERS_PER_RANK - 1  # a rank's buffers hold snapshots, records, and the rescue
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
    at = FORMAT.size + header.tensor_bytes
    if header.size - at > most_bytes:
        return None
    rest = os.pread(fd, header.size - at, at)
    if read_header(fd).sequence != header.sequence:
        return None
    table_end = header.state_bytes + header.table_bytes
    if (own := _own_pieces(rest[header.state_bytes : table_end], header.tensor_bytes)) is None:
        return None
    table, spans = own
    if (size := sum(length for _, length in spans)) > most_bytes:
        return None
    pieces = [os.pread(fd, length, FORMAT.size + start) for start, length in spans]
    if read_header(fd).sequence != header.sequence:
        return None
    smaller = header._replace(tensor_bytes=size, table_bytes=len(table))
    return b"".join([FORMAT.pack(*smaller), *pieces, rest[: header.state_bytes], table, rest[table_end:]])


@functools.lru_cache(maxsize=256)
def _own_pieces(table: bytes, tensor_bytes: int) -> tuple[bytes, list[tuple[int, int]]] | None:
    """Return the table without the replicas' pieces, and the starts and lengths of the rest. None with shards."""
    rows = json.loads(table)
    if any(kind == "shard" for _, kind, _ in rows):
        return None
    pieces = [(kind, place) for _, kind, places in rows for place in places]
    ends = [place[2] for _, place in pieces[1:]] + [tensor_bytes]
    spans, size = list[tuple[int, int]](), 0
    for (kind, place), end in zip(pieces, ends, strict=False):
        if kind != "replica":
            start, place[2] = place[2], size
            size += end - start
            start = spans.pop()[0] if spans and sum(spans[-1]) == start else start
            spans.append((start, end - start))
    return json.dumps([[spec, kind, places * (kind != "replica")] for spec, kind, places in rows]).encode(), spans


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


class LoadPlan(NamedTuple):
    """Where each part of one boundary's state is. A node is known by its place in the list of inventories."""

    header: Header
    holders: list[int]  # by rank: the node that has its snapshot or record
    sources: list[ReplicaSource]

    def source_for(self, node: int) -> ReplicaSource:
        return next((each for each in self.sources if each.node == node), self.sources[node % len(self.sources)])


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
