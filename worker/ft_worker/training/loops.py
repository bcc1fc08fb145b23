"""The loops that `Run` hands to a script: they know their position, skip to a saved one, and find the boundaries.

A boundary is a point from which the run can go on exactly: after a batch on which the optimizer stepped, or after an
epoch that leaves no gradients waiting.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from ft_worker.checkpoint import rng
from ft_worker.data import sampler
from ft_worker.data.feed import Feed
from ft_worker.data.feeds import Feeds
from ft_worker.memory.shortcuts import Streams
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol.reports import report
from ft_worker.training.global_batch import GlobalBatch
from ft_worker.training.steps import StepCounter

T = TypeVar("T")


class Position(NamedTuple):
    stage: int = 0  # which of the script's outermost loops
    epoch: int = 0
    loop: int = 0  # which `batches` or `steps` loop of the epoch
    done: int = 0  # batches finished in that loop

    def next_epoch(self) -> "Position":
        return Position(self.stage, self.epoch + 1)


class Listener(Protocol):
    def on_boundary(self) -> None: ...

    def on_training_loop_end(self) -> None: ...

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
        self._skips_everything = False
        self._saved: _Saved | None = None
        self._feed: Feed | None = None
        self._feeds, self._global_batch, self._streams = Feeds(), GlobalBatch(), Streams()
        self._steps, self._monitor, self._listener = steps, monitor, listener
        self._on_boundary: Callable[[], None] = listener.on_boundary
        self._stages = 0  # begun so far
        self._epochs = 0
        self._measured = -1  # the last stage whose total of steps has been worked out
        self._epoch: Position | None = None  # the start of the epoch under way
        self._loops_in_epoch = 0
        self._is_loop_finished = self._was_evaluation = False
        self._body: object | None = None  # stands for the loop whose body is running

    def resume(self, progress: dict[str, Any], *, is_finished: bool) -> None:
        """Have the loops skip to where `progress` was made, or with `is_finished` skip all of them."""
        self.position = Position(*progress["position"])
        self._saved = _Saved(self.position, progress["rng"], progress["bookmark"], progress.get("cursor", ""))
        self._skips_everything = self.was_broken = is_finished
        self._feeds.resume(progress)
        self._global_batch = GlobalBatch(progress.get("global_batch"))
        rng.restore(progress["rng"])

    def close(self) -> None:
        """Let go of the script's loaders, so that their workers end with them."""
        self._feed, self._feeds = None, Feeds()

    def progress_at(self, position: Position) -> dict[str, Any]:
        """Return what this rank needs to draw the same data and random numbers from `position`, for `freeze`."""
        bookmark, cursor = None, ""
        if self._saved is not None:
            bookmark, cursor = self._saved.bookmark, self._saved.cursor
        elif self._feed is not None and position.done:
            bookmark, cursor = self._feed.bookmark_text, self._feed.cursor(position.done)
        return {
            "position": tuple(position),
            "rng": self._streams.capture(),
            "bookmark": bookmark,
            "cursor": cursor,
            "loaders": self._feeds.state(),
            "global_batch": self._global_batch.usual,
        }

    @property
    def is_in_batch(self) -> bool:
        return self._body is not None

    @property
    def is_in_epoch_tail(self) -> bool:
        return self._epoch is not None and self._loops_in_epoch > 0 and not self.is_in_batch

    @property
    def is_skipping(self) -> bool:
        return self._saved is not None and self._stages > 0 and not self._skips_everything

    def epochs(self, count: int) -> Iterator[int]:
        if self._epoch is not None or self.is_in_batch:
            raise RuntimeError("run.epochs() cannot be nested in another of Run's loops")
        stage, self._epochs = self._begin_stage(), count
        if self._skips_everything or (self._saved and self._saved.position.stage > stage):
            return
        if self._saved is None:
            self.position = Position(stage)
        elif self.position.loop == self.position.done == 0 or self.position.epoch >= count:
            self._arrive()
        self.was_broken = True
        try:
            for epoch in range(self.position.epoch, count):
                self._epoch, self._loops_in_epoch, self._is_loop_finished = Position(stage, epoch), 0, False
                sampler.set_epoch_of_all(epoch)  # for one that is hidden inside the script's own wrapper
                yield epoch
                self._leave_body()  # of a loop that was broken out of, and that something still refers to
                self._steps.settle()
                self.position, self._saved, self._feed = self._epoch.next_epoch(), None, None
                self._epoch = None
                self._monitor._pulse.excuse()
                if not self._steps.has_waiting_gradients():
                    self._listener.on_boundary()
            self.was_broken = False
        finally:
            if self._epoch is not None and self._is_loop_finished:  # a `break` in the epoch's tail, which has run
                self.position = self._epoch.next_epoch()
            self._epoch = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        if self.is_in_batch:
            yield from self._nested(loader)
            return
        here, start = self._begin_loop()
        loop, saved = f"{here.stage}/{here.loop}", self._saved
        was_used = self._feeds.claim(loop, loader, is_under_way=start is not None and start.done > 0)
        if start is None:
            return
        with self._unless_evaluation():
            self._feed = feed = Feed(loader, start.epoch if self._epoch is not None else None, str(here[:3]))
            if saved and saved.bookmark and start.done:
                excuse = self._monitor._pulse.excuse
                batches = self._feeds.begin_at(loop, feed, saved.bookmark, saved.cursor, start.done, excuse)
            else:
                self._feeds.begin(loop, feed)
                self._arrive()
                batches = feed.start(was_used)
            try:
                yield from self._run(batches, start, feed.parts.batch_size, feed.parts.batch_count)
            finally:
                self._feeds.end(loop, self.position.done)

    def steps(self, count: int) -> Iterator[int]:
        if self.is_in_batch:
            yield from self._nested(range(count))
        elif (start := self._begin_loop()[1]) is not None:
            with self._unless_evaluation():
                self._feed = None
                yield from self._run(iter(range(start.done, count)), start, None, count)

    @contextlib.contextmanager
    def _unless_evaluation(self) -> Iterator[None]:
        """A loop that does not train leaves the position where it was. Only some ranks may run it."""
        before, self._was_evaluation = (self.position, self.was_broken, self._is_loop_finished, self._feed), False
        try:
            yield
        finally:
            if self._was_evaluation:
                self.position, self.was_broken, self._is_loop_finished, self._feed = before

    def _begin_stage(self) -> int:
        if self._stages == 0 and self._saved and not self._skips_everything:
            self._listener.on_skipping()
        self._stages += 1
        return self._stages - 1

    def _begin_loop(self) -> tuple[Position, Position | None]:
        """Return the loop's beginning, and where it starts now: None if an earlier attempt finished it."""
        if self._epoch is None:
            here = Position(self._begin_stage())
        else:
            here = self._epoch._replace(loop=self._loops_in_epoch)
            self._loops_in_epoch += 1
        if self._skips_everything or (self._saved and self._saved.position[:3] > here[:3]):
            return here, None
        if self._saved and self._saved.position[:3] < here[:3]:
            self._saved = None
        return here, self._saved.position if self._saved else here

    def _arrive(self) -> None:
        if saved := self._saved:
            self._saved = None
            self._listener.on_arrival()
            rng.restore(saved.rng)  # again, since the code on the way here may have drawn from the streams

    def _run(self, items: Iterator[T], start: Position, batch_size: int | None, length: int | None) -> Iterator[T]:
        self._arrive()
        self._steps.settle()
        self.position, self.was_broken, self._is_loop_finished, this = start, True, False, object()
        before = None if self._steps.has_waiting_gradients() else self._steps.mark()
        self._global_batch.begin_loop(batch_size)
        self._on_boundary = self._listener.on_boundary
        if self._measured != start.stage:
            self._on_boundary = functools.partial(self._on_first_boundary, start, self._steps.total, length)
        try:
            for item in items:
                self._body = this
                self._monitor.start_section("step")
                yield item
                self._leave_body()
                is_boundary = self._finish_batch()
                self._monitor.send_heartbeat()
                if is_boundary:
                    self._on_boundary()
        except GeneratorExit:  # a `break`, or an exception on its way out
            if self._body is this and self._leave_body() and self._steps.batch_has_stepped:
                self._finish_batch()
            raise
        finally:
            if is_evaluation := self._steps.mark() == before:
                self._steps.forget_evaluation()
            self._was_evaluation = is_evaluation and not start.done
        self.was_broken, self._is_loop_finished = self._epoch is not None, True
        if not self._was_evaluation:
            self._listener.on_training_loop_end()

    def _on_first_boundary(self, start: Position, steps_before: int, length: int | None) -> None:
        """It shows how many batches make a step, and so at which step the stage will end."""
        self._on_boundary, self._measured = self._listener.on_boundary, start.stage
        here, steps, total = self.position, self._steps.total, 0
        if length is not None:
            epochs_left = self._epochs - here.epoch - 1 if self._epoch is not None else 0
            batches_left = length * (1 + epochs_left) - here.done
            total = steps + batches_left * (steps - steps_before) // (here.done - start.done)
        self._monitor._pulse.expect_steps(total)
        self._listener.on_boundary()

    def _leave_body(self) -> bool:
        was_in_body, self._body = self.is_in_batch and self._monitor.is_initialized, None
        if was_in_body and "step" in self._monitor._pulse.open_sections:
            self._monitor.end_section("step")
        return was_in_body

    def _finish_batch(self) -> bool:
        is_boundary = self._steps.end_batch()
        self.position = Position(*self.position[:3], self.position.done + 1)
        self._monitor._pulse.end_batch(self._steps.settled)
        self._global_batch.count(is_boundary)
        return is_boundary

    def _nested(self, items: Iterable[T]) -> Iterator[T]:
        """A loop inside a batch, such as a validation. It is part of that batch, and is redone with it."""
        step = self._steps.total
        for item in items:
            yield item
            self._monitor.send_heartbeat()
        if self._steps.total != step:
            report("notice", text="a loop of Run's trains inside another. Only the outer one's position is saved.")
