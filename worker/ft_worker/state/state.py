"""The script's state: taking it from its objects, putting it back, and refusing what a checkpoint could not hold."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import StateDict

from ft_worker import distributed, torch_private
from ft_worker.errors import CheckpointError
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import tree, wrappers
from ft_worker.state.packing import pack
from ft_worker.state.stateful import AttributeStateful, OptimizerStateful, Stateful, parameters_of, parts_of, wrapped_by

ATTRIBUTES = "ft_attributes"  # the part that `Run` adds. Saved state has it only if it holds anything

_INSTEAD = "and run the script without Run: `ft_launcher --max-restarts 10` then restarts it after a fault"
_WITH_DCP = f"Save and load the state with torch.distributed.checkpoint, {_INSTEAD}"


@dataclass
class Description:
    outline: object
    tensors: dict[str, torch.Tensor]
    paths: dict[str, tree.Path]


def describe(values: object, info: Callable[[torch.Tensor], Mapping[str, object]] = lambda _: {}) -> Description:
    """Give each tensor a key. Raise CheckpointError, with the key, for what cannot be saved."""
    found = Description(None, {}, {})

    def add(path: tree.Path, tensor: torch.Tensor) -> object:
        key = tree.key_of(path)
        if torch.nn.parameter.is_lazy(tensor) or (tensor.is_meta and not isinstance(tensor, torch_private.Shards)):
            raise CheckpointError(f"state {key!r} has no values yet, since it is lazy or on the meta device")
        while key in found.tensors:  # {"a.b": x, "a": {"b": y}}, or the keys 1 and "1"
            key += "'"
        found.tensors[key], found.paths[key] = tensor, path
        return {"key": key, **info(tensor)}

    found.outline = tree.outline(values, add)
    return found


def info_of(tensor: torch.Tensor) -> tree.TensorInfo:
    info: tree.TensorInfo = {
        "shape": list(tensor.shape),
        "dtype": tree.dtype_name(tensor.dtype),
        "device": tensor.device.type,
        "sharding": sharding_of(tensor),
        "requires_grad": tensor.requires_grad,
    }
    if _is_dense(tensor) and not tensor.is_contiguous() and 0 not in tensor.stride():
        info["dim_order"] = dim_order_of(tensor)
    return info


def dim_order_of(tensor: torch.Tensor) -> list[int]:
    """`Tensor.dim_order` would import SymPy, which takes a second."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def sharding_of(tensor: torch.Tensor) -> str | None:
    """Describe how a DTensor is laid out over ranks. Any other tensor gives None."""
    if not isinstance(tensor, DTensor):
        return None
    return f"{list(tensor.device_mesh.shape)} {', '.join(map(str, tensor.placements))}"


def _has_other_dtypes(owner: object, saved: object) -> bool:
    """Whether the script has changed the dtype of a model's weights since they were saved."""
    if not (isinstance(owner, torch.nn.Module) and isinstance(saved, Mapping)):
        return False
    return any(getattr(saved.get(key), "dtype", each.dtype) != each.dtype for key, each in owner.named_parameters())


def _is_dense(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and tensor.layout == torch.strided and not tensor.is_nested


def _memory_of(tensor: torch.Tensor) -> object:
    """Return what a parameter has in common with its entry in a state dict."""
    if _is_dense(tensor) and tensor.numel():
        return tensor.device, tensor.data_ptr(), tensor.nbytes
    return id(tensor)


def _parameters_in(owners: Collection[object]) -> list[torch.Tensor]:
    modules = (each for each in owners if isinstance(each, torch.nn.Module))
    optimizers = (each for each in owners if isinstance(each, torch.optim.Optimizer))
    found = [*(each for module in modules for each in module.parameters()), *parameters_of(*optimizers)]
    return list({id(each): each for each in found}.values())


class State:
    def __init__(self, parts: Mapping[str, object]) -> None:
        self.parts = parts_of(parts)
        self.implied = self.parts.keys() - parts.keys()  # the names that the script has not given
        owners = (part.owner for part in self.parts.values())
        self.owners = [each for each in owners if not self._only_passes_steps_on(each)]
        self.optimizers = [each for each in self.owners if isinstance(each, torch.optim.Optimizer)]
        self.is_gathered = any(part.is_gathered for part in self.parts.values())
        self.weights: dict[str, list[torch.Tensor]] = {}  # set by `inspect`: the parameters behind each key
        self.stepped: set[int] = set()  # set by `inspect`: the ids of the optimizers' parameters
        self.new_schedulers: set[int] = set()  # the ids of those that are of another kind than the saved ones
        self.left_out: set[str] = set()  # the names, here or in the saved state, of parts that are not loaded
        self._devices: list[torch.device] | None = None

    @property
    def parameters(self) -> list[torch.Tensor]:
        return _parameters_in(self.owners)

    def add_attributes(self, part: Stateful) -> None:
        """It is loaded first, since it may change which tensors the modules have."""
        self.parts = {ATTRIBUTES: part, **self.parts}

    def add_implied(self, name: str, owner: object) -> None:
        """Save the attributes of a wrapper or an averager that the script has left out."""
        self.parts[name] = AttributeStateful(owner)
        self.implied.add(name)

    def outermost(self, optimizer: torch.optim.Optimizer) -> object:
        """Return the optimizer that the script has given, and in which this one was found, or else this one."""
        given = [part.owner for name, part in self.parts.items() if name not in self.implied]
        around = (
            each for each in given if isinstance(each, torch.optim.Optimizer) and wrappers.leads_to(each, optimizer)
        )
        return optimizer if any(each is optimizer for each in given) else next(around, optimizer)

    def is_among(self, name: str, given: Collection[str]) -> bool:
        """An implied part goes with the one in which it was found."""
        return name in given or (name in self.implied and any(name.startswith(f"{each}/") for each in given))

    def values(self) -> dict[str, object]:
        """Return what shows whether the state has changed. With FSDP1 all ranks must call it together."""
        return {name: part.live_state() for name, part in self.parts.items()}

    def live_tensors(self) -> dict[str, torch.Tensor]:
        return self._describe_all().tensors

    def inspect(self) -> list[torch.device]:
        """Return the tensors' devices, or raise CheckpointError for state that cannot be saved. It looks only once."""
        if self._devices is None:
            for name, part in self.parts.items():
                _check_owner(name, part.owner)
            optimizers = {name: part for name, part in self.parts.items() if isinstance(part, OptimizerStateful)}
            for part in optimizers.values():
                part.held = None
            found, parameters = self._describe_all(), self.parameters
            for key, tensor in found.tensors.items():
                _check_tensor(key, tensor)
            self.weights = self._weights_in(found, parameters)
            held = self._held_in(found)
            for name, part in optimizers.items():
                part.held = held
                for key, tensor in describe({name: {part.key: part.extra_parameters()}}).tensors.items():
                    _check_tensor(key, tensor)
                    self.weights[key] = [tensor]
            self.stepped = set(map(id, parameters_of(*self.optimizers)))
            self._devices = list(dict.fromkeys(each.device for each in (*parameters, *found.tensors.values())))
        return self._devices

    def check(self, saved: Mapping[str, object]) -> None:
        """Older releases saved no implied parts."""
        optional = {ATTRIBUTES, *(self.implied - saved.keys())}
        optional.update(each for each in saved if each.endswith(f"/{ATTRIBUTES}"))  # of a home-made optimizer
        theirs, ours = (sorted(each.keys() - optional) for each in (saved, self.parts))
        if set(theirs) - self.left_out != set(ours) - self.left_out:
            raise CheckpointError(f"it holds the state {theirs}, but this job has {ours}")

    def restore(self, unread: Mapping[str, StateDict], read: Callable[[str], Iterable[Any]]) -> None:
        """`unread` has the parts' state dicts with `SavedTensor`s. `read` returns what to load into a part, in turn."""
        copies = self._missing_master_weights(unread)
        loaded = {id(part.owner) for name, part in self.parts.items() if name in unread}
        with wrappers.keeping_containers(each for each in self.optimizers if id(each) in loaded):
            self._load(unread, read)
        with torch.no_grad():
            for copy, weight in copies:
                copy.copy_(weight)

    def _load(self, unread: Mapping[str, StateDict], read: Callable[[str], Iterable[Any]]) -> None:
        parts = {name: part for name, part in self.parts.items() if name in unread}
        is_retyped = any(_has_other_dtypes(part.owner, unread[name]) for name, part in parts.items())
        for name, part in parts.items():
            for values in () if name in self.left_out else read(name):
                try:
                    if isinstance(part, OptimizerStateful):
                        part.load_state_dict(values, may_cast=is_retyped)  # torch's casts are wanted then
                    else:
                        part.load_state_dict(values)
                except (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError):
                    raise  # a fault, which another attempt may not meet
                except (RuntimeError, ValueError, KeyError) as error:
                    if part.is_gathered and "peer" in str(error):  # gloo says so when a rank has died
                        raise
                    raise CheckpointError(f"its {name!r} does not fit: {' '.join(str(error).split())}") from error
                del values  # before the next part is read

    def _only_passes_steps_on(self, owner: object) -> bool:
        """A wrapper is one of the optimizers only if it has hooks, and weights that none of those found in it has."""
        if not any(part.owner is owner and isinstance(part, AttributeStateful) for part in self.parts.values()):
            return False
        if not (isinstance(owner, torch.optim.Optimizer) and torch_private.has_step_hooks(owner)):
            return True
        found = (self.parts[name] for name in self.implied if not isinstance(self.parts[name], AttributeStateful))
        inner = [part.owner for part in found if isinstance(part.owner, torch.optim.Optimizer)]
        return set(map(id, parameters_of(owner))) <= set(map(id, parameters_of(*inner)))

    def _describe_all(self) -> Description:
        return describe({name: pack(part.state_dict()) for name, part in self.parts.items()})

    def _weights_in(self, found: Description, parameters: list[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
        wrapped = _parameters_in([each for owner in self.owners for each in wrapped_by(owner)])
        # A module's own goes first, since a master weight may begin as a view of it.
        by_memory = {_memory_of(each): each for each in reversed([*parameters, *wrapped])}
        modules = {name: part.owner for name, part in self.parts.items() if isinstance(part.owner, torch.nn.Module)}
        named = {name: dict(each.named_parameters(remove_duplicate=False)) for name, each in modules.items()}
        # FSDP1 gives copies, cut from flat parameters that any of them may be in.
        flat: dict[str, list[torch.Tensor]] = {
            name: list(each.parameters()) for name, each in modules.items() if self.parts[name].is_gathered
        }
        buffers = {name: {key.rpartition(".")[2] for key, _ in modules[name].named_buffers()} for name in flat}
        weights: dict[str, list[torch.Tensor]] = {}
        for key, tensor in found.tensors.items():
            name, last = str(found.paths[key][0]), str(found.paths[key][-1])
            if name in flat:
                if flat[name] and last.rpartition(".")[2] not in buffers[name]:
                    weights[key] = flat[name]
            elif (parameter := by_memory.get(_memory_of(tensor), named.get(name, {}).get(last))) is not None:
                weights[key] = [parameter]
            elif (isinstance(tensor, DTensor) and name in modules) or (tensor.requires_grad and tensor.is_leaf):
                weights[key] = [tensor]  # a wrapper has changed its name, or the script updates it by hand
        return weights

    def _held_in(self, found: Description) -> dict[int, torch.Tensor]:
        """Return the parameters that a part saves. A view of one, such as the best weights, may be replaced later."""
        held = _parameters_in([each for each in self.owners if isinstance(each, torch.nn.Module)])
        for key, some in self.weights.items():
            is_wrapper = not isinstance(self.parts[str(found.paths[key][0])].owner, torch.nn.Module | dict)
            held += (each for each in some if is_wrapper or each is found.tensors[key])
        return {id(each): each for each in held}

    def _missing_master_weights(self, saved: Mapping[str, StateDict]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Formats 1 and 2 lack master weights, and a branch may not take them. Pair each with the weight it copies."""
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        for name, part in self.parts.items():
            if (
                isinstance(part, OptimizerStateful)
                and (extra := part.extra_parameters())
                and (name in saved or name not in self.implied)
                and part.key not in saved.get(name, ())
            ):
                modules = (each for each in self.owners if isinstance(each, torch.nn.Module))
                weights = [each for module in modules for each in module.parameters() if id(each) not in self.stepped]
                for copy in extra.values():
                    matches = (at for at, each in enumerate(weights) if _is_copy(copy, each))
                    if (place := next(matches, None)) is not None:
                        pairs.append((copy, weights.pop(place)))
                if name in saved:
                    notice_inexact(
                        f"the checkpoint lacks {len(extra)} tensors that {name!r} steps on and no module holds"
                    )
        return pairs


def _is_copy(copy: torch.Tensor, weight: torch.Tensor) -> bool:
    is_alike = copy.shape == weight.shape and isinstance(copy, DTensor) == isinstance(weight, DTensor)
    return is_alike and torch.equal(copy.detach().to(weight.device, weight.dtype), weight.detach())


def _check_owner(name: str, owner: object) -> None:
    """Refuse the parallel layouts whose state a checkpoint could not hold whole."""
    modules = list(owner.modules()) if isinstance(owner, torch.nn.Module) else []
    partitioned = (hasattr(each, "ds_id") for module in modules for each in module.parameters(recurse=False))
    if any(map(_is_deepspeeds, {type(owner), *map(type, modules)})) or any(partitioned):
        raise CheckpointError(
            f"state[{name!r}] belongs to DeepSpeed's engine, whose state_dict() lacks the optimizer's partitions and "
            f"the step count. Write `engine.save_checkpoint(folder)` and `engine.load_checkpoint(folder)`, {_INSTEAD}"
        )
    for size in map(torch_private.fsdp1_size, modules):
        if size not in (None, distributed.world_size()):
            raise CheckpointError(_on_some_ranks(f"state[{name!r}]", size))


def _check_tensor(key: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, DTensor):
        return
    if (size := tensor.device_mesh.size()) != distributed.world_size():
        raise CheckpointError(_on_some_ranks(f"state {key!r}", size))
    if any(each.is_partial() for each in tensor.placements):
        raise CheckpointError(
            f"state {key!r} is a DTensor that has yet to be reduced over the ranks. Keep `tensor.full_tensor()` instead"
        )


def _on_some_ranks(what: str, size: int) -> str:
    return (
        f"{what} is on a sub-mesh, with {size} of the job's {distributed.world_size()} ranks, as a pipeline's stage "
        f"is. Run can keep only what is sharded or replicated over all ranks. {_WITH_DCP}"
    )


def _is_deepspeeds(kind: type) -> bool:
    """Its plain optimizers, such as FusedAdam, and its schedulers give all of their state."""
    names = {each.__name__ for each in kind.__mro__ if each.__module__.startswith("deepspeed.")}
    return not names.isdisjoint({"DeepSpeedEngine", "DeepSpeedOptimizer"})
