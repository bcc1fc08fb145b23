"""`--ft-on-spike`: judges each step's loss and gradient norm, and says where a spike sends the job.

A decision depends only on the step's figures, the training's rollbacks, and a history that each rank saves with its
state. So a job that is killed, stopped or run again makes the same ones.
"""

import math
from collections.abc import Sequence

import msgspec
import torch

from ft_worker.checkpoint.rollbacks import Rollback, skips
from ft_worker.distributed import Peers
from ft_worker.protocol import client
from ft_worker.protocol.spike_rule import SpikeRule
from ft_worker.state.state import State
from ft_worker.training.gradient_norm import GradientNorm
from ft_worker.training.losses import BackwardPass, loss_of
from ft_worker.training.series import Series

_MOST_KINDS = 16
_QUIET = 20  # steps after a spike, in which another is not warned of
_PATIENCE = 10  # steps, for a first loss


class _History(msgspec.Struct):
    lineage: str
    back: int
    since: int  # the step from which checkpoints have been kept for going `back`
    passes: int = 1  # the backward passes of the last step
    kinds: dict[str, tuple[Series, Series]] = {}  # the losses and norms of each kind of step, the latest kind last


class SpikeWatch:
    def __init__(self, rule: SpikeRule, state: State, peers: Peers) -> None:
        """All ranks make it together."""
        self._rule, self._peers, self._norm = rule, peers, GradientNorm(state, peers)
        self._patience: float = _PATIENCE
        self._quiet_until = 0

    def begin(self, saved: str, lineage: str, step: int) -> None:
        """A history is of no use in a branch, or for another `back`, since the older checkpoints would be missing."""
        history = msgspec.json.decode(saved, type=_History) if saved else None
        if history is None or (history.lineage, history.back) != (lineage, self._rule.back):
            history = _History(lineage, self._rule.back, step)
        self._history = history

    def as_text(self) -> str:
        return msgspec.json.encode(self._history).decode()

    def norm_after(self, passes: int) -> torch.Tensor | None:
        """Only the norm after a step's last backward pass counts, and the step before says which that will be."""
        return self._norm.local() if passes == self._history.passes else None

    def judge(
        self, step: int, passes: Sequence[BackwardPass], phase: object, rollbacks: Sequence[Rollback]
    ) -> Rollback | None:
        """All ranks call it once for each step. It waits for the GPU to finish the step's backward passes."""
        history, threshold = self._history, self._rule.threshold
        norm = self._norm.whole(passes[-1].unscaled(passes[-1].norm) if passes else 0.0)
        self._patience = math.inf if passes else self._patience - 1
        if not self._patience:
            client.notice("--ft-on-spike cannot watch a rank on which it sees no call of backward for a scalar loss.")
        if not passes:
            return None
        loss, history.passes = loss_of(passes), len(passes)
        kind = str((phase, len(passes), self._norm.count_trained(), self._peers.size))
        losses, norms = history.kinds.pop(kind, (Series(), Series()))
        history.kinds[kind] = losses.with_value(loss), norms.with_value(norm)
        if len(history.kinds) > _MOST_KINDS:
            del history.kinds[next(iter(history.kinds))]
        if losses.loss_limit(threshold) < loss < math.inf:
            rank = self._peers.rank
            detail = f"rank {rank}'s loss has jumped from {losses.level:.3g} to {loss:.3g}"
        elif norms.norm_limit(threshold) < norm < math.inf:
            rank, detail = None, f"the gradient's norm has jumped from {norms.level:.3g} to {norm:.3g}"
        else:
            return None
        if sum(each.cause == "spike" for each in rollbacks) >= self._rule.max:
            if step >= self._quiet_until:
                client.notice(
                    f"step {step} has a spike, and the job trains on, since --ft-on-spike has max={self._rule.max} and "
                    "those rollbacks are spent. To undo it, use ftctl rollback."
                )
            self._quiet_until = step + _QUIET
            return None
        to_step, skip = way_back(self._rule, step, len(passes), history.since, rollbacks)
        return Rollback("spike", step, to_step, skip, detail, rank)


def way_back(rule: SpikeRule, step: int, batches: int, since: int, rollbacks: Sequence[Rollback]) -> tuple[int, int]:
    """Return to which step a spike in `step` sends the job, and how many batches it skips there.

    It never goes past an earlier skip, which would cancel that. Such a skip has been too short, so it is made longer,
    at least to the end of the spike's `batches`. Nor does it go past `since` or a rollback by hand, since no older
    checkpoint may be left.
    """
    by_hand = [each.to_step for each in rollbacks if each.cause == "manual"][-1:]
    to_step = max(step - rule.back, since, *(each for each in by_hand if each < step))
    if earlier := [each for each in skips(rollbacks) if to_step <= each < step]:
        return max(earlier), max(rule.skip, (step - max(earlier)) * batches)
    return to_step, rule.skip
