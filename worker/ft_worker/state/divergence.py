"""Finds NaN and infinity in weights and optimizer state, in saved copies of them.

Buffers and all other state may hold either. So may a weight that had them before training began, as a mask does.
"""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ft_worker import torch_private
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.snapshot.node_client import NodeClient
from ft_worker.state import tree
from ft_worker.state.state import State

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


# What a job does about weights or optimizer state that are not finite: it goes back once, and then gives up.


_ADVICE = (
    "The checkpoints are as they were, and none holds that state. Look for the cause, such as a bad sample or too high "
    "a learning rate. A mask must be a buffer, or be set before the first step. To let a search go on past a fit that "
    "diverges under Lightning or Trainer, pass --ft-adapters none"
)


class Baseline:
    """Which weights were not finite before this attempt trained them. `text` is for the notes of its snapshots."""

    def __init__(self, state: State, shared: Collection[int], is_resumed: bool) -> None:
        """`shared` has the ids of the parameters that DDP keeps the same on all ranks."""
        self._state, self._shared = state, shared
        self._note(masks_among(state.weights))
        self._is_open = not is_resumed and bool(state.optimizers)
        self._is_agreed = not any(part.is_gathered for part in state.parts.values())
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in state.optimizers if self._is_open]

    def settle(self) -> None:
        """Call it at the first boundary, by which a `GradScaler` may have skipped every step."""
        self._before_step()
        self.close()

    def agree(self, peers: Peers) -> None:
        """All ranks call it before they gather their state. FSDP1 saves other pieces of a mask than a rank holds."""
        if not self._is_agreed:
            self._is_agreed = not self._is_open
            self._note(masks_of_all(peers, self._masks))

    def live_flaw(self) -> str:
        """Say which of this rank's live weights, or whose optimizer state, is not finite, or return ""."""
        named = {id(each): (key, each) for key, some in self._state.weights.items() for each in some}
        for key, weight in () if self._is_open else named.values():
            entries = (each.state.get(weight) for each in self._state.optimizers)
            values = (each for entry in entries if isinstance(entry, dict) for each in entry.values())
            tensors = weight, *(each for each in values if isinstance(each, torch.Tensor) and each.dim())
            if max(map(live_level_of, tensors)) > self._weights.limits[key]:
                return f"{key!r} or its optimizer state holds NaN or an infinity"
        return ""

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _note(self, masks: dict[str, int]) -> None:
        self._masks, self._weights = masks, weights_of(self._state, masks, self._shared)
        self.text = json.dumps(self._weights)

    def _before_step(self, *_: object) -> None:
        """A script may load or mask its weights after it has entered `Run`."""
        if self._is_open and not torch.compiler.is_compiling():
            self._is_open = False
            now = masks_among(self._state.weights)
            self._note({key: level for key, level in now.items() if level != NAN or self._is_harmless(key)})

    def _is_harmless(self, key: str) -> bool:
        """A NaN is, if it was there at the start and is unused. The script may have loaded a save that has diverged."""
        gradients = (each.grad for each in self._state.weights[key] if each.is_leaf and each.grad is not None)
        return self._masks.get(key) == NAN and NAN not in map(live_level_of, gradients)


def masks_of_all(peers: Peers, masks: dict[str, int]) -> dict[str, int]:
    return dict(peers.decide(masks, lambda by_rank: sorted(item for each in by_rank for item in each.items())))


def weights_of(state: State, masks: dict[str, int], shared: Collection[int] = ()) -> Weights:
    """No optimizer can have put an infinity into a frozen weight, so that is the script's own.

    Beside DDP's weights, those that no optimizer steps on are no part of the model, but such as an average on rank 0.
    """
    limits, unshared = {}, []
    for key, (first, *_) in state.weights.items():
        is_frozen = not first.requires_grad and bool(state.optimizers) and id(first) not in state.stepped
        limits[key] = max(masks.get(key, FINITE), INFINITE if is_frozen else FINITE)
        unshared += [key] * (id(first) not in shared and (not shared or id(first) in state.stepped))
    return Weights(limits, list(masks), unshared)


def error_for(
    peers: Peers, node_client: NodeClient, attempt: int, step: int, flaw: str
) -> FloatingPointError | CheckpointError:
    """Count a divergence of that attempt, on all ranks."""
    return error_of(peers.decide(node_client.count_divergence(attempt), max), step, flaw)


def error_of(count: int, step: int, flaw: str) -> FloatingPointError | CheckpointError:
    """The error is an ordinary fault if the job may go back."""
    found = f"the state of step {step} is not finite: {flaw}"
    if count == 1:
        return FloatingPointError(f"{found}. The job goes back to its newest finite state, once")
    return CheckpointError(f"{found}{'. The job has gone back once already' * (count > 1)}. {_ADVICE}")
