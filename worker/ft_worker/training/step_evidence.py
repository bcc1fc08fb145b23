"""What a rank has computed before the all-reduce, which spreads a NaN to all ranks and so hides where it came from."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from ft_worker import torch_private
from ft_worker.data.batch_sampler import indices_of
from ft_worker.state.divergence import NAN, live_level_of
from ft_worker.state.placement import is_plain
from ft_worker.state.state import State

_KEPT_PASSES, _KEPT_BATCHES = 256, 1024
_SMALL = 1 << 16  # elements


class GradientLog:
    """Keeps the sums of one small parameter's own gradients. It is near the input, so a NaN flows back to it."""

    def __init__(self, state: State, step: Callable[[], int]) -> None:
        """`step` returns the number of the step under way."""
        self._step, self._sums = step, deque[tuple[int, torch.Tensor]](maxlen=_KEPT_PASSES)
        trained = [each for each in state.parameters if _takes_hooks(each) and id(each) in state.stepped]
        chosen = sorted(trained, key=lambda each: each.numel() > _SMALL)[:1]
        self._hooks = [each.register_hook(self._note) for each in chosen]

    def non_finite_steps(self) -> set[int]:
        return {step for step, total in self._sums if not total.isfinite()}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @unserializable_hook  # type: ignore[untyped-decorator]
    def _note(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and not torch.compiler.is_compiling() and not gradient.requires_grad:
            self._sums.append((self._step(), gradient.sum()))


class _Fetch(NamedTuple):
    indices: list[int]  # none for a stream, and after the last batch
    problem: str = ""
    rows: tuple[int, ...] = ()  # that hold NaN


class StepInspection:
    """Watches a replay. It changes no bit of the result, but waits for the device at each tensor."""

    def __init__(self, state: State) -> None:
        self._state, self._hooks = state, contextlib.ExitStack()
        self._fetches: dict[int, deque[_Fetch]] = {}  # by the id of a loader's iterator
        self._fetched_from: list[int] = []  # since the last boundary
        self._output = self._gradient = ""
        self.close = (resources := contextlib.ExitStack()).close
        resources.enter_context(self._hooks)
        resources.enter_context(torch_private.watching_loaders(self._note_fetch))

    def begin_step(self, *, is_suspect: bool) -> None:
        """Call it at each boundary. Only a suspect step has its tensors looked at."""
        self._fetched_from, self._output, self._gradient = [], "", ""
        self._hooks.close()
        if not is_suspect:
            return
        models = {name: each.owner for name, each in self._state.parts.items() if isinstance(each.owner, nn.Module)}
        modules = [each for name, model in models.items() for each in model.named_modules(prefix=name)]
        if not torch_private.has_compiled():  # a new hook would have it compile again
            hook = functools.partial(self._note_output, {id(each): name for name, each in modules})
            self._hooks.enter_context(nn.modules.module.register_module_forward_hook(hook))
        for key, (weight, *_) in self._state.weights.items():
            if _takes_hooks(weight):
                note = unserializable_hook(functools.partial(self._note_gradient, key))
                self._hooks.enter_context(weight.register_hook(note))

    def findings(self, loss: float, batches: int, ahead: int) -> tuple[str, list[int]]:
        """Return this rank's first bad tensor in the step, or "", and the indices of the samples to look at.

        The step had `loss` and took `batches`, and its loop has read `ahead` more. A batch or an output may hold NaN
        by design, so those count only if the loss or a gradient is bad too.
        """
        by_loader = [list(self._fetches[each])[-batches - ahead : -ahead or None] for each in self._fetched_from]
        fetches = next((each for each in by_loader if any(one.problem for one in each)), (by_loader or [[]])[0])
        tensor = self._gradient
        if not math.isfinite(loss):
            tensor = self._output or f"the loss, which is {loss}"
        if tensor and (bad := [each for each in fetches if each.problem]):
            rows = [each.indices[row] for each in bad if each.indices for row in each.rows]
            tensor, fetches = bad[0].problem, [_Fetch(rows)] if rows else bad
        return tensor, [index for each in fetches for index in each.indices]

    def _note_fetch(self, iterator: object, drawn: object, batch: object) -> None:
        if not torch.is_grad_enabled():  # an evaluation's
            return
        fetch = _Fetch(indices := indices_of(drawn))
        for name, tensor in _tensors_in(batch, "batch"):
            if live_level_of(tensor) == NAN:
                is_by_sample = indices and is_plain(tensor) and tensor.shape[:1] == (len(indices),)
                rows = tensor.isnan().reshape(len(tensor), -1).any(1).nonzero()[:, 0].tolist() if is_by_sample else ()
                fetch = _Fetch(indices, f"{name}, which holds NaN", tuple(rows))
                break
        self._fetches.setdefault(id(iterator), deque(maxlen=_KEPT_BATCHES)).append(fetch)
        self._fetched_from += [id(iterator)] * (id(iterator) not in self._fetched_from)

    def _note_output(self, names: dict[int, str], module: nn.Module, _inputs: object, output: object) -> None:
        if torch.compiler.is_compiling() or self._output or id(module) not in names:
            return
        with contextlib.suppress(RuntimeError):  # under `vmap`, a tensor has no value to look at
            if any(live_level_of(each) == NAN for _, each in _tensors_in(output, "")):
                self._output = f"the output of {names[id(module)]!r} ({type(module).__name__})"

    def _note_gradient(self, key: str, gradient: torch.Tensor | None) -> None:
        if not (self._gradient or gradient is None or torch.compiler.is_compiling()) and live_level_of(gradient):
            self._gradient = f"the gradient of {key!r}"


def _takes_hooks(weight: torch.Tensor) -> bool:
    """A shard's gradient has been reduced already."""
    return type(weight) is nn.Parameter and weight.requires_grad and weight.is_leaf and is_plain(weight)


def _tensors_in(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{name}[{key!r}]")
