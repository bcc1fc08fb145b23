"""Learns this rank's loss in each step, with no edit to the script, and logs the curve.

A step's *loss* is the sum of the scalars on which `backward` was called since the boundary before, each divided by the
scale of the `GradScaler` that then stepped.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from ft_worker import torch_private
from ft_worker.protocol import client, messages
from ft_worker.training.step_counter import StepCounter

_RECENT = 256  # steps
_MAX_PASSES = 4096  # that are kept, of a loop that calls `backward` and never steps
_MAX_POINTS = 50  # in an event
_FIRST_INTERVAL, _LONGEST_INTERVAL = 2.0, 60.0  # seconds between events. In between it is a tenth of the time so far


class Scalar:
    """A copy of a tensor's one value, which a GPU sends when it gets there. The script may overwrite the tensor."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._event: torch.cuda.Event | None = None
        self._value: torch.Tensor | float
        if tensor.is_cuda:
            # A script need not set the current device, and any call on another one would make a context there.
            self._device = tensor.device
            with torch.cuda.device(self._device):
                self._value = tensor.detach().to("cpu", non_blocking=True)
                self._event = torch.cuda.current_stream().record_event()
        else:
            self._value = tensor.item()

    @classmethod
    def of(cls, value: object) -> "Scalar | None":
        """Return None for anything but one real number that is being computed now, and not just traced or captured."""
        shards = torch_private.local_shards(value) if isinstance(value, torch.Tensor) else []
        if len(shards) != 1 or type(tensor := shards[0]) is not torch.Tensor or tensor.numel() != 1:
            return None
        is_computed = tensor.is_cpu
        if tensor.is_cuda:
            with torch.cuda.device(tensor.device):
                is_computed = not torch.cuda.is_current_stream_capturing()
        return cls(tensor) if is_computed and tensor.is_floating_point() else None

    @property
    def has_arrived(self) -> bool:
        if self._event is None:
            return True
        with torch.cuda.device(self._device):
            return bool(self._event.query())

    def __float__(self) -> float:
        if self._event is not None:
            with torch.cuda.device(self._device):
                self._event.synchronize()
        return float(self._value)


@dataclass
class BackwardPass:
    loss: Scalar
    norm: Scalar | None  # of the gradients after it, if that was asked for
    scale: Scalar | None = None

    @property
    def has_arrived(self) -> bool:
        return self.loss.has_arrived and (self.scale is None or self.scale.has_arrived)

    def unscaled(self, value: Scalar | None) -> float:
        scale = 1.0 if self.scale is None else float(self.scale) or 1.0  # it falls to zero if no gradient is finite
        return math.nan if value is None else float(value) / scale


class Losses:
    def __init__(self, steps: StepCounter) -> None:
        self.norm_after: Callable[[int], torch.Tensor | None] | None = None  # so many of a step's backward passes
        self._steps, self._step = steps, 0
        self._under_way = deque[BackwardPass](maxlen=_MAX_PASSES)
        self._was_skipped = False  # whether a scaler has refused to step on those
        self._unread = deque[tuple[int, list[BackwardPass]]]()
        self._recent = deque[tuple[int, float]](maxlen=_RECENT)
        self._unlogged: list[tuple[int, float]] = []
        self._is_logged = False
        self._began = self._log_at = 0.0

    def watch(self, undo: contextlib.ExitStack, *, is_logged: bool) -> None:
        """Call it once the state is loaded, since that may take a backward pass of our own."""
        self._is_logged, self._began = is_logged and client.is_supervised(), time.monotonic()
        self._step, self._log_at = self._steps.total, self._began + _FIRST_INTERVAL
        undo.enter_context(torch_private.after_backward(self._on_backward))
        undo.enter_context(torch_private.around_scaler_step(self._on_scale, self._on_scaler_stepped))

    def recent(self) -> dict[int, float]:
        """Return the losses of this attempt's latest steps, and of the one under way. It may wait for the GPU."""
        self._read(lambda _: True)
        under_way = {max(self._steps.total, self._step + 1): loss_of(self._under_way)} if self._under_way else {}
        return dict(self._recent) | under_way

    def end_step(self, step: int) -> list[BackwardPass] | None:
        """Return the step's backward passes, or None if it has been ended before. It never waits for the GPU."""
        passes = list(self._under_way) if step != self._step else None
        self._step = step
        if passes:
            self._unread.append((step, passes))
        self.forget_passes()
        self._read(lambda each: each.has_arrived)
        if time.monotonic() >= self._log_at:
            self._log()
        return passes

    def forget_passes(self) -> None:
        self._under_way.clear()
        self._was_skipped = False

    def flush(self, *, may_wait: bool = True) -> None:
        """Log what has not been logged. After a fault, the GPU may never answer."""
        if may_wait:
            self.end_step(self._steps.total)
            self._read(lambda _: True)
        self._log()

    def _on_backward(self, loss: object) -> None:
        if self._was_skipped:  # those batches are part of no step
            self.forget_passes()
        if (scalar := Scalar.of(loss)) is not None:
            norm = Scalar.of(self.norm_after(len(self._under_way) + 1)) if self.norm_after else None
            self._under_way.append(BackwardPass(scalar, norm))

    def _on_scale(self, tensor: torch.Tensor) -> None:
        scale = Scalar.of(tensor)
        for each in self._under_way:
            each.scale = each.scale or scale

    def _on_scaler_stepped(self) -> None:
        self._was_skipped = not self._steps.batch_has_stepped

    def _read(self, may_read: Callable[[BackwardPass], bool]) -> None:
        while self._unread and all(map(may_read, self._unread[0][1])):
            step, passes = self._unread.popleft()
            self._recent.append(point := (step, loss_of(passes)))
            if self._is_logged:
                self._unlogged.append(point)

    def _log(self) -> None:
        now = time.monotonic()
        self._log_at = now + min(max((now - self._began) / 10, _FIRST_INTERVAL), _LONGEST_INTERVAL)
        if self._unlogged:
            client.send(curve_of(self._unlogged))
            self._unlogged = []


def curve_of(losses: list[tuple[int, float]]) -> messages.Losses:
    """Cut the steps into a limited number of stretches. Each has its highest loss too, so that a spike still shows."""
    size = math.ceil(len(losses) / _MAX_POINTS)
    stretches = [losses[at : at + size] for at in range(0, len(losses), size)]
    values = [[loss for _, loss in each] for each in stretches]
    return {
        "kind": "losses",
        "first_step": losses[0][0],
        "steps": [each[-1][0] for each in stretches],
        "means": [_for_json(sum(each) / len(each)) for each in values],
        "highest": [_for_json(max(each)) if all(map(math.isfinite, each)) else None for each in values],
    }


def loss_of(passes: Iterable[BackwardPass]) -> float:
    return sum(each.unscaled(each.loss) for each in passes)


def _for_json(value: float) -> float | None:
    return float(f"{value:.5g}") if math.isfinite(value) else None
