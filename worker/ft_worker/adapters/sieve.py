"""Keeps what can be saved of an object's state.

An unchanged script must not fail because a callback keeps something, often a setting, that only pickle could save, or
because its `state_dict` is called sooner than Lightning would have.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.memory.freeze import freeze
from ft_worker.protocol.reports import notice_inexact

# Not RuntimeError, with which torch reports a dead peer or device.
REFUSALS = (LookupError, TypeError, AttributeError, ValueError, AssertionError, NotImplementedError)


class Sieve:
    def __init__(self) -> None:
        self.is_training = False  # until then, an object may lack what its hooks are yet to make
        self._said: set[str] = set()

    def sift(self, give: Callable[[], Any], owner: str) -> Any:
        try:
            state = give()
        except REFUSALS as error:
            self._say(owner, f"{owner} raises {error!r} when it is asked for its state")
            return {}
        if not isinstance(state, Mapping):
            if _can_save(state):
                return state
            self._say(owner, f"the state of {owner} cannot be saved, and starts anew")
            return {}
        if not state or _can_save(state):
            return state or {}
        if lost := _unsaveable(state):
            self._say(owner, f"{', '.join(map(str, lost))} of {owner} cannot be saved, and starts anew")
        return {key: value for key, value in state.items() if key not in lost}

    def _say(self, owner: str, cause: str) -> None:
        if self.is_training and owner not in self._said:
            self._said.add(owner)
            notice_inexact(cause, if_drawn=True)


def load(owner: Any, saved: Any) -> None:
    """What was sifted out stays as it is."""
    try:
        now = owner.state_dict()
    except REFUSALS:
        now = None
    if isinstance(saved, dict) and isinstance(now, Mapping):
        saved.update({key: value for key, value in _unsaveable(now).items() if key not in saved})
    owner.load_state_dict(saved)


def _unsaveable(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not _can_save(value)}


def _can_save(value: Any) -> bool:
    try:
        freeze(value)
    except CheckpointError:
        return False
    return True
