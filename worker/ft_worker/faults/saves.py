"""Finds a rank's saves. `Run`, DCP and most scripts all write through `torch.save`."""

import functools
import io
import os
from collections.abc import Callable
from typing import Any

Write = Callable[[], None]


def watch(around: Callable[[Any, Write], None]) -> None:
    """Have each save to a file go through `around`, which gets the path or open file, and the save to call."""
    import torch

    plain = torch.save

    @functools.wraps(plain)
    def save(obj: object, f: Any, *arguments: Any, **options: Any) -> None:
        write = functools.partial(plain, obj, f, *arguments, **options)
        if isinstance(f, str | os.PathLike | io.BufferedWriter | io.BufferedRandom | io.FileIO):
            around(f, write)
        else:  # pickling a tensor saves it to memory
            write()

    torch.save = save


def start_of(target: Any) -> int:
    return target.tell() if isinstance(target, io.IOBase) else 0


def tear(target: Any, start: int) -> None:
    """Leave the first half of what has been written since `start`, as a save that is cut off does."""
    if isinstance(target, io.IOBase):
        target.truncate((start + target.tell()) // 2)
        target.seek(start)
    else:
        os.truncate(target, os.path.getsize(target) // 2)


def path_of(target: Any) -> str:
    """Return "" for a file that was opened by its descriptor."""
    name = getattr(target, "name", 0) if isinstance(target, io.IOBase) else target
    return "" if isinstance(name, int) else os.path.abspath(os.fsdecode(name))
