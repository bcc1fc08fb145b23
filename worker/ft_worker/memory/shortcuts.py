"""Ways round freezing, at every step, what has not changed. They halve the time of a small snapshot.

Each applies only where it is sure to give what `state_dict` would, and falls back on that everywhere else.
"""

import ctypes
import operator
import random
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any

import numpy as np
import torch

from ft_worker import torch_private
from ft_worker.checkpoint import rng
from ft_worker.checkpoint.parts import OptimizerPart, Part
from ft_worker.memory.freeze import Frozen, Octets, freeze
from ft_worker.memory.layout import is_plain

_MT19937_BYTES = 624 * 4 + 4
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHONS_BYTES = random.Random.__mro__[-2].__basicsize__ - object.__basicsize__  # its C base class holds the state
_TorchsState = ctypes.c_char * len(torch.get_rng_state())
_parameters_of = operator.itemgetter("params")


def giver_for(part: Part) -> Callable[[], Any]:
    """Return a quicker `part.give`, whose result is only for `freeze`."""
    if type(part) is Part and isinstance(part.owner, torch.nn.Module):
        return _ModuleGiver(part.owner)
    if type(part) is OptimizerPart and type(part.owner).state_dict is torch.optim.Optimizer.state_dict:
        return _OptimizerGiver(part)
    return part.give


class _Same:
    """Whether some live views of dicts, and lists, still hold the very objects that they did."""

    def __init__(self, views: list[Collection[Any]]) -> None:
        self._views, self._objects = views, [*chain.from_iterable(views)]

    def __bool__(self) -> bool:
        now = [*chain.from_iterable(self._views)]
        return len(now) == len(self._objects) and all(map(operator.is_, now, self._objects))


class _ModuleGiver:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._same: _Same | None = None
        self._frozen: Frozen | None = None

    def __call__(self) -> Any:
        if not self._same:
            modules = list(self._module.modules())
            self._same = _Same([table.values() for each in modules for table in torch_private.state_tables(each)])
            is_stock = all(map(torch_private.has_stock_state, modules))
            self._frozen = Frozen(*freeze(self._module.state_dict(keep_vars=True))) if is_stock else None
        return self._frozen or self._module.state_dict()


class _OptimizerGiver:
    def __init__(self, part: OptimizerPart) -> None:
        self._part, self._optimizer = part, part.owner
        self._loose: dict[str, Frozen] = {}
        self._same: _Same | None = None
        self._state: object = None
        self._lists: list[object] = []
        self._frozen: Frozen | None = None
        self._numbers: list[dict[str, list[int]]] = []

    def __call__(self) -> Any:
        optimizer = self._optimizer
        groups = optimizer.param_groups
        lists = [*map(_parameters_of, groups)]
        if torch_private.has_state_hooks(optimizer):
            return self._part.give()
        is_same = optimizer.state is self._state and len(lists) == len(self._lists)
        if not (is_same and all(map(operator.is_, lists, self._lists)) and self._same):
            self._learn(lists)
        if self._frozen is None:
            return self._part.give()
        return {"state": self._frozen, "param_groups": [*map(operator.or_, groups, self._numbers)], **self._loose}

    def _learn(self, lists: list[Any]) -> None:
        live, state = self._optimizer.state, self._optimizer.state_dict()
        tables = [each.values() for each in live.values() if type(each) is dict]
        is_fixed = len(tables) == len(live) and all(
            each is None or (isinstance(each, torch.Tensor) and is_plain(each)) for each in chain(*tables)
        )
        self._state, self._lists, self._same = live, lists, _Same([live.keys(), live.values(), *tables, *lists])
        self._frozen = Frozen(*freeze(state["state"])) if is_fixed else None
        self._numbers = [{"params": each["params"]} for each in state["param_groups"]]
        self._loose = {"parameters": Frozen(*freeze(loose))} if (loose := self._part.loose()) else {}


class Streams:
    """`rng.capture`, for `freeze`.

    Most scripts rarely draw from Python's and NumPy's streams, and a look at a generator's memory says whether they
    have in a tenth of the time that asking for its state takes.
    """

    def __init__(self) -> None:
        self._python: tuple[object, Frozen | None] = None, None
        self._numpy: tuple[object, Frozen | None] = None, None
        self._pythons_memory = _memory_at(id(_PYTHONS) + object.__basicsize__, _PYTHONS_BYTES)
        self._numpys_generator: object = None
        self._numpys_memory: memoryview | None = None

    def capture(self) -> dict[str, Any]:
        python = self._pythons_memory.tobytes(), _PYTHONS.gauss_next
        if python != self._python[0]:
            self._python = python, Frozen(*freeze(random.getstate()))
        if (generator := np.random.get_bit_generator()) is not self._numpys_generator:  # type: ignore[attr-defined]
            is_usual, self._numpys_generator = type(generator) is np.random.MT19937, generator
            self._numpys_memory = _memory_at(generator.ctypes.state_address, _MT19937_BYTES) if is_usual else None
        raw = self._numpys_memory and self._numpys_memory.tobytes()
        if raw is None or raw != self._numpy[0]:
            state = np.random.get_state(legacy=False)
            # A normal number that is kept for the next call can be used up with no change to the generator.
            self._numpy = None if state["has_gauss"] else raw, Frozen(*freeze(state))
        torchs = torch.default_generator.get_state()
        streams = {"python": self._python[1], "numpy": self._numpy[1], **rng.capture_cuda()}
        streams["torch"] = Octets(_TorchsState.from_address(torchs.data_ptr()))
        return streams


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))
