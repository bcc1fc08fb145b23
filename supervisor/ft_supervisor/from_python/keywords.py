"""Spells the keywords of `launch` as the launcher's flags."""

import enum
import os
from collections.abc import Collection, Mapping
from datetime import timedelta

from ft_supervisor.config import values
from ft_supervisor.config.flags import TORCHRUN_FLAGS
from ft_supervisor.config.settings import KEYS

_ABOUT_A_SCRIPT = ("module", "no_python", "run_path")
_KNOWN = [each.name for each in TORCHRUN_FLAGS if each.name not in _ABOUT_A_SCRIPT]
_KNOWN += [f"ft_{key}" for key in (*KEYS, "cfg_path")]
_SWITCHES = {each.name for each in TORCHRUN_FLAGS if each.read is None}
# `LaunchConfig`'s names for them, which are too far off for a guess.
_FROM_TORCH = {"min_nodes": "nnodes", "max_nodes": "nnodes", "run_id": "ft_run_id", "rdzv_timeout": "rdzv_conf"}


def as_flags(keywords: Mapping[str, object]) -> list[str]:
    """Raise TypeError for an unknown keyword, or a value that no flag could take. None leaves a flag out."""
    flags = []
    for name, value in keywords.items():
        if name not in _KNOWN:
            nearest = _FROM_TORCH.get(name) or values.nearest(name, [*_KNOWN, "args", "kwargs"])
            raise TypeError(
                f"launch() has no keyword {name!r}; did you mean {nearest}? "
                "The function's own arguments go in args=(...) and kwargs={...}"
            )
        if name in _SWITCHES and not isinstance(value, bool | None):
            raise TypeError(f"{name} must be True or False, and is a {type(value).__name__}")
        flag = f"--{name.replace('_', '-')}"
        if name in _SWITCHES:
            flags += [flag] if value else []
        elif value is not None:
            flags.append(f"{flag}={_text_of(name, value)}")
    return flags


def _text_of(name: str, value: object) -> str:
    match value:
        case None:
            return "none"
        case bool():
            return "on" if value else "off"
        case int() if isinstance(value, enum.Enum):  # a signal, or torch's `Std`
            return str(int(value))
        case str() | int() | float():
            return str(value)
        case os.PathLike():
            return os.fsdecode(value)
        case timedelta():
            return str(value.total_seconds())
        case Mapping():
            between = "=" if name == "rdzv_conf" else ":"
            return ",".join(f"{key}{between}{_text_of(name, each)}" for key, each in value.items())
        case list() | tuple() | set() | frozenset():
            return _joined(name, value)
    raise TypeError(f"{name} cannot be a {type(value).__name__}. Give a number, or the text that its flag takes")


def _joined(name: str, items: Collection[object]) -> str:
    texts = [_text_of(name, each) for each in items]
    if name.endswith("_filters"):  # in which two commas stand for one
        texts = [each.replace(",", ",,") for each in texts]
    return (":" if name == "nnodes" else ",").join(texts)
