"""Writes the newest complete and finite snapshot to disk, with no rank alive. The launchers call it as they exit."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import torch.distributed as dist

from ft_worker.checkpoint import folder, retention, writer
from ft_worker.distributed import Peers
from ft_worker.snapshot.contents import GlobalSnapshot
from ft_worker.snapshot.header import Header, Inventory, LoadPlan, load_plans
from ft_worker.snapshot.pool import BufferPool, OpenBuffer, gather, is_consistent

Saved = list[tuple[int, Path]]  # the steps that were saved, with their checkpoints


def save_on_one_node(root: Path, files: Sequence[Sequence[int]], confirm_lock: writer.ConfirmLock) -> Saved:
    """`files` has each rank's buffers. Raise SaveFailed if a checkpoint cannot be written."""
    pool = BufferPool(len(files), lambda rank: list(map(os.dup, files[rank])))
    chosen: list[tuple[Header, GlobalSnapshot]] = []
    is_newest = True
    for candidate, snapshot in pool.complete_snapshots():
        if _is_due(candidate.header, is_newest, _newest_step(root, snapshot)):
            if snapshot.find_non_finite():
                continue
            chosen.append((candidate.header, snapshot))
        is_newest = False
    if chosen:
        confirm_lock()
        folder.clear_scratch(root)
    store = dist.HashStore()
    return _write_all(lambda name, rank, size: Peers(store, rank, size, name), root, chosen, confirm_lock)


def save_on_all_nodes(
    nodes: Peers, root: Path | None, inventory: Inventory, open_buffer: OpenBuffer, confirm_lock: writer.ConfirmLock
) -> Saved:
    """All nodes call it, also one that does not know the folder. Each writes the snapshots that it holds."""
    plans = nodes.decide(inventory, lambda by_node: load_plans(msgspec.convert(by_node, list[Inventory])))
    chosen: list[tuple[Header, GlobalSnapshot]] = []
    is_newest = True
    for plan in msgspec.convert(plans, list[LoadPlan]):
        source = plan.sources[0]
        for rank in source.ranks:
            plan.holders[rank] = source.node
        ranks = [rank for rank, node in enumerate(plan.holders) if node == nodes.rank]
        is_source = source.node == nodes.rank
        snapshot = gather(plan, ranks, source if is_source else None, open_buffer) if ranks else None
        digests = [snapshot.quick_digest() if not is_source or snapshot.is_complete() else None] if snapshot else []
        if not is_consistent(nodes, digests):
            continue
        on_disk = nodes.decide(_newest_step(root, snapshot) if root and snapshot else 0, max)
        if _is_due(plan.header, is_newest, on_disk):
            if nodes.first_problem(snapshot.find_non_finite() if snapshot else ""):
                continue
            chosen += [(plan.header, snapshot)] if snapshot else []
        is_newest = False
    try:
        return _write_all(nodes.in_new_group, root, chosen, confirm_lock) if root else []
    finally:
        nodes.broadcast(None)
        nodes.leave()


def _newest_step(root: Path, snapshot: GlobalSnapshot) -> int:
    try:
        return max((each.step for each in retention.removable(root, snapshot.metadata["lineage"])), default=0)
    except FileNotFoundError:
        return 0


def _is_due(header: Header, is_newest: bool, on_disk: int) -> bool:
    """Besides the newest, save one whose save was cut off: it may be the best so far, or one to keep for good."""
    return (is_newest and header.step > on_disk) or bool(header.is_for_disk and header.step >= on_disk)


def _write_all(
    make_peers: Callable[[str, int, int], Peers],
    root: Path,
    chosen: list[tuple[Header, GlobalSnapshot]],
    confirm_lock: writer.ConfirmLock,
) -> Saved:
    """Write the oldest first, with a thread in the place of each rank whose snapshot is here."""
    saved = []
    for header, snapshot in reversed(chosen):
        peers = [make_peers(str(header.sequence), rank, snapshot.world_size) for rank in snapshot.ranks]
        write = functools.partial(writer.write, root=root, confirm_lock=confirm_lock)
        with ThreadPoolExecutor(len(peers)) as threads:
            path, *_ = threads.map(write, peers, snapshot.ranks.values())
        saved.append((header.step, path))
    return saved
