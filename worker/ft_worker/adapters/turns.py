"""Where the script's loops stand. In an ensemble, `for member in range(5)` may be all that tells two fits apart."""

import dataclasses
import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from ft_worker.protocol import places

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")
_DEEPEST, _MOST_MEMBERS = 3, 32


def loop_variables() -> dict[str, Any]:
    """Return the numbers, texts and names in the variables of the `for` loops around the caller."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if places.is_users(frame.f_code.co_filename) and (names := list(_targets(frame))):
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


def _targets(frame: types.FrameType) -> Iterator[str]:
    code = list(dis.get_instructions(frame.f_code))
    for at, each in enumerate(code):
        if each.opname == "FOR_ITER" and each.offset < frame.f_lasti < each.argval:
            for store in itertools.takewhile(_is_of_target, code[at + 1 :]):
                if store.opname.startswith(_STORES):  # Python 3.13 joins two instructions into one
                    names = [store.argval] if isinstance(store.argval, str) else store.argval
                    yield from names[: store.opname.count("STORE")]


def _is_of_target(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith((*_STORES, "UNPACK_", "EXTENDED_ARG"))
