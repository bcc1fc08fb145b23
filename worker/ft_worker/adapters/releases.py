"""Says whether an exact adapter can run on the installed release of its framework.

A release that is newer than any we know passes if it still has the private names and signatures that the adapter uses.
"""

import functools
import importlib
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Releases(NamedTuple):
    oldest: tuple[int, int]
    newest: tuple[int, int]
    # By a path inside the package, such as "trainer:Trainer._run": the names that this module, class or function must
    # have, set or use. One such as "save(model,trial)" is a function that must begin with these parameters.
    names: Mapping[str, str]


def number_of(package: types.ModuleType) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", getattr(package, "__version__", ""))[:2]))


def problem(package: types.ModuleType, known: Releases) -> str:
    """Return why the adapter cannot run on this package, or ""."""
    release = f"{package.__name__} {getattr(package, '__version__', '')}"
    if number_of(package) < known.oldest:
        return "{} is older than {}.{}".format(release, *known.oldest)
    if number_of(package) > known.newest and (changed := next(changed_names(package, known), None)):
        return f"{release} has changed {changed}"
    return ""


def changed_names(package: types.ModuleType, known: Releases) -> Iterator[str]:
    for path, names in known.names.items():
        module, _, inside = path.partition(":")
        try:
            owner = importlib.import_module(f"{package.__name__}.{module}")
            owner = functools.reduce(getattr, filter(None, inside.split(".")), owner)
        except (ImportError, AttributeError):
            yield inside or module
        else:
            yield from (f"{inside or module}.{each.partition('(')[0]}" for each in names.split() if _lacks(owner, each))


def _lacks(owner: Any, wanted: str) -> bool:
    name, is_function, listed = wanted.removesuffix(")").partition("(")
    if not is_function:
        return not hasattr(owner, name) and name not in _used_by(owner)
    if not callable(function := getattr(owner, name, None)):
        return True
    parameters = list(inspect.signature(function).parameters.values())[isinstance(owner, type) :]  # without `self`
    ours = listed.split(",") if listed else []
    others = [each for each in parameters[len(ours) :] if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return [each.name for each in parameters[: len(ours)]] != ours or any(each.default is each.empty for each in others)


@functools.cache
def _used_by(owner: Any) -> frozenset[object]:
    """Return the parameters, attributes and keywords in a function's code, or in a class's and its bases'."""
    if isinstance(owner, type):
        members = [each for kind in owner.__mro__ for each in vars(kind).values()]
        functions = [each.fget if isinstance(each, property) else each for each in members]
        return frozenset(getattr(owner, "__annotations__", ())).union(
            *map(_used_by, filter(inspect.isfunction, functions))
        )
    if (code := getattr(inspect.unwrap(owner), "__code__", None)) is None:
        return frozenset()
    keywords = (each for each in code.co_consts if isinstance(each, tuple))
    return frozenset(code.co_names).union(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *keywords)
