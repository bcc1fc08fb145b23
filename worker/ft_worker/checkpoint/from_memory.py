"""Writes the newest whole and finite state in memory to disk. The launchers call it as they exit."""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ft_worker.checkpoint import folder, retention, writer
from ft_worker.distributed import Peers
from ft_worker.snapshot import gather
from ft_worker.snapshot import header as atlas
from ft_worker.snapshot.contents import GlobalSnapshot, RankSnapshot
from ft_worker.snapshot.header import Header, LoadPlan
from ft_worker.snapshot.pool import BufferPool

Saved = list[tuple[int, Path]]


def flush(root: Path, files: Sequence[Sequence[int]], gate: Callable[[], object]) -> Saved:
    """`files` has each rank's buffers. Return the steps that were saved, with their paths, or raise SaveFailed."""
    pool, store = BufferPool(len(files), lambda rank: list(map(os.dup, files[rank]))), dist.HashStore()
    chosen: list[tuple[Header, Mapping[int, RankSnapshot]]] = []
    age = 0
    for found, whole in pool.wholes():
        if not _is_due(found.header, age, _newest_step(root, whole)):
            age += 1
        elif not whole.flaw():
            chosen.append((found.header, whole.images))
            age += 1
    if chosen:
        gate()
        folder.clear_scratch(root)
    return [
        (header.step, _write(root, images, lambda rank: Peers(store, rank, len(files), str(header.stamp)), gate))  # noqa: B023
        for header, images in reversed(chosen)
    ]


def flush_together(
    nodes: Peers,
    root: Path | None,
    holdings: dict[str, Any],
    open_own: gather.Open,
    gate: Callable[[], object],
) -> Saved:
    """All nodes call it, also one that does not know the folder. Each writes the images that it holds."""
    chosen: list[tuple[LoadPlan, Mapping[int, RankSnapshot]]] = []
    age = 0
    for plan in map(LoadPlan.from_json, nodes.decide(holdings, atlas.plans)):
        source = plan.sources[0]
        for rank in source.ranks:
            plan.holders[rank] = source.node
        ranks, is_source = (
            [rank for rank, node in enumerate(plan.holders) if node == nodes.rank],
            source.node == nodes.rank,
        )
        whole = gather.gather(plan, ranks, source if is_source else None, open_own) if ranks else None
        glances = [gather.glance_at(whole, is_source)] if whole else []
        if not nodes.decide(glances, lambda by_node: gather.are_alike([each for some in by_node for each in some])):
            continue
        if not _is_due(plan.header, age, nodes.decide(_newest_step(root, whole) if root and whole else 0, max)):
            age += 1
        elif not nodes.first_problem(whole.flaw() if whole else ""):
            chosen.append((plan, whole.images if whole else {}))
            age += 1
    saved = []
    try:
        for plan, images in reversed(chosen):
            if root and images:

                def peers(rank: int, plan: LoadPlan = plan) -> Peers:
                    return nodes.as_another(str(plan.header.stamp), rank, len(plan.holders))

                saved.append((plan.header.step, _write(root, images, peers, gate)))
    finally:
        nodes.broadcast(None)
        nodes.leave()
    return saved


def _newest_step(root: Path, whole: GlobalSnapshot) -> int:
    try:
        return max((each.step for each in retention.removable(root, whole.notes["lineage"])), default=0)
    except FileNotFoundError:
        return 0


def _is_due(header: Header, age: int, on_disk: int) -> bool:
    """Besides the newest, one whose save was cut off: it may be the best so far, or one to keep for good."""
    return (age == 0 and header.step > on_disk) or bool(header.is_for_disk and header.step >= on_disk)


def _write(
    root: Path, images: Mapping[int, RankSnapshot], peers: Callable[[int], Peers], gate: Callable[[], object]
) -> Path:
    everyone = [peers(rank) for rank in images]
    with ThreadPoolExecutor(len(images)) as threads:  # one in the place of each rank
        return list(threads.map(lambda each: writer.write(each, root, images[each.rank], gate), everyone))[0]  # noqa: RUF015
