"""Takes and loads a stream's state, such that any Hugging Face stream inside it resumes exactly.

Left alone, such a stream leaves out its shuffle buffer, goes back to a loaded state in every later pass, and reports
its old place between a load and the next sample. The script's own calls still get Hugging Face's own state.
"""

import contextvars
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker.data.hugging_face import PREFIX, shards, shuffle
from ft_worker.data.introspection import Stateful

_KEY = f"{PREFIX}stream"
_is_ours = contextvars.ContextVar("is_ours", default=False)
_passes: "weakref.WeakKeyDictionary[object, object]" = weakref.WeakKeyDictionary()  # that are under way, by stream


def take(stream: Stateful) -> object:
    return _as_ours(stream.state_dict)


def load(stream: Stateful, state: object) -> None:
    _as_ours(lambda: stream.load_state_dict(state))


def install() -> None:
    if module := sys.modules.get("datasets.iterable_dataset"):
        _patch(module)


def _as_ours(call: Callable[[], object]) -> object:
    token = _is_ours.set(True)
    try:
        return call()
    finally:
        _is_ours.reset(token)


@functools.cache
def _patch(module: Any) -> None:
    kind = module.IterableDataset
    if not hasattr(kind, "state_dict"):
        return
    plain_state, plain_load = kind.state_dict, kind.load_state_dict

    @functools.wraps(plain_state)
    def state_dict(stream: Any) -> object:
        starting = stream._starting_state_dict
        if not _is_ours.get():
            return _without_ours(plain_state(stream))
        if starting and _KEY in starting:
            return copy.deepcopy(starting)
        ours = {"is_under_way": stream in _passes, "scripts_state": starting}
        return shuffle.complete(plain_state(stream)) | {_KEY: ours}

    @functools.wraps(plain_load)
    def load_state_dict(stream: Any, state_dict: Any) -> None:
        if _KEY not in state_dict and _is_ours.get():  # the stream around it has taken this state by itself
            state_dict = state_dict | {_KEY: {"is_under_way": True, "scripts_state": None}}
        is_between_passes = _KEY in state_dict and not state_dict[_KEY]["is_under_way"]
        plain_load(stream, state_dict[_KEY]["scripts_state"] if is_between_passes else state_dict)

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict
    kind.__iter__, kind.iter = _followed(kind.__iter__), _followed(kind.iter)
    shuffle.patch(module)
    shards.patch(module)


def _followed(plain: Callable[..., Iterator[object]]) -> Callable[..., Iterator[object]]:
    @functools.wraps(plain)
    def iterate(stream: Any, *arguments: object, **options: object) -> Iterator[object]:
        samples, starting = plain(stream, *arguments, **options), stream._starting_state_dict
        _passes[stream] = this = object()
        try:
            if starting and _KEY in starting:
                yield from _first_after_load(stream, samples, starting)
            yield from samples
        finally:
            if _passes.get(stream) is this:
                del _passes[stream]

    return iterate


def _first_after_load(stream: Any, samples: Iterator[object], loaded: dict[str, Any]) -> list[object]:
    """Begin the pass that was under way, whichever epoch the script has set by now. Later passes begin anew."""
    epoch = stream._epoch  # all workers share this tensor, so it is not written to
    stream._epoch = loaded.get("epoch", epoch)
    try:
        return [next(samples)]
    except StopIteration:
        return []
    finally:
        stream._epoch, stream._starting_state_dict = epoch, loaded[_KEY]["scripts_state"]


def _without_ours(state: object) -> object:
    if isinstance(state, dict):
        return {key: _without_ours(each) for key, each in state.items() if not key.startswith(PREFIX)}
    return [*map(_without_ours, state)] if isinstance(state, list) else state
