"""Puts a boundary's state together from buffers that lie on several nodes."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from ft_worker.snapshot.buffer import Buffer
from ft_worker.snapshot.contents import GlobalSnapshot, RankSnapshot
from ft_worker.snapshot.header import RESCUE, LoadPlan, Source

Open = Callable[[int, int, int], int]  # takes a node, a stamp and a rank, and returns a descriptor or raises OSError


def gather(plan: LoadPlan, ranks: Collection[int], source: Source | None, open_buffer: Open) -> GlobalSnapshot:
    """Return the images of `ranks`, with the replicas if there is a `source` to take them from."""

    def read(node: int, rank: int) -> RankSnapshot:
        with contextlib.closing(Buffer(open_buffer(node, plan.header.stamp, rank))) as buffer:
            return buffer.image()

    images = {rank: read(plan.holders[rank], rank) for rank in ranks}
    sharers = source.ranks if source and not source.is_rescue else []
    for rank, image in images.items():
        if rank not in sharers or (source and plan.holders[rank] != source.node):
            image.keep_replicas(lambda _: False)
    first = next(iter(images.values()))
    if source and first.replicas:
        if source.is_rescue:
            first.replicas = read(source.node, RESCUE).replicas
        for rank in sharers:
            if rank not in images or plan.holders[rank] != source.node:
                images[rank] = read(source.node, rank)
    return GlobalSnapshot(images, len(plan.holders))


def glance_at(whole: GlobalSnapshot, has_replicas: bool) -> int | None:
    """Return what must be the same wherever the boundary was gathered. None if it is of no use here."""
    glances = {image.notes["glance"] for image in whole.images.values()}
    return glances.pop() if len(glances) == 1 and (not has_replicas or whole.is_complete()) else None


def are_alike(glances: list[Any]) -> bool:
    return None not in glances and len(set(glances)) == 1
