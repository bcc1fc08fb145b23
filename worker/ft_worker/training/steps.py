"""Counts optimizer steps, and knows whether gradients are waiting for one."""

from collections import Counter
from collections.abc import Iterator

import torch

from ft_worker import torch_private


class StepCounter:
    """With several optimizers, a batch counts the steps of the one that took most. With none, each batch is a step."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.settled = 0
        self._optimizers = optimizers
        self._fresh = Counter[int]()
        self._is_accumulating = False
        self._hooks = [each.register_step_post_hook(self._count) for each in optimizers]

    @property
    def total(self) -> int:
        return self.settled + max(self._fresh.values(), default=0)

    @property
    def batch_has_stepped(self) -> bool:
        return bool(self._fresh) or not self._optimizers

    def end_batch(self) -> bool:
        """Return whether the batch ended on a step."""
        stepped = self.batch_has_stepped
        self.settled = self.total if self._optimizers else self.settled + 1
        self._fresh.clear()
        self._is_accumulating = not stepped
        return stepped

    def settle(self) -> None:
        """Take in steps that were made outside a batch."""
        if self._fresh:
            self.end_batch()

    def total_with_this_batch(self) -> int:
        return self.total if self._optimizers else self.settled + 1

    def has_waiting_gradients(self) -> bool:
        return self._is_accumulating and not self._fresh and any(True for _ in self._gradients())

    def mark(self) -> object:
        """Return a value that stays the same through a loop that does not train."""
        return self.total, [(id(grad), torch_private.write_count(grad)) for grad in self._gradients()]

    def forget_evaluation(self) -> None:
        self._is_accumulating = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _count(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        self._fresh[id(optimizer)] += 1

    def _gradients(self) -> Iterator[torch.Tensor]:
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        return (each.grad for group in groups for each in group["params"] if each.grad is not None)
