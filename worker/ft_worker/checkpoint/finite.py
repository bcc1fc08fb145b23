"""Finds NaN and infinity in weights and optimizer state, in saved copies of them.

Buffers and all other state may hold either. So may a weight that had them before training began, as a mask does.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ft_worker import torch_private
from ft_worker.checkpoint import tree

FINITE, INFINITE, NAN = range(3)  # how far a tensor is from finite


class NonFinite(Exception):
    """A checkpoint was not written, since its state has diverged. All ranks raise it."""


class Weights(NamedTuple):
    """What a state's outline does not say about its parameters, by their keys."""

    limits: dict[str, int]  # how far from finite each may be
    masks: list[str]  # those that began so. An optimizer may keep copies of them
    unshared: list[str]  # those that DDP does not keep the same on all ranks

    @classmethod
    def from_text(cls, text: str) -> "Weights":
        return cls(*json.loads(text))

    def limits_in(self, outline: Any) -> dict[str, int]:
        """Return a limit for each tensor that is to be checked."""
        masks = set(self.masks)
        specs = tree.specs_in(outline) if masks else []
        shapes = {tuple(spec["shape"]): self.limits[spec["key"]] for spec in specs if spec["key"] in masks}
        shapes.setdefault((), INFINITE)  # such as the lowest loss so far
        moments = {spec["key"]: shapes.get(tuple(spec["shape"]), FINITE) for spec in _optimizer_state_in(outline)}
        return moments | self.limits


def masks_among(parameters: Mapping[str, Sequence[torch.Tensor]]) -> dict[str, int]:
    """Return how far from finite each live weight is, if at all. `parameters` is what `State.weights` returns."""
    tensors = {id(each): each for some in parameters.values() for each in some}
    levels = {at: live_level_of(each) for at, each in tensors.items()}
    return {key: level for key, some in parameters.items() if (level := max(levels[id(each)] for each in some))}


def flaw_among(tensors: Iterable[tuple[str, torch.Tensor]], limits: Mapping[str, int]) -> str:
    """Say which is the first tensor that exceeds its limit, or return ""."""
    for key, tensor in tensors:
        if key in limits and (level := level_of(tensor)) > limits[key]:
            return f"{key!r} holds {'NaN' if level == NAN else 'an infinity'}"
    return ""


def live_level_of(tensor: torch.Tensor) -> int:
    return max(map(level_of, torch_private.local_shards(tensor)), default=FINITE)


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
        return FINITE  # the quickest way to read it all. A sum may overflow, so it proves nothing more
    least, most = (each.item() for each in torch.aminmax(tensor))
    return NAN if math.isnan(least) or math.isnan(most) else int(math.isinf(least) or math.isinf(most))


def _optimizer_state_in(outline: Any) -> Iterator[dict[str, Any]]:
    """It goes by the form of an optimizer's state dict, which a wrapper may have put inside its own."""
    pairs = outline.get("dict", ()) if isinstance(outline, dict) else ()
    items = {key: item for key, item in pairs if isinstance(key, str)}
    if {"state", "param_groups"} <= items.keys():
        yield from tree.specs_in(items["state"])
    else:
        for item in items.values():
            yield from _optimizer_state_in(item)
