"""Patches a Trainer's objects for the length of a fit, in ways that a copy or a pickle of them does not have.

A data module refers to its Trainer, so one among the `hparams` is enough for Lightning to pickle all of them.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any


def wrap(undo: contextlib.ExitStack, owner: Any, name: str, around: Callable[[Callable[[], Any]], Any]) -> None:
    """Have a method call `around`, which gets the original call to make."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(vars(owner).pop, name, None)
    setattr(owner, name, _Wrapper(getattr(owner, name), around))


def mix_in(undo: contextlib.ExitStack, owner: Any, mixin: Any, listener: object) -> None:
    """The mixin's `OVERRIDES` find the original class as `ft_plain`, and the listener as `ft_listener`."""
    kind = type(owner)
    members = {name: vars(mixin)[name] for name in mixin.OVERRIDES}
    members |= {"ft_plain": kind, "ft_listener": listener, "__reduce_ex__": _reduce_as_original}
    undo.callback(setattr, owner, "__class__", kind)
    owner.__class__ = type(kind.__name__, (kind, mixin), members)


class _Wrapper:
    def __init__(self, original: Callable[..., Any], around: Callable[[Callable[[], Any]], Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self._original, *args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._original,)


def _reduce_as_original(owner: Any, protocol: int) -> tuple[Any, ...]:
    return object.__new__, (owner.ft_plain,), *owner.ft_plain.__reduce_ex__(owner, max(protocol, 2))[2:]
