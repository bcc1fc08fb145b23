"""Lets a restart's `from_pretrained` take its files from the cache, without asking the Hub for newer ones again.

A call is made with `local_files_only` if an earlier attempt on this node made it on the way to a training that we
resume, and its result counts only if it is the same as then. The list of a model's files is not in the cache,
so that is kept whole. Any other call goes to the Hub as usual.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from ft_worker.protocol import env_vars, files

_FUNCTIONS = ("resolve_revision", "cached_files", "has_file", "list_repo_templates")  # older releases lack the first

_Call = Callable[..., Any]

_results: dict[str, str] | None = {}  # as texts, by the digest of the call. None once a training has begun


def adapt(hub: ModuleType) -> None:
    """`hub` is `transformers.utils.hub`, from which no other module has imported a name yet."""
    for name in vars(hub).keys() & _FUNCTIONS:
        setattr(hub, name, _remembering(getattr(hub, name), _digest, _from_cache))
    if "hf_api" in vars(hub):
        vars(hub).update(hf_api=_remembering_lists(hub.hf_api))


def on_training_begun() -> None:
    """Keep the results for later attempts. From now on the script may want what it has pushed to the Hub."""
    global _results
    results, _results = _results, None
    if results and (folder := _folder()):
        with contextlib.suppress(OSError):  # as in a container that does not see the folder
            folder.mkdir(exist_ok=True)
            for call, result in results.items():
                files.write_atomically(folder / call, result)


def _remembering(original: _Call, describe: Callable[[Any], str], repeat: Callable[[_Call, str], Any]) -> _Call:
    """`repeat` gets the call and the description of its earlier result, and returns that result or raises."""

    @functools.wraps(original)
    def remembering(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(original, *args, **kwargs)
        if (results := _results) is None or (folder := _folder()) is None:
            return call()
        name = _digest([original.__name__, args, sorted(kwargs.items())])
        with contextlib.suppress(Exception):  # the call is new, or the cache has lost a file
            return repeat(call, (folder / name).read_text())
        results[name] = describe(result := call())
        return result

    return remembering


def _from_cache(call: _Call, digest: str) -> Any:
    if _digest(result := call(local_files_only=True)) != digest:
        raise LookupError("the cache has changed")
    return result


def _remembering_lists(get_client: Callable[[], Any]) -> Callable[[], Any]:
    """The client is transformers' own, so the script's requests stay as they are."""

    @functools.wraps(get_client)
    def hf_api() -> Any:
        if "list_repo_files" not in vars(client := get_client()):
            client.list_repo_files = _remembering(client.list_repo_files, json.dumps, lambda _, text: json.loads(text))
        return client

    return hf_api


def _folder() -> Path | None:
    """It is removed when the launcher exits."""
    socket = os.environ.get(env_vars.SOCKET)
    return Path(socket).with_name(files.HUB_RESULTS) if socket else None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
