"""Recognises schedulers, and saves one that has others in it.

A home-made wrapper mostly inherits a `state_dict` that gives all its attributes, and so the inner one as an object.
"""

import functools
import types
from collections.abc import Iterator
from typing import Protocol, TypeGuard

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import StateDict

_LEFT_OUT, _INNER = "ft_left_out", "ft_schedulers"
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial


class Scheduler(Protocol):
    optimizer: Optimizer

    def step(self) -> object: ...

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict, /) -> object: ...


def is_scheduler(value: object) -> TypeGuard[Scheduler]:
    """Many are no subclass of torch's."""
    kind = type(value)
    has_methods = all(hasattr(kind, each) for each in ("step", "state_dict", "load_state_dict"))
    if not has_methods or hasattr(value, "param_groups"):
        return False
    return isinstance(value, LRScheduler) or isinstance(getattr(value, "__dict__", {}).get("optimizer"), Optimizer)


def with_inner(scheduler: object, outer: tuple[object, ...] = ()) -> Iterator[object]:
    """Yield it, and those in it at any depth. One of those may refer back to it."""
    yield scheduler
    for value in getattr(scheduler, "__dict__", {}).values():
        for each in value.values() if type(value) is dict else value if isinstance(value, list | tuple) else [value]:
            if is_scheduler(each) and not any(each is one for one in (*outer, scheduler)):
                yield from with_inner(each, (*outer, scheduler))


def is_stock(scheduler: object) -> bool:
    """Whether torch's own code saves all of it."""
    return all(type(each).__module__ == LRScheduler.__module__ for each in with_inner(scheduler))


def state_of(scheduler: Scheduler) -> object:
    """Return its state dict without the objects that a restarted script makes again, and with the inner ones' state."""
    own, *inner = (_without_objects(each.state_dict()) for each in _members(scheduler))
    return {**own, _INNER: inner} if inner and isinstance(own, dict) else own


def load(scheduler: Scheduler, state: object) -> None:
    states = [state]
    if isinstance(state, dict) and _INNER in state:
        states = [{key: value for key, value in state.items() if key != _INNER}, *state[_INNER]]
    for each, saved in zip(_members(scheduler), states, strict=False):
        each.load_state_dict(_with_objects(saved, each.state_dict()))  # type: ignore[arg-type]


def _members(scheduler: Scheduler) -> list[Scheduler]:
    return [scheduler, *filter(is_scheduler, list(with_inner(scheduler))[1:])]


def _without_objects(value: object) -> object:
    if type(value) is dict:
        return {key: _without_objects(each) for key, each in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_without_objects, value))
    if type(value) in (int, float, bool, str):
        return value
    return _LEFT_OUT if isinstance(value, (Optimizer, *_FUNCTIONS)) or is_scheduler(value) else value


def _with_objects(saved: object, live: object) -> object:
    if type(saved) is dict and type(live) is dict:
        return {key: _with_objects(each, live.get(key)) for key, each in saved.items()}
    if (type(saved) is list or type(saved) is tuple) and isinstance(live, list | tuple):
        return type(saved)(map(_with_objects, saved, [*live, *[None] * len(saved)]))
    return live if isinstance(saved, str) and saved == _LEFT_OUT else saved
