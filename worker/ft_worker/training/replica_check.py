"""Finds silent corruption: replicas that should be the same on several ranks, and are not.

Each rank folds digests of its replicas into running ones, so a difference still shows after it has been rounded or
averaged away. Snapshots and records carry them, and a resume passes over those in which the ranks disagree. The ranks
also *compare* them: before each checkpoint, and at snapshots. Those end a boundary later, so that no rank waits.

A difference sends the job back to the last comparison that had none. If the replay shows it again, or if the script is
seen to take steps without an all-reduce, it is the script's design. Each rank then keeps its own copy from there on.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, Protocol

import msgspec
import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.distributed import Peers
from ft_worker.protocol import client
from ft_worker.state.digests import Digester
from ft_worker.state.placement import Replicas, is_plain, state_tensors
from ft_worker.state.state import State
from ft_worker.training.local_steps import LocalSteps
from ft_worker.training.non_finite import report_passing
from ft_worker.training.progress import ReplicaProgress

_KINDS = "weights", "optimizer state"  # of replicas, each with a digest of its own
_TINY = 1 << 20  # bytes, which take tens of microseconds. So many are hashed at each step, whatever the budget
_SHARE = 0.15  # of the snapshots' budget, for digests between comparisons, and again for a small state's comparisons
_EXCHANGE = 1e-3  # seconds that the store takes for a comparison
_UNTIL_TIMED = 8  # snapshots to the next comparison, while no step has been timed
_MOST_ROLLBACKS = 3  # whose replays have all shown another difference


class Pace(NamedTuple):
    """Rank 0 sets it for all ranks."""

    snapshots: int = 1  # from one comparison to the next
    kinds: int = 0  # how many of the kinds are hashed whole for every snapshot and record


class Budget(NamedTuple):
    seconds: float  # of each step, for snapshots. Zero is unknown
    is_small: bool  # the state, which then has snapshots at every step or two, whatever they cost


class Saver(Protocol):
    def budget(self) -> Budget: ...

    def on_fewer_replicas(self) -> None: ...


class _Vote(NamedTuple):
    group: str  # ranks with the same one should have the same replicas
    digests: list[int]  # running ones, by kind
    is_planned: bool


class _Verdict(NamedTuple):
    are_alike: list[bool]  # by kind
    odd_rank: int | None
    is_planned: bool
    pace: Pace


class ReplicaCheck:
    """All ranks call each method at the same boundaries."""

    def __init__(
        self,
        peers: Peers,
        state: State,
        replicas: Replicas,
        local_steps: LocalSteps,
        roll_back: Callable[[Rollback], NoReturn],
    ) -> None:
        self.equal_at: int | None = None  # the step of the last comparison. None until the training's first
        self._peers, self._state, self._replicas = peers, state, replicas
        self._local_steps, self._roll_back = local_steps, roll_back
        owners = {part.owner: 0 for part in state.parts.values() if isinstance(part.owner, torch.optim.Optimizer)}
        self._optimizers = [each for each in owners if isinstance(getattr(each, "state", None), dict)]  # wrappers too
        self._hybrid = [] if replicas else [each for each in state.parameters if _is_hybrid(each)]
        self._group, self._weight = (
            _place_in(self._hybrid[0]) if self._hybrid else ("", _weight_of(peers.rank, peers.size))
        )
        self._is_off = peers.size == 1 or not (replicas or self._hybrid)
        self._are_alike = [True] * len(_KINDS)
        self._running, self._digesters = [0] * len(_KINDS), [Digester() for _ in _KINDS]
        self._pace, self._has_just_compared = Pace(), False
        self._snapshots = self._count = self._deleted = 0  # since the last comparison; those posted; and cleared away
        self._posted_at: int | None = None  # the step of a comparison whose result is still to be read

    def begin(self, saved: ReplicaProgress | None, rollbacks: Sequence[Rollback], saver: Saver) -> None:
        """`saved` is None for a new training, and in the state of older releases."""
        self._saver, self._earlier = saver, [each for each in rollbacks if each.cause == "replicas"]
        self._is_replay = bool(rollbacks) and rollbacks[-1].cause == "replicas"
        if saved:
            self._is_replay = self._is_replay and (saved["equal_at"] or 0) < rollbacks[-1].from_step
            self.equal_at, self._are_alike = saved["equal_at"], saved["are_alike"]
            if not self._is_off:
                self._trust_only(self._are_alike)

    def state_dict(self) -> ReplicaProgress:
        return {"equal_at": self.equal_at, "are_alike": self._are_alike}

    def digest(self, quick_digest: int) -> int:
        """Return what a snapshot or a record is to carry. It is the same on all ranks while DDP's replicas are."""
        if self._is_off or self._hybrid:
            return quick_digest
        self._running[0] = _fold(self._running[0], quick_digest)
        self._hash(self._pace.kinds)
        return self._total

    def before_snapshot(self, step: int) -> None:
        """Begin a comparison if one is due."""
        self._snapshots += 1
        if self._is_off or self._snapshots < self._pace.snapshots or self._has_just_compared:
            return
        self._hash(len(_KINDS))
        self._posted_at, self._snapshots, self._count = step, 0, self._count + 1
        peers, key = self._peers, f"replicas/{self._count}"
        peers.add(f"{key}/sum", self._weight * (self._total % (1 << 40)))
        if peers.rank == 0:
            peers.post(f"{key}/pace", self._affordable_pace())
        peers.arrive(key)

    def at_boundary(self, step: int, *, is_asked: bool) -> None:
        """End the comparison of the boundary before. A replay is compared where it had differed, and just beyond."""
        self._has_just_compared = False
        is_replayed = self._earlier and any(step >= each.from_step for each in self._unsettled())
        if self._has_found_difference() or is_replayed or is_asked:
            self.compare(step)

    def compare(self, step: int) -> None:
        """Return once all ranks are here, and only if all that still counts as a replica is one."""
        if self._is_off:
            return
        self._has_found_difference()  # if so, the running digests still show it
        self._hash(len(_KINDS))
        vote = _Vote(self._group, self._running, self._local_steps.are_since(self.equal_at))
        verdict = msgspec.convert(self._peers.decide(vote, self._judge), _Verdict)
        self._delete_keys(self._count)
        if not all(verdict.are_alike):
            self._on_difference(step, verdict)
        elif (replayed := self._unsettled()) and step >= replayed[-1].from_step and self._is_replay:
            self._is_replay = False
            report_passing(self._peers, replayed[-1])
        self.equal_at, self._pace, self._snapshots, self._has_just_compared = step, verdict.pace, 0, True

    @property
    def _total(self) -> int:
        return _fold(*self._running)

    def _parameters(self) -> list[torch.Tensor]:
        return self._hybrid or self._replicas.parameters

    def _tensors(self, kind: int, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        if not self._are_alike[kind]:
            return []
        tensors = state_tensors(self._optimizers, parameters) if kind else parameters
        if self._hybrid:
            tensors = [shard for each in tensors for shard in torch_private.local_shards(each)]
        return [each for each in tensors if is_plain(each) and each.numel()] if kind or self._hybrid else tensors

    def _hash(self, kinds: int) -> None:
        for kind in range(kinds):
            digest = self._digesters[kind].digest(self._tensors(kind, self._parameters()))
            self._running[kind] = _fold(self._running[kind], digest)

    def _has_found_difference(self) -> bool:
        if self._posted_at is None:
            return False
        peers, key, step, self._posted_at = self._peers, f"replicas/{self._count}", self._posted_at, None
        peers.wait_for(key)
        self._pace = Pace(*peers.wait_for(f"{key}/pace"))
        self._delete_keys(self._count - 1)  # all ranks have read them, or they would not have arrived
        if peers.add(f"{key}/sum", 0):
            return True
        self.equal_at = step
        return False

    def _delete_keys(self, count: int) -> None:
        if self._peers.rank == 0 and count > self._deleted:
            self._deleted = count
            self._peers.delete_barrier(f"replicas/{count}")
            self._peers.delete(f"replicas/{count}/sum")
            self._peers.delete(f"replicas/{count}/pace")

    def _affordable_pace(self) -> Pace:
        """A larger state is compared at each snapshot, and the time that takes counts as the snapshot's."""
        budget, kinds, size, cost = self._saver.budget(), 0, 0, 0.0
        for each in self._digesters:
            size, cost = size + each.size, cost + each.seconds
            kinds += (size <= _TINY and each.is_on_host) or cost <= _SHARE * budget.seconds
        snapshots = math.ceil((cost + _EXCHANGE) / (_SHARE * budget.seconds)) if budget.seconds else _UNTIL_TIMED
        return Pace(snapshots if budget.is_small else 1, kinds)

    def _judge(self, by_rank: object) -> _Verdict:
        votes = msgspec.convert(by_rank, list[_Vote])
        groups = len({each.group for each in votes})
        are_alike = [len({(each.group, each.digests[kind]) for each in votes}) == groups for kind in range(len(_KINDS))]
        odd_rank = _odd_one_out([(each.group, *each.digests) for each in votes])
        return _Verdict(are_alike, odd_rank, any(each.is_planned for each in votes), self._affordable_pace())

    def _unsettled(self) -> list[Rollback]:
        """Return the rollbacks for a difference whose replay has not yet been found equal beyond it."""
        return [each for each in self._earlier if (self.equal_at or 0) <= each.from_step]

    def _on_difference(self, step: int, verdict: _Verdict) -> None:
        kind = _KINDS[verdict.are_alike.index(False)]
        notice = f"the ranks differ in their {kind}, so each keeps its own copy, and none can rescue it."
        if self.equal_at is not None and not verdict.is_planned:
            names = self._differing_weights()
            where = "between ranks" if verdict.odd_rank is None else f"between rank {verdict.odd_rank} and the others"
            detail = f"there is a difference {where} in the {kind}{f' of {names[0]!r}' if names else ''}"
            if not client.is_supervised():
                notice = (
                    f"{detail}. If the script does not mean that, it is silent corruption, which ft_launcher would "
                    f"undo: stop the job and run `ftctl rollback --to {self.equal_at}`. Each rank keeps its own copy."
                )
            elif not _is_repeated(self._unsettled(), names, verdict.odd_rank):
                self._roll_back(Rollback("replicas", step, self.equal_at, 0, detail, verdict.odd_rank))
            else:
                notice = f"{detail} in the replay too, so the script means it. Each rank keeps its own copy."
        if self._peers.rank == 0:
            client.notice(notice)
        self._is_replay = False
        self._trust_only(verdict.are_alike)

    def _differing_weights(self) -> list[str]:
        """Return the keys of those that differ now, or whose optimizer state does. An averaging may have left none."""
        keys = {id(each): key for key, some in reversed(self._state.weights.items()) for each in some}
        parameters = self._parameters()
        tensors = ([each for kind in range(len(_KINDS)) for each in self._tensors(kind, [one])] for one in parameters)

        def differing(by_rank: list[tuple[str, list[int]]]) -> list[int]:
            groups = [group for group, _ in by_rank]
            columns = enumerate(zip(*(digests for _, digests in by_rank), strict=False))
            return [at for at, column in columns if len(set(zip(groups, column, strict=True))) > len(set(groups))]

        places = self._peers.decide((self._group, [Digester().digest(each) for each in tensors]), differing)
        return [keys.get(id(parameters[at]), f"parameter {at}") for at in places]

    def _trust_only(self, are_alike: list[bool]) -> None:
        """The optimizer state of weights that differ soon does too."""
        self._are_alike = [are_alike[0] and was and now for was, now in zip(self._are_alike, are_alike, strict=True)]
        self._running, self._is_off = [0] * len(_KINDS), not self._are_alike[0]
        if self._replicas.trust_only(*self._are_alike):
            self._saver.on_fewer_replicas()


def _is_repeated(unsettled: list[Rollback], names: list[str], odd_rank: int | None) -> bool:
    """Corruption stays in the tensor that it has hit, since all ranks get the same gradients, and is unlikely to hit
    that tensor of that rank again. Digests would not tell: a GPU need not compute the same bits twice.
    """

    def is_same(earlier: Rollback) -> bool:
        is_named = bool(names) and earlier.detail.endswith(("'", '"'))
        return earlier.rank == odd_rank and (not is_named or earlier.detail.endswith(tuple(map(repr, names))))

    return len(unsettled) >= _MOST_ROLLBACKS or any(map(is_same, unsettled))


def _odd_one_out(votes: list[tuple[object, ...]]) -> int | None:
    """Return the one rank that differs from the rest of its group, if that is at least two ranks. Groups come first."""
    counts, sizes = Counter(votes), Counter(each[0] for each in votes)
    odd = [rank for rank, each in enumerate(votes) if counts[each] == 1 and sizes[each[0]] > 1]
    return odd[0] if len(odd) == 1 and len(counts) == len(sizes) + 1 else None


def _is_hybrid(parameter: torch.Tensor) -> bool:
    """Say whether HSDP shards it over some ranks, and replicates those shards along the first dimension of its mesh."""
    if not isinstance(parameter, DTensor) or parameter.device_mesh.size(0) == 1:
        return False
    return parameter.placements[0].is_replicate() and not all(each.is_replicate() for each in parameter.placements)


def _place_in(hybrid: torch.Tensor) -> tuple[str, int]:
    assert isinstance(hybrid, DTensor)
    member, *shard = hybrid.device_mesh.get_coordinate() or ()
    return str(shard), _weight_of(member, hybrid.device_mesh.size(0))


def _weight_of(member: int, members: int) -> int:
    """With these, the digests of a group sum to zero if they are equal. So a comparison is one number in the store."""
    return 1 if member else 1 - members


def _fold(digest: int, other: int) -> int:
    return xxhash.xxh3_64_intdigest(other.to_bytes(8, "little"), digest)
