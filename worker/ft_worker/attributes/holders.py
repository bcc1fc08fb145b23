"""Holders: objects that cannot be made again from saved state, and whose attributes can be put back in place.

They are libraries' plain objects, such as AdaLoRA's allocator, objects with `__slots__`, and a function's variables.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sized
from typing import Any

from ft_worker.attributes import kinds
from ft_worker.protocol import user_code
from ft_worker.state.implicit_state import is_generator

_MAX_DEPTH = 8


def is_holder(value: Any) -> bool:
    """A library's collection, such as a table, a tokenizer or a tree of settings, is taken for data."""
    kind = type(value)
    if kind is types.CellType:
        return True
    is_native = any("__new__" in vars(each) for each in kind.__mro__[:-1])
    return not is_native and (kinds.is_user_class(kind) or not issubclass(kind, Sized))


def state_names(holder: Any, live: dict[str, Any]) -> Callable[[Any], bool]:
    """Return a test for the attributes that may be state.

    A library's private attribute counts only if it begins as a number, an array, a generator or a container. One that
    begins as None or False is usually set up on first use, with a pointer or the like that is this process's alone.
    """
    if kinds.is_user_class(type(holder)):
        return lambda key: type(key) is str
    private = {
        key
        for key, value in live.items()
        if type(value) in (int, float, *kinds.CONTAINERS) or kinds.is_array(value) or is_generator(value)
    }
    return lambda key: type(key) is str and (key[:1] != "_" or key in private)


class Slots:
    """A copy of an object's slots, or of a closure's cell, which stands in for the `__dict__` that they lack."""

    def __init__(self, holder: Any) -> None:
        members = (each for kind in type(holder).__mro__ for each in vars(kind).items())
        self.names = [name for name, each in members if isinstance(each, types.MemberDescriptorType)]
        self.names += ["cell_contents"] * isinstance(holder, types.CellType)
        self._holder, self.live = holder, dict[str, Any]()
        self.read()

    def read(self) -> None:
        self.live.clear()
        for name in self.names:
            with contextlib.suppress(AttributeError, ValueError):  # it has no value yet
                self.live[name] = object.__getattribute__(self._holder, name)

    def write(self) -> None:
        saved = dict(self.live)
        self.read()
        for name in self.live.keys() - saved.keys():
            object.__delattr__(self._holder, name)
        for name, value in saved.items():
            if name not in self.live or self.live[name] is not value:
                object.__setattr__(self._holder, name, value)
        self.read()


def kept_by(hook: Any, name: str = "hook", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield a callable, and all in which it can keep state between its calls, but for global variables."""
    yield name, hook
    inner: dict[str, Any] = {}
    if isinstance(hook, types.MethodType):
        inner = {"self": hook.__self__, "function": hook.__func__}
    elif isinstance(hook, functools.partial):
        inner = {"function": hook.func, "arguments": hook.args, "keywords": hook.keywords}
    elif isinstance(hook, types.FunctionType):
        inner = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
        inner |= {"__dict__": vars(hook), "__defaults__": hook.__defaults__, "__kwdefaults__": hook.__kwdefaults__}
    elif isinstance(hook, types.CellType):
        inner = {key: each for key, each in Slots(hook).live.items() if callable(each)}
    for key, each in inner.items() if depth < _MAX_DEPTH else ():
        yield from kept_by(each, f"{name}.{key}", depth + 1)


def globals_of(function: Any) -> tuple[dict[str, Any], Callable[[Any], bool]] | None:
    """For one of the script's functions, return its global variables, and a test for those that it uses."""
    if not (isinstance(function, types.FunctionType) and user_code.is_user_file(function.__code__.co_filename)):
        return None
    return function.__globals__, kinds.global_names_in(function).__contains__
