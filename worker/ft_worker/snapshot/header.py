"""The start of a buffer, and what can be done with one without torch.

After the header come the tensors' pieces, the frozen state, the table of pieces, and the odd tensors.
"""

import functools
import json
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT = struct.Struct("=8q")
_ATTEMPT_SHIFT = 32


class Header(NamedTuple):
    stamp: int = 0  # the same on all ranks at one boundary, and higher at any later one. Zero in an empty buffer
    step: int = 0
    is_for_disk: int = 0
    writer: int = 0
    tensor_bytes: int = 0
    frozen_bytes: int = 0
    table_bytes: int = 0
    odd_bytes: int = 0

    @property
    def size(self) -> int:
        return FORMAT.size + sum(self[4:])

    @property
    def attempt(self) -> int:
        return self.stamp >> _ATTEMPT_SHIFT


def least_stamp(attempt: int) -> int:
    """A node that was lost may come back with stamps that nobody else has seen, so each attempt has its own range."""
    return attempt << _ATTEMPT_SHIFT


def read(fd: int) -> Header:
    return parse(os.pread(fd, FORMAT.size, 0))


def parse(data: bytes) -> Header:
    return Header(*FORMAT.unpack_from(data)) if len(data) >= FORMAT.size else Header()


def without_replicas(fd: int, header: Header, most_bytes: int) -> bytes | None:
    """Return a buffer with what only this rank has, while it may be written. None if it was, or has too much."""
    at = FORMAT.size + header.tensor_bytes
    if header.size - at > most_bytes:
        return None
    rest = os.pread(fd, header.size - at, at)
    table_end = header.frozen_bytes + header.table_bytes
    if (
        read(fd).stamp != header.stamp
        or (found := _own(rest[header.frozen_bytes : table_end], header.tensor_bytes)) is None
    ):
        return None
    table, spans = found
    if (size := sum(length for _, length in spans)) > most_bytes:
        return None
    pieces = [os.pread(fd, length, FORMAT.size + start) for start, length in spans]
    if read(fd).stamp != header.stamp:
        return None
    smaller = header._replace(tensor_bytes=size, table_bytes=len(table))
    return b"".join([FORMAT.pack(*smaller), *pieces, rest[: header.frozen_bytes], table, rest[table_end:]])


@functools.lru_cache(maxsize=256)
def _own(table: bytes, tensor_bytes: int) -> tuple[bytes, list[tuple[int, int]]] | None:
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


# Which boundaries are whole across nodes, from what each node holds.
#
# Each node's ranks share a whole copy of the replicas. What only one rank has is on its node, and mirrored on the next.


RESCUE = -1  # in the place of a rank, it names the buffer with the rescued replicas


class Source(NamedTuple):
    """A node that has all replicas of a boundary: in the snapshots of `ranks`, or in its rescue."""

    node: int
    is_rescue: bool
    ranks: list[int]


class LoadPlan(NamedTuple):
    header: Header
    holders: list[int]  # by rank: the node that has its image
    sources: list[Source]

    @classmethod
    def from_json(cls, value: Any) -> "LoadPlan":
        return cls(Header(*value[0]), value[1], [Source(*each) for each in value[2]])

    def source_for(self, node: int) -> Source:
        return next((each for each in self.sources if each.node == node), self.sources[node % len(self.sources)])


def plans(holdings: Sequence[dict[str, Any]]) -> list[LoadPlan]:
    """Return the boundaries of which every part is somewhere, the newest first.

    A node's `images` are rows of stamp, rank, world size and whether it is a mirror's copy. Its `wholes` are rows of a
    header, whether that is a rescue's, and the ranks.
    """
    sizes: dict[int, int] = {}
    holders: dict[int, dict[int, int]] = {}
    images = [(row[-1], node, *row[:-1]) for node, each in enumerate(holdings) for row in each["images"]]
    for _, node, stamp, rank, size in sorted(images):
        sizes[stamp] = size
        holders.setdefault(stamp, {}).setdefault(rank, node)
    found: dict[int, LoadPlan] = {}
    wholes = [(row[-1], node, row[0], row[1]) for node, each in enumerate(holdings) for row in each["wholes"]]
    for is_rescue, node, fields, ranks in sorted(wholes):
        header = Header(*fields)
        if len(by_rank := holders.get(header.stamp, {})) == sizes.get(header.stamp):
            plan = found.setdefault(header.stamp, LoadPlan(header, [by_rank[rank] for rank in sorted(by_rank)], []))
            plan.sources.append(Source(node, is_rescue, ranks))
    return [found[stamp] for stamp in sorted(found, reverse=True)]


def highest_stamp(holdings: Sequence[dict[str, Any]]) -> int:
    return max((row[0] for each in holdings for row in each["images"]), default=0)
