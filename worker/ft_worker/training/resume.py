"""Finds the newest state that is complete and finite on every rank, in memory or on disk, and loads it.

All ranks call each function here. At the same step, memory wins. What a rollback has abandoned is passed over.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ft_worker.checkpoint import rollbacks
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.distributed import Peers
from ft_worker.errors import NonFiniteState
from ft_worker.protocol import client, env_vars
from ft_worker.snapshot.contents import GlobalSnapshot, RankSnapshot
from ft_worker.snapshot.header import Inventory, LoadPlan, first_sequence_of, load_plans
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool, Candidate, gather, is_consistent
from ft_worker.state import divergence, restore
from ft_worker.state.state import State

IsWanted = Callable[[dict[str, Any]], bool]  # judges a state by its progress. All ranks give the same answer
_IsUsable = Callable[[RankSnapshot], bool]
_Index = tuple[int, list[tuple[str, int]], list[LoadPlan]]  # the highest sequence number, and where each node listens


@dataclass
class ResumeResult:
    first_sequence: int  # above all that any buffer has held
    source: restore.Source | None = None
    progress: dict[str, Any] | None = None
    path: Path | None = None  # of the source, if it is on disk
    unsaved: int = 0  # the sequence number of a snapshot whose checkpoint was cut off


@dataclass
class _InMemory:
    highest_sequence: int = 0
    diverged: NonFiniteState | None = None  # of the oldest snapshot that was passed over for that
    candidate: Candidate | None = None
    snapshot: GlobalSnapshot | None = None
    unsaved: list[list[int]] = field(default_factory=list)  # sequence numbers and steps of cut-off checkpoints


def resume(
    peers: Peers,
    checkpoints: CheckpointManager,
    pool: BufferPool | None,
    node: NodeClient,
    state: State,
    check: restore.Check | None = None,
    is_wanted: IsWanted | None = None,
    fit: str = "",
    prepare: restore.Check | None = None,
    load_start: Callable[[ResumeResult], str | None] = lambda _: None,
) -> ResumeResult:
    """A state that is not wanted is passed over for an older one, and its checkpoint is left as it is.

    `fit` names the framework's call that trains, if it is one. `load_start` is `BranchStart.load`.
    """

    def is_usable(snapshot: RankSnapshot) -> bool:
        is_abandoned = history.abandons(snapshot.step, snapshot.metadata)
        return not is_abandoned and (not is_wanted or is_wanted(snapshot.progress))

    memory, history = _InMemory(), checkpoints.read_history()
    if pool is not None and node.is_multi_node:
        memory = _find_snapshot_on_all_nodes(peers, pool, node, is_usable)
    elif pool is not None:
        memory = _find_snapshot_on_one_node(peers, pool, is_usable)
    if memory.diverged and peers.rank == 0:
        client.warn(f"{memory.diverged}. The job resumes from an older state.")
    result, candidate, origin = ResumeResult(memory.highest_sequence + 1), memory.candidate, ""
    metadata = memory.snapshot.metadata if memory.snapshot else None
    valid = checkpoints.valid(
        candidate.header.step if candidate else None,
        functools.partial(_find_non_finite, peers, state),
        (metadata["lineage"], metadata["began"]) if metadata else ("", 0.0),
        state.live_tensors,
        rollbacks.from_text(metadata["rollbacks"]) if metadata else (),
    )
    readers = (CheckpointReader(path, manifest.world_size) for path, manifest in valid)
    if reader := next((each for each in readers if not is_wanted or _is_wanted_on_disk(peers, each, is_wanted)), None):
        result.source, result.path, origin, candidate = reader, reader.path, f"checkpoint {reader.path}", None
    elif candidate:
        result.source, origin = memory.snapshot, candidate.origin
        result.unsaved = next((sequence for sequence, step in memory.unsaved if step >= checkpoints.newest_step), 0)
    if result.source:
        prefix = f"cannot resume from {result.path or 'the state in memory'}: "
        result.progress = load(checkpoints, result.source, state, check, prepare, prefix)
    origin = load_start(result) or origin
    # Any later snapshot belongs to steps that will now be done again.
    sequence = candidate.header.sequence if candidate else 0
    for buffer in pool.of(node.index).all if pool else ():
        if buffer.reread().sequence > sequence:
            buffer.clear()
    node.prune(sequence)
    checkpoints.clean_up()
    if peers.rank == 0:
        checkpoints.report(history)
    if peers.rank == 0 and result.progress:
        path = str(result.path or "")
        client.report({"kind": "resumed", "step": result.progress["step"], "origin": origin, "path": path})
    elif peers.rank == 0:
        client.report({"kind": "began", "folder": str(checkpoints.root), "exact_fit": fit})
    return result


def load(
    checkpoints: CheckpointManager,
    source: restore.Source,
    state: State,
    check: restore.Check | None,
    prepare: restore.Check | None,
    prefix: str,
) -> dict[str, Any]:
    """`check` and then `prepare` get the progress before anything is loaded. Only `prepare` may run collectives."""
    peers = checkpoints.peers
    with checkpoints.failing_together(prefix):
        progress = restore.progress_in(own := restore.own_file(source, peers.rank))
        if check:
            check(progress)
    if prepare:
        prepare(progress)
    with checkpoints.failing_together(prefix):
        return restore.restore(source, peers.rank, peers.size, state, own=own)


def _is_wanted_on_disk(peers: Peers, reader: CheckpointReader, is_wanted: IsWanted) -> bool:
    return is_wanted(restore.progress_in(reader.read_rank_file(min(peers.rank, reader.world_size - 1))))


def _find_non_finite(peers: Peers, state: State, checkpoint: Path, manifest: Manifest) -> str:
    """Formats 1 and 2 were written with no look at the values."""
    if manifest.format_version > 2:
        return ""
    limits = divergence.FiniteLimits.of(state, divergence.masks_of_all(peers, divergence.masks_in(state)))
    reader = CheckpointReader(checkpoint, manifest.world_size)
    problem = peers.first_problem(reader.find_non_finite(limits, peers.rank, peers.size))
    return problem and f"its {problem}"


def _find_snapshot_on_one_node(peers: Peers, pool: BufferPool, is_usable: _IsUsable) -> _InMemory:
    """No rank is writing, so all read the same buffers. Each checks the values of its own part."""
    listed = (pool.highest_sequence(), pool.candidates()) if peers.rank == 0 else None
    highest, candidates = msgspec.convert(peers.broadcast(listed), tuple[int, list[Candidate]])
    diverged = None
    for candidate in candidates:
        snapshot = pool.read(candidate)
        if not snapshot.is_complete() or not is_usable(snapshot.ranks[peers.rank]):
            continue
        if not (problem := peers.first_problem(_find_non_finite_in_part(peers, snapshot, candidate))):
            return _InMemory(highest, diverged, candidate, snapshot, _unsaved(candidates, candidate))
        diverged = NonFiniteState(candidate.header.step, problem)
    return _InMemory(highest, diverged)


def _find_non_finite_in_part(peers: Peers, snapshot: GlobalSnapshot, candidate: Candidate) -> str:
    """A rescue's replicas all stand as rank 0's, so each rank takes a share of them."""
    if not candidate.is_rescue:
        return snapshot.ranks[peers.rank].find_non_finite()
    problem = snapshot.ranks[0].find_non_finite(peers.rank, peers.size)
    return problem or (snapshot.ranks[peers.rank].find_non_finite() if peers.rank else "")


def _find_snapshot_on_all_nodes(peers: Peers, pool: BufferPool, node: NodeClient, is_usable: _IsUsable) -> _InMemory:
    highest, addresses, plans = msgspec.convert(peers.decide(node.inventories(), _index), _Index)
    highest = max(highest, first_sequence_of(int(os.environ[env_vars.ATTEMPT])))
    diverged = None
    for plan in plans:
        snapshot = _fetch(plan, peers, node, addresses)
        if not is_consistent(peers, [snapshot.quick_digest() if snapshot and snapshot.is_complete() else None]):
            continue
        assert snapshot is not None
        if not is_usable(snapshot.ranks[min(peers.rank, snapshot.world_size - 1)]):
            continue
        if problem := peers.first_problem(snapshot.find_non_finite(node.index, len(node.ranks))):
            diverged = NonFiniteState(plan.header.step, problem)
            continue
        candidate = Candidate(plan.header, plan.sources[0].is_rescue)
        if unsaved := _unsaved(plans, candidate):
            # A checkpoint can be written again only if each rank still has the snapshot in a buffer of its own.
            own = {each.reread().sequence for each in pool.of(node.index).snapshots}
            unsaved = peers.decide([each for each in unsaved if each[0] in own], _common)
        return _InMemory(highest, diverged, candidate, snapshot, unsaved)
    return _InMemory(highest, diverged)


def _index(by_rank: list[list[object]]) -> _Index:
    """The nodes that run ranks come first, so that their places in the list are their numbers."""
    nodes = msgspec.convert([each[0] for each in by_rank if each] + by_rank[0][1:], list[Inventory])
    highest = max((row[0] for each in nodes for row in each.snapshots), default=0)
    return highest, [(each.address, each.port) for each in nodes], load_plans(nodes)


def _fetch(plan: LoadPlan, peers: Peers, node: NodeClient, addresses: list[tuple[str, int]]) -> GlobalSnapshot | None:
    """Return what this rank needs of a boundary, or None if that cannot be had or cannot be restored here."""
    size = len(plan.holders)
    source = plan.source_for(node.number, min(node.ranks[0], size - 1))

    def open_buffer(holder: int, sequence: int, rank: int) -> int:
        address, port = ("", 0) if holder == node.number else addresses[holder]
        return node.fetch(address, port, sequence, rank, with_replicas=source.supplies(holder, rank))

    ranks = {min(peers.rank, size - 1), *([1] if size not in (1, peers.size) else [])}  # those that `restore` reads
    try:
        snapshot = gather(plan, ranks, source, open_buffer)
    except OSError as error:
        client.notice(f"the state in another node's memory cannot be had: {error}.")
        return None
    return None if size != peers.size and any(each.shards for each in snapshot.ranks.values()) else snapshot


def _unsaved(found: list[Candidate] | list[LoadPlan], chosen: Candidate) -> list[list[int]]:
    earlier = (each.header for each in found if each.header.sequence <= chosen.header.sequence)
    return [[each.sequence, each.step] for each in earlier if each.is_for_disk and each.step <= chosen.header.step]


def _common(by_rank: list[list[list[int]]]) -> list[list[int]]:
    return [each for each in by_rank[0] if all(each in theirs for theirs in by_rank)]
