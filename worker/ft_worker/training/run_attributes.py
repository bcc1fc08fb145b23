"""The part that `Run` adds to a script's state: what training changes in its modules, and no `state_dict` has."""

from typing import Any

import torch

from ft_worker.attributes.changes import model_state_members
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.protocol.client import notice
from ft_worker.state.state import State
from ft_worker.state.stateful import Stateful

_NOTHING = {"tables": {}, "lost": "", "adoptions": 0, "limits": "", "copies": []}


class RunAttributes(Stateful):
    """Its state is None while there is nothing to save, and a checkpoint then has no such part."""

    owner: AttributeTracker

    def __init__(self, state: State) -> None:
        models = {name: part for name, part in state.parts.items() if isinstance(part.owner, torch.nn.Module)}
        elsewhere = [
            (f"{name}/{path}", each) for name, part in models.items() for path, each in model_state_members(part.owner)
        ]
        elsewhere += [(name, part.owner) for name, part in state.parts.items()]
        super().__init__(AttributeTracker(elsewhere, _warn, refuses_losses=False))
        for name, part in models.items():
            self.owner.add_model(name, part.owner, is_flat=part.is_gathered)
        self.owner.add_held_objects()

    def state_dict(self) -> object:
        state = self.owner.state_dict()
        return None if state == _NOTHING else state

    def load_state_dict(self, state: Any) -> None:
        self.owner.load_state_dict(state or _NOTHING)


def _warn(cause: str) -> None:
    notice(
        f"{cause}, which cannot be saved, so a resume is not exact if a later step depends on it. "
        "Make it before the loops, or keep tensors and plain values in its place."
    )
