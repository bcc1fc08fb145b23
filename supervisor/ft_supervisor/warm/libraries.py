"""Tells installed libraries, which may be preloaded, from the user's code, which never is."""

import importlib.util
import os
import sys
from collections.abc import Collection, Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from ft_worker.protocol.user_code import is_user_file

_LIBRARIES_EVEN_IF_EDITABLE = {"torch", "torchgen", "functorch"}


def find_spec(name: str, path: list[str]) -> ModuleSpec | None:
    """Find a module in these folders, and run no code of its packages."""
    try:
        if (spec := PathFinder.find_spec(name, path)) or "." in name or name in {"__main__", *sys.stdlib_module_names}:
            return spec
        return importlib.util.find_spec(name)  # an editable install may have a finder of its own
    except KeyError:  # for a folder with no `__init__.py`, Python looks for its parent in `sys.modules`
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [os.path.join(each, name.rpartition(".")[2]) for each in path]
        return spec
    except (ImportError, ValueError):
        return None


def is_library(spec: ModuleSpec) -> bool:
    paths = [spec.origin] if spec.origin else [f"{each}/" for each in spec.submodule_search_locations or ()]
    return top_of(spec.name) in _LIBRARIES_EVEN_IF_EDITABLE or not all(map(is_user_file, paths))


def is_user_code(loaded: str) -> bool:
    spec = spec_of(loaded)
    # Libraries make up modules that have no file, or one such as `<a>.py`.
    return spec is not None and spec.has_location and not (spec.origin or "").startswith("<") and not is_library(spec)


def shadowed(loaded: Collection[str], folders: Iterable[str]) -> str | None:
    """Return one of the `loaded` modules for which an import would find another file in one of the `folders`."""
    for folder in folders:
        for name in loaded:
            if "." not in name and (spec := spec_of(name)) and spec.has_location:
                found = PathFinder.find_spec(name, [folder])
                if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(spec.origin or ""):
                    return name
    return None


def text_of(paths: Iterable[Path]) -> str:
    readable = [each for each in paths if os.path.isfile(each) and os.access(each, os.R_OK)]
    return "\n".join(each.read_text("utf-8-sig", "replace") for each in readable)


def top_of(name: str) -> str:
    return name.partition(".")[0]


def with_parents(name: str) -> list[str]:
    """Return `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def spec_of(loaded: str) -> ModuleSpec | None:
    try:
        spec = object.__getattribute__(sys.modules[loaded], "__spec__")  # `getattr` would make a lazy module load
    except (KeyError, AttributeError):
        return None
    return spec if isinstance(spec, ModuleSpec) else None
