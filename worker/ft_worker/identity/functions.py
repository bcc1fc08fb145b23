"""Describes a scheduler's function, such as a LambdaLR's, by its code and the values that it reads, with no call."""

import contextlib
import functools
import types
from collections.abc import Collection, Iterator, Mapping

from ft_worker.identity.hyperparameters import format_value, is_plain
from ft_worker.protocol import files

_DEEPEST, _MOST_ITEMS = 5, 64


def describe(function: object) -> dict[str, str]:
    """Return values as messages show them, by the names that the code has for them."""
    return dict(_values(function, "", (), 0))


def _values(value: object, name: str, names: Collection[str], depth: int) -> Iterator[tuple[str, str]]:
    """`names` are all those in the code that has led here. Only such attributes and keys can be read by it."""
    if is_plain(value) or (isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS and all(map(is_plain, value))):
        yield name, format_value(value)
    elif depth == _DEEPEST:
        return
    elif isinstance(value, functools.partial):
        yield from _values(value.func, name, (), depth + 1)
        names = _names_in(value.func.__code__) if isinstance(value.func, types.FunctionType) else ()
        for key, each in (*enumerate(value.args), *value.keywords.items()):
            yield from _values(each, key if isinstance(key, str) else f"argument {key}", names, depth + 1)
    elif isinstance(value, types.FunctionType):
        yield f"the code of {name}" if name else "the code", format_value(files.digest(_content_of(value.__code__)))
        names = _names_in(value.__code__)
        for key, each in _variables_of(value, names).items():
            yield from _values(each, key, names, depth + 1)
    else:
        owner, method = (value.__self__, value.__func__) if isinstance(value, types.MethodType) else (value, None)
        method = method or (None if name else vars(type(value)).get("__call__"))
        if isinstance(method, types.FunctionType):
            yield from _values(method, name, (), depth + 1)
            name, names = "self", _names_in(method.__code__)
        for key, each in _members_of(owner, names):
            yield from _values(each, f"{name}.{key}", names, depth + 1)


def _variables_of(function: types.FunctionType, names: Collection[str]) -> dict[str, object]:
    code, defaults = function.__code__, function.__defaults__ or ()
    found = {key: function.__globals__[key] for key in names if key in function.__globals__ and key in code.co_names}
    found |= dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False))
    for key, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            found[key] = cell.cell_contents
    return found | (function.__kwdefaults__ or {})


def _members_of(owner: object, names: Collection[str]) -> Iterator[tuple[str, object]]:
    table = owner if isinstance(owner, Mapping) else getattr(owner, "__dict__", {})
    for key in names:
        with contextlib.suppress(Exception):  # OmegaConf raises for a value that it cannot work out
            # A property, such as Lightning's `hparams`, mostly returns the private attribute of its name.
            yield from ((key, table[each]) for each in (key, f"_{key}") if each in table)


def _names_in(code: types.CodeType) -> list[str]:
    inner = (name for each in code.co_consts if isinstance(each, types.CodeType) for name in _names_in(each))
    return sorted({*code.co_names, *inner, *(each for each in code.co_consts if isinstance(each, str))})


def _content_of(code: types.CodeType) -> list[object]:
    """It leaves out where the code is, so that an edit elsewhere in the file is no change."""
    constants = [_content_of(each) if isinstance(each, types.CodeType) else each for each in code.co_consts]
    return [code.co_code.hex(), code.co_names, [repr(each) for each in constants if not isinstance(each, frozenset)]]
