"""`FitStart`: digests of what a fit starts from. They tell apart fits of one identity, as of several seeds."""

import dataclasses
import dis
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import msgspec
import torch
import xxhash

from ft_worker.identity import hyperparameters
from ft_worker.protocol import user_code
from ft_worker.state.placement import is_plain, leading_bytes

# The names of settings that may differ in each attempt, or once there is something to resume from.
_OF_THE_ATTEMPT = re.compile(r"attempt|restart|pid|time|(^|_)(rank|port)$|job|host|world|devices|nodes|^training$")
_OF_A_RESUME = re.compile(rf"resume|ckpt|checkpoint|{_OF_THE_ATTEMPT.pattern}")
# A part of a path that looks like a time or a random id.
_MAY_CHANGE = re.compile(r"\d{4}|\d\d[-:_.]\d\d|(?=[a-z]*\d[a-z\d]*[a-z])[a-z\d]{8}|^tmp|^version_")
_MOST_TENSORS = 64
_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_DEEPEST, _MOST_MEMBERS = 3, 32


class FitStart(msgspec.Struct, frozen=True):
    weights: str = ""  # and torch's generator
    settings: str = ""
    names: list[str] = []  # digests of paths and names, which may hold the time
    labels: str = ""  # a digest of those parts of them that do not look like a time or a random id, such as "fold2"


def start_of(model: torch.nn.Module, settings: Any, owners: Iterable[Any], hints: list[Any], ckpt: Any) -> FitStart:
    """Call it before a checkpoint is loaded. The attributes of `owners` are settings too, and `hints` are names."""
    tables = [settings, *({key: value for key, value in _public(each) if _is_setting(value)} for each in owners)]
    fixed, names = [], [_digest([number, str(each)]) for number, each in enumerate([*hints, ckpt])]
    for number, (strict, options) in enumerate(map(hyperparameters.sort, tables)):
        for name, value in sorted((strict | options).items()):
            if name in options and not _is_amount(value):
                names.append(_digest([number, name, value]))
            elif not _OF_THE_ATTEMPT.search(name.lower()) and (_is_amount(value) or not value[:1].isdigit()):
                fixed.append([number, name, value])
    texts = [value for table in tables[1:] for key, value in table.items() if _is_name(key, value)]
    variables = {key: value for key, value in _loop_variables().items() if not _OF_A_RESUME.search(key.lower())}
    names += map(_digest, variables.items())
    texts += [value for value in variables.values() if isinstance(value, str)]
    labels = [part for each in (*hints, *texts) for part in str(each).split("/") if not _MAY_CHANGE.search(part)]
    labels += [str(value) for value in variables.values() if not isinstance(value, str) and abs(value) < 1e9]
    return FitStart(_digest_of_weights(model), _digest(fixed), names, _digest(labels))


def _is_name(key: str, value: Any) -> bool:
    return isinstance(value, str | PurePath) and not _OF_A_RESUME.search(key)


def _public(owner: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in getattr(owner, "__dict__", {}).items() if not str(key).startswith("_")]


def _is_setting(value: Any) -> bool:
    """Leave out containers, which may be long or hold outputs, and floats with many digits, which are times."""
    if isinstance(value, float):
        return abs(value) < 1 or float(f"{value:.6g}") == value
    return not isinstance(value, list | dict | tuple)


def _is_amount(shown: str) -> bool:
    """Say whether it is a number, a truth value or None. A number from 1e9 on is taken for a time stamp."""
    try:
        return abs(float(shown)) < 1e9
    except ValueError:
        return shown in ("True", "False", "None")


def _digest_of_weights(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_64(torch.get_rng_state().numpy().data)
    tensors = [each for each in model.parameters() if is_plain(each) and not each.is_meta and each.numel()]
    tensors.sort(key=lambda each: not each.requires_grad)
    for each in tensors[: _MOST_TENSORS // 2] + tensors[-_MOST_TENSORS // 2 :]:
        digest.update(leading_bytes(each).cpu().numpy().data)
    return digest.hexdigest()


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def _loop_variables() -> dict[str, Any]:
    """Return the numbers, texts and names in the variables of the script's `for` loops around the caller.

    In an ensemble, `for member in range(5)` may be all that tells two fits apart.
    """
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if user_code.is_user_file(frame.f_code.co_filename) and (names := list(_loop_targets(frame))):
            table = frame.f_locals
            for name in names:
                found.update(_parts(name, table.get(name, frame.f_globals.get(name)), 0))
            # Before Python 3.13 it is a copy that the frame keeps, which would keep a deleted model alive.
            if type(table) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(table) <= 3:
                table.clear()
        frame = frame.f_back
    return found


def _parts(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if type(value) in (int, float, bool, str):
        yield name, value
    elif isinstance(value, type | types.FunctionType | PurePath):
        yield name, str(value) if isinstance(value, PurePath) else value.__qualname__
    elif depth < _DEEPEST:
        members = vars(value) if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") else value
        pairs = members.items() if isinstance(members, dict) else enumerate(members) if type(members) is tuple else ()
        for key, member in itertools.islice(pairs, _MOST_MEMBERS):
            if type(key) in (int, str):
                yield from _parts(f"{name}.{key}", member, depth + 1)


def _loop_targets(frame: types.FrameType) -> Iterator[str]:
    code = list(dis.get_instructions(frame.f_code))
    for at, each in enumerate(code):
        if each.opname == "FOR_ITER" and each.offset < frame.f_lasti < each.argval:
            for store in itertools.takewhile(_is_of_target, code[at + 1 :]):
                if store.opname.startswith(_STORES):  # Python 3.13 joins two instructions into one
                    names = [store.argval] if isinstance(store.argval, str) else store.argval
                    yield from names[: store.opname.count("STORE")]


def _is_of_target(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith((*_STORES, "UNPACK_", "EXTENDED_ARG"))
