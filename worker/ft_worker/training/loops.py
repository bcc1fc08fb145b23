"""The loops that `Run` hands to a script: they know their position, skip to a saved one, and find the boundaries.

A boundary is a point from which the run can go on exactly: after a batch on which the optimizer stepped, or after an
epoch that leaves no gradients waiting.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ft_worker.checkpoint import rng
from ft_worker.data.feed import Bookmark, Feed
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol.reports import report
from ft_worker.training.steps import StepCounter

T = TypeVar("T")


class Position(NamedTuple):
    stage: int = 0  # which of the script's outermost loops
    epoch: int = 0
    loop: int = 0  # which `batches` or `steps` loop of the epoch
    done: int = 0  # batches finished in that loop

    def next_epoch(self) -> "Position":
        return Position(self.stage, self.epoch + 1)


@dataclass
class Saved:
    """Where an earlier attempt was. It is held until the script's loops have skipped to it."""

    position: Position
    rng: dict[str, Any]
    bookmark: Bookmark | None


class Loops:
    def __init__(
        self,
        steps: StepCounter,
        monitor: RankMonitorClient,
        on_boundary: Callable[[], None],
        on_batches_end: Callable[[], None],
    ) -> None:
        self.position = Position()
        self._skips_everything = False
        self.was_broken = False  # whether the last outermost loop was left before its end
        self._saved: Saved | None = None
        self._bookmark: Bookmark | None = None
        self._loader_generator: torch.Generator | None = None
        self._steps, self._monitor = steps, monitor
        self._on_boundary, self._on_batches_end = on_boundary, on_batches_end
        self._stages = 0  # begun so far
        self._epoch: Position | None = None  # the start of the epoch under way
        self._loops_in_epoch = 0
        self._body: object | None = None  # stands for the loop whose body is running
        self._resumed_after_first_epoch = False
        self._unclaimed_generator: torch.Generator | None = None
        self._has_warned = False

    def resume(self, saved: Saved, *, is_finished: bool) -> None:
        """Have the loops skip to `saved`, or with `is_finished` skip all of them."""
        self.position, self._saved, self._bookmark = saved.position, saved, saved.bookmark
        self._skips_everything = self.was_broken = is_finished
        self._resumed_after_first_epoch = saved.position.epoch > 0
        if saved.rng["loader"] is not None:  # saved again as it is, until the script reaches its loader
            self._loader_generator = torch.Generator()
        self._unclaimed_generator = self._loader_generator
        rng.restore(saved.rng, self._loader_generator)

    def streams_at(self, position: Position) -> dict[str, Any]:
        """Return what this rank needs, besides `position`, to draw the same data and random numbers from there."""
        bookmark = vars(self._bookmark) if self._bookmark and position.done else None
        return {"rng": rng.capture(self._loader_generator), "bookmark": bookmark}

    @property
    def is_in_batch(self) -> bool:
        return self._body is not None

    @property
    def is_in_epoch_tail(self) -> bool:
        return self._epoch is not None and self._loops_in_epoch > 0 and not self.is_in_batch

    def epochs(self, count: int) -> Iterator[int]:
        if self._epoch is not None or self.is_in_batch:
            raise RuntimeError("run.epochs() cannot be nested in another of Run's loops")
        stage, self._stages = self._stages, self._stages + 1
        if self._skips_everything or (self._saved and self._saved.position.stage > stage):
            return
        if self._saved is None:
            self.position = Position(stage)
        elif self.position.loop == self.position.done == 0:
            self._arrive()
        self.was_broken = True
        try:
            for epoch in range(self.position.epoch, count):
                self._epoch, self._loops_in_epoch = Position(stage, epoch), 0
                yield epoch
                self._leave_body()  # of a loop that was broken out of, and that something still refers to
                self._steps.settle()
                self.position, self._saved, self._bookmark = self._epoch.next_epoch(), None, None
                self._epoch = None
                self._monitor._pulse.excuse()
                if not self._steps.has_waiting_gradients():
                    self._on_boundary()
            self.was_broken = False
        finally:
            self._epoch = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        if self.is_in_batch:
            yield from self._nested(loader)
            return
        if (start := self._begin_loop()) is None:
            return
        if (generator := getattr(loader, "generator", None)) is not None:
            if self._unclaimed_generator is not None:
                generator.set_state(self._unclaimed_generator.get_state())
            self._loader_generator, self._unclaimed_generator = generator, None
        feed = Feed(loader, start.epoch if self._epoch is not None else None)
        if self._saved and self._saved.bookmark:
            batches = feed.resume(self._saved.bookmark, start.done, self._monitor._pulse.excuse)
        else:
            batches = feed.start(keep_rng=self._resumed_after_first_epoch)
        self._bookmark = feed.bookmark
        yield from self._run(batches, start)

    def steps(self, count: int) -> Iterator[int]:
        if self.is_in_batch:
            yield from self._nested(range(count))
        elif (start := self._begin_loop()) is not None:
            self._bookmark = None
            yield from self._run(iter(range(start.done, count)), start)

    def _begin_loop(self) -> Position | None:
        """Return where this loop starts, or None if an earlier attempt finished it."""
        if self._epoch is None:
            start, self._stages = Position(self._stages), self._stages + 1
        else:
            start = self._epoch._replace(loop=self._loops_in_epoch)
            self._loops_in_epoch += 1
        if self._skips_everything or (self._saved and self._saved.position[:3] > start[:3]):
            return None
        if self._saved and self._saved.position[:3] < start[:3]:
            self._saved = None
        return self._saved.position if self._saved else start

    def _arrive(self) -> None:
        # Again, though `Run` did it on entry: the code on the way here may have drawn from the streams.
        if self._saved:
            rng.restore(self._saved.rng, self._loader_generator)
            self._saved = None

    def _run(self, items: Iterator[T], start: Position) -> Iterator[T]:
        self._arrive()
        self._steps.settle()
        self.position, self.was_broken, this = start, True, object()
        before = None if self._steps.has_waiting_gradients() else self._steps.mark()
        for item in items:
            self._body = this
            self._monitor.start_section("step")
            try:
                yield item
            except GeneratorExit:  # a `break`, or an exception on its way out
                if self._body is this and self._leave_body() and self._steps.batch_has_stepped:
                    self._finish_batch()
                raise
            self._leave_body()
            stepped = self._finish_batch()
            self._monitor.send_heartbeat()
            if stepped:
                self._on_boundary()
        if self._steps.mark() == before:
            self._steps.forget_evaluation()
        self.was_broken = self._epoch is not None
        self._on_batches_end()

    def _leave_body(self) -> bool:
        was_in_body, self._body = self.is_in_batch and self._monitor.is_initialized, None
        if was_in_body and "step" in self._monitor._pulse.open_sections:
            self._monitor.end_section("step")
        return was_in_body

    def _finish_batch(self) -> bool:
        stepped = self._steps.end_batch()
        self.position = self.position._replace(done=self.position.done + 1)
        self._monitor._pulse.count_steps(self._steps.settled)
        return stepped

    def _nested(self, items: Iterable[T]) -> Iterator[T]:
        """A loop inside a batch, such as a validation. It is part of that batch, and is redone with it."""
        step = self._steps.total
        for item in items:
            yield item
            self._monitor.send_heartbeat()
            if self._steps.total != step and not self._has_warned:
                self._has_warned = True
                report("warning", text="a loop of Run's trains inside another. Only the outer one's position is saved.")
