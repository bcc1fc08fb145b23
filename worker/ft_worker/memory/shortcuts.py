"""Ways round freezing, at every step, what has not changed. They halve the time of a small snapshot.

Each applies only where it is sure to give what `state_dict` would, and falls back on that everywhere else.
"""

import ctypes
import random
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch

from ft_worker import torch_private
from ft_worker.checkpoint import rng
from ft_worker.checkpoint.parts import Part
from ft_worker.memory.freeze import Frozen, freeze
from ft_worker.memory.layout import is_plain

_MT19937_BYTES = 624 * 4 + 4
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHONS_BYTES = random.Random.__mro__[-2].__basicsize__ - object.__basicsize__  # its C base class holds the state


def giver_for(part: Part) -> Callable[[], Any]:
    """Return a quicker `part.give`, whose result is only for `freeze`."""
    if type(part) is Part and isinstance(part.owner, torch.nn.Module):
        return _ModuleGiver(part.owner)
    if type(part) is Part and type(part.owner).state_dict is torch.optim.Optimizer.state_dict:
        return _OptimizerGiver(part.owner)
    return part.give


def _contents(tables: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable([each.values() for each in tables]))


class _Same:
    """Whether a list holds the very objects that it did. It keeps them, so that no new one can have an old one's id."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects, self._ids = objects, list(map(id, objects))

    def holds_for(self, objects: list[Any]) -> bool:
        return list(map(id, objects)) == self._ids


class _ModuleGiver:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._tables, self._same = module, list[Any](), _Same([None])
        self._frozen: Frozen | None = None

    def __call__(self) -> Any:
        if not self._same.holds_for(_contents(self._tables)):
            modules = list(self._module.modules())
            self._tables = [table for each in modules for table in torch_private.state_tables(each)]
            self._same, self._frozen = _Same(_contents(self._tables)), None
            if all(map(torch_private.has_stock_state, modules)):
                self._frozen = Frozen(*freeze(self._module.state_dict(keep_vars=True)))
        return self._frozen or self._module.state_dict()


class _OptimizerGiver:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer, self._same = optimizer, _Same([None])
        self._frozen: Frozen | None = None
        self._numbers: list[list[int]] = []

    def __call__(self) -> Any:
        optimizer = self._optimizer
        if torch_private.has_state_hooks(optimizer) or set(map(type, optimizer.state.values())) - {dict}:
            return optimizer.state_dict()
        values = _contents(optimizer.state.values())
        objects = [*values, *optimizer.state, *chain.from_iterable([each["params"] for each in optimizer.param_groups])]
        if not self._same.holds_for(objects) or len(self._numbers) != len(optimizer.param_groups):
            state = optimizer.state_dict()
            is_fixed = all(each is None or (isinstance(each, torch.Tensor) and is_plain(each)) for each in values)
            self._same, self._frozen = _Same(objects), Frozen(*freeze(state["state"])) if is_fixed else None
            self._numbers = [each["params"] for each in state["param_groups"]]
        if self._frozen is None:
            return optimizer.state_dict()
        groups = zip(optimizer.param_groups, self._numbers, strict=True)
        return {"state": self._frozen, "param_groups": [group | {"params": numbers} for group, numbers in groups]}


class Streams:
    """`rng.capture`, for `freeze`.

    Most scripts rarely draw from Python's and NumPy's streams, and a look at a generator's memory says whether they
    have in a tenth of the time that asking for its state takes.
    """

    def __init__(self) -> None:
        self._python: tuple[object, Frozen | None] = None, None
        self._numpy: tuple[object, Frozen | None] = None, None

    def capture(self) -> dict[str, Any]:
        python = ctypes.string_at(id(_PYTHONS) + object.__basicsize__, _PYTHONS_BYTES), _PYTHONS.gauss_next
        if python != self._python[0]:
            self._python = python, Frozen(*freeze(random.getstate()))
        generator, raw = np.random.get_bit_generator(), None  # type: ignore[attr-defined]
        if type(generator) is np.random.MT19937:
            raw = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
        if raw is None or raw != self._numpy[0]:
            state = np.random.get_state(legacy=False)
            # A normal number that is kept for the next call can be used up with no change to the generator.
            self._numpy = None if state["has_gauss"] else raw, Frozen(*freeze(state))
        return {"python": self._python[1], "numpy": self._numpy[1], **rng.capture_torch()}
