"""What kind of thing an attribute holds, and which attributes are the script's."""

import argparse
import collections
import dataclasses
import datetime
import dis
import functools
import io
import itertools
import os
import pathlib
import re
import sys
import time
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from ft_worker.attributes.loader_iterators import reads_loader
from ft_worker.protocol import user_code

T = TypeVar("T")

# Not RuntimeError, with which torch reports a dead peer or device.
STATE_ERRORS = (LookupError, TypeError, AttributeError, ValueError, AssertionError, NotImplementedError)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (list, dict, set, collections.deque, tuple, frozenset)

_FRAMEWORKS = {
    *("builtins", "abc", "typing", "torch", "torchmetrics", "ft_worker"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "transformers", "accelerate", "huggingface_hub", "peft"),
}
# Objects of these modules are *handles*, such as locks and loggers. They are not saved: each process makes its own.
_HANDLE_MODULES = re.compile(
    r"(_?thread(ing)?|multiprocessing|concurrent|queue|subprocess|socket|logging|loguru|weakref|tempfile|_?csv|psutil|tqdm"
    r"|rich|wandb|mlflow|tensorboardX|matplotlib|lightning\w*|pytorch_lightning|accelerate|datasets|ft_worker"
    r"|torch\.(utils\.(hooks|tensorboard)|cuda\.streams|profiler|autograd\.profiler|_C\._distributed_c10d"
    r"|distributed\.(distributed_c10d|device_mesh)))(\..*)?"
)
_SECRET = re.compile(r"(token|secret|password|key)\b", re.IGNORECASE)
_MONTH = 31 * 24 * 3600


def _cached(function: Callable[[type], T]) -> Callable[[type], T]:
    return functools.cache(function)


is_user_class = _cached(user_code.is_user_class)


def is_leaf(value: Any) -> bool:
    """Whether it cannot change, and a checkpoint can hold it as it is."""
    is_number = isinstance(value, np.generic) and value.dtype.kind in "biufcSUMm"
    return is_number or type(value) in (torch.dtype, torch.device, torch.Size, pathlib.PosixPath)


def is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (type(value) is np.ndarray and value.dtype.kind in "biufcSUMm")


def is_stateful(value: Any) -> bool:
    return all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))


def is_handle(value: Any) -> bool:
    if isinstance(value, io.IOBase | Dataset | DataLoader | Sampler | types.ModuleType | torch.Future):
        return True
    if reads_loader(value):
        return True
    return not isinstance(value, torch.nn.Module) and any(_is_handle_class(each) for each in type(value).__mro__)


def is_record(kind: type) -> bool:
    """Whether its objects are no more than their attributes, so that a new one can be filled with those."""
    if kind in (types.SimpleNamespace, argparse.Namespace) or kind.__module__.startswith("torch.distributions."):
        return True
    is_simple = (
        not any("__new__" in vars(each) for each in kind.__mro__[:-1])
        and kind.__dictoffset__ != 0
        and not hasattr(kind, "__del__")
        and not issubclass(kind, torch.nn.Module)
    )
    return is_simple and (dataclasses.is_dataclass(kind) or is_user_class(kind))


def is_live_iterator(value: Any) -> bool:
    """Whether it is an iterator that may still advance. Its position can be neither saved nor restored."""
    is_spent = isinstance(value, types.GeneratorType) and value.gi_frame is None
    return isinstance(value, Iterator) and not is_spent and not is_handle(value) and not is_record(type(value))


def is_clock_reading(value: Any, since: float) -> bool:
    """Whether it is the time of day, a deadline, or a monotonic time after `since`."""
    if type(value) is datetime.datetime:
        return abs(value.year - time.gmtime().tm_year) <= 1 and abs(value.timestamp() - time.time()) < _MONTH
    if type(value) is not float or value.is_integer():
        return False
    return abs(value - time.time()) < _MONTH or since <= value <= time.monotonic()


def is_secret(key: Any, value: Any) -> bool:
    """Whether it is a token or the like from the command line or the environment, which a restart has again."""
    source = _given_texts().get(value) if type(value) is str else None
    return source is not None and bool(_SECRET.search(f"{source} {key}"))


@_cached
def names_in_own_code(kind: type) -> frozenset[str] | None:
    """Return the names that the script's part of a class uses, or None if all of the class is a framework's."""
    own = [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in _FRAMEWORKS]
    codes = _codes_in([member for each in own for member in vars(each).values()])
    return frozenset(name for code in codes for name in code.co_names) if own else None


def global_names_in(function: types.FunctionType) -> set[str]:
    instructions = (each for code in _codes_in([function]) for each in dis.get_instructions(code))
    return {each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}


def name_of(thing: Any) -> str | None:
    """Return the name by which `named` finds a class or function, if there is one."""
    name = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__qualname__', '')}"
    short = f"{getattr(thing, '__module__', '')}:{getattr(thing, '__name__', '')}"  # of one of torch's built-ins
    return next((each for each in (name, short) if named(each) is thing), None)


def location_of(function: Any) -> tuple[str, int] | None:
    """For a function with no closure, such as `lambda: 0`, return the function that defines it and its index there."""
    if not isinstance(function, types.FunctionType) or function.__closure__ or function.__defaults__:
        return None
    maker = f"{function.__module__}:{function.__qualname__.partition('.<locals>')[0]}"
    return next(((maker, at) for at, each in enumerate(_codes_in([named(maker)])) if each is function.__code__), None)


def function_at(maker: str, number: int) -> types.FunctionType | None:
    codes = _codes_in([named(maker)])
    if number >= len(codes) or codes[number].co_freevars:
        return None
    return types.FunctionType(codes[number], vars(sys.modules[maker.partition(":")[0]]))


def named(name: str) -> Any:
    """Look only in the modules that have been imported, and run none of their code. Return None if it is not there."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


@functools.cache
def _given_texts() -> dict[str, str]:
    """Return the names of the variables and flags, by their values."""
    pairs = [*os.environ.items(), *itertools.pairwise(sys.argv), *(each.partition("=")[::2] for each in sys.argv)]
    return {value: name for name, value in pairs if value}


@_cached
def _is_handle_class(kind: type) -> bool:
    return bool(_HANDLE_MODULES.fullmatch(kind.__module__))


def _codes_in(members: list[Any]) -> list[types.CodeType]:
    codes = [code for member in members for code in _codes_of(member)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return codes


def _codes_of(member: Any) -> Iterator[types.CodeType]:
    if isinstance(member, property):
        for each in (member.fget, member.fset):
            yield from _codes_of(each)
    elif isinstance(member, types.FunctionType):
        yield member.__code__
        yield from _codes_of(vars(member).get("__wrapped__"))
