"""Saves what a `state_dict` or a checkpoint hook gives, also where only pickle could.

An unchanged script must not fail because a callback keeps such a value, often a setting, or because its `state_dict` is
called sooner than Lightning would have.
"""

import copy
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ft_worker.adapters.attributes.kinds import STATE_ERRORS
from ft_worker.adapters.attributes.tracker import AttributeTracker
from ft_worker.errors import CheckpointError
from ft_worker.protocol.client import notice_inexact, report
from ft_worker.state import tree
from ft_worker.state.serialize import serialize

_ENCODED, _WHOLE = "ft_encoded", "ft_whole"


class StateFilter:
    def __init__(self, attributes: AttributeTracker) -> None:
        self.is_training = False  # until then, an object may lack what its hooks are yet to make
        self._attributes = attributes
        self._said: set[str] = set()
        self._seen: set[str] = set()

    def capture(self, give: Callable[[], Any], owner: str) -> Any:
        is_first = owner not in self._seen
        self._seen.add(owner)
        try:
            state = give()
        except STATE_ERRORS as error:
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


# Which layers are in training mode, and which are frozen. Hooks change both, and no `state_dict` has them.


class Modes:
    def __init__(self, model: torch.nn.Module) -> None:
        self._modules, self.parameters = list(model.modules()), list(model.parameters())

    def state_dict(self) -> dict[str, bytes]:
        return {
            "training": bytes([each.training for each in self._modules]),
            "requires_grad": bytes([each.requires_grad for each in self.parameters]),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["training"]) == len(self._modules):
            for module, is_training in zip(self._modules, state["training"], strict=True):
                module.training = bool(is_training)
        for parameter, requires_grad in zip(self.parameters, state["requires_grad"], strict=False):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(bool(requires_grad))


# State of older releases, which has an entry "about" in the place of an identity.


def without_about(saved: Mapping[str, Any], model: Callable[[], str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check what it allows to be checked, and return the other entries."""
    if "about" in saved:
        about = tree.join(saved["about"], lambda _: None)
        if about["model"] != (ours := model()):
            raise CheckpointError(
                f"it is the state of {about['model']}, and this fit trains {ours}. "
                "To start anew, use another --ft-run-id or folder"
            )
        for name, before in about["numbers"].items():
            if type(now := settings.get(name)) in (int, float, bool) and repr(now) != repr(before):
                report("notice", text=f"{name} is {now}, but the state that resumes was made with {before}.")
    return {name: each for name, each in saved.items() if name != "about"}


def describe(module: torch.nn.Module, optimizers: str) -> str:
    parameters = dict(module.named_parameters())
    digest = zlib.crc32(repr([(key, tuple(each.shape)) for key, each in parameters.items()]).encode())
    size = sum(each.numel() for each in parameters.values())
    return f"{type(module).__name__} ({size} parameters, shapes {digest:08x}, with {optimizers})"
