"""Counts optimizer steps through hooks, and knows whether gradients are waiting for one."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import torch

from ft_worker import torch_private
from ft_worker.protocol import client

# An optimizer that has not stepped for this many batches of the others' is taken to be at rest, not accumulating.
_LONGEST_ACCUMULATION = 64
_LONG_STEP, _MUCH_LONGER = 1.0, 1.1  # seconds, and the factor by which a step must beat the longest to be reported


class LongestStep:
    """Tells the launcher how long a stop may have to wait for the next boundary."""

    def __init__(self) -> None:
        self._boundary_at = self._seconds = 0.0

    def at_boundary(self, *, is_told: bool) -> None:
        """`is_told` is true on one rank of each node."""
        before, self._boundary_at = self._boundary_at, time.monotonic()
        if before and self._boundary_at - before > max(_LONG_STEP, _MUCH_LONGER * self._seconds):
            self._seconds = self._boundary_at - before
            if is_told:
                client.send({"kind": "longest_step", "seconds": self._seconds})


class StepCounter:
    """With several optimizers, a batch counts the steps of the one that took most. With none, each batch is a step."""

    def __init__(self, optimizers: list[torch.optim.Optimizer]) -> None:
        self.finished = 0  # the steps of all batches that have ended, over all attempts
        self.batches = 0  # that have ended in this attempt
        self.began_at = 0.0  # when the latest batch that stepped first called an optimizer, by `perf_counter`
        self._optimizers = optimizers
        self._in_batch = Counter[int]()  # the steps of the batch under way, by the optimizer's id
        self._is_stepping = dict.fromkeys(map(id, optimizers), False)
        self._is_accumulating = False
        self._last_step: dict[int, tuple[int, object]] = {}  # by the optimizer's id: when, and on which gradients
        self._hooks = [each.register_step_post_hook(self._count) for each in optimizers]
        self._hooks += [each.register_step_pre_hook(self._note_start) for each in optimizers]

    @property
    def total(self) -> int:
        return self.finished + max(self._in_batch.values()) if self._in_batch else self.finished

    @property
    def batch_has_stepped(self) -> bool:
        return bool(self._in_batch) or not self._optimizers

    @property
    def batch_ends_on_boundary(self) -> bool:
        return self.batch_has_stepped and (len(self._optimizers) < 2 or not any(map(self._is_behind, self._optimizers)))

    def end_batch(self) -> bool:
        """Return whether the batch ended on a boundary."""
        is_boundary, self.batches = self.batch_ends_on_boundary, self.batches + 1
        self.finished = self.total_with_this_batch()
        for each in self._optimizers if len(self._optimizers) > 1 else ():
            if id(each) in self._in_batch:
                self._last_step[id(each)] = self.finished, _signature_of(_gradients([each]))
        self._in_batch.clear()
        self._is_accumulating = not is_boundary
        return is_boundary

    def count_steps_outside_batch(self) -> None:
        if self._in_batch:
            self.end_batch()

    def go_back_to(self, step: int) -> None:
        self.finished = step
        self._in_batch.clear()

    def total_with_this_batch(self) -> int:
        return self.total if self._optimizers else self.finished + 1

    def has_waiting_gradients(self) -> bool:
        return self._is_accumulating and not self._in_batch and any(True for _ in _gradients(self._optimizers))

    def signature(self) -> object:
        """Return a value that stays the same through a loop that does not train."""
        return self.total, _signature_of(_gradients(self._optimizers))

    def forget_evaluation(self) -> None:
        """The batches that have ended with no step were an evaluation's, so no gradients are waiting."""
        self._is_accumulating = False

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note_start(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        self._is_stepping[id(optimizer)] = True
        if not self._in_batch and not torch.compiler.is_compiling():
            self.began_at = time.perf_counter()

    def _count(self, optimizer: torch.optim.Optimizer, _args: object, _kwargs: object) -> None:
        """A `step` that calls its base class's may run the hooks twice, one pair inside the other."""
        if self._is_stepping[id(optimizer)]:
            self._is_stepping[id(optimizer)] = False
            self._in_batch[id(optimizer)] += 1

    def _is_behind(self, optimizer: torch.optim.Optimizer) -> bool:
        """Say whether it has new gradients, on which no optimizer has stepped in this batch."""
        if id(optimizer) in self._in_batch:
            return False
        when, used = self._last_step.setdefault(id(optimizer), (self.finished, []))
        taken = set(map(id, _gradients([each for each in self._optimizers if id(each) in self._in_batch])))
        gradients = list(_gradients([optimizer]))
        is_new = any(id(each) not in taken for each in gradients) and _signature_of(gradients) != used
        return is_new and self.finished - when < _LONGEST_ACCUMULATION


def _gradients(optimizers: Collection[torch.optim.Optimizer]) -> Iterator[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return (each.grad for group in groups for each in group["params"] if each.grad is not None)


def _signature_of(gradients: Iterable[torch.Tensor]) -> object:
    return [(id(each), torch_private.write_count(each)) for each in gradients]
