"""The attributes of callbacks and of a subclass of Trainer, in the state of older releases."""

from typing import Any

import torch

from ft_worker.adapters.generators import Generators
from ft_worker.memory.freeze import freeze, thaw


def take_attributes(owners: dict[str, Any], saved: dict[str, Any]) -> None:
    for name in owners.keys() & saved.keys():
        table = vars(owners[name])
        for key, (kind, state, places) in (saved[name] or {}).items():
            current = table.get(key)
            if kind == "stateful":
                table[key].load_state_dict(state)
            elif kind == "generator":
                table[key] = Generators.take(current, *state)
            elif places:
                table[key] = _into_own_tensors(state, places, freeze(current)[1])
            elif type(current) is type(state) and isinstance(current, list | dict | set):
                current.clear()
                (current.extend if isinstance(current, list) else current.update)(state)
            else:
                table[key] = state


def _into_own_tensors(state: Any, places: list[int | None], own: list[torch.Tensor]) -> Any:
    """A tensor that an attribute has had from the start stays the same object, since it may be one of the model's."""
    frozen, tensors = freeze(state)

    def tensor(number: int) -> torch.Tensor:
        place, saved = places[number], tensors[number]
        if place is None or place >= len(own) or own[place].shape != saved.shape:
            return saved
        with torch.no_grad():
            return own[place].copy_(saved)

    return thaw(frozen, tensor)
