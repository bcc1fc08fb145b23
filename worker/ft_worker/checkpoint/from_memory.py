"""Writes the newest complete and finite snapshot to disk, with no rank alive. The launchers call it as they exit."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from ft_worker.checkpoint import folder, retention, rollbacks, writer
from ft_worker.checkpoint.synced_file import OnProgress
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files
from ft_worker.protocol.messages import SaveAdvice
from ft_worker.snapshot.contents import GlobalSnapshot, Labels, RankSnapshot
from ft_worker.snapshot.header import Header, Inventory, LoadPlan, ReplicaSource, load_plans
from ft_worker.snapshot.pool import OpenBuffer, gather, is_consistent


class Launcher(NamedTuple):
    """What this node's launcher has, and knows."""

    root: Path | None  # None if it does not know the folder
    inventory: Inventory
    open_buffer: OpenBuffer
    confirm_lock: writer.ConfirmLock
    on_progress: OnProgress
    advice: SaveAdvice  # on the save that its ranks had begun
    settled_attempt: int  # from this one on, no rank can be left on a lost node, to wake up and write on


class _Chosen(NamedTuple):
    header: Header
    snapshot: GlobalSnapshot
    may_continue: bool  # from what the ranks have written of it


def save(nodes: Peers, launcher: Launcher) -> list[tuple[int, Path]]:
    """Return the steps that were saved, with their checkpoints, or raise SaveFailed.

    All nodes call it, also one that does not know the folder. Each writes the snapshots that it holds.
    """
    with nodes.sharing_errors():
        chosen, root = _choose(nodes, launcher), launcher.root
        nodes.broadcast(None)
    try:
        return [(each.header.step, _write(nodes, root, each, launcher)) for each in reversed(chosen)] if root else []
    finally:
        nodes.broadcast(None)
        nodes.leave()


def keep_share_of_node(snapshot: RankSnapshot, number: int, count: int) -> None:
    """Every node has all replicas, and writes a share of them. Ranks and launchers must divide them alike."""
    if count > 1:
        snapshot.keep_replicas(lambda key: int(files.digest(key), 16) % count == number)


def is_replaceable(labels: Labels) -> bool:
    """Say whether a later checkpoint would serve as well. This one may be the best so far, or one to keep for good."""
    return labels.get("metric") is None and not labels.get("is_permanent")


def _choose(nodes: Peers, launcher: Launcher) -> list[_Chosen]:
    """Besides the newest, take any whose save was cut off, unless it is better to abandon that."""
    root, advice = launcher.root, launcher.advice
    plans = nodes.decide(launcher.inventory, lambda by_node: load_plans(msgspec.convert(by_node, list[Inventory])))
    _, abandons = nodes.decide([advice["done"], advice["should_abandon"]], min)  # the slowest node decides
    chosen, is_newest = [], True
    for plan in msgspec.convert(plans, list[LoadPlan]):
        header, sources = plan.header, _sources_as_in_training(plan)
        may_continue = bool(sources and header.is_for_disk and header.attempt >= launcher.settled_attempt)
        snapshot, digests = _gather(nodes, plan, sources or plan.sources[:1], launcher.open_buffer)
        if not is_consistent(nodes, digests):
            continue
        if nodes.decide(bool(root and snapshot and _is_abandoned(root, header, snapshot)), any):
            continue
        on_disk = nodes.decide(_newest_step(root, snapshot) if root and snapshot else 0, max)
        is_wanted = bool(header.is_for_disk) and header.step >= on_disk
        if is_wanted and abandons and not is_newest:
            is_wanted = not nodes.decide(not snapshot or is_replaceable(snapshot.metadata["labels"]), all)
        if is_wanted or (is_newest and header.step > on_disk):
            if nodes.first_problem(snapshot.find_non_finite() if snapshot else ""):
                continue
            chosen += [_Chosen(header, snapshot, may_continue)] if snapshot else []
        is_newest = False
    return chosen


def _sources_as_in_training(plan: LoadPlan) -> list[ReplicaSource]:
    """Return each node's own replicas, in the order of their ranks, provided that all nodes still have theirs."""
    own = {each.ranks[0]: each for each in plan.sources if not each.is_rescue}
    sources = [own[first] for first in sorted(own)]
    ranks = sorted(rank for each in sources for rank in each.ranks)
    is_whole = ranks == list(range(len(plan.holders))) and len({each.node for each in sources}) == len(sources)
    return sources if is_whole else []


def _gather(
    nodes: Peers, plan: LoadPlan, sources: list[ReplicaSource], open_buffer: OpenBuffer
) -> tuple[GlobalSnapshot | None, list[int | None]]:
    """Return what this node writes, if anything, and the digest of its replicas. The `sources` share those out."""
    for each in sources:
        for rank in each.ranks:
            plan.holders[rank] = each.node
    if not (ranks := [rank for rank, node in enumerate(plan.holders) if node == nodes.rank]):
        return None, []
    source = next((each for each in sources if each.node == nodes.rank), None)
    snapshot = gather(plan, ranks, source, open_buffer)
    digest = snapshot.quick_digest() if source is None or snapshot.is_complete() else None
    if source is not None:
        if source.is_rescue and digest is not None:
            snapshot.share_rescued_replicas()
        for part in snapshot.ranks.values():
            keep_share_of_node(part, sources.index(source), len(sources))
    return snapshot, [digest]


def _is_abandoned(root: Path, header: Header, snapshot: GlobalSnapshot) -> bool:
    with contextlib.suppress(OSError, CheckpointError):  # a checkpoint of it would be known as abandoned too
        return bool(rollbacks.read(root).abandons(header.step, snapshot.metadata))
    return False


def _newest_step(root: Path, snapshot: GlobalSnapshot) -> int:
    try:
        found = retention.removable(root, lineage := snapshot.metadata["lineage"])
        abandoned = retention.abandoned(lineage, rollbacks.read(root).of(lineage), found)
        return max((each.step for each in found if each.path not in abandoned), default=0)
    except (OSError, CheckpointError):  # the save may work all the same
        return 0


def _write(nodes: Peers, root: Path, chosen: _Chosen, launcher: Launcher) -> Path:
    """A thread takes the place of each rank whose snapshot is on this node."""
    (header, snapshot, may_continue), partial = chosen, ""
    if 0 in snapshot.ranks:  # no other rank writes before this one lets it
        with contextlib.suppress(OSError, CheckpointError):  # the writer meets it too, and tells all ranks
            launcher.confirm_lock()
            if not (partial := folder.partial_of(root, header.step) if may_continue else ""):
                folder.clear_scratch(root)  # what killed ranks have left may take the room that is needed
    peers = [nodes.in_new_group(str(header.sequence), rank, snapshot.world_size) for rank in snapshot.ranks]
    write = functools.partial(
        writer.write, root=root, confirm_lock=launcher.confirm_lock, on_progress=launcher.on_progress, partial=partial
    )
    with ThreadPoolExecutor(len(peers)) as threads:
        path, *_ = threads.map(write, peers, snapshot.ranks.values())
    return path
