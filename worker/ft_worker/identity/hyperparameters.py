"""Sorts a script's settings into hyperparameters, which define a training, and options, which a relaunch may change.

Scripts keep both in one namespace, so only a setting's name and value can tell which it is.
"""

import argparse
import dataclasses
import enum
import re
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ft_worker.protocol import files

Settings = dict[str, str]  # values as messages show them. Text is a digest, since it may be a secret

TEXT = "a text with the digest"

_MAX_SETTINGS, _MAX_ITEMS, _MAX_DEPTH = 512, 32, 6
_YEAR = 366 * 86400
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PLAIN_TEXT = re.compile(r"(?!.*\d{5})[\w+-]{1,32}")  # "cosine", and neither a path nor a time
_OPTION_WORDS = re.compile(
    # Where things are, and what they are called.
    r"dir|directory|path|folder|file|filename|root|name|id|uuid|url|uri|host|hostname|port|addr|address|prefix|suffix"
    r"|project|entity|exp|experiment|run|job|tag|note|comment|description|version|secret|password|apikey|api"
    # How long it trains, and in what portions.
    r"|epoch|step|iter|iteration|total|limit|patience|batch|batche|batchsize|bs|bsz|accum|accumulate|accumulation"
    # What it runs on.
    r"|worker|thread|proc|nproc|processe|gpu|ngpu|cpu|cuda|device|node|nnode|world|replica|shard|local|pid|backend"
    r"|strategy|accelerator|distributed|ddp|compile|pin|prefetch|persistent|cache|timeout"
    # What it reports and saves, and how it is started.
    r"|log|logging|logger|wandb|tensorboard|verbose|quiet|debug|print|progress|tqdm|report|profile|profiler|every"
    r"|interval|eval|val|valid|validation|test|save|output|ckpt|checkpoint|checkpointing|resume|overwrite|hub"
    r"|attempt|restart|time|timestamp|date|started|created|hour|minute|plot|display"
    r"|git|commit|sha|slurm|ntask|username|cwd|argv|cmd|command|environ"
)
_OPTION_NAMES = re.compile(r"(global_)?rank|out|user|(.*_)?(token|key)")  # but not `lora_rank` or `out_features`
_TUNING_NAMES = re.compile(
    r"\b(lrs?|learning rates?|weight decay|wd|warm ?up|adamw? (betas?|eps|epsilon)"
    r"|grad(ient)? clip|clip grad|max grad norm)\b|^(module )?sched(uler?)?\b"
)


def is_tuning(name: str) -> bool:
    """Whether a script's setting is by its name one of the optimizer's or the schedule's."""
    return bool(_TUNING_NAMES.search(" ".join(_WORD.findall(name)).lower()))


def is_option(name: str) -> bool:
    words = (each.lower().removesuffix("s") if len(each) > 2 else each.lower() for each in _WORD.findall(name))
    return any(map(_OPTION_WORDS.fullmatch, words)) or bool(_OPTION_NAMES.fullmatch(name.rpartition(".")[2].lower()))


def sort(settings: object) -> tuple[Settings, Settings]:
    """Return the hyperparameters and the options in a mapping, namespace or dataclass, which may be nested."""
    hyperparameters, options = Settings(), Settings()
    for (name, value), _ in zip(_leaves(settings, "", 0), range(_MAX_SETTINGS), strict=False):
        is_name = isinstance(value, str) and not _PLAIN_TEXT.fullmatch(value)
        is_time = isinstance(value, int | float) and time.time() - _YEAR < value < time.time() + _YEAR
        may_change = is_name or (is_time and "seed" not in name.lower()) or is_option(name)
        (options if may_change else hyperparameters)[name] = format_value(value)
    return hyperparameters, options


def format_value(value: object) -> str:
    if isinstance(value, str):
        return f"{TEXT} {files.digest(value.encode(errors='replace'))}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(format_value, value))})"
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def is_plain(value: object) -> bool:
    return value is None or isinstance(value, int | float | str | np.number)


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, enum.Enum):
        value = value.value
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", {})
    if is_plain(value):
        yield name, value
    elif depth < _MAX_DEPTH and isinstance(value, Mapping | Sequence) and not isinstance(value, bytes):
        is_mapping = isinstance(value, Mapping)
        if not is_mapping:
            yield f"{name}.length", len(value)
        for key in value if is_mapping else range(min(len(value), _MAX_ITEMS)):
            try:
                item = value[key]
            except Exception:  # OmegaConf raises for a value that is missing, or that it cannot work out
                continue
            yield from _leaves(item, f"{name}{'.' * bool(name)}{key}", depth + 1)
