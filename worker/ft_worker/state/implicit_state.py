"""State that no `state_dict` has: that of a script's own random generators, and the modes of its layers."""

import random
from typing import Any

import numpy as np
import torch

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def is_generator(value: object) -> bool:
    return type(value) in _GENERATORS


def is_generator_or_subclass(value: object) -> bool:
    """A subclass may have more state than is saved, and `restore_generator` cannot make one."""
    return issubclass(type(value), _GENERATORS) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> tuple[str, Any]:
    """Return the kind of a random generator, and its state with no tensor in it."""
    if isinstance(generator, torch.Generator):
        return generator.device.type, generator.get_state().numpy()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "legacy", generator.get_state(legacy=False)
    return "python", generator.getstate()


def restore_generator(current: Any, kind: str, state: Any) -> Any:
    """Return `current` in that state, or a new generator if the owner has yet to make its own."""
    current = current if is_generator_or_subclass(current) else None
    if kind == "numpy":
        current = current or np.random.Generator(getattr(np.random, state["bit_generator"])())
        current.bit_generator.state = state
    elif kind == "legacy":
        (current := current or np.random.RandomState()).set_state(state)
    elif kind == "python":
        (current := current or random.Random()).setstate(state)
    else:
        (current := current or torch.Generator(kind)).set_state(torch.from_numpy(state))
    return current


class Modes:
    """Which layers are in training mode, and which parameters are frozen. Hooks change both."""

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
