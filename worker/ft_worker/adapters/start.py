"""How a fit sets out. It tells apart fits that are the same training, as the runs of several seeds are."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

import msgspec
import torch
import xxhash

from ft_worker.adapters.turns import loop_variables
from ft_worker.identity import hyperparameters
from ft_worker.memory.layout import is_plain
from ft_worker.memory.replicas import head_of

_OF_THE_ATTEMPT = re.compile(r"attempt|restart|pid|time|(^|_)(rank|port)$|job|host|world|devices|nodes|^training$")
_OF_A_RESUME = re.compile(rf"resume|ckpt|checkpoint|{_OF_THE_ATTEMPT.pattern}")
_MAY_CHANGE = re.compile(r"\d{4}|\d\d[-:_.]\d\d|(?=[a-z]*\d[a-z\d]*[a-z])[a-z\d]{8}|^tmp|^version_")
_MOST_TENSORS = 64


class Start(msgspec.Struct, frozen=True):
    weights: str = ""  # and torch's generator
    settings: str = ""
    names: list[str] = []  # digests of paths and names, which may hold the time
    labels: str = ""  # a digest of those parts of them that do not look like a time or a random id, such as "fold2"


def start_of(model: torch.nn.Module, settings: Any, owners: Iterable[Any], hints: list[Any], ckpt: Any) -> Start:
    """Call it before a checkpoint is loaded. The attributes of `owners` are settings too, and `hints` are names."""
    tables = [settings, *({key: value for key, value in _public(each) if _is_setting(value)} for each in owners)]
    fixed, names = [], [_digest([number, str(each)]) for number, each in enumerate([*hints, ckpt])]
    for number, (strict, options) in enumerate(map(hyperparameters.sort, tables)):
        for name, value in sorted((strict | options).items()):
            if name in options and not _is_amount(value):
                names.append(_digest([number, name, value]))
            elif not _OF_THE_ATTEMPT.search(name.lower()) and (_is_amount(value) or not value[:1].isdigit()):
                fixed.append([number, name, value])
    texts = [value for table in tables[1:] for key, value in table.items() if _is_name(key, value)]
    turns = {key: value for key, value in loop_variables().items() if not _OF_A_RESUME.search(key.lower())}
    names += map(_digest, turns.items())
    texts += [value for value in turns.values() if isinstance(value, str)]
    labels = [part for each in (*hints, *texts) for part in str(each).split("/") if not _MAY_CHANGE.search(part)]
    labels += [str(value) for value in turns.values() if not isinstance(value, str) and abs(value) < 1e9]
    return Start(_digest_of_weights(model), _digest(fixed), names, _digest(labels))


def _is_name(key: str, value: Any) -> bool:
    return isinstance(value, str | PurePath) and not _OF_A_RESUME.search(key)


def _public(owner: Any) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in getattr(owner, "__dict__", {}).items() if not str(key).startswith("_")]


def _is_setting(value: Any) -> bool:
    """A list may be long, or hold outputs. A float with many digits is a clock's."""
    if isinstance(value, float):
        return abs(value) < 1 or float(f"{value:.6g}") == value
    return not isinstance(value, list | dict | tuple)


def _is_amount(shown: str) -> bool:
    """A larger number is the time."""
    try:
        return abs(float(shown)) < 1e9
    except ValueError:
        return shown in ("True", "False", "None")


def _digest_of_weights(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_64(torch.get_rng_state().numpy().data)
    tensors = [each for each in model.parameters() if is_plain(each) and not each.is_meta and each.numel()]
    tensors.sort(key=lambda each: not each.requires_grad)
    for each in tensors[: _MOST_TENSORS // 2] + tensors[-_MOST_TENSORS // 2 :]:
        digest.update(head_of(each).cpu().numpy().data)
    return digest.hexdigest()


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
