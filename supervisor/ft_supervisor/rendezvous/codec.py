"""What goes into the store: JSON, checked against its type on the way out."""

import json
from typing import Any, TypeVar

import msgspec

from ft_supervisor.events.redaction import Redactor

_T = TypeVar("_T")
# Readings of a node's monotonic clock, by the names of their fields. Zero means never.
_TIMES = {
    *("at", "since", "ended_at", "stopped_since", "attached_at", "last_heartbeat", "outside_since", "excused_until"),
    *("awake_since", "noticed_at", "progress_at"),
}
_ORIGIN = 1e8  # so that no time in the job's frame is zero


def encode(value: object, moment: float | None = None, redactor: Redactor | None = None) -> bytes:
    """`moment` is one that the reader knows by its own clock too, and times are then sent as distances from it."""
    plain = msgspec.to_builtins(value)
    plain = redactor.fields(plain) if redactor else plain
    # msgspec's own JSON has no infinity, and refuses the surrogates of a file name that is not UTF-8.
    return json.dumps(plain if moment is None else _shifted(plain, _ORIGIN - moment), separators=(",", ":")).encode()


def decode(data: bytes, kind: type[_T], moment: float | None = None) -> _T:
    """Raise ValueError for anything that is not a `kind`."""
    try:
        plain = json.loads(data)
        return msgspec.convert(plain if moment is None else _shifted(plain, moment - _ORIGIN), kind)
    except (msgspec.ValidationError, RecursionError, TypeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def _shifted(value: Any, by: float) -> Any:
    if isinstance(value, dict):
        return {key: item + by if key in _TIMES and item else _shifted(item, by) for key, item in value.items()}
    return [_shifted(item, by) for item in value] if isinstance(value, list | tuple) else value
