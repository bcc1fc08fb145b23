"""Finds the user's Python source at launch, before any rank has said what it imports."""

import contextlib
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder

from ft_supervisor.config.job_spec import Program
from ft_worker.protocol import places

# The working directory may be a home, or hold a dataset. What these limits leave out is kept when it is first run.
_MOST_IN_A_FOLDER, _MOST_ENTRIES, _MOST_SECONDS = 1000, 20_000, 3.0


def named_by(program: Program, endings: tuple[str, ...]) -> list[str]:
    """Return the files of these kinds that the arguments name, also as in `--config=small.py`."""
    words = (word.rpartition("=")[2] for each in program.args for word in each.split())
    return [os.path.abspath(each) for each in words if each.endswith(endings) and os.path.isfile(each)]


def roots_of(program: Program, python_path: str) -> list[str]:
    scripts = [program.target] * os.path.exists(program.target) + named_by(program, (".py",))
    roots = [each if os.path.isdir(each) else os.path.dirname(os.path.realpath(each)) for each in scripts]
    others = [".", *filter(None, python_path.split(os.pathsep)), *sys.path[1:]]  # which has editable installs
    if program.kind == "module" and (spec := PathFinder.find_spec(program.target.partition(".")[0], others)):
        roots += spec.submodule_search_locations or ()  # it is the user's, wherever it is installed
    roots += [each for each in others if places.is_users(os.path.join(os.path.abspath(each), ""))]
    return list(dict.fromkeys(map(os.path.abspath, roots)))


class Search:
    def __init__(self) -> None:
        self._is_listed: dict[str, bool] = {}  # whole, for each folder that has been seen

    def files_in(self, roots: Iterable[str]) -> Iterator[str]:
        waiting, entries, deadline = deque(roots), 0, time.monotonic() + _MOST_SECONDS
        while waiting and entries < _MOST_ENTRIES and time.monotonic() < deadline:
            if self._is_listed.get(folder := waiting.popleft()):
                continue
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                found = list(itertools.islice(listing, _MOST_IN_A_FOLDER))
                files = [each.path for each in found if each.name.endswith(".py") and each.is_file()]
                folders = [each for each in found if each.is_dir(follow_symlinks=False) or each.is_symlink()]
                yield from files
                entries += len(found)
                for each in folders:
                    self._is_listed.setdefault(each.path, False)
                self._is_listed[folder] = len(found) < _MOST_IN_A_FOLDER
                is_installed = not places.is_users(f"{folder}/")
                inner = [each.path for each in folders if _may_hold_source(each, is_installed)]
                (waiting.extendleft if files else waiting.extend)(inner)  # source lies near source

    def would_have_found(self, path: str) -> bool:
        while path != "/":
            if (path := os.path.dirname(path)) in self._is_listed:
                return self._is_listed[path]
        return False


def _may_hold_source(folder: os.DirEntry[str], is_parent_installed: bool) -> bool:
    is_plain = not folder.is_symlink() and not folder.name.startswith((".", "__pycache__"))
    return is_plain and (is_parent_installed or places.is_users(f"{folder.path}/"))
