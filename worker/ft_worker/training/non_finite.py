"""Finds the step that has made the state non-finite, goes back, and tells from the replay what the cause is.

A fault that the replay does not show again was *passing*, as a flaky GPU's is. One that comes again in the same step is
the data's or the model's. The step's batches are then skipped, or the job ends.
"""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn, Protocol

import msgspec

from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, NonFiniteState
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.sections import own_timeout
from ft_worker.protocol import client, env_vars
from ft_worker.state.divergence import LiveWeights
from ft_worker.state.state import State
from ft_worker.training import exits
from ft_worker.training.loops import Loops
from ft_worker.training.losses import Losses
from ft_worker.training.step_counter import StepCounter
from ft_worker.training.step_evidence import GradientLog, StepInspection

_FUTILE = 3  # rollbacks in a row that got no further
_BRIEF_WAIT, _LONG_WAIT = 2.0, 10.0  # seconds, for the other ranks to find the same
_GLANCE = 0.01  # seconds, in which an idle GPU shows its weights. One that is stuck must not be waited for
_SHOWN_SAMPLES, _LOGGED_SAMPLES = 32, 1024

Verdict = Literal["new", "repeated", "futile"]


def verdict_on(step: int, rollbacks: Sequence[Rollback]) -> Verdict:
    """Judge a step that has made the state non-finite by the rollbacks so far.

    A training that is not deterministic may diverge at another step in each replay, and must end all the same.
    """
    furthest, tries, last = -1, 0, None
    for each in rollbacks:
        if not _is_replay(each):
            furthest, tries, last = -1, 0, None
        else:
            last = each.from_step
            furthest, tries = (last, 1) if last > furthest else (furthest, tries + 1)
    return "repeated" if step == last else "futile" if step <= furthest and tries >= _FUTILE else "new"


def skips_made(rollbacks: Sequence[Rollback]) -> int:
    """Count the steps that are skipped as non-finite, less those that a later rollback has gone back over."""
    steps: list[int] = []
    for each in rollbacks:
        steps = [step for step in steps if step <= each.to_step]
        steps += [each.to_step] * (each.cause == "non_finite" and each.skip > 0)
    return len(steps)


def origin_of(step: int, bad_steps: Sequence[Sequence[int]]) -> tuple[int, list[int]]:
    """Return the step in which a NaN that was seen in `step` began, and the ranks that had it there.

    `bad_steps` has, by rank, those in which it computed something non-finite before the all-reduce. Only the unbroken
    run up to `step` counts, since a `GradScaler` has skipped earlier ones.
    """
    anywhere = {each for some in bad_steps for each in some}
    while step in anywhere and step - 1 in anywhere and all(step in some for some in bad_steps):
        step -= 1
    return step, [rank for rank, some in enumerate(bad_steps) if step in some]


class Training(Protocol):
    """The session, as the check sees it."""

    steps: StepCounter
    losses: Losses
    monitor: RankMonitorClient

    @property
    def loops(self) -> Loops: ...
    @property
    def rollbacks(self) -> list[Rollback]: ...
    def ask_to_roll_back(self, rollback: Rollback) -> None: ...
    def grant(self, asked: Rollback) -> NoReturn: ...
    def roll_back(self, rollback: Rollback) -> NoReturn: ...


class _Findings(NamedTuple):
    """One rank's, about a replayed step."""

    tensor: str
    samples: list[int]


class NonFiniteCheck:
    def __init__(self, training: Training, peers: Peers, state: State, weights: LiveWeights) -> None:
        """Call it once the state has been loaded."""
        self._training, self._peers, self._weights = training, peers, weights
        self._gradients = GradientLog(state, lambda: training.steps.finished + 1)
        self._step = training.steps.total  # at the last boundary
        self._step_before, self._batches = self._step, 0  # the step that ended there began after this one
        self._suspect = next(filter(_is_replay, training.rollbacks[-1:]), None)
        self._inspection: StepInspection | None = None
        self._has_arrived = False
        if self._suspect and self._step < self._suspect.from_step:
            self._inspection = StepInspection(state)
            self._inspection.begin_step(is_suspect=self._step >= self._suspect.to_step)

    def at_boundary(self, in_checkpoint: NonFiniteState | None) -> None:
        """All ranks call it before the boundary's snapshot, with what the check of the last checkpoint has found."""
        self._count()
        self._weights.at_boundary()
        if self._check_replayed_step():
            return
        self.end_replay()
        if found := in_checkpoint or (self._find() if self._weights.sample.is_non_finite() else None):
            self._training.ask_to_roll_back(_rollback_of(found))

    @property
    def is_before_suspect(self) -> bool:
        """Whether the step to be replayed comes next. A snapshot here spares a second rollback the way to it."""
        return bool(self._inspection and self._suspect and self._step == self._suspect.to_step)

    def check_now(self) -> None:
        """Any one rank may call it. If the others do not find the same, the error is an ordinary fault."""
        if found := self._find():
            self._handle_if_all_come(found, _LONG_WAIT)
            raise found

    def after_exception(self) -> None:
        """A script may raise on the loss of a step that it has just taken, or of weights that a GPU has spoiled."""
        if self._has_arrived:
            return
        if self._training.steps.total != self._step:
            with contextlib.suppress(RuntimeError):  # the device may be what has failed
                self._weights.at_boundary()
                time.sleep(_GLANCE)
        if self._weights.sample.is_non_finite():
            found = NonFiniteState(self._training.steps.total, "the weights hold NaN or an infinity")
            self._handle_if_all_come(found, _BRIEF_WAIT)

    def arrive(self) -> None:
        """Say that this rank is about to handle a NaN with all others, so that one which has left the loop joins in."""
        if not self._has_arrived:
            self._has_arrived = True
            self._peers.arrive("non_finite")

    def end_replay(self) -> None:
        """Call it when nothing more can happen in the replayed step."""
        inspection, suspect, self._inspection = self._inspection, self._suspect, None
        if inspection and suspect:
            inspection.close()
            if self._step >= suspect.from_step:
                report_passing(self._peers, suspect)

    def handle(self, found: NonFiniteState) -> NoReturn:
        """All ranks call it together. The job goes back, or they raise CheckpointError."""
        training, self._has_arrived = self._training, True
        self._count(may_be_in_step=True)
        losses = training.losses.recent()
        bad_steps = self._gradients.non_finite_steps() | {at for at, loss in losses.items() if not math.isfinite(loss)}
        step, ranks = self._peers.decide(
            (found.step, sorted(bad_steps)),
            lambda by_rank: origin_of(min(each[0] for each in by_rank), [each[1] for each in by_rank]),
        )
        if self._inspection:  # it has seen the step before end well
            step = found.step
        found = NonFiniteState(step, self._peers.broadcast(found.problem))
        if (verdict := verdict_on(step, training.rollbacks)) == "new":
            culprit = ranks[0] if len(ranks) == 1 else None
            evidence = f". Before the all-reduce, only rank {culprit} had it" * (len(ranks) == 1 < self._peers.size)
            training.roll_back(_rollback_of(found)._replace(detail=f"{found}{evidence}", rank=culprit))
        self._skip_or_give_up(found, verdict, ranks, losses.get(step, 0.0))

    def close(self) -> None:
        self._gradients.close()
        if self._inspection:
            self._inspection.close()

    def _find(self) -> NonFiniteState | None:
        problem = self._weights.find_non_finite()
        return NonFiniteState(self._training.steps.total, problem) if problem else None

    def _handle_if_all_come(self, found: NonFiniteState, timeout: float) -> None:
        """The others may be at the boundary, so this makes the same exchanges as they do there."""
        self.arrive()
        if self._peers.have_all_arrived("non_finite", timeout):
            self._check_replayed_step()
            self._training.grant(_rollback_of(self._find() or found))

    def _check_replayed_step(self) -> bool:
        """Return whether the last step is one of a replay."""
        step = self._training.steps.total
        if not (self._inspection and self._suspect and step <= self._suspect.from_step):
            return False
        if self._find():
            self.arrive()
        self._peers.broadcast(None)  # before the section opens, so a rank that never comes is not excused
        with own_timeout(self._training.monitor, "snapshot"):
            problem = self._peers.first_problem(self._weights.find_non_finite_in_state())
        if problem:
            self.handle(NonFiniteState(step, problem))
        self._inspection.begin_step(is_suspect=step >= self._suspect.to_step)
        return True

    def _count(self, *, may_be_in_step: bool = False) -> None:
        steps, skips = self._training.steps, self._training.loops.skips
        if steps.total != self._step:
            is_in_batch = may_be_in_step and steps.batch_has_stepped
            self._step_before, self._batches = self._step, skips.batches_in_step(is_in_batch=is_in_batch)
        elif not may_be_in_step:  # what has happened since is no batch's doing
            self._step_before, self._batches = self._step, 0
        self._step = steps.total

    def _skip_or_give_up(self, found: NonFiniteState, verdict: Verdict, ranks: list[int], loss: float) -> NoReturn:
        training, peers, limit = self._training, self._peers, env_vars.max_skips()
        is_current = found.step == self._step
        mine = _Findings("", [])
        if self._inspection and is_current:
            mine = _Findings(*self._inspection.findings(loss, self._batches, training.loops.batches_ahead))
        rank, first = msgspec.convert(peers.decide(mine, lambda by_rank: _culprit(by_rank, ranks)), _Culprit)
        text = f"step {found.step} makes the state non-finite"
        text += " again, so the data or the model is the cause" if verdict == "repeated" else ", as other steps have"
        text += f". On rank {rank}, the first bad tensor is {first.tensor}" if first.tensor else ""
        text += f". Look at {_list(first.samples)} of the dataset" if first.samples else ""
        text += f". After the step, {found.problem}"
        if peers.rank == (rank or 0):
            step, tensor, samples = found.step, first.tensor, first.samples[:_LOGGED_SAMPLES]
            client.send({"kind": "bad_step", "step": step, "culprit": rank, "tensor": tensor, "samples": samples})
        can_skip = verdict == "repeated" and is_current and self._batches > 0
        if can_skip and skips_made(training.rollbacks) < limit:
            training.roll_back(Rollback("non_finite", found.step, self._step_before, self._batches, text, rank))
        error = CheckpointError(f"{text}. {_advice(limit if can_skip else None)}")
        training.monitor.heartbeat_writer.set_step_count(max(found.step - 1, 0))  # the fault is in that step
        if peers.rank == rank:
            exits.report(error)  # first, so that the launcher takes this rank for the culprit
        peers.broadcast(None)
        raise error


_Culprit = tuple[int | None, _Findings]


def report_passing(peers: Peers, rollback: Rollback) -> None:
    """All ranks call it when a replay has not shown the fault again. The culprit's launcher counts it."""
    rank = rollback.rank if rollback.rank in range(peers.size) else None
    if peers.rank == (rank or 0):
        client.report({"kind": "passing_fault", "step": rollback.from_step, "culprit": rank})


def _culprit(by_rank: list[_Findings], ranks: list[int]) -> _Culprit:
    """Return the first rank that has computed something non-finite by itself, and what it has found."""
    findings = [_Findings(*each) for each in by_rank]
    rank = next((rank for rank, each in enumerate(findings) if each.tensor), ranks[0] if ranks else None)
    return rank, _Findings("", []) if rank is None else findings[rank]


def _is_replay(rollback: Rollback) -> bool:
    return rollback.cause == "non_finite" and not rollback.skip


def _rollback_of(found: NonFiniteState) -> Rollback:
    return Rollback("non_finite", found.step, max(found.step - 1, 0), detail=found.problem)


def _list(samples: list[int]) -> str:
    more = f" and {len(samples) - _SHOWN_SAMPLES} more" * (len(samples) > _SHOWN_SAMPLES)
    return f"sample{'s' * (len(samples) > 1)} {', '.join(map(str, samples[:_SHOWN_SAMPLES]))}{more}"


def _advice(skip_limit: int | None) -> str:
    """`skip_limit` is None where no skip could help."""
    advice = "No checkpoint holds that state. Repair the data, or lower the learning rate"
    if skip_limit is None:
        return f"{advice}. A mask must be a buffer, or be set before the first step"
    if skip_limit:
        return f"{advice}. --ft-max-skips {skip_limit} is spent"
    return f"{advice}, or have {'the job' if client.is_supervised() else 'ft_launcher'} skip it with --ft-max-skips 1"
