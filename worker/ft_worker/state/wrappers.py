"""Finds the optimizers inside a *wrapper*, such as Lookahead, SAM or PostLocalSGDOptimizer.

A wrapper may be no `Optimizer`, or one that has no hooks, and its `state_dict` may leave out its own state or the inner
optimizer's. So nothing is asked of it. The inner optimizers are saved, and count the steps, as if the script had named
them, and the wrapper's attributes are saved beside them.
"""

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ft_worker import torch_private


def held_by(owner: object) -> dict[str, object]:
    """Return the optimizers and wrappers in its attributes, and in the lists and dicts among those, by their paths."""
    if isinstance(owner, getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())):
        return {}  # each rank's inner optimizer has only some of the parameters
    found: dict[str, object] = {}
    for name, value in getattr(owner, "__dict__", {}).items():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        found |= {name: value} | {f"{name}/{at}": each for at, each in enumerate(members) if _is_optimizer(each)}
    return {path: each for path, each in found.items() if _is_optimizer(each) and each is not owner}


def is_wrapper(owner: object, named: Collection[int]) -> bool:
    """`named` has the ids of what is saved anyway. What saves a model of its own is a trainer, and trusted."""
    if isinstance(owner, torch.nn.Module | LRScheduler) or not (held := held_by(owner)):
        return False
    if isinstance(owner, Optimizer):
        return True
    if not callable(getattr(owner, "step", None)):
        return False
    if not hasattr(owner, "state_dict"):
        return True
    modules = (each for each in vars(owner).values() if isinstance(each, torch.nn.Module) and [*each.parameters()])
    is_scheduler = not _is_optimizer(owner) and all(id(each) in named for each in held.values())
    return not is_scheduler and all(id(torch_private.unwrap(each)) in named for each in modules)


def is_averager(owner: object) -> bool:
    """torch's averagers of weights have a count of steps, and no `state_dict`."""
    return isinstance(owner, averager_kinds())


def averager_kinds() -> tuple[type, ...]:
    module = sys.modules.get("torch.distributed.algorithms.model_averaging.averagers")
    return (module.ModelAverager,) if module else ()


def leads_to(outer: object, optimizer: object, depth: int = 8) -> bool:
    """Say whether `outer` is that optimizer, or a wrapper around it."""
    inner = held_by(outer).values() if depth and outer is not optimizer else ()
    return outer is optimizer or any(leads_to(each, optimizer, depth - 1) for each in inner)


def driven_by(scheduler: object, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """Return the optimizer that the scheduler was given, or else those in the wrapper that it was given."""
    given = getattr(scheduler, "optimizer", None)
    return [each for each in optimizers if each is given] or [each for each in optimizers if leads_to(given, each)]


@contextlib.contextmanager
def keeping_containers(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Loading gives an optimizer new groups and a new state. A wrapper or the script would go on with the old ones."""
    before = [(each, each.state, each.param_groups, list(each.param_groups)) for each in optimizers]
    yield
    for optimizer, state, groups, members in before:
        if vars(optimizer).get("state", state) is not state:
            state.clear()
            state.update(optimizer.state)
            optimizer.state = state
        if vars(optimizer).get("param_groups", groups) is not groups and len(members) == len(optimizer.param_groups):
            for old, new in zip(members, list(map(dict, optimizer.param_groups)), strict=True):
                old.clear()
                old.update(new)
            optimizer.param_groups = groups


def _is_optimizer(value: object) -> bool:
    kind = type(value)
    is_alike = hasattr(kind, "step") and (hasattr(kind, "zero_grad") or hasattr(kind, "__getattr__"))
    return issubclass(kind, Optimizer) or (is_alike and not issubclass(kind, torch.nn.Module))
