"""Durations as people write them, in flags, YAML and arguments."""

import math
import re

_UNITS = {"ms": 0.001, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_PART = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?(ms|sec|min|s|m|h|d) ?")


def parse_duration(value: str | float, *, allow_zero: bool = False) -> float:
    """Return the seconds in `30`, `30s`, `10m` or `1h30m`. Raise ValueError for anything else."""
    text = str(value).strip().lower()
    try:
        seconds = float(text)
    except ValueError:
        unsigned = text.removeprefix("-")
        if unsigned and not _PART.sub("", unsigned):
            seconds = sum(float(count) * _UNITS[unit] for count, unit in _PART.findall(unsigned))
            seconds = seconds if unsigned == text else -seconds
        else:
            seconds = math.nan
    if not math.isfinite(seconds):
        raise ValueError(f"{value!r} is not a duration; write it like 30, 30s, 10m or 1h30m")
    if seconds < 0:
        raise ValueError(f"{value!r} is negative")
    if seconds == 0 and not allow_zero:
        raise ValueError(f"{value!r} is zero, and must be longer")
    return seconds
