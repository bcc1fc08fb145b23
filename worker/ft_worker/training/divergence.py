"""What a job does about weights or optimizer state that are not finite: it goes back once, and then gives up."""

import json
from collections.abc import Collection

import torch

from ft_worker.checkpoint import finite
from ft_worker.checkpoint.finite import FINITE, INFINITE, NAN, Weights
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.state import State
from ft_worker.memory.site import Site
from ft_worker.peers import Peers

_ADVICE = (
    "The checkpoints are as they were, and none holds that state. Look for the cause, such as a bad sample or too high "
    "a learning rate. A mask must be a buffer, or be set before the first step"
)


class Baseline:
    """Which weights were not finite before this attempt trained them. `text` is for the notes of its snapshots."""

    def __init__(self, state: State, shared: Collection[int], is_resumed: bool) -> None:
        """`shared` has the ids of the parameters that DDP keeps the same on all ranks."""
        self._state, self._shared = state, shared
        self._masks = finite.masks_among(state.weights)
        self.text = json.dumps(weights_of(state, self._masks, shared))
        self._is_open = not is_resumed
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in state.optimizers if self._is_open]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_step(self, *_: object) -> None:
        """A script may load or mask its weights after it has entered `Run`. A NaN that comes then is no mask."""
        if self._is_open and not torch.compiler.is_compiling():
            self._is_open = False
            now = finite.masks_among(self._state.weights)
            masks = {key: level for key, level in now.items() if level != NAN or self._masks.get(key) == NAN}
            if masks != self._masks:
                self.text = json.dumps(weights_of(self._state, masks, self._shared))


def weights_of(state: State, masks: dict[str, int], shared: Collection[int] = ()) -> Weights:
    """No optimizer can have put an infinity into a frozen weight, so that is the script's own."""
    limits, unshared = {}, []
    for key, (first, *_) in state.weights.items():
        is_frozen = not first.requires_grad and bool(state.optimizers) and id(first) not in state.stepped
        limits[key] = max(masks.get(key, FINITE), INFINITE if is_frozen else FINITE)
        unshared += [key] * (id(first) not in shared)
    return Weights(limits, list(masks), unshared)


def error_for(peers: Peers, site: Site, attempt: int, step: int, flaw: str) -> FloatingPointError | CheckpointError:
    """Count a divergence of that attempt, on all ranks. The error is an ordinary fault if the job may go back."""
    found, count = f"the state of step {step} is not finite: {flaw}", peers.decide(site.count_divergence(attempt), max)
    if count == 1:
        return FloatingPointError(f"{found}. The job goes back to its newest finite state, once")
    return CheckpointError(f"{found}{'. The job has gone back once already' * (count > 1)}. {_ADVICE}")
