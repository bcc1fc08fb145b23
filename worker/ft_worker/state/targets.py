"""Chooses the memory that each saved tensor is read into, so that a resume holds no second copy of the state.

For a module, and for one of torch's optimizers, that is the live tensor, which its owner then loads onto itself.
Any other may be one that the script also uses elsewhere, as a batch that is a slice of its data, so it is never
written. That state, and state that does not exist yet, is made on the device on which it will stay.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

import torch
import xxhash
from torch.distributed.tensor import DTensor

from ft_worker import torch_private
from ft_worker.errors import CheckpointError
from ft_worker.state import tree
from ft_worker.state.packing import pack
from ft_worker.state.placement import is_plain, leading_bytes
from ft_worker.state.saved import SavedTensor
from ft_worker.state.state import State, describe, dim_order_of, sharding_of
from ft_worker.state.stateful import (
    DictStateful,
    Fsdp1Optimizer,
    OptimizerStateful,
    Stateful,
    is_torchs,
    parameters_of,
    wrapped_by,
)
from ft_worker.state.tree import TensorSpec

_PARAMETER_NUMBER = re.compile(r"\.state\.(\d+)\.")  # in the key of an optimizer's state
_EXTRA_STATE = re.compile(r"\._extra_state\b")  # in the key of what a module's `get_extra_state` returns
_CPU = torch.device("cpu")
_HASHED_AT_ONCE = 8 << 20  # bytes


class Targets:
    def __init__(self, state: State, is_same_size: bool) -> None:
        """With FSDP1 all ranks must make it together."""
        self._parts, self._is_same_size = state.parts, is_same_size
        parts = {name: part for name, part in state.parts.items() if not isinstance(part, Fsdp1Optimizer)}
        self._live = describe({name: pack(part.state_dict()) for name, part in parts.items()}).tensors
        self._by_shape: dict[tuple[int, ...], dict[str | None, torch.Tensor]] = {}  # and then by sharding
        for each in self._live.values():
            if isinstance(each, DTensor):
                self._by_shape.setdefault(tuple(each.shape), {}).setdefault(sharding_of(each), each)
        self._users = Counter(map(_storage_of, self._live.values()))
        self._own = {_storage_of(each) for part in parts.values() for each in _own_tensors(part)}
        self._accelerator = next(
            (each.device for each in self._live.values() if not (each.is_cpu or each.is_meta)), None
        )
        self._in_modules = {
            f"{name}.{key}": each
            for name, part in parts.items()
            if isinstance(module := part.owner, torch.nn.Module)
            for named in (module.named_parameters, module.named_buffers)
            for key, each in named(remove_duplicate=False)
        }

    def check(self, name: str, spec: TensorSpec) -> None:
        """Raise CheckpointError if the tensor is laid out over the ranks in a way that this job cannot take."""
        part, key, current = self._parts[name], spec["key"], self._live.get(spec["key"])
        is_sharded = isinstance(current, (DTensor, torch_private.Shards)) or spec["sharding"] is not None
        if is_sharded and current is not None and list(current.shape) != spec["shape"]:
            raise CheckpointError(f"its {key!r} has shape {spec['shape']}, and this job's has {list(current.shape)}")
        if part.is_gathered:
            return
        if spec["sharding"] is not None:
            self._template(spec)
        elif isinstance(current, DTensor) and isinstance(part.owner, torch.nn.Module | torch.optim.Optimizer):
            raise CheckpointError(f"its {key!r} is a plain tensor, and this job's is {sharding_of(current)}")

    def state_dicts(self, name: str, outline: object, saved: Mapping[str, SavedTensor]) -> Iterator[object]:
        """Yield a part's state dict, to be loaded.

        A script's own `load_state_dict` may clear its tensors before it copies. If it has changed those that it was
        given, a second state dict follows, in new memory.
        """
        part, filled = self._parts[name], list[torch.Tensor]()
        optimizer = part.optimizer if isinstance(part, OptimizerStateful) else None
        parameters = dict(enumerate(parameters_of(optimizer))) if optimizer else {}

        def read(spec: TensorSpec, may_fill: bool = True) -> object:
            key = spec["key"]
            if isinstance(part, Fsdp1Optimizer) and spec["shape"] and part.is_flattened(key.removeprefix(name)):
                return saved[key]
            number = _PARAMETER_NUMBER.search(key, len(name))
            tensor = self._read(part, saved[key], parameters.get(int(number[1])) if number else None, may_fill)
            if tensor is self._live.get(key) and saved[key].opaque is None:
                filled.append(tensor)
            return tensor

        if isinstance(part, DictStateful):  # its tensors will be replaced, so they can make room for the new ones
            part.owner.clear()
            for spec in tree.specs_in(outline):
                if spec["key"] in self._live and not self._live[spec["key"]].requires_grad:
                    del self._live[spec["key"]]
        values = tree.join(outline, read, self._device_of_type)
        is_stock = isinstance(part.owner, torch.nn.Module) and torch_private.has_stock_loading(part.owner)
        watched = [] if is_stock or part.is_gathered else list(filled)
        before = _digest_of(watched)
        yield values
        if _digest_of(watched) != before:
            yield tree.join(outline, lambda spec: read(spec, may_fill=False), self._device_of_type)
        for spec in tree.specs_in(outline) if part.is_gathered else ():
            self._live.pop(spec["key"], None)  # these are copies

    def _read(self, part: Stateful, saved: SavedTensor, parameter: torch.Tensor | None, may_fill: bool) -> torch.Tensor:
        """`parameter` is the one whose optimizer state this is."""
        spec = saved.spec | {"sharding": None} if part.is_gathered else saved.spec  # FSDP1 takes any layout
        current, is_module = self._live.get(spec["key"]), isinstance(part.owner, torch.nn.Module)
        # A module keeps its extra state as given, and the live one may be a tensor that the script uses elsewhere.
        is_extra = is_module and _EXTRA_STATE.search(spec["key"]) is not None
        may_fill = may_fill and not is_extra
        device = _CPU if is_module and not is_extra else self._device_for(spec, current, parameter)
        if saved.opaque is not None:
            tensor = saved.read(device)
            if current is not None and current.requires_grad and not is_module and self._fits(current, spec, device):
                with torch.no_grad():  # in place, since an optimizer may hold this very tensor
                    return current.copy_(tensor)
        elif current is not None and may_fill and self._can_fill(part, current, spec, device):
            saved.read_into(current)
            return current
        else:
            is_stock = isinstance(part, OptimizerStateful) and part.optimizer is not None and is_torchs(part.optimizer)
            saved.read_into(tensor := self._allocate(spec, device, parameter if is_stock else None))
        is_kept_as_given = not (is_module or isinstance(part.owner, torch.optim.Optimizer))
        return tensor.requires_grad_(spec["requires_grad"]) if is_kept_as_given else tensor

    def _device_for(
        self, spec: TensorSpec, current: torch.Tensor | None, parameter: torch.Tensor | None
    ) -> torch.device:
        if spec["device"] == "cpu":
            return _CPU
        if parameter is not None:
            return parameter.device
        if current is not None and not current.is_cpu:
            return current.device
        return self._device_of_type(spec["device"])

    def _device_of_type(self, saved: str) -> torch.device:
        if saved == "cpu":
            return _CPU
        return self._accelerator or (torch.device(saved) if torch.accelerator.is_available() else _CPU)

    def _can_fill(self, part: Stateful, current: torch.Tensor, spec: TensorSpec, device: torch.device) -> bool:
        if part.is_gathered and isinstance(current, DTensor | torch_private.Shards):
            return True
        if not all(map(_is_writable, torch_private.local_shards(current))):
            return False
        # Two keys may start out as one tensor, such as the best weights so far and the weights.
        is_alone = self._users[storage := _storage_of(current)] == 1 and storage in self._own
        if not isinstance(part.owner, torch.nn.Module):
            is_trained = current.requires_grad and spec["requires_grad"]  # an optimizer may hold this very tensor
            return (is_alone or is_trained) and self._fits(current, spec, device)
        member = self._in_modules.get(spec["key"])
        is_member = member is not None and _storage_of(member) == storage
        if isinstance(member, torch.nn.Parameter):  # it keeps its dtype
            spec = spec | {"dtype": tree.dtype_name(current.dtype)}
        return (is_alone or is_member) and self._fits(current, spec, current.device)

    def _fits(self, current: torch.Tensor, spec: TensorSpec, device: torch.device) -> bool:
        if (list(current.shape), tree.dtype_name(current.dtype)) != (spec["shape"], spec["dtype"]):
            return False
        if spec["sharding"] is None:
            return current.is_leaf and current.device == device and not isinstance(current, DTensor)
        return current.is_leaf and self._template(spec) is current

    def _allocate(self, spec: TensorSpec, device: torch.device, parameter: torch.Tensor | None) -> torch.Tensor:
        """torch's fused optimizers need their state to have the strides of its `parameter`."""
        dtype = tree.dtype_named(spec["dtype"])
        if spec["sharding"] is not None:
            return torch.empty_like(self._template(spec).detach(), dtype=dtype)
        if parameter is not None and is_plain(parameter) and list(parameter.shape) == spec["shape"]:
            return torch.empty_like(parameter, dtype=dtype, device=device)
        order = spec.get("dim_order") or range(len(spec["shape"]))
        return torch.empty_permuted(spec["shape"], tuple(order), dtype=dtype, device=device)

    def _template(self, spec: TensorSpec) -> torch.Tensor:
        """Return a live DTensor that is laid out as `spec` says. For a new optimizer's moments, a parameter serves."""
        current, alike = self._live.get(spec["key"]), self._by_shape.get(tuple(spec["shape"]), {}).values()
        placements = str(spec["sharding"]).partition("] ")[2]
        for each in alike if current is None else (current, *alike):
            found = sharding_of(each) or ""
            if found == spec["sharding"] or (found.endswith(placements) and not self._is_same_size):
                return each
        raise CheckpointError(
            f"its {spec['key']!r} has shape {spec['shape']} on mesh {spec['sharding']}, unlike any here"
        )


def _own_tensors(part: Stateful) -> Iterator[torch.Tensor]:
    """Yield those that exist only to hold the part's state."""
    inner = part.optimizer if isinstance(part, OptimizerStateful) else None
    for each in (inner or part.owner, *wrapped_by(part.owner)):
        if isinstance(each, torch.nn.Module):
            yield from (*each.parameters(), *each.buffers())
        elif isinstance(each, torch.optim.Optimizer) and is_torchs(each):
            yield from (value for state in each.state.values() for value in state.values() if torch.is_tensor(value))


def _storage_of(tensor: torch.Tensor) -> tuple[object, ...]:
    shards = torch_private.local_shards(tensor)
    return tuple((each.device, each.untyped_storage().data_ptr()) if is_plain(each) else id(each) for each in shards)


def _is_writable(tensor: torch.Tensor) -> bool:
    is_dense = is_plain(tensor) and not (tensor.is_conj() or tensor.is_neg())
    return is_dense and not tensor.is_inference() and 0 not in tensor.stride()


def _digest_of(tensors: list[torch.Tensor]) -> int:
    """A sum of the bits would not do: that of 512 ones wraps round to that of zeros."""
    digest = xxhash.xxh3_128()
    for shard in (each.detach() for tensor in tensors for each in torch_private.local_shards(tensor)):
        for part in shard.permute(dim_order_of(shard)).reshape(-1).split(_HASHED_AT_ONCE // shard.itemsize):
            digest.update(leading_bytes(part.cpu().contiguous(), len(part)).numpy().data)
    return digest.intdigest()
