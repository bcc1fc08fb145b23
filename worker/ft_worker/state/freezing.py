"""Which layers a script has frozen or unfrozen, or put in another mode, since it entered `Run`.

What the training has left alone is a setting, and stays as the restarted script has made it.
"""

import operator
from collections.abc import Iterable, Sequence

import torch

_requires_grad, _training = operator.attrgetter("requires_grad"), operator.attrgetter("training")
_AS_AT_FIRST = 2


class Freezing:
    def __init__(self, owners: Iterable[object]) -> None:
        models = [each for each in owners if isinstance(each, torch.nn.Module)]
        self._models = [(list(each.parameters()), list(each.modules())) for each in models]
        self._first = self._seen = self._flags()
        self._changes: list[list[bytes]] = []

    def state_dict(self) -> list[list[bytes]]:
        """Return, for each model, a byte for each parameter and one for each layer. It is empty if none has changed."""
        if (now := self._flags()) != self._seen:
            self._seen, pairs = now, zip(now, self._first, strict=True)
            self._changes = [] if now == self._first else [list(map(_changes, *each)) for each in pairs]
        return self._changes

    def load_state_dict(self, saved: Sequence[Sequence[bytes]]) -> None:
        for number, ((parameters, layers), first) in enumerate(zip(self._models, self._first, strict=True)):
            trained, modes = map(_changed, first, saved[number]) if number < len(saved) else first
            for parameter, flag in zip(parameters, trained, strict=True):
                if parameter.requires_grad != flag:
                    parameter.requires_grad_(bool(flag))
            # A model that was saved in the midst of an evaluation would stay so: a resume skips the rest of that code.
            for layer, flag in zip(layers, modes, strict=True) if modes[0] else ():
                layer.training = bool(flag)

    def _flags(self) -> list[list[bytes]]:
        return [[bytes(map(_requires_grad, some)), bytes(map(_training, layers))] for some, layers in self._models]


def _changes(now: bytes, first: bytes) -> bytes:
    return bytes(_AS_AT_FIRST if one == other else one for one, other in zip(now, first, strict=True))


def _changed(first: bytes, changes: bytes) -> bytes:
    if len(first) != len(changes):  # under other wrappers
        return first
    return bytes(flag if change == _AS_AT_FIRST else change for flag, change in zip(first, changes, strict=True))
