"""Which layers are in training mode, and which are frozen. Hooks change both, and no `state_dict` has them."""

from typing import Any

import torch


class Modes:
    def __init__(self, model: torch.nn.Module) -> None:
        self._modules, self.parameters = list(model.modules()), list(model.parameters())

    def give(self) -> dict[str, bytes]:
        return {
            "training": bytes([each.training for each in self._modules]),
            "requires_grad": bytes([each.requires_grad for each in self.parameters]),
        }

    def take(self, state: dict[str, Any]) -> None:
        if len(state["training"]) == len(self._modules):
            for module, is_training in zip(self._modules, state["training"], strict=True):
                module.training = bool(is_training)
        for parameter, requires_grad in zip(self.parameters, state["requires_grad"], strict=False):
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad_(bool(requires_grad))
