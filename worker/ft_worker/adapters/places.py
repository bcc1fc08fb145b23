"""Where in the run's folder a fit or a logger keeps what a restart needs. The nth of a program has the nth place."""

import contextlib
import multiprocessing
import os
import sys
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ft_worker.protocol import variables

_taken = Counter[str]()
_fits_under_way: list[None] = []


@contextlib.contextmanager
def inside_fit() -> Iterator[None]:
    _fits_under_way.append(None)
    try:
        yield
    finally:
        _fits_under_way.pop()


def next_place(framework: str, kind: str) -> Path | None:
    """Return None outside `ft_launcher`, and inside a fit, since a resumed one skips hooks and would count less."""
    if _fits_under_way or (folder := variables.run_folder()) is None:
        return None
    _taken[kind] += 1
    return Path(folder, framework, _program(), f"{kind}-{_taken[kind] - 1}")


def _program() -> str:
    """A rank that is a shell script, or has a pool of processes, may run several trainings. Each has its own folder."""
    if os.getsid(0) == os.getpid():
        return ""
    name = os.path.basename(sys.argv[0])
    return f"{name}-{zlib.crc32(ascii([sys.argv[1:], multiprocessing.current_process().name]).encode()):08x}"
