"""Tells installed libraries, which may be preloaded, from the user's code, which never is."""

import os
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, TypeVar

from ft_worker.protocol.user_code import is_installed_on_path

Hook = TypeVar("Hook", bound=Callable[..., Any])

_STANDARD = os.path.dirname(os.__file__) + os.sep
_WHEREVER_THEY_ARE = {"torch", "torchgen", "functorch", "ft_worker", "ft_supervisor"}


class Libraries:
    def __init__(self, excluded: Collection[str]) -> None:
        """The `excluded` modules, with all that is in them, count as the user's code."""
        self._excluded = set(excluded)

    def exclude(self, name: str) -> None:
        self._excluded.add(name)

    def excludes(self, name: str) -> bool:
        return not self._excluded.isdisjoint(lineage(name))

    def holds(self, name: str) -> bool:
        """Say whether importing `name` would load a library. It runs no code of the module's."""
        top = top_of(name)
        if self.excludes(name) or top == "__main__":
            return False
        if top in _WHEREVER_THEY_ARE or top in sys.builtin_module_names:
            return True
        spec = spec_of(top) if top in sys.modules else PathFinder.find_spec(top)
        return spec is not None and (spec.origin == "frozen" or any(map(is_installed, _places(spec))))

    def user_code_among(self, loaded: Iterable[str]) -> str | None:
        for name in loaded:
            spec = spec_of(name)
            # Libraries make up modules that have no file, or one like `<a>.py`, and file theirs under other names.
            if spec is not None and spec.has_location and not (spec.origin or "").startswith("<"):
                is_library = is_installed(spec.origin or "") or top_of(spec.name) in _WHEREVER_THEY_ARE
                if not is_library or self.excludes(name):
                    return name
        return None


def as_import_machinery(function: Hook) -> Hook:
    """Mark a wrapper of `__import__`. `warnings` knows such frames by their file's name, and blames the importer."""
    function.__code__ = function.__code__.replace(co_filename="<ft_supervisor, around importlib._bootstrap>")
    return function


def top_of(name: str) -> str:
    return name.partition(".")[0]


def lineage(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def spec_of(loaded: str) -> ModuleSpec | None:
    try:
        # Not `getattr`, which makes a lazy module load.
        spec = object.__getattribute__(sys.modules[loaded], "__spec__")
    except (KeyError, AttributeError):
        return None
    return spec if isinstance(spec, ModuleSpec) else None


def shadowed(loaded: Collection[str], folders: Iterable[str]) -> str | None:
    """Return one of the `loaded` top-level modules for which a fresh import would find another file in `folders`."""
    for folder in folders:
        try:
            names = {top_of(entry) for entry in os.listdir(folder or ".")}
        except (OSError, TypeError, ValueError):
            continue
        for name in names.intersection(loaded):
            found, spec = PathFinder.find_spec(name), spec_of(name)
            if found and found.origin and spec and spec.has_location and not _is_same(found.origin, spec.origin or ""):
                return name
    return None


def _is_same(one: str, other: str) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)


def _places(spec: ModuleSpec) -> list[str]:
    return [spec.origin] if spec.origin else [f"{each}/" for each in spec.submodule_search_locations or ()]


def is_standard(path: str) -> bool:
    return (path.startswith(_STANDARD) or "/lib-dynload/" in path) and "-packages/" not in path


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path or is_standard(path) or is_installed_on_path(path)
