"""Gives each kind of object in `Run`'s state, called a *part* of it, one `state_dict` and `load_state_dict`."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch.optim.optimizer import StateDict

from ft_worker import torch_private
from ft_worker.state import fsdp1, schedulers, wrappers

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel


class Stateful:
    """Anything with `state_dict` and `load_state_dict`."""

    is_gathered = False  # whether all ranks must call `state_dict` and `load_state_dict` together

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def state_dict(self) -> object:
        return self.owner.state_dict()

    def live_state(self) -> object:
        """Return the state in any form, if there is one that takes no copy."""
        return self.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.owner.load_state_dict(state)


class ModuleStateful(Stateful):
    """Its keys stay as they were at first, although `torch.compile` renames those of each layer that it is given."""

    _first: Mapping[str, object] | None = None

    def state_dict(self) -> object:
        return self.with_first_keys(self.owner.state_dict())

    def load_state_dict(self, state: Any) -> None:
        self.owner.load_state_dict(named_like(state, self.owner.state_dict()))

    def with_first_keys(self, state: Any) -> object:
        if self._first is None and isinstance(state, Mapping):
            self._first = _with_metadata(dict.fromkeys(state), getattr(state, "_metadata", None))
        return named_like(state, self._first)


def named_like(state: Any, model: Any) -> Any:
    """Return a module's state dict with the keys of `model`, which is one from when other layers were compiled."""
    if not (isinstance(state, Mapping) and isinstance(model, Mapping)) or state.keys() == model.keys():
        return state
    plain = torch_private.uncompiled_key
    names = {plain(key): key for key in model if isinstance(key, str)}
    keys = [names.get(plain(key), key) if isinstance(key, str) else key for key in state]
    if keys == list(state):
        return state
    # A layer comes after its wrapper, whose path is the same but for the prefix.
    versions = {plain(f"{path}."): each for path, each in getattr(state, "_metadata", {}).items()}
    metadata = {path: versions.get(plain(f"{path}."), {}) for path in getattr(model, "_metadata", ())}
    return _with_metadata(dict(zip(keys, state.values(), strict=True)), OrderedDict(metadata))


def _with_metadata(entries: dict[str, object], metadata: object) -> Mapping[str, object]:
    state = OrderedDict(entries)
    vars(state).update({"_metadata": metadata} if metadata else {})
    return state


class OptimizerStateful(Stateful):
    """Under "parameters" it adds the tensors that it steps on and no other part holds, such as master weights."""

    key = "parameters"
    held: Mapping[int, torch.Tensor] | None = None  # what other parts save, by id. `State.inspect` sets it

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        """The one by whose parameters the state is numbered."""
        return self.owner if isinstance(self.owner, torch.optim.Optimizer) else None

    def state_dict(self) -> object:
        state, extra = self._own_state_dict(), self.extra_parameters()
        return {**state, self.key: extra} if extra and isinstance(state, Mapping) else state

    def load_state_dict(self, state: StateDict, *, may_cast: bool = False) -> None:
        if self._has_extra(state):
            live, state = dict(enumerate(self.parameters())), dict(state)
            for place, saved in state.pop(self.key).items():
                if place not in live or live[place].shape != saved.shape:
                    raise ValueError(f"its parameter {place}, of shape {list(saved.shape)}, is not this optimizer's")
                with torch.no_grad():
                    live[place].copy_(saved)
        self._load_own(state, may_cast)

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(self.owner)

    def extra_parameters(self) -> dict[int, torch.Tensor]:
        held = self.held
        return {} if held is None else {at: each for at, each in enumerate(self.parameters()) if id(each) not in held}

    def _has_extra(self, state: object) -> bool:
        return isinstance(state, Mapping) and self.key in state and "param_groups" in state

    def _own_state_dict(self) -> object:
        return self.owner.state_dict()

    def _load_own(self, state: StateDict, may_cast: bool) -> None:
        if may_cast:
            self.owner.load_state_dict(state)
        else:
            _load_optimizer(self.owner, state)


class _OptimizerWrapper(OptimizerStateful):
    """An object of the script's that saves optimizers of its own beside a model, as a trainer does."""

    key = "ft_parameters"

    def __init__(self, owner: object, optimizers: list[torch.optim.Optimizer]) -> None:
        super().__init__(owner)
        self._optimizers = optimizers
        modules = (each for each in wrapped_by(owner) if isinstance(each, torch.nn.Module))
        self._in_modules = {id(each) for module in modules for each in module.parameters()}

    def parameters(self) -> list[torch.Tensor]:
        return parameters_of(*self._optimizers)

    def extra_parameters(self) -> dict[int, torch.Tensor]:
        return {at: each for at, each in super().extra_parameters().items() if id(each) not in self._in_modules}

    def _has_extra(self, state: object) -> bool:
        return isinstance(state, Mapping) and self.key in state

    def _load_own(self, state: StateDict, may_cast: bool) -> None:
        self.owner.load_state_dict(state)


class AttributeStateful(Stateful):
    """One of `wrappers`, or an averager. Its state is its attributes, which a tracker from a higher layer saves."""

    key = "ft_attributes"
    tracker: Any = None

    def __init__(self, owner: object, as_before: Callable[[], Stateful] | None = None) -> None:
        """Older releases saved its own state dict, which the result of `as_before` loads."""
        super().__init__(owner)
        self._as_before = as_before

    def state_dict(self) -> object:
        return {self.key: self.tracker and self.tracker.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        if self._as_before and not (isinstance(state, Mapping) and self.key in state):
            self._as_before().load_state_dict(state)
        else:
            self.tracker.load_state_dict(state[self.key])
            self.tracker.check_restored(is_in_epoch=True)


class _HomeMadeScheduler(Stateful):
    def state_dict(self) -> object:
        return schedulers.state_of(self.owner)

    def load_state_dict(self, state: object) -> None:
        schedulers.load(self.owner, state)


class DictStateful(Stateful):
    def state_dict(self) -> object:
        return dict(self.owner)

    def load_state_dict(self, state: StateDict) -> None:
        self.owner.clear()
        self.owner.update(state)


class _Generator(Stateful):
    def state_dict(self) -> object:
        return self.owner.get_state().numpy()

    def load_state_dict(self, state: object) -> None:
        self.owner.set_state(torch.from_numpy(state))


class _Zero(OptimizerStateful):
    """ZeroRedundancyOptimizer's own `state_dict` needs all of the state moved to one rank first."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        inner: torch.optim.Optimizer = self.owner.optim
        return inner

    def _own_state_dict(self) -> object:
        settings = [{key: value for key, value in each.items() if key != "params"} for each in self.owner.param_groups]
        return {"local": self.owner.optim.state_dict(), "param_groups": settings}

    def _load_own(self, state: StateDict, may_cast: bool) -> None:
        _load_optimizer(self.owner.optim, state["local"])
        for group, settings in zip(self.owner.param_groups, state["param_groups"], strict=True):
            group.update(settings)


class _Paged(OptimizerStateful):
    """One of bitsandbytes' paged optimizers. Its own loading moves all state to the GPU, which may have no room."""

    def _load_own(self, state: StateDict, may_cast: bool) -> None:
        optimizer, number = self.owner, itertools.count()
        optimizer.check_overrides()
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if state["state"].get(next(number)) and not optimizer.state.get(parameter):
                    optimizer.init_state(group, parameter, group_index, index)
        paged = dict(optimizer.state)
        optimizer.load_state_dict(state, move_to_device=False)
        for parameter, entries in optimizer.state.items():
            for key, own in paged.get(parameter, {}).items():
                if isinstance(own, torch.Tensor) and key in entries and own.dtype == entries[key].dtype:
                    entries[key] = own.copy_(entries[key])


class _Fsdp1(Stateful):
    """FSDP1 keeps flat shards that mean nothing to another number of ranks. These are shards of each parameter."""

    is_gathered = True

    def __init__(self, owner: object, model: torch.nn.Module) -> None:
        super().__init__(owner)
        self._model = model

    def state_dict(self) -> object:
        with self._sharded():
            return torch_private.with_shards(self.owner.state_dict())

    def load_state_dict(self, state: StateDict) -> None:
        state.update({key: each.original for key, each in state.items() if isinstance(each, torch_private.Shards)})
        with self._sharded():
            self.owner.load_state_dict(state)

    @contextlib.contextmanager
    def _sharded(self) -> Iterator["type[FullyShardedDataParallel]"]:
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that these functions are deprecated
            with FullyShardedDataParallel.state_dict_type(self._model, StateDictType.SHARDED_STATE_DICT):
                yield FullyShardedDataParallel


class Fsdp1Optimizer(_Fsdp1):
    """It loads a state dict in which each tensor that FSDP1 flattens is still a `SavedTensor`."""

    def is_flattened(self, key: str) -> bool:
        """`key` leads to a tensor from the top of the state dict."""
        return key.removeprefix(".state.").rpartition(".")[0] in self._slices

    def state_dict(self) -> object:
        with self._sharded() as fsdp:
            return torch_private.with_shards(fsdp.optim_state_dict(self._model, self.owner))

    def live_state(self) -> object:
        return self.owner.state_dict()

    def load_state_dict(self, state: StateDict) -> None:
        with self._sharded() as fsdp:
            flat = fsdp.optim_state_dict_to_load(self._model, self.owner, fsdp1.without_saved_tensors(state))
        self.owner.state.clear()
        numbers = {each: number for number, each in enumerate(parameters_of(self.owner))}
        for parameter, shards in fsdp1.read_flat(state, self._slices).items():
            flat["state"].setdefault(numbers[parameter], {}).update(shards)
        self.owner.load_state_dict(flat)

    @functools.cached_property
    def _slices(self) -> dict[str, torch_private.FlatSlice]:
        return torch_private.fsdp1_slices(self._model)


def parts_of(state: Mapping[str, object]) -> dict[str, Stateful]:
    """What a wrapper holds becomes a part too, with a name such as "optimizer/base_optimizer"."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict of names to objects, not a {type(state).__name__}")
    owners = {name: unwrapped(owner) for name, owner in state.items()}
    fsdp1_models, named = list(filter(_has_fsdp1, owners.values())), set(map(id, owners.values()))
    saved, parts = named | {id(each.owner) for each in owners.values() if isinstance(each, Stateful)}, {}

    def add(name: str, owner: object) -> None:
        plain = functools.partial(_part, name, owner, fsdp1_models, named)
        if isinstance(owner, Stateful) or not (wrappers.is_wrapper(owner, saved) or wrappers.is_averager(owner)):
            parts[name] = plain()
            return
        for path, each in wrappers.held_by(owner).items():
            if id(inner := unwrapped(each)) not in saved:
                saved.add(id(inner))
                add(f"{name}/{path}", inner)
        parts[name] = AttributeStateful(owner, plain)

    for name, owner in owners.items():
        add(name, owner)
    return parts


def plain_part(owner: object) -> Stateful:
    """For an object with a `state_dict` that holds no optimizer of its own."""
    is_home_made = schedulers.is_scheduler(owner) and not schedulers.is_stock(owner)
    return _HomeMadeScheduler(owner) if is_home_made else Stateful(owner)


def wrapped_by(owner: object) -> list[torch.nn.Module | torch.optim.Optimizer]:
    """Return the modules and optimizers that another kind of object may save as a part of its own state."""
    kinds = torch.nn.Module, torch.optim.Optimizer
    values = () if isinstance(owner, kinds) else getattr(owner, "__dict__", {}).values()
    return [each for each in values if issubclass(type(each), kinds)]


def unwrapped(owner: Any) -> Any:
    """Return the module inside DDP and `torch.compile`, or the optimizer inside Accelerate's wrappers."""
    while is_instance(owner, "accelerate.optimizer", "AcceleratedOptimizer"):
        owner = vars(owner)["optimizer"]  # this one takes the steps, and has the hooks
    return torch_private.unwrap(owner)


def _part(name: str, owner: object, fsdp1_models: list[torch.nn.Module], named: set[int]) -> Stateful:
    if not isinstance(name, str):
        raise TypeError(f"the names in state must be strings, and {name!r} is not")
    if isinstance(owner, Stateful):
        return owner
    for model in fsdp1_models:
        if owner is model:
            return _Fsdp1(owner, model)
        if isinstance(owner, torch.optim.Optimizer) and trains(owner, model.parameters()):
            return Fsdp1Optimizer(owner, model)
    if is_instance(owner, "torch.distributed.optim", "ZeroRedundancyOptimizer"):
        return _Zero(owner)
    if is_instance(owner, "bitsandbytes.optim.optimizer", "Optimizer8bit") and vars(owner)["is_paged"]:
        return _Paged(owner)
    if isinstance(owner, torch.optim.Optimizer):
        return OptimizerStateful(owner)
    if isinstance(owner, torch.nn.Module):
        return ModuleStateful(owner)
    if hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict"):
        own = [each for each in wrapped_by(owner) if isinstance(each, torch.optim.Optimizer) and id(each) not in named]
        return _OptimizerWrapper(owner, own) if own else plain_part(owner)
    if isinstance(owner, torch.Generator):
        return _Generator(owner)
    if isinstance(owner, MutableMapping):
        if {"state", "param_groups"} <= set(owner) or {"last_epoch", "_step_count"} <= set(owner):
            raise TypeError(
                f"state[{name!r}] is a state_dict(), which is a copy that training leaves behind. Give its owner"
            )
        return DictStateful(owner)
    raise TypeError(
        f"state[{name!r}] is a {type(owner).__name__}, which cannot be restored in place. Give an object "
        "with state_dict and load_state_dict, or put the value in a dict"
    )


def _load_optimizer(optimizer: torch.optim.Optimizer, state: StateDict) -> None:
    """Load, and undo torch's cast to each parameter's dtype, which rounds the float32 moments of bfloat16 weights."""
    optimizer.load_state_dict(state)
    # torch's own optimizers keep only scalars in another dtype than the weights. If a moment of theirs differs, the
    # script has changed the weights' dtype.
    is_stock = is_torchs(optimizer)
    if is_stock and not isinstance(optimizer, torch.optim.NAdam | torch.optim.ASGD):
        return
    if not (isinstance(state, Mapping) and {"state", "param_groups"} <= state.keys()):
        return
    for group, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved["params"], strict=False):
            if parameter in optimizer.state and number in state["state"]:
                optimizer.state[parameter] = _uncast(optimizer.state[parameter], state["state"][number], is_stock)


def _uncast(loaded: Any, saved: Any, only_scalars: bool) -> Any:
    if isinstance(loaded, torch.Tensor) and isinstance(saved, torch.Tensor):
        has_lost = saved.itemsize > loaded.itemsize or saved.is_floating_point() != loaded.is_floating_point()
        return saved.to(loaded.device) if has_lost and not (only_scalars and saved.dim()) else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        for key in loaded.keys() & saved.keys():
            loaded[key] = _uncast(loaded[key], saved[key], only_scalars)
    elif type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(_uncast(*pair, only_scalars) for pair in zip(loaded, saved, strict=True))
    return loaded


def is_torchs(optimizer: torch.optim.Optimizer) -> bool:
    return getattr(type(optimizer).step, "__module__", "").startswith("torch.")


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]]


def trains(optimizer: torch.optim.Optimizer, parameters: Iterable[torch.Tensor]) -> bool:
    return not set(map(id, parameters_of(optimizer))).isdisjoint(map(id, parameters))


def _has_fsdp1(owner: object) -> TypeGuard[torch.nn.Module]:
    return isinstance(owner, torch.nn.Module) and any(map(torch_private.fsdp1_size, owner.modules()))


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` for a library's classes. It imports nothing: no instance exists unless the script has done that."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
