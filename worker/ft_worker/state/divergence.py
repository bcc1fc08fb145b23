"""Finds NaN and infinity in weights and optimizer state, and NaN in an average of the weights.

Buffers and all other state may hold either. So may a *mask*: a weight that had them before training began.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from ft_worker import torch_private
from ft_worker.distributed import Peers
from ft_worker.state import tree
from ft_worker.state.packing import pack
from ft_worker.state.state import State, describe
from ft_worker.state.weight_sample import WeightSample

FINITE, INFINITE, NAN = range(3)  # a tensor's *level*: how far it is from finite
_Shape = tuple[int, ...]


class FiniteLimits(NamedTuple):
    """What a state's outline does not say about its weights, by their keys."""

    levels: dict[str, int]  # the highest that each may have
    masks: list[str]  # an optimizer may keep copies of these
    unshared: list[str]  # those that DDP does not keep the same on all ranks

    @classmethod
    def of(cls, state: State, masks: dict[str, int], shared: Collection[int] = ()) -> "FiniteLimits":
        """No optimizer can have put an infinity into a frozen weight, so that is the script's own.

        Beside DDP's weights, one that no optimizer steps on is no part of the model. It may be an average on rank 0.
        """
        levels, unshared = {}, []
        for key, (first, *_) in state.weights.items():
            is_frozen = not first.requires_grad and bool(state.optimizers) and id(first) not in state.stepped
            levels[key] = max(masks.get(key, FINITE), INFINITE if is_frozen else FINITE)
            unshared += [key] * (id(first) not in shared and (not shared or id(first) in state.stepped))
        return cls(levels, list(masks), unshared)

    def for_outline(self, outline: object) -> dict[str, int]:
        """Return the highest level for each tensor that is to be checked, with optimizer state and averages."""
        masks, shapes = set(self.masks), dict[_Shape, int]()
        models, others = defaultdict[str, Counter[_Shape]](Counter), []
        for name, part in tree.items_in(outline).items():
            if "param_groups" in tree.items_in(part):
                continue
            if not (weights := [each for each in tree.specs_in(part) if each["key"] in self.levels]):
                others.append(part)
            shapes |= {_shape_of(each): self.levels[each["key"]] for each in weights if each["key"] in masks}
            models[name].update(_shape_of(each) for each in weights if self.levels[each["key"]] == FINITE)
        shapes.setdefault((), INFINITE)  # such as the lowest loss so far
        moments = {each["key"]: shapes.get(_shape_of(each), FINITE) for each in _optimizer_state_in(outline)}
        copies = (each for model in models.values() if model for part in others for each in _copies_in(part, model))
        return {each["key"]: max(shapes.get(_shape_of(each), 0), INFINITE) for each in copies} | moments | self.levels


class LiveWeights:
    """Learns which weights are masks before this attempt trains them, and checks the live ones against that."""

    def __init__(self, state: State, shared: Collection[int], is_resumed: bool) -> None:
        """`shared` has the ids of the parameters that DDP keeps the same on all ranks."""
        self._state, self._shared, self.sample = state, shared, WeightSample()
        self._set_masks(masks_in(state))
        self._is_untrained = not is_resumed and bool(state.optimizers)
        self._is_agreed, self._has_passed_boundary = not state.is_gathered, False
        optimizers = state.optimizers if self._is_untrained else []
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]

    def at_boundary(self) -> None:
        if not self._has_passed_boundary:
            self._has_passed_boundary = True
            self._before_step()  # the hooks may not have run yet, since a `GradScaler` may have skipped every step
            self.close()
            self.sample.take([some[0] for key, some in self._state.weights.items() if not self._limits.levels[key]])
        self.sample.look()

    def agree(self, peers: Peers) -> None:
        """All ranks call it before they gather their state. FSDP1 saves other pieces of a mask than a rank holds."""
        if not self._is_agreed:
            self._is_agreed = not self._is_untrained
            self._set_masks(masks_of_all(peers, self._masks))

    def find_non_finite(self) -> str:
        """Say which of this rank's live weights, or whose optimizer state, is not finite, or return ""."""
        named = {id(each): (key, each) for key, some in self._state.weights.items() for each in some}
        for key, weight in () if self._is_untrained else named.values():
            entries = (each.state.get(weight) for each in self._state.optimizers)
            values = (each for entry in entries if isinstance(entry, dict) for each in entry.values())
            tensors = weight, *(each for each in values if isinstance(each, torch.Tensor) and each.dim())
            if max(map(live_level_of, tensors)) > self._limits.levels[key]:
                return f"{key!r} or its optimizer state holds NaN or an infinity"
        return ""

    def find_non_finite_in_state(self) -> str:
        """As `find_non_finite`, for all that the check of a snapshot covers. All ranks call it."""
        values = {name: pack(part.state_dict()) for name, part in self._state.parts.items()}
        found = describe(values, lambda tensor: {"shape": tensor.shape})
        return find_non_finite(found.tensors.items(), self._limits.for_outline(found.outline))

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _set_masks(self, masks: dict[str, int]) -> None:
        self._masks, self._limits = masks, FiniteLimits.of(self._state, masks, self._shared)
        self.limits_as_json = json.dumps(self._limits)

    def _before_step(self, *_: object) -> None:
        """A script may load or mask its weights after it has entered `Run`."""
        if self._is_untrained and not torch.compiler.is_compiling():
            self._is_untrained = False
            now = masks_in(self._state)
            self._set_masks({key: level for key, level in now.items() if level != NAN or self._is_harmless_nan(key)})

    def _is_harmless_nan(self, key: str) -> bool:
        """It must have been there at the start, and be unused. The script may have loaded a save that has diverged."""
        gradients = (each.grad for each in self._state.weights[key] if each.is_leaf and each.grad is not None)
        return self._masks.get(key) == NAN and NAN not in map(live_level_of, gradients)


def masks_in(state: State) -> dict[str, int]:
    """Return the level of each live weight that is not finite."""
    tensors = {id(each): each for some in state.weights.values() for each in some}
    levels = {at: live_level_of(each) for at, each in tensors.items()}
    return {key: level for key, some in state.weights.items() if (level := max(levels[id(each)] for each in some))}


def masks_of_all(peers: Peers, masks: dict[str, int]) -> dict[str, int]:
    return peers.decide(masks, lambda by_rank: dict(sorted(item for each in by_rank for item in each.items())))


def find_non_finite(tensors: Iterable[tuple[str, torch.Tensor]], limits: Mapping[str, int]) -> str:
    """Say which is the first tensor that exceeds its limit, or return ""."""
    for key, tensor in tensors:
        if key in limits and (level := live_level_of(tensor)) > limits[key]:
            return f"{key!r} holds {'NaN' if level == NAN else 'an infinity'}"
    return ""


def level_of(tensor: torch.Tensor) -> int:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.is_meta:
        return FINITE  # a subclass may not have the operators
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.coalesce().values() if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if not (tensor.is_floating_point() and tensor.numel()):
        return FINITE
    if tensor.itemsize == 1:
        if "float8" not in str(tensor.dtype):
            return FINITE
        tensor = tensor.bfloat16()
    elif tensor.itemsize > 2 and math.isfinite(tensor.sum().item()):
        return FINITE  # a sum is the quickest way to read it all. One that is not finite may only have overflowed
    least, most = (each.item() for each in torch.aminmax(tensor))
    return NAN if math.isnan(least) or math.isnan(most) else int(math.isinf(least) or math.isinf(most))


def live_level_of(tensor: torch.Tensor) -> int:
    return max(map(level_of, torch_private.local_shards(tensor)), default=FINITE)


def _optimizer_state_in(outline: object) -> Iterator[tree.TensorSpec]:
    """It goes by the form of an optimizer's state dict, which a wrapper may have put inside its own."""
    items = tree.items_in(outline)
    if {"state", "param_groups"} <= items.keys():
        yield from tree.specs_in(items["state"])
    else:
        for item in items.values():
            yield from _optimizer_state_in(item)


def _copies_in(node: object, model: Counter[_Shape]) -> list[tree.TensorSpec]:
    """Return the tensors of the innermost containers that have one for each weight of a model, as averages do."""
    specs = tree.specs_in(node)
    if not isinstance(node, dict | list) or not model <= Counter(map(_shape_of, specs)):
        return []
    members = node if isinstance(node, list) else [each for tag, each in node.items() if tag != "tensor"]
    inner = [each for member in members for each in _copies_in(member, model)]
    return inner or [each for each in specs if _shape_of(each) in model]


def _shape_of(spec: tree.TensorSpec) -> _Shape:
    return tuple(spec["shape"])
