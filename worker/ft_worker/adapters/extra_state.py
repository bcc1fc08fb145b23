"""Saves the state of a framework's callbacks and hooks, which may hold values that only pickle could save.

An unchanged script must not fail because a callback keeps such a value, often a setting, or because its `state_dict` is
called sooner than the framework would have.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ft_worker.attributes.kinds import STATE_ERRORS
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.errors import CheckpointError
from ft_worker.protocol import files
from ft_worker.protocol.client import notice, notice_inexact
from ft_worker.state import tree
from ft_worker.state.serialize import serialize
from ft_worker.state.state import State

_ENCODED, _WHOLE = "ft_encoded", "ft_whole"


class StateFilter:
    """Passes on what a checkpoint can hold of an object's state, and has the attribute tracker encode the rest."""

    def __init__(self, attributes: AttributeTracker) -> None:
        self.is_training = False  # until then, an object may lack what its hooks are yet to make
        self._attributes = attributes
        self._reported: set[str] = set()
        self._seen: set[str] = set()

    def capture(self, get_state: Callable[[], Any], owner: str) -> Any:
        is_first = owner not in self._seen
        self._seen.add(owner)
        try:
            state = get_state()
        except STATE_ERRORS as error:
            if self.is_training and owner not in self._reported:
                self._reported.add(owner)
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

    def restore(self, get_state: Callable[[], Any], saved: Any, owner: str, *, may_be_older: bool = False) -> Any:
        """What has not been saved stays as it is. Older releases left out all that only pickle could save."""
        if not isinstance(saved, dict) or not (_ENCODED in saved or may_be_older):
            return saved
        try:
            now = _unsaveable(_as_table(get_state()))
        except STATE_ERRORS:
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
        serialize(value)
    except CheckpointError:
        return False
    return True


class FitState(State):
    """The state of a framework's fit, whose objects also have attributes that no `state_dict` has."""

    attributes: AttributeTracker
    _settings: Mapping[str, Any]  # the script's hyperparameters
    _describe: Callable[[], str]  # the model, as `describe` does

    def check(self, saved: Mapping[str, Any]) -> None:
        """Older releases saved an entry "about" in the place of an identity."""
        if "about" in saved:
            about = tree.join(saved["about"])
            if about["model"] != (ours := self._describe()):
                raise CheckpointError(
                    f"it is the state of {about['model']}, and this fit trains {ours}. "
                    "To start anew, use another --ft-run-id or folder"
                )
            for name, before in about["numbers"].items():
                if type(now := self._settings.get(name)) in (int, float, bool) and repr(now) != repr(before):
                    notice(f"{name} is {now}, but the state that resumes was made with {before}.")
        super().check({name: each for name, each in saved.items() if name != "about"})


def describe(module: torch.nn.Module, optimizers: str) -> str:
    """Return what the entry "about" would say of the model."""
    parameters = dict(module.named_parameters())
    digest = files.digest(repr([(key, tuple(each.shape)) for key, each in parameters.items()]).encode())
    size = sum(each.numel() for each in parameters.values())
    return f"{type(module).__name__} ({size} parameters, shapes {digest}, with {optimizers})"
