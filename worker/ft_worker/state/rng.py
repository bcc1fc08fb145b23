"""This rank's random streams: Python's, NumPy's, torch's and CUDA's."""

import ctypes
import operator
import random
from collections.abc import Callable, Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
import xxhash

from ft_worker import torch_private
from ft_worker.state.placement import is_plain
from ft_worker.state.serialize import Frozen, Octets, serialize
from ft_worker.state.stateful import OptimizerStateful, Stateful


def capture_host() -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
    }


def capture() -> dict[str, Any]:
    return capture_host() | capture_cuda()


def capture_cuda() -> dict[str, Any]:
    if not torch.cuda.is_initialized():
        return {}
    # Reading a generator makes no context on its device.
    return {"cuda": states_of(torch.cuda.default_generators), "cuda_device": torch.cuda.current_device()}


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(map(int, words)), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(torch.from_numpy(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        for device, stream in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(stream), device)
        # The rank may have another device number than it had, and its stream goes with it.
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda"][state["cuda_device"]]), torch.cuda.current_device())


def derive_for_rank(state: dict[str, Any], rank: int) -> dict[str, Any]:
    """Return streams for a rank that the saving job did not have: unlike `state`, and the same each time."""
    seed = xxhash.xxh3_64_intdigest(state["torch"].tobytes(), seed=rank) >> 32
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return capture()


def digest() -> int:
    return xxhash.xxh3_64_intdigest(serialize(capture(), is_canonical=True)[0])


def states_of(generators: Sequence[torch.Generator]) -> list[Any]:
    return [each.get_state().numpy() for each in generators]


def set_states(generators: Sequence[torch.Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(torch.from_numpy(state))


# Ways round freezing, at every step, what has not changed. They halve the time of a small snapshot.
#
# Each applies only where it is sure to give what `state_dict` would, and falls back on that everywhere else.


_MT19937_BYTES = 624 * 4 + 4
_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHONS_BYTES = random.Random.__mro__[-2].__basicsize__ - object.__basicsize__  # its C base class holds the state
_TorchsState = ctypes.c_char * len(torch.get_rng_state())
_parameters_of = operator.itemgetter("params")


def giver_for(part: Stateful) -> Callable[[], Any]:
    """Return a quicker `part.give`, whose result is only for `freeze`."""
    if type(part) is Stateful and isinstance(part.owner, torch.nn.Module):
        return _ModuleGiver(part.owner)
    if type(part) is OptimizerStateful and type(part.owner).state_dict is torch.optim.Optimizer.state_dict:
        return _OptimizerGiver(part)
    return part.state_dict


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
            self._frozen = Frozen(*serialize(self._module.state_dict(keep_vars=True))) if is_stock else None
        return self._frozen or self._module.state_dict()


class _OptimizerGiver:
    def __init__(self, part: OptimizerStateful) -> None:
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
            return self._part.state_dict()
        is_same = optimizer.state is self._state and len(lists) == len(self._lists)
        if not (is_same and all(map(operator.is_, lists, self._lists)) and self._same):
            self._learn(lists)
        if self._frozen is None:
            return self._part.state_dict()
        return {"state": self._frozen, "param_groups": [*map(operator.or_, groups, self._numbers)], **self._loose}

    def _learn(self, lists: list[Any]) -> None:
        live, state = self._optimizer.state, self._optimizer.state_dict()
        tables = [each.values() for each in live.values() if type(each) is dict]
        is_fixed = len(tables) == len(live) and all(
            each is None or (isinstance(each, torch.Tensor) and is_plain(each)) for each in chain(*tables)
        )
        self._state, self._lists, self._same = live, lists, _Same([live.keys(), live.values(), *tables, *lists])
        self._frozen = Frozen(*serialize(state["state"])) if is_fixed else None
        self._numbers = [{"params": each["params"]} for each in state["param_groups"]]
        self._loose = {"parameters": Frozen(*serialize(loose))} if (loose := self._part.loose()) else {}


class RngStateCache:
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
            self._python = python, Frozen(*serialize(random.getstate()))
        if (generator := np.random.get_bit_generator()) is not self._numpys_generator:  # type: ignore[attr-defined]
            is_usual, self._numpys_generator = type(generator) is np.random.MT19937, generator
            self._numpys_memory = _memory_at(generator.ctypes.state_address, _MT19937_BYTES) if is_usual else None
        raw = self._numpys_memory and self._numpys_memory.tobytes()
        if raw is None or raw != self._numpy[0]:
            state = np.random.get_state(legacy=False)
            # A normal number that is kept for the next call can be used up with no change to the generator.
            self._numpy = None if state["has_gauss"] else raw, Frozen(*serialize(state))
        torchs = torch.default_generator.get_state()
        streams = {"python": self._python[1], "numpy": self._numpy[1], **capture_cuda()}
        streams["torch"] = Octets(_TorchsState.from_address(torchs.data_ptr()))
        return streams


def _memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))
