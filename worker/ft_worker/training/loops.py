"""Where a training's loops are, with what they need to go on from there. `Run` and each adapter have their own kind.

A boundary is a point from which the run can go on exactly: after a batch on which the optimizer stepped, or after an
epoch that leaves no gradients waiting.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ft_worker import distributed
from ft_worker.data.loader import LoaderStates
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol.client import report
from ft_worker.state import rng
from ft_worker.state.rng import RngStateCache
from ft_worker.training.step_counter import StepCounter


class Position(NamedTuple):
    stage: int = 0  # which of the script's outermost loops
    epoch: int = 0
    loop: int = 0  # which `batches` or `steps` loop of the epoch
    done: int = 0  # batches finished in that loop

    def next_epoch(self) -> "Position":
        return Position(self.stage, self.epoch + 1)


class Listener(Protocol):
    def on_boundary(self) -> None: ...

    def on_skipping(self) -> None:
        """A resumed script is about to run code that the earlier attempt had run already."""

    def on_arrival(self) -> None:
        """It has reached the saved position."""


@dataclass
class _Saved:
    """Where an earlier attempt was. It is held until the script's loops have skipped to it."""

    position: Position
    rng: dict[str, Any]
    bookmark: Any
    cursor: str


class Loops:
    def __init__(self, steps: StepCounter, monitor: RankMonitorClient, listener: Listener) -> None:
        self.position = Position()
        self.was_broken = False  # whether the last outermost loop was left before its end
        self._saved: _Saved | None = None
        self._feeds, self._global_batch, self._streams = LoaderStates(), GlobalBatch(), RngStateCache()
        self._steps, self._monitor, self._listener = steps, monitor, listener

    def resume(self, progress: dict[str, Any], *, is_finished: bool) -> None:
        """Have the loops skip to where `progress` was made, or with `is_finished` skip all of them."""
        self.position = Position(*progress["position"])
        self._saved = _Saved(self.position, progress["rng"], progress["bookmark"], progress.get("cursor", ""))
        self.was_broken = is_finished
        self._feeds.resume(progress)
        self._global_batch = GlobalBatch(progress.get("global_batch"))
        rng.restore(progress["rng"])

    def close(self) -> None:
        """Let go of the script's loaders, so that their workers end with them."""
        self._feeds = LoaderStates()

    def progress_at(self, position: Position) -> dict[str, Any]:
        """Return what this rank needs to draw the same data and random numbers from `position`, for `freeze`."""
        bookmark, cursor = (self._saved.bookmark, self._saved.cursor) if self._saved else self._place_in_pass(position)
        return {
            "position": tuple(position),
            "rng": self._streams.capture(),
            "bookmark": bookmark,
            "cursor": cursor,
            "loaders": self._feeds.state(),
            "global_batch": self._global_batch.usual,
        }

    @property
    def is_in_epoch_tail(self) -> bool:
        """Whether the position will move on with no further step."""
        return False

    def _place_in_pass(self, position: Position) -> tuple[Any, str]:
        return None, ""

    def _arrive(self) -> None:
        if saved := self._saved:
            self._saved = None
            self._listener.on_arrival()
            rng.restore(saved.rng)  # again, since the code on the way here may have drawn from the streams


# Notices when a resumed job takes its steps on another number of samples than before.


class GlobalBatch:
    def __init__(self, saved: tuple[int, int, int] | None = None) -> None:
        self.usual = self._saved = saved  # the ranks, the batch size, and the batches in most steps
        self._batch_size: int | None = None
        self._batches, self._seen = 0, Counter[int]()

    def begin_loop(self, batch_size: int | None) -> None:
        self._batch_size, self._batches, self._ranks = batch_size, 0, distributed.world_size()

    def count(self, ends_step: bool) -> None:
        self._batches += 1
        if not ends_step or self._batch_size is None:
            return
        seen, batches, self._batches = self._seen, self._batches, 0
        seen[batches] += 1
        most = batches if len(seen) == 1 else max(seen, key=lambda each: (seen[each], each))
        self.usual = now = self._ranks, self._batch_size, most
        # From the second step on, since the last of an epoch may be short.
        if self._saved and seen.total() > 1:
            before, self._saved = self._saved, None
            if before[:2] != now[:2] and _samples(before) != _samples(now) and distributed.rank() == 0:
                change = f"from {_samples(before)} to {_samples(now)} samples"
                report(
                    "notice", text=f"the global batch has changed {change}. To keep it, divide it by the world size."
                )


def _samples(factors: tuple[int, int, int]) -> int:
    return factors[0] * factors[1] * factors[2]
