"""Lets a restart's `from_pretrained` take its files from the cache, without asking the Hub for newer ones again.

A call is made with `local_files_only` if an earlier attempt on this node made it on the way to a training that we
resume, and its result counts only if it is the same as then. Any other call goes to the Hub as usual.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ft_worker.protocol import env_vars, files

_FUNCTIONS = ("resolve_revision", "cached_files", "has_file", "list_repo_templates")  # older releases lack the first

_results: dict[str, str] | None = {}  # digests, by that of the call. None once a training has begun


def adapt(hub: ModuleType) -> None:
    """`hub` is `transformers.utils.hub`, from which no other module has imported a name yet."""
    for name in vars(hub).keys() & _FUNCTIONS:
        setattr(hub, name, _cache_first(getattr(hub, name)))


def on_training_begun() -> None:
    """Keep the results for later attempts. From now on the script may want what it has pushed to the Hub."""
    global _results
    results, _results = _results, None
    if results and (folder := _folder()):
        with contextlib.suppress(OSError):  # as in a container that does not see the folder
            folder.mkdir(exist_ok=True)
            for call, result in results.items():
                files.write_atomically(folder / call, result)


def _cache_first(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def cache_first(*args: Any, **kwargs: Any) -> Any:
        if (results := _results) is None or (folder := _folder()) is None:
            return original(*args, **kwargs)
        call = _digest([original.__name__, args, sorted(kwargs.items())])
        with contextlib.suppress(Exception):  # the call is new, or the cache has lost a file
            earlier = (folder / call).read_text()
            if _digest(result := original(*args, **kwargs | {"local_files_only": True})) == earlier:
                return result
        results[call] = _digest(result := original(*args, **kwargs))
        return result

    return cache_first


def _folder() -> Path | None:
    """It is removed when the launcher exits."""
    socket = os.environ.get(env_vars.SOCKET)
    return Path(socket).with_name(files.HUB_RESULTS) if socket else None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
