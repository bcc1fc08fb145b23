"""Writes the newest complete and finite snapshot to disk, with no rank alive. The launchers call it as they exit."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from ft_worker.checkpoint import folder, retention, writer
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.snapshot.contents import GlobalSnapshot
from ft_worker.snapshot.header import Header, Inventory, LoadPlan, load_plans
from ft_worker.snapshot.pool import OpenBuffer, gather, is_consistent


def save(
    nodes: Peers, root: Path | None, inventory: Inventory, open_buffer: OpenBuffer, confirm_lock: writer.ConfirmLock
) -> list[tuple[int, Path]]:
    """Return the steps that were saved, with their checkpoints, or raise SaveFailed.

    All nodes call it, also one that does not know the folder. Each writes the snapshots that it holds.
    """
    chosen = _choose(nodes, root, inventory, open_buffer)
    try:
        return [(each[0].step, _write(nodes, root, *each, confirm_lock)) for each in reversed(chosen)] if root else []
    finally:
        nodes.broadcast(None)
        nodes.leave()


def _choose(
    nodes: Peers, root: Path | None, inventory: Inventory, open_buffer: OpenBuffer
) -> list[tuple[Header, GlobalSnapshot]]:
    """Besides the newest, take any whose save was cut off: it may be the best so far, or one to keep for good."""
    plans = nodes.decide(inventory, lambda by_node: load_plans(msgspec.convert(by_node, list[Inventory])))
    chosen, is_newest = [], True
    for plan in msgspec.convert(plans, list[LoadPlan]):
        header, source = plan.header, plan.sources[0]
        for rank in source.ranks:
            plan.holders[rank] = source.node
        ranks = [rank for rank, node in enumerate(plan.holders) if node == nodes.rank]
        is_source = source.node == nodes.rank
        snapshot = gather(plan, ranks, source if is_source else None, open_buffer) if ranks else None
        digests = [snapshot.quick_digest() if not is_source or snapshot.is_complete() else None] if snapshot else []
        if not is_consistent(nodes, digests):
            continue
        on_disk = nodes.decide(_newest_step(root, snapshot) if root and snapshot else 0, max)
        if (is_newest and header.step > on_disk) or (header.is_for_disk and header.step >= on_disk):
            if nodes.first_problem(snapshot.find_non_finite() if snapshot else ""):
                continue
            chosen += [(header, snapshot)] if snapshot else []
        is_newest = False
    return chosen


def _newest_step(root: Path, snapshot: GlobalSnapshot) -> int:
    try:
        return max((each.step for each in retention.removable(root, snapshot.metadata["lineage"])), default=0)
    except FileNotFoundError:
        return 0


def _write(
    nodes: Peers, root: Path, header: Header, snapshot: GlobalSnapshot, confirm_lock: writer.ConfirmLock
) -> Path:
    """A thread takes the place of each rank whose snapshot is on this node."""
    if 0 in snapshot.ranks:  # no other rank writes before this one lets it
        with contextlib.suppress(OSError, CheckpointError):  # the writer meets it too, and tells all ranks
            confirm_lock()
            folder.clear_scratch(root)  # what killed ranks have left may take the room that is needed
    peers = [nodes.in_new_group(str(header.sequence), rank, snapshot.world_size) for rank in snapshot.ranks]
    write = functools.partial(writer.write, root=root, confirm_lock=confirm_lock)
    with ThreadPoolExecutor(len(peers)) as threads:
        path, *_ = threads.map(write, peers, snapshot.ranks.values())
    return path
