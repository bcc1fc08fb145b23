"""What DDP means for a resume: which parameters it keeps the same on all ranks, and how it orders its sums."""

import contextlib
import functools
import operator
from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from ft_worker import distributed, torch_private
from ft_worker.state.state import State
from ft_worker.training.progress import DdpProgress

_requires_grad = operator.attrgetter("requires_grad")


def replicated_parameters(state: State, ddp_modules: Sequence[DistributedDataParallel]) -> list[torch.Tensor]:
    """Return those of the state's parameters that should be the same on all ranks."""
    if (size := distributed.world_size()) == 1:
        return state.parameters
    over_all_ranks = [each for each in ddp_modules if each.process_group.size() == size]
    synced = {id(parameter) for each in over_all_ranks for parameter in torch_private.ddp_parameters(each)}
    return [each for each in state.parameters if id(each) in synced]


class Unreduced:
    """The weights that were frozen as DDP was made. They are alike on all ranks only until they are unfrozen."""

    def __init__(self, ddp_modules: Sequence[DistributedDataParallel]) -> None:
        self._parameters: list[torch.Tensor] = []
        for model in (each for each in ddp_modules if each.process_group.size() > 1):
            parameters = torch_private.ddp_parameters(model)
            frozen = [each for each in parameters if not each.requires_grad]
            self._parameters += frozen if frozen and torch_private.ddp_reduced_count(model) < len(parameters) else ()
        self._frozen = self._parameters
        self.unfrozen: list[int] = []  # the places of those that have been, at any time

    def newly_unfrozen(self, saved: Sequence[int] = ()) -> list[torch.Tensor]:
        """`saved` is an earlier attempt's `unfrozen`."""
        if not saved and not any(map(_requires_grad, self._frozen)):
            return []
        before, earlier = set(self.unfrozen), set(saved)
        places = {at for at, each in enumerate(self._parameters) if each.requires_grad or at in earlier} | before
        self.unfrozen = sorted(places)
        self._frozen = [each for at, each in enumerate(self._parameters) if at not in places]
        return [self._parameters[at] for at in places - before]


class BucketOrder:
    """Gives a restarted DDP the gradient buckets that it had, which decide the order of its sums.

    DDP lays its buckets out anew after its first backward pass, in the order in which the gradients came. A restarted
    job would take one step with the first layout, and from three ranks up that changes bits. A communication hook may
    depend on the layout with any number of ranks. So the order is recorded, and a resumed job makes a backward pass
    that produces nothing but that order.
    """

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model = model
        self._parameters = [each for each in model.module.parameters() if each.requires_grad]
        self._order: list[int] = []
        self._passes, self._is_summed_in_order = 0, model.process_group.size() > 2
        self._hooks: list[RemovableHandle] = []

    def record(self) -> None:
        """Record the order of the next backward pass, unless one has been loaded. A hook may be yet to come."""
        if self._passes == 0 and self._is_laid_out_anew():
            self._hooks = [
                each.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, index))
                for index, each in enumerate(self._parameters)
            ]

    def count_step(self) -> None:
        if self._order and self._passes < 2:
            self.close()
            self._order, self._passes = list(dict.fromkeys(self._order)), self._passes + 1

    def state_dict(self) -> DdpProgress:
        order, passes = (self._order, self._passes) if self._order_matters() else ([], 0)
        return {"order": order, "passes": passes, "syncs": self._model.require_forward_param_sync}

    def load_state_dict(self, state: DdpProgress) -> None:
        """All ranks call it together, before the state is loaded: that undoes what hooks make of the backward pass."""
        model = self._model
        if all(index < len(self._parameters) for index in state["order"]):
            self._order, self._passes = state["order"], state["passes"]
        if self._order and self._is_laid_out_anew():
            self._replay(self._passes if model.static_graph else 1)
        model.require_forward_param_sync = state["syncs"]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _order_matters(self) -> bool:
        """A sum of two is the same in either order."""
        return self._is_summed_in_order or bool(torch_private.comm_hooks(self._model))

    def _is_laid_out_anew(self) -> bool:
        """DDP keeps its first layout if parameters may go unused."""
        return bool(self._model.static_graph or not self._model.find_unused_parameters)

    def _on_gradient(self, index: int, _parameter: torch.Tensor) -> None:
        if self._model.require_forward_param_sync:  # not in a pass under `no_sync`
            self._order.append(index)

    def _replay(self, passes: int) -> None:
        model = self._model
        with contextlib.ExitStack() as undo, torch.enable_grad():
            undo.callback(setattr, model, "module", model.module)
            model.module = _GradientsInOrder([self._parameters[index] for index in self._order])
            for _ in range(passes):
                model.require_forward_param_sync = False  # that module has no buffers to broadcast
                model.forward(torch.zeros(1)).backward()
                for each in self._parameters:
                    each.grad = None


class _GradientsInOrder(torch.nn.Module):
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.in_order = list(parameters)

    def forward(self, _: object) -> torch.Tensor | int:
        # Autograd runs first what was recorded last.
        return sum(each.sum().real * 0 for each in reversed(self.in_order))
