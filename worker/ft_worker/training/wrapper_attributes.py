"""Has the attribute tracker save what a wrapper or a home-made optimizer keeps to itself, such as slow weights."""

from collections.abc import Sequence

import torch

from ft_worker import torch_private
from ft_worker.attributes.changes import model_state_members
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.protocol.client import notice_inexact
from ft_worker.protocol.user_code import is_user_class
from ft_worker.state import wrappers
from ft_worker.state.state import ATTRIBUTES, State
from ft_worker.state.stateful import AttributeStateful, parameters_of, unwrapped

_CONTAINERS = "state", "param_groups", "defaults"  # of an optimizer, which its own state dict saves


def add_unnamed(state: State, found: Sequence[object]) -> None:
    """The heap has no order, so each is known by its class and its period. Of two that are alike, neither is added."""
    names = {id(each): f"ft_{type(each).__name__} {getattr(each, 'period', '')}".strip() for each in found}
    for each in sorted(found, key=lambda each: names[id(each)]):
        if list(names.values()).count(names[id(each)]) == 1:
            state.add_implied(names[id(each)], each)


def track_wrappers(state: State) -> None:
    """Call it before the state is loaded."""
    ignored: dict[str, tuple[str, ...]] = {}
    for name, part in list(state.parts.items()):
        kind = type(part.owner)
        inherits = getattr(kind, "state_dict", None) is torch.optim.Optimizer.state_dict
        if inherits and is_user_class(kind) and not isinstance(part, AttributeStateful):
            state.add_implied(implied := f"{name}/{ATTRIBUTES}", part.owner)
            ignored[implied] = _CONTAINERS
    for name, part in state.parts.items():
        if isinstance(part, AttributeStateful):
            tracker = AttributeTracker(_saved_elsewhere(state, part), _warn, refuses_losses=False)
            hooks = torch_private.optimizer_hook_names(part.owner)
            tracker.add(type(part.owner).__name__, part.owner, ignored=(*hooks, *ignored.get(name, ())))
            tracker.add_held_objects()
            tracker.save_all_tensors()  # slow weights begin as a copy of weights that another launch may draw anew
            part.tracker = tracker


def _saved_elsewhere(state: State, wrapper: AttributeStateful) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = [(name, part.owner) for name, part in state.parts.items()]
    for name, part in state.parts.items():
        if isinstance(owner := part.owner, torch.nn.Module):
            found += [(f"{name}/{path}", each) for path, each in model_state_members(owner)]
        elif not isinstance(part, AttributeStateful) and isinstance(owner, torch.optim.Optimizer):
            found += [(f"{name}/{key}", getattr(owner, key)) for key in _CONTAINERS]
            found += [(f"{name}/group {at}", each) for at, each in enumerate(owner.param_groups)]
            found += [(f"{name}/parameter {at}", each) for at, each in enumerate(parameters_of(owner))]
    known = {id(each) for _, each in found}
    # These are the objects above, inside DDP, torch.compile or Accelerate's wrapper.
    around = {key: each for key, each in vars(wrapper.owner).items() if id(unwrapped(each)) in known}
    return found + [(f"held {key}", each) for key, each in (around | wrappers.held_by(wrapper.owner)).items()]


def _warn(cause: str) -> None:
    notice_inexact(f"{cause}, which cannot be saved")
