"""Follows the ranks' waits for each other, across process groups, to where they begin.

A rank is held by its oldest pending operation. In a collective it waits for the members of that group that are neither
in it nor past it. In a send or a receive it waits for its peer. Where that is unknown, it may wait for any rank.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ft_supervisor.policy.samples import Collective, StackSample

_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter")  # the ranks' inputs need not have the same shapes


@dataclass(frozen=True)
class Wait:
    """The ranks that are in one operation, and those that it lacks."""

    ranks: Sequence[int]
    absent: frozenset[int]


@dataclass(frozen=True)
class Origin:
    rank: int
    is_certain: bool
    is_mismatch: bool = False


def find(samples: Mapping[int, StackSample]) -> list[Wait]:
    """`samples` has every living rank. One of which nothing is known has an empty sample."""
    alike: defaultdict[object, list[int]] = defaultdict(list)
    members: defaultdict[str | None, list[int]] = defaultdict(list)  # under None are those whose groups are unknown
    for rank, sample in samples.items():
        for communicator in sample.groups or [None]:
            members[communicator].append(rank)
        if sample.waits_in:
            alike[_operation(rank, sample)].append(rank)

    def absent(ranks: list[int]) -> set[int]:
        sample = samples[ranks[0]]
        if peers := _peers(sample):
            return {each for each in peers if each in samples and ranks[0] not in _peers(samples[each])}
        if not sample.pending or sample.is_between_two:
            return set(samples)
        first = sample.pending[0]
        return {each for each in members[first.communicator] + members[None] if not _is_past(samples[each], first)}

    return [Wait(ranks, frozenset(absent(ranks).difference(ranks))) for ranks in alike.values()]


def origin(samples: Mapping[int, StackSample]) -> Origin:
    """All ranks wait. The waits end at a rank that is held up, at an operation that lacks no rank, or in a cycle."""
    waits = find(samples)
    if not (ends := [each for each in waits if not each.absent or samples[each.ranks[0]].is_held_up]):
        return _in_cycle(waits, samples)
    for end in ends:
        alike = defaultdict(list)
        for rank in end.ranks:
            alike[_signature(samples[rank])].append(rank)
        if len(alike) > 1:
            rank, is_alone = _odd_one(list(alike.values()), samples)
            return Origin(rank, is_alone and len(ends) == 1, is_mismatch=True)
    # A transfer that is stuck has two ends, and the rank that still waits for it may be the sound one.
    rank = min(ends, key=lambda each: len(each.ranks)).ranks[0]
    return Origin(rank, len(samples) == 1 or (len(ends) == 1 and samples[rank].is_held_up))


def _in_cycle(waits: list[Wait], samples: Mapping[int, StackSample]) -> Origin:
    while True:  # leave out those that only wait behind the cycle
        awaited = frozenset[int]().union(*(each.absent for each in waits))
        if len(kept := [each for each in waits if not awaited.isdisjoint(each.ranks)]) == len(waits):
            break
        waits = kept
    inside = [samples[each.ranks[0]] for each in waits]
    is_known = all(each.groups or not each.pending for each in inside)
    rank, is_alone = _odd_one([each.ranks for each in waits], samples)
    is_certain = is_alone and is_known and not any(each.is_between_two for each in inside)
    # Those that still connect are behind. The one that is ahead of them all is the last to blame.
    if behind := [each.ranks for each, sample in zip(waits, inside, strict=True) if _is_connecting(sample)]:
        return Origin(min(behind, key=len)[0], is_certain and behind == [[rank]])
    return Origin(rank, is_certain, is_mismatch=is_known)


def _odd_one(sides: Sequence[Sequence[int]], samples: Mapping[int, StackSample]) -> tuple[int, bool]:
    """Return a rank of the smallest side, and whether it is the only one that stands alone."""
    # In a tie, a rank in a barrier has most likely skipped what the others are in.
    odd = min(sides, key=lambda each: (len(each), samples[each[0]].waits_in != "barrier"))
    return odd[0], len(odd) == 1 and Counter(map(len, sides))[1] == 1


def _is_connecting(sample: StackSample) -> bool:
    return sample.is_in_setup and not sample.pending


def _operation(rank: int, sample: StackSample) -> object:
    """Return what is equal for the ranks that wait together."""
    if sample.is_held_up or _peers(sample):
        return rank
    if sample.pending and not sample.is_between_two:
        return sample.pending[0].communicator, sample.pending[0].number
    return sample.waits_in


def _signature(sample: StackSample) -> object:
    """Return what must be equal in all ranks of a collective."""
    is_even = sample.pending and not sample.pending[0].operation.startswith(_UNEVEN)
    return sample.waits_in, sample.pending[0].shapes if is_even else ""


def _peers(sample: StackSample) -> set[int]:
    """Sends and receives come in batches, which end together."""
    return {each.peer for each in sample.pending if each.peer is not None} if sample.is_between_two else set()


def _is_past(sample: StackSample, collective: Collective) -> bool:
    numbers = [each.number for each in sample.pending if each.communicator == collective.communicator]
    if numbers and not sample.is_between_two:
        return numbers[0] > collective.number
    return sample.groups.get(collective.communicator, 0) >= collective.number
