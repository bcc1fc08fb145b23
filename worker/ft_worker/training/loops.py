"""`Loops`: where a training is, with what it needs to go on from there. `Run` and each adapter have a subclass.

A *boundary* is a point from which the training can go on exactly: after a batch on which the optimizer stepped, or
after an epoch that leaves no gradients waiting. A resumed script starts from its top again, so its loops *fast-forward*
to the saved position: they yield nothing that is finished, while the code between them runs again.
"""

import math
from collections import Counter
from typing import NamedTuple, Protocol

from ft_worker import distributed
from ft_worker.data.loader import LoaderStates
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol.client import notice
from ft_worker.state import rng
from ft_worker.state.rng import RngStateCache
from ft_worker.training.progress import Progress
from ft_worker.training.second_loaders import SecondLoaders
from ft_worker.training.skips import Skips
from ft_worker.training.step_counter import StepCounter


class Position(NamedTuple):
    stage: int = 0  # which of the script's outermost loops
    epoch: int = 0
    loop: int = 0  # which `batches` or `steps` loop of the epoch
    done: int = 0  # batches finished in that loop

    def next_epoch(self) -> "Position":
        return Position(self.stage, self.epoch + 1)


class LoopListener(Protocol):
    """The session, as the loops see it."""

    steps: StepCounter
    monitor: RankMonitorClient

    def on_boundary(self) -> None: ...

    def on_fast_forward(self) -> None:
        """A resumed script is about to run code that an earlier attempt had run already."""

    def on_position_reached(self) -> None:
        """The fast-forward has ended."""


class Loops:
    batches_ahead = 0  # that the loop has fetched beyond the one under way

    def __init__(self, listener: LoopListener) -> None:
        self.position = Position()
        self.phase: object = None  # differs between loops whose losses need not be alike
        self.has_ended_early = False  # whether the last outermost loop was left before its end
        self._saved: Progress | None = None  # an earlier attempt's, until its position has been reached
        self._loader_states, self._global_batch, self._rng = LoaderStates(), GlobalBatch(), RngStateCache()
        self._steps, self._monitor, self._listener = listener.steps, listener.monitor, listener
        self.second_loaders = SecondLoaders(lambda: listener.monitor.heartbeat_writer.excuse_silence())
        self.skips = Skips(lambda: listener.monitor.heartbeat_writer.excuse_silence())

    @property
    def is_resuming(self) -> bool:
        return self._saved is not None

    @property
    def is_in_batch(self) -> bool:
        """Only `Run` tells. A framework logs a step after it."""
        return False

    @property
    def is_in_epoch_tail(self) -> bool:
        """Whether an epoch's code after one of its loops is running, so that the position moves on with no step."""
        return False

    def resume(self, progress: Progress) -> None:
        """Have the loops fast-forward to where `progress` was made."""
        self.position, self._saved = Position(*progress["position"]), progress
        self._loader_states.load_state(progress["loaders"])
        self.second_loaders.load_state(progress.get("second_loaders"))
        self._global_batch = GlobalBatch(progress["global_batch"])
        self.skips.load_state(progress.get("skips", self.skips.state()))
        rng.restore(progress["rng"])

    def progress_at(self, position: Position) -> dict[str, object]:
        """Return the entries of `Progress` with which this rank draws the same data and numbers from `position` on."""
        saved = self._saved
        bookmark, cursor = (saved["bookmark"], saved["cursor"]) if saved else self._place_in_pass(position)
        return {
            "position": tuple(position),
            "rng": self._rng.capture(),
            "bookmark": bookmark,
            "cursor": cursor,
            "loaders": self._loader_states.state(),
            "second_loaders": self.second_loaders.state(),
            "global_batch": self._global_batch.factors,
            "skips": self.skips.state(),
        }

    def close(self) -> None:
        """Let go of the script's loaders, so that their workers end with them."""
        self._loader_states, self.second_loaders = LoaderStates(), SecondLoaders(lambda: None)

    def _place_in_pass(self, position: Position) -> tuple[str | None, str]:
        return None, ""

    def _end_fast_forward(self) -> None:
        if saved := self._saved:
            self._saved = None
            self._listener.on_position_reached()
            self._loader_states.keep_as_they_are(self.second_loaders.reach_position())
            rng.restore(saved["rng"])  # again, since the code on the way here may have drawn random numbers


class GlobalBatch:
    """Says so if a resumed job takes its steps on another number of samples than before."""

    def __init__(self, saved: tuple[int, int, int] | None = None) -> None:
        self.factors = self._saved = saved  # the ranks, the batch size, and the batches in most steps
        self._batch_size: int | None = None
        self._batches, self._steps_by_batches = 0, Counter[int]()

    def begin_loop(self, batch_size: int | None) -> None:
        self._batch_size, self._batches, self._ranks = batch_size, 0, distributed.world_size()

    def count_batch(self, ends_step: bool) -> None:
        self._batches += 1
        if not ends_step or self._batch_size is None:
            return
        seen, batches, self._batches = self._steps_by_batches, self._batches, 0
        seen[batches] += 1
        most = batches if len(seen) == 1 else max(seen, key=lambda each: (seen[each], each))
        self.factors = now = self._ranks, self._batch_size, most
        # From the second step on, since the last of an epoch may be short.
        if self._saved and seen.total() > 1:
            before, self._saved = self._saved, None
            if before[:2] != now[:2] and math.prod(before) != math.prod(now) and distributed.rank() == 0:
                change = f"the global batch has changed from {math.prod(before)} to {math.prod(now)} samples"
                notice(f"{change}. To keep it, divide it by the world size.")
