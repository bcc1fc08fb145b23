"""Sees when a script lets its ranks' weights differ on purpose, as local SGD and DiLoCo do between averagings."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch.nn.parallel import DistributedDataParallel

from ft_worker import torch_private
from ft_worker.state.state import State
from ft_worker.state.stateful import is_instance, trains

if TYPE_CHECKING:
    from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook"
_LOOKS = 4  # the first local steps may change nothing, as at a learning rate of 0. But a sign may also mislead for good


class LocalSteps:
    """A *local* step is one on gradients that DDP has not averaged over all ranks."""

    def __init__(self, state: State, ddp_modules: Sequence[DistributedDataParallel]) -> None:
        self._was_local, self._last, self._looks = False, -1, _LOOKS
        self._hooks = [
            optimizer.register_step_post_hook(functools.partial(self._after_step, model))
            for optimizer in state.optimizers
            for model in ddp_modules
            if model.process_group.size() > 1 and trains(optimizer, model.parameters())
        ]

    def should_compare(self, step: int) -> bool:
        """Call it at each boundary. Until the ranks have found a difference, no snapshot that has it can be used."""
        if not self._was_local:
            return False
        self._was_local, self._last, self._looks = False, step, self._looks - 1
        return self._looks >= 0

    def are_since(self, step: int | None) -> bool:
        return self._was_local or self._last > (step or 0)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _after_step(self, model: DistributedDataParallel, *_: object) -> None:
        """DDP clears this flag in a forward pass under `no_sync`. Later on, an evaluation's may clear it too."""
        if not torch.compiler.is_compiling():
            self._was_local |= not model.require_forward_param_sync
            for _hook, state in torch_private.comm_hooks(model):
                if is_instance(state, _HOOKS, "PostLocalSGDState"):
                    warm_up = cast("PostLocalSGDState", state)
                    self._was_local |= warm_up.iter >= warm_up.start_localSGD_iter
