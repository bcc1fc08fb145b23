"""Keeps a resume from missing a `break` that follows `run.save()`.

That save counts the body of its loop as finished, and a body cannot be entered in its middle. So where the source
shows that the loop may yet be left, the save has a marker file until the body has ended. A resume passes over a save
that still has one, and the script comes to the same decision again from the state before.
"""

import ast
import contextlib
import functools
import linecache
import secrets
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

from ft_worker.checkpoint import disk
from ft_worker.checkpoint.failures import failing_together
from ft_worker.distributed import Peers
from ft_worker.protocol import user_code

_PREFIX = ".ft-unfinished-"
_LOOPS, _SCOPES = ast.For | ast.While, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


class SaveMarkers:
    def __init__(self, peers: Peers, folder: Path) -> None:
        """All ranks call it."""
        self._peers, self._folder = peers, folder
        with failing_together(peers, folder):
            paths = disk.glob(folder, f"{_PREFIX}*") if peers.rank == 0 else []
        self.found = peers.broadcast([each.name for each in paths])
        self.has_passed_over = False
        self._own: list[str] = []

    def mark_if_needed(self) -> str | None:
        """All ranks call it, inside `run.save()`. Return what goes into the save's progress as "marker"."""
        return self._peers.decide(_may_leave_loop(), lambda by_rank: self._make() if any(by_rank) else None)

    def confirm(self) -> None:
        """The body has ended, or a later state has been saved in its place."""
        while self._own:
            self._remove(self._own.pop())

    def clear(self) -> None:
        """The last state has been saved, so the markers of earlier attempts go too."""
        self.confirm()
        for name in self.found if self._peers.rank == 0 else ():
            self._remove(name)

    def is_unmarked(self, progress: Mapping[str, object]) -> bool:
        is_marked = progress.get("marker") in self.found
        self.has_passed_over |= is_marked
        return not is_marked

    def _make(self) -> str:
        self._own.append(name := _PREFIX + secrets.token_hex(6))
        with contextlib.suppress(OSError):  # the save says so if the folder cannot be written
            (self._folder / name).touch()
        return name

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()


def _may_leave_loop() -> bool:
    places = ((frame.f_code.co_filename, line or 0) for frame, line in traceback.walk_stack(sys._getframe(1)))
    return any(user_code.is_user_file(file) and _has_exit_after(file, line) for file, line in places)


@functools.cache
def _has_exit_after(file: str, line: int) -> bool:
    """Say whether a loop around the line has a `break`, a `return` or an exit further down."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return False
    loops = (
        each for each in ast.walk(tree) if isinstance(each, _LOOPS) and each.lineno <= line <= (each.end_lineno or 0)
    )
    return any(each >= line for loop in loops for each in _exits(loop, is_in_inner_loop=False))


def _exits(node: ast.AST, *, is_in_inner_loop: bool) -> Iterator[int]:
    for child in ast.iter_child_nodes(node):
        called = getattr(child, "func", None)
        is_exit = getattr(called, "attr", getattr(called, "id", "")) in ("exit", "quit", "SystemExit")
        if is_exit or isinstance(child, ast.Return) or (isinstance(child, ast.Break) and not is_in_inner_loop):
            yield getattr(child, "lineno", 0)
        elif not isinstance(child, _SCOPES):
            yield from _exits(child, is_in_inner_loop=is_in_inner_loop or isinstance(child, _LOOPS))
