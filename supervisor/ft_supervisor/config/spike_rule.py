"""Reads `--ft-on-spike` and its YAML key."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from ft_supervisor.config import values
from ft_worker.protocol.spike_rule import SpikeRule

_EXAMPLE = "back=20,skip=50"
_FIELDS: dict[str, Callable[[str], Any]] = {
    "back": values.integer(1),
    "skip": values.integer(1),
    "threshold": values.number(1),
    "max": values.integer(0),
}


def from_text(text: str) -> SpikeRule | None:
    """`field=value,field=value`. Raise ValueError with the cause."""
    if values.is_nothing(text) or text.strip().lower() in ("off", "false", "no"):
        return None
    pairs = [re.split("[=:]", each, maxsplit=1) for each in text.split(",") if each.strip()]
    for pair in pairs:
        if len(pair) == 1:
            raise ValueError(f"{pair[0].strip()!r} is not field=value, as in {_EXAMPLE}")
    return from_fields((name, value) for name, value in pairs)


def from_fields(fields: Iterable[tuple[str, str]]) -> SpikeRule:
    given = {}
    for spelling, value in fields:
        if (name := values.one_of(*_FIELDS)(spelling.strip().lower())) in given:
            raise ValueError(f"{name} is given twice")
        try:
            given[name] = _FIELDS[name](value.strip())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    if missing := [each for each in ("back", "skip") if each not in given]:
        raise ValueError(f"it needs {' and '.join(missing)}, as in {_EXAMPLE}")
    return SpikeRule(**given)
