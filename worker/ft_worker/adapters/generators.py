"""The state of any kind of random generator that a script's object may hold, with no tensor in it."""

import random
from typing import Any

import numpy as np
import torch


class Generators:
    KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

    @classmethod
    def is_generator(cls, value: Any) -> bool:
        return type(value) in cls.KINDS

    @staticmethod
    def state_dict(generator: Any) -> tuple[str, Any]:
        if isinstance(generator, torch.Generator):
            return generator.device.type, generator.get_state().numpy()
        if isinstance(generator, np.random.Generator):
            return "numpy", generator.bit_generator.state
        if isinstance(generator, np.random.RandomState):
            return "legacy", generator.get_state(legacy=False)
        return "python", generator.getstate()

    @classmethod
    def load_state_dict(cls, current: Any, kind: str, state: Any) -> Any:
        """Return `current` in that state, or a new generator if the owner has yet to make its own."""
        current = current if cls.is_generator(current) else None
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
