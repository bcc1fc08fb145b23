"""Encodes values for the store as JSON, and checks them against their type when they are read.

Nodes share no clock. So a dataclass field of type `MonotonicTime` is sent as its distance from a moment that the reader
knows by its own clock too.
"""

import dataclasses
import functools
import json
import typing
from typing import TypeVar

import msgspec

from ft_supervisor.events.redaction import Redactor
from ft_worker.protocol.slot import MonotonicTime

_T = TypeVar("_T")
_ORIGIN = 1e8  # added to each distance, since a time of zero means never


def encode(value: object, moment: float | None = None, redactor: Redactor | None = None) -> bytes:
    plain = msgspec.to_builtins(value)
    plain = redactor.fields(plain) if redactor else plain
    if moment is not None:
        plain = _shifted(plain, type(value), _ORIGIN - moment)
    # msgspec's own JSON has no infinity, and refuses the surrogates of a file name that is not UTF-8.
    return json.dumps(plain, separators=(",", ":")).encode()


def decode(data: bytes, kind: type[_T], moment: float | None = None) -> _T:
    """Raise ValueError for anything that is not a `kind`."""
    try:
        plain = json.loads(data)
        return msgspec.convert(plain if moment is None else _shifted(plain, kind, moment - _ORIGIN), kind)
    except (msgspec.ValidationError, RecursionError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


@functools.cache
def _times_in(kind: object) -> bool | dict[str, object]:
    """Say whether the type is a time, or return its fields that hold times. Unions and sequences are looked through."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind, include_extras=True)
        return {name: hint for name, hint in hints.items() if _times_in(hint)}
    return kind == MonotonicTime or next(filter(None, map(_times_in, typing.get_args(kind))), False)


def _shifted(value: object, kind: object, by: float) -> object:
    if isinstance(value, list | tuple):
        return [_shifted(item, kind, by) for item in value]
    times = _times_in(kind)
    if isinstance(value, dict) and isinstance(times, dict):
        return value | {name: _shifted(value[name], hint, by) for name, hint in times.items() if name in value}
    return value + by if times is True and value and isinstance(value, int | float) else value
