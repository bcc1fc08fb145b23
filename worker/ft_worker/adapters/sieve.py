"""Saves what a `state_dict` or a checkpoint hook gives, also where only pickle could.

An unchanged script must not fail because a callback keeps such a value, often a setting, or because its `state_dict` is
called sooner than Lightning would have.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from ft_worker.adapters.attributes.attributes import Attributes
from ft_worker.adapters.attributes.kinds import REFUSALS
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.memory.freeze import freeze
from ft_worker.protocol.reports import notice_inexact

_ENCODED, _WHOLE = "ft_encoded", "ft_whole"


class Sieve:
    def __init__(self, attributes: Attributes) -> None:
        self.is_training = False  # until then, an object may lack what its hooks are yet to make
        self._attributes = attributes
        self._said: set[str] = set()
        self._seen: set[str] = set()

    def sift(self, give: Callable[[], Any], owner: str) -> Any:
        is_first = owner not in self._seen
        self._seen.add(owner)
        try:
            state = give()
        except REFUSALS as error:
            if self.is_training and owner not in self._said:
                self._said.add(owner)
                notice_inexact(f"{owner} raises {error!r} when it is asked for its state", if_drawn=True)
            return {}
        if _can_save(state):
            return state
        table = _as_table(state)
        encoded = {
            key: self._attributes.encode(f"{key!r} in the state of {owner}", value, is_first=is_first)
            for key, value in _unsaveable(table).items()
        }
        return {key: value for key, value in table.items() if key not in encoded} | {_ENCODED: encoded}

    def load(self, owner: Any, saved: Any, name: str) -> None:
        owner.load_state_dict(self.restore(owner.state_dict, saved, name, may_be_older=True))

    def restore(self, give: Callable[[], Any], saved: Any, owner: str, *, may_be_older: bool = False) -> Any:
        """What has not been saved stays as it is. Older releases left out all that only pickle could save."""
        if not isinstance(saved, dict) or not (_ENCODED in saved or may_be_older):
            return saved
        try:
            now = _unsaveable(_as_table(give()))
        except REFUSALS:
            now = {}
        state = copy.copy(saved)
        state.update({key: value for key, value in now.items() if key not in saved and key != _WHOLE})
        for key, node in state.pop(_ENCODED, {}).items():
            state[key] = self._attributes.decode(f"{key!r} in the state of {owner}", node, now.get(key))
        return state.get(_WHOLE, state)


def _as_table(state: Any) -> Mapping[Any, Any]:
    return state if isinstance(state, Mapping) else {_WHOLE: state}


def _unsaveable(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not _can_save(value)}


def _can_save(value: Any) -> bool:
    try:
        freeze(value)
    except CheckpointError:
        return False
    return True
