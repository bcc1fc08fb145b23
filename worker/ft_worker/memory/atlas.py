"""Which boundaries are whole across nodes, from what each node holds.

Each node's ranks share a whole copy of the replicas. What only one rank has is on its node, and mirrored on the next.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ft_worker.memory.header import Header

RESCUE = -1  # in the place of a rank, it names the buffer with the rescued replicas


class Source(NamedTuple):
    """A node that has all replicas of a boundary: in the snapshots of `ranks`, or in its rescue."""

    node: int
    is_rescue: bool
    ranks: list[int]


class Plan(NamedTuple):
    header: Header
    holders: list[int]  # by rank: the node that has its image
    sources: list[Source]

    @classmethod
    def from_json(cls, value: Any) -> "Plan":
        return cls(Header(*value[0]), value[1], [Source(*each) for each in value[2]])

    def source_for(self, node: int) -> Source:
        return next((each for each in self.sources if each.node == node), self.sources[node % len(self.sources)])


def plans(holdings: Sequence[dict[str, Any]]) -> list[Plan]:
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
    found: dict[int, Plan] = {}
    wholes = [(row[-1], node, row[0], row[1]) for node, each in enumerate(holdings) for row in each["wholes"]]
    for is_rescue, node, fields, ranks in sorted(wholes):
        header = Header(*fields)
        if len(by_rank := holders.get(header.stamp, {})) == sizes.get(header.stamp):
            plan = found.setdefault(header.stamp, Plan(header, [by_rank[rank] for rank in sorted(by_rank)], []))
            plan.sources.append(Source(node, is_rescue, ranks))
    return [found[stamp] for stamp in sorted(found, reverse=True)]


def highest_stamp(holdings: Sequence[dict[str, Any]]) -> int:
    return max((row[0] for each in holdings for row in each["images"]), default=0)
