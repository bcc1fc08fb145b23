"""Where the script's loops stand. In an ensemble, `for member in range(5)` may be all that tells two fits apart."""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from ft_worker.protocol import places

_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


def loop_variables() -> dict[str, Any]:
    """Return the numbers and texts in the variables of the `for` loops around the caller."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if places.is_users(frame.f_code.co_filename) and (names := list(_targets(frame))):
            table = frame.f_locals
            values = {name: table.get(name, frame.f_globals.get(name)) for name in names}
            found |= {name: value for name, value in values.items() if type(value) in (int, float, str)}
            # Before Python 3.13 it is a copy that the frame keeps, which would keep a deleted model alive.
            if type(table) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(table) <= 3:
                table.clear()
        frame = frame.f_back
    return found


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
