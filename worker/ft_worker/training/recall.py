"""Finds the newest state in memory that is whole and finite on every rank. All ranks call it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ft_worker.checkpoint.state import State
from ft_worker.memory import atlas, gather, header
from ft_worker.memory.atlas import Plan
from ft_worker.memory.bank import Bank, Found
from ft_worker.memory.header import Header
from ft_worker.memory.image import Whole
from ft_worker.memory.site import Site
from ft_worker.peers import Peers
from ft_worker.protocol import messages
from ft_worker.protocol.reports import report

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
    whole: Whole | None = None
    for_disk: Any = ()  # the stamps and steps of snapshots whose checkpoints were cut off
    diverged: Diverged | None = None  # the oldest


def recall(peers: Peers, bank: Bank, site: Site, state: State, is_wanted: IsWanted | None) -> Memory:
    if site.has_others:
        return _on_all_nodes(peers, bank, site, state, is_wanted)
    return _on_one_node(peers, bank, is_wanted)


def _on_one_node(peers: Peers, bank: Bank, is_wanted: IsWanted | None) -> Memory:
    wholes, diverged = bank.wholes(), None
    while True:
        whole, choice = None, None
        if peers.rank == 0:
            found, whole = next(wholes, (None, None))
            choice = [bank.highest_stamp(), found, _for_disk([each.header for each in bank.candidates()], found)]
        highest, chosen, for_disk = peers.broadcast(choice)
        if not chosen:
            return Memory(highest, diverged=diverged)
        found = Found(Header(*chosen[0]), chosen[1])
        whole = whole or bank.read(found)
        if is_wanted and not is_wanted(whole.images[peers.rank].progress):
            continue
        if not (flaw := peers.first_problem(whole.images[peers.rank].flaw())):
            return Memory(highest, found, whole, for_disk, diverged)
        diverged = Diverged(whole.notes["attempt"], found.header.step, flaw)


def _on_all_nodes(peers: Peers, bank: Bank, site: Site, state: State, is_wanted: IsWanted | None) -> Memory:
    highest, addresses, listed = peers.decide(site.holdings(), _survey)
    highest = max(highest, header.least_stamp(int(os.environ[messages.ATTEMPT_VARIABLE])))
    plans = [Plan.from_json(each) for each in listed]
    diverged = None
    for plan in plans:
        whole = _fetch(plan, peers, site, state, addresses)
        if peers.decide(whole and gather.glance_at(whole, has_replicas=True), gather.are_alike):
            assert whole is not None
            if is_wanted and not is_wanted(whole.images[min(peers.rank, whole.world_size - 1)].progress):
                continue
            if flaw := peers.first_problem(whole.flaw()):
                diverged = Diverged(whole.notes["attempt"], plan.header.step, flaw)
                continue
            found = Found(plan.header, plan.sources[0].is_rescue)
            if for_disk := _for_disk([each.header for each in plans], found):  # only a rank's own can be written again
                own = {each.reread().stamp for each in bank.of(site.index).snapshots}
                for_disk = peers.decide([each for each in for_disk if each[0] in own], _common)
            return Memory(highest, found, whole, for_disk, diverged)
    return Memory(highest, diverged=diverged)


def _survey(by_rank: list[list[dict[str, Any]]]) -> list[Any]:
    """The members come first, so that their places in the list are their nodes' numbers."""
    holdings = [each[0] for each in by_rank if each] + by_rank[0][1:]
    return [
        atlas.highest_stamp(holdings),
        [(each["address"], each["port"]) for each in holdings],
        atlas.plans(holdings),
    ]


def _fetch(plan: Plan, peers: Peers, site: Site, state: State, addresses: list[Any]) -> Whole | None:
    def open_buffer(node: int, stamp: int, rank: int) -> int:
        address, port = ("", 0) if node == site.number else addresses[node]
        return site.borrow(address, port, stamp, rank)

    size = len(plan.holders)
    ranks = {min(peers.rank, size - 1), *([1] if size not in (1, peers.size) else [])}
    try:
        whole = gather.gather(plan, ranks, plan.source_for(site.number), open_buffer)
        if not any(image.shards for image in whole.images.values()):
            return whole
        if size != peers.size:
            return None
        is_gathered = any(part.is_gathered for part in state.parts.values())
        return gather.gather(plan, range(size), plan.source_for(site.number), open_buffer) if is_gathered else whole
    except OSError as error:
        report("notice", text=f"the state in another node's memory cannot be had: {error}.")
        return None


def _for_disk(headers: list[Header], found: Found | None) -> list[list[int]]:
    return [list(each[:2]) for each in headers if found and each.is_for_disk and each.stamp <= found.header.stamp]


def _common(by_rank: list[list[Any]]) -> list[Any]:
    return [each for each in by_rank[0] if all(each in theirs for theirs in by_rank)]
