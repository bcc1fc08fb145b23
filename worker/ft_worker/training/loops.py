"""Where a training's loops are, with what they need to go on from there. `Run` and each adapter have their own kind.

A boundary is a point from which the run can go on exactly: after a batch on which the optimizer stepped, or after an
epoch that leaves no gradients waiting.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ft_worker.checkpoint import rng
from ft_worker.data.feeds import Feeds
from ft_worker.memory.shortcuts import Streams
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.training.global_batch import GlobalBatch
from ft_worker.training.steps import StepCounter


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
        self._feeds, self._global_batch, self._streams = Feeds(), GlobalBatch(), Streams()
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
        self._feeds = Feeds()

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
