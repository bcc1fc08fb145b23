"""Finds the newest state in memory that is whole and finite on every rank. All ranks call it."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.checkpoint.reader import CheckpointReader
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.protocol import ipc
from ft_worker.protocol.client import report
from ft_worker.snapshot import gather, header
from ft_worker.snapshot.contents import GlobalSnapshot
from ft_worker.snapshot.header import Header, LoadPlan
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.snapshot.pool import BufferPool, Found
from ft_worker.state import divergence, restore
from ft_worker.state.state import State

IsWanted = Callable[[dict[str, Any]], bool]  # of a state, by its progress. All ranks give the same answer


class Diverged(NamedTuple):
    """A state that was passed over, since it is not finite."""

    attempt: int
    step: int
    flaw: str


@dataclass
class Memory:
    highest_stamp: int = 0
    found: Found | None = None
    whole: GlobalSnapshot | None = None
    for_disk: Any = ()  # the stamps and steps of snapshots whose checkpoints were cut off
    diverged: Diverged | None = None  # the oldest


def find_snapshot(
    peers: Peers, pool: BufferPool, node_client: NodeClient, state: State, is_wanted: IsWanted | None
) -> Memory:
    if node_client.has_others:
        return _on_all_nodes(peers, pool, node_client, state, is_wanted)
    return _on_one_node(peers, pool, is_wanted)


def _on_one_node(peers: Peers, pool: BufferPool, is_wanted: IsWanted | None) -> Memory:
    wholes, diverged = pool.wholes(), None
    while True:
        whole, choice = None, None
        if peers.rank == 0:
            found, whole = next(wholes, (None, None))
            choice = [pool.highest_stamp(), found, _for_disk([each.header for each in pool.candidates()], found)]
        highest, chosen, for_disk = peers.broadcast(choice)
        if not chosen:
            return Memory(highest, diverged=diverged)
        found = Found(Header(*chosen[0]), chosen[1])
        whole = whole or pool.read(found)
        if is_wanted and not is_wanted(whole.images[peers.rank].progress):
            continue
        if not (flaw := peers.first_problem(whole.images[peers.rank].flaw())):
            return Memory(highest, found, whole, for_disk, diverged)
        diverged = Diverged(whole.notes["attempt"], found.header.step, flaw)


def _on_all_nodes(
    peers: Peers, pool: BufferPool, node_client: NodeClient, state: State, is_wanted: IsWanted | None
) -> Memory:
    highest, addresses, listed = peers.decide(node_client.holdings(), _survey)
    highest = max(highest, header.least_stamp(int(os.environ[ipc.ATTEMPT_VARIABLE])))
    plans = [LoadPlan.from_json(each) for each in listed]
    diverged = None
    for plan in plans:
        whole = _fetch(plan, peers, node_client, state, addresses)
        if peers.decide(whole and gather.glance_at(whole, has_replicas=True), gather.are_alike):
            assert whole is not None
            if is_wanted and not is_wanted(whole.images[min(peers.rank, whole.world_size - 1)].progress):
                continue
            if flaw := peers.first_problem(whole.flaw()):
                diverged = Diverged(whole.notes["attempt"], plan.header.step, flaw)
                continue
            found = Found(plan.header, plan.sources[0].is_rescue)
            if for_disk := _for_disk([each.header for each in plans], found):  # only a rank's own can be written again
                own = {each.reread().stamp for each in pool.of(node_client.index).snapshots}
                for_disk = peers.decide([each for each in for_disk if each[0] in own], _common)
            return Memory(highest, found, whole, for_disk, diverged)
    return Memory(highest, diverged=diverged)


def _survey(by_rank: list[list[dict[str, Any]]]) -> list[Any]:
    """The members come first, so that their places in the list are their nodes' numbers."""
    holdings = [each[0] for each in by_rank if each] + by_rank[0][1:]
    return [
        header.highest_stamp(holdings),
        [(each["address"], each["port"]) for each in holdings],
        header.plans(holdings),
    ]


def _fetch(
    plan: LoadPlan, peers: Peers, node_client: NodeClient, state: State, addresses: list[Any]
) -> GlobalSnapshot | None:
    def open_buffer(node: int, stamp: int, rank: int) -> int:
        address, port = ("", 0) if node == node_client.number else addresses[node]
        return node_client.borrow(address, port, stamp, rank)

    size = len(plan.holders)
    ranks = {min(peers.rank, size - 1), *([1] if size not in (1, peers.size) else [])}
    try:
        whole = gather.gather(plan, ranks, plan.source_for(node_client.number), open_buffer)
        if not any(image.shards for image in whole.images.values()):
            return whole
        if size != peers.size:
            return None
        is_gathered = any(part.is_gathered for part in state.parts.values())
        return (
            gather.gather(plan, range(size), plan.source_for(node_client.number), open_buffer) if is_gathered else whole
        )
    except OSError as error:
        report("notice", text=f"the state in another node's memory cannot be had: {error}.")
        return None


def _for_disk(headers: list[Header], found: Found | None) -> list[list[int]]:
    return [list(each[:2]) for each in headers if found and each.is_for_disk and each.stamp <= found.header.stamp]


def _common(by_rank: list[list[Any]]) -> list[Any]:
    return [each for each in by_rank[0] if all(each in theirs for theirs in by_rank)]


# Finds the newest state that is whole and finite on every rank, and loads it. All ranks call it.


@dataclass
class ResumeResult:
    first_stamp: int  # above all that any buffer has held
    source: restore.Source | None = None
    progress: dict[str, Any] | None = None
    path: Path | None = None  # of the source, if it is on disk
    unsaved: int = 0  # the stamp of a snapshot whose checkpoint was cut off


def resume(
    peers: Peers,
    checkpoints: CheckpointManager,
    pool: BufferPool | None,
    node_client: NodeClient,
    state: State,
    check: restore.Check | None = None,
    is_wanted: IsWanted | None = None,
) -> ResumeResult:
    """A state that is not wanted is passed over for an older one, and its checkpoint is left as it is."""
    memory = Memory() if pool is None else find_snapshot(peers, pool, node_client, state, is_wanted)
    start, found, origin = ResumeResult(memory.highest_stamp + 1), memory.found, ""
    if memory.diverged:
        if isinstance(error := divergence.error_for(peers, node_client, *memory.diverged), CheckpointError):
            raise error
        if peers.rank == 0:
            report("warning", text=f"{error}.")
    in_memory = (memory.whole.notes["lineage"], memory.whole.notes["began"]) if memory.whole else ("", 0.0)
    flaw_in = functools.partial(_flaw_in, peers, state)
    candidates = checkpoints.valid(found.header.step if found else None, flaw_in, in_memory)
    if on_disk := next((each for each in candidates if not is_wanted or is_wanted(_progress_in(peers, *each))), None):
        (start.path, manifest), found = on_disk, None
        start.source, origin = CheckpointReader(start.path, manifest.world_size), f"checkpoint {start.path}"
    elif found:
        start.source, origin = memory.whole, found.origin
        start.unsaved = next((stamp for stamp, step in memory.for_disk if step >= checkpoints.newest_step), 0)
    if start.source:
        with checkpoints.failing_together(f"cannot resume from {start.path or 'the state in memory'}: "):
            start.progress = restore.restore(start.source, peers.rank, peers.size, state, check)
    # What only some ranks had finished belongs to a past that will now be replaced.
    stamp = found.header.stamp if found else 0
    for buffer in pool.of(node_client.index).all if pool else ():
        if buffer.reread().stamp > stamp:
            buffer.clear()
    node_client.settle(stamp)
    checkpoints.tidy()
    if peers.rank == 0 and start.progress:
        report("resumed", step=start.progress["step"], origin=origin, path=str(start.path or ""))
    elif peers.rank == 0:
        report("began", folder=str(checkpoints.root))
    return start


def _progress_in(peers: Peers, checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    source = CheckpointReader(checkpoint, manifest.world_size)
    return restore.progress_in(source.read_rank_file(min(peers.rank, source.world_size - 1), is_lazy=True))


def _flaw_in(peers: Peers, state: State, checkpoint: Path, manifest: Manifest) -> str:
    """Formats 1 and 2 were written with no look at the values."""
    if manifest.format_version > 2:
        return ""
    masks = divergence.masks_of_all(peers, divergence.masks_among(state.weights))
    source = CheckpointReader(checkpoint, manifest.world_size)
    flaw = peers.first_problem(source.flaw(divergence.weights_of(state, masks), peers.rank, peers.size))
    return flaw and f"its {flaw}"
