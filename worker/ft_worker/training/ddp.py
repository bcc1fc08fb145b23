"""Gives a restarted DDP the gradient buckets that it had, which decide the order of its sums.

DDP lays its buckets out anew after its first backward pass, in the order in which the gradients came. A restarted job
would take one step with the first layout, and from three ranks up that changes bits. So the order is noted, and a
resumed job makes a pass that produces nothing but that order.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel


class _InOrder(torch.nn.Module):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.in_order = list(parameters)

    def forward(self, _: object) -> Any:
        # Autograd runs first what was recorded last.
        return sum(each.sum().real * 0 for each in reversed(self.in_order))


class Buckets:
    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model
        self._parameters = [each for each in model.module.parameters() if each.requires_grad]
        self._order: list[int] = []
        self._passes = 0  # that all-reduced, counted up to two
        self._hooks: list[Any] = []

    def watch(self) -> None:
        if self._passes == 0 and self._is_reordered():
            self._hooks = [
                each.register_post_accumulate_grad_hook(functools.partial(self._note, index))
                for index, each in enumerate(self._parameters)
            ]

    def state(self) -> dict[str, Any]:
        return {"order": self._order, "passes": self._passes, "syncs": self._model.require_forward_param_sync}

    def count_step(self) -> None:
        if self._order and self._passes < 2:
            self.close()
            self._order, self._passes = list(dict.fromkeys(self._order)), self._passes + 1

    def restore(self, state: dict[str, Any]) -> None:
        """All ranks call it together."""
        model = self._model
        if all(index < len(self._parameters) for index in state["order"]):
            self._order, self._passes = state["order"], state["passes"]
        if self._order and self._is_reordered():
            self._replay(self._passes if model.static_graph else 1)
        model.require_forward_param_sync = state["syncs"]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _is_reordered(self) -> bool:
        """A sum of two is the same in either order."""
        model = self._model
        return bool(model.process_group.size() > 2 and (model.static_graph or not model.find_unused_parameters))

    def _note(self, index: int, _parameter: torch.Tensor) -> None:
        if self._model.require_forward_param_sync:  # not in a pass under `no_sync`
            self._order.append(index)

    def _replay(self, passes: int) -> None:
        model = self._model
        with contextlib.ExitStack() as undo, torch.enable_grad():
            undo.callback(setattr, model, "module", model.module)
            model.module = _InOrder([self._parameters[index] for index in self._order])
            for _ in range(passes):
                model.require_forward_param_sync = False  # the stand-in has no buffers to broadcast
                model.forward(torch.zeros(1)).backward()
                for each in self._parameters:
                    each.grad = None
