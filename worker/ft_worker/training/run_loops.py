"""The loops that `Run` hands to a script: they know their position, skip to a saved one, and find the boundaries."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

from ft_worker.data import sampler
from ft_worker.data.loader import LoaderPass
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.protocol.client import report
from ft_worker.state import rng, tree
from ft_worker.training.loops import Listener, Loops, Position
from ft_worker.training.step_counter import StepCounter

T = TypeVar("T")


class ScriptListener(Listener, Protocol):
    def on_first_loop(self) -> None: ...

    def on_pass(self, loader: Any, *, is_resumed: bool) -> None: ...

    def on_training(self) -> None:
        """The loop under way has reached its first boundary, so it is no evaluation."""

    def on_training_loop_end(self) -> None: ...


class ScriptLoops(Loops):
    _listener: ScriptListener

    def __init__(self, steps: StepCounter, monitor: RankMonitorClient, listener: ScriptListener) -> None:
        super().__init__(steps, monitor, listener)
        self.has_broken_late = False  # after the body's work, so that a resumed job would not come to that `break`
        self.skips_everything = False
        self._feed: LoaderPass | None = None
        # The random streams at the latest epoch's start and loop's end. What the script drew there, it draws again.
        self._streams_at: dict[str, tuple[list[int], str]] = {}
        self._put_off: dict[str, Any] | None = None
        self._on_boundary: Callable[[], None] = listener.on_boundary
        self._stages = 0  # begun so far
        self._epochs = 0
        self._measured = -1  # the last stage whose total of steps has been worked out
        self._epoch: Position | None = None  # the start of the epoch under way
        self._loops_in_epoch = 0
        self._is_loop_finished = self._was_evaluation = False
        self._body: object | None = None  # stands for the loop whose body is running

    def resume(self, progress: dict[str, Any], *, is_finished: bool) -> None:
        super().resume(progress, is_finished=is_finished)
        self.skips_everything, self._streams_at = is_finished, progress.get("streams_at", {})

    def put_off_streams(self, streams: dict[str, Any]) -> None:
        """Give the code before the loops the `streams` of the first attempt, so that it splits the data alike."""
        if self._saved is not None and self.position != Position():
            self._put_off = self._saved.rng
            rng.restore(streams)

    def catch_up(self) -> None:
        if self._put_off is not None:
            rng.restore(self._put_off)
            self._put_off = None

    def close(self) -> None:
        super().close()
        self._feed = None

    def progress_at(self, position: Position) -> dict[str, Any]:
        return super().progress_at(position) | {"streams_at": self._streams_at}

    @property
    def has_begun(self) -> bool:
        return self._stages > 0

    @property
    def is_in_batch(self) -> bool:
        return self._body is not None

    @property
    def is_in_epoch_tail(self) -> bool:
        return self._epoch is not None and self._loops_in_epoch > 0 and not self.is_in_batch

    @property
    def is_skipping(self) -> bool:
        return self._saved is not None and self._stages > 0 and not self.skips_everything

    def numbered(self, items: Iterable[T], start: int) -> Iterator[tuple[int, T]]:
        was_in_batch, was_in_epoch, count = self.is_in_batch, self._epoch is not None, 0
        for item in items:
            if self.is_in_batch and not was_in_batch:
                count = self.position.done
            elif self._epoch is not None and not was_in_epoch:
                count = self._epoch.epoch
            yield start + count, item
            count += 1

    def epochs(self, count: int) -> Iterator[int]:
        if self._epoch is not None or self.is_in_batch:
            raise RuntimeError("run.epochs() cannot be nested in another of Run's loops")
        stage, self._epochs = self._begin_stage(), count
        if self.skips_everything or (self._saved and self._saved.position.stage > stage):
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
                self.has_broken_late = False
                self._come_by("epoch", self._epoch)
                yield epoch
                self._leave_body()  # of a loop that was broken out of, and that something still refers to
                self._steps.settle()
                self.position, self._saved, self._feed = self._epoch.next_epoch(), None, None
                self._epoch = None
                self._monitor.heartbeat_writer.excuse_silence()
                if not self._steps.has_waiting_gradients():
                    self._listener.on_boundary()
            self.was_broken = False
        finally:
            if self._epoch is not None and self._is_loop_finished:  # a `break` in the epoch's tail, which has run
                self.position, self.has_broken_late = self._epoch.next_epoch(), True
            self._epoch = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        if self.is_in_batch:
            yield from self._nested(loader)
            return
        here, start = self._begin_loop()
        loop, saved = f"{here.stage}/{here.loop}", self._saved
        was_used = self._feeds.restore(loop, loader, is_under_way=start is not None and start.done > 0)
        if start is None:
            return
        with self._unless_evaluation():
            self._feed = feed = LoaderPass(loader, start.epoch if self._epoch is not None else None, str(here[:3]))
            self._listener.on_pass(feed.info.loader, is_resumed=bool(saved and start.done))
            if saved and saved.bookmark and start.done:
                excuse = self._monitor.heartbeat_writer.excuse_silence
                batches = self._feeds.resume_pass(loop, feed, saved.bookmark, saved.cursor, start.done, excuse)
            else:
                self._feeds.begin(loop, feed)
                self._arrive()
                batches = feed.start(was_used)
            try:
                yield from self._run(batches, start, feed.info.batch_size, feed.info.batch_count)
            finally:
                self._feeds.end(loop, self.position.done)

    def steps(self, count: int) -> Iterator[int]:
        if self.is_in_batch:
            yield from self._nested(range(count))
        elif (start := self._begin_loop()[1]) is not None:
            with self._unless_evaluation():
                self._feed = None
                self._listener.on_pass(None, is_resumed=False)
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

    def _place_in_pass(self, position: Position) -> tuple[Any, str]:
        if self._feed is None or not position.done:
            return None, ""
        return self._feed.state_text, self._feed.cursor(position.done)

    def _come_by(self, kind: str, where: Position) -> None:
        """Note the random streams here, or on the way to a saved position take those that were noted."""
        if self._saved is None:
            earlier = self._streams_at if kind == "loop" else {}
            self._streams_at = earlier | {kind: (list(where[:3]), tree.as_text(rng.capture()))}
        elif kind in self._streams_at and self._streams_at[kind][0] == list(where[:3]) and not self.skips_everything:
            rng.restore(tree.from_text(self._streams_at[kind][1]))

    def _begin_stage(self) -> int:
        if self._stages == 0:
            self._listener.on_first_loop()
            self.catch_up()
        if self._stages == 0 and self._saved and not self.skips_everything:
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
        if self.skips_everything or (self._saved and self._saved.position[:3] > here[:3]):
            self._come_by("loop", here)
            return here, None
        if self._saved and self._saved.position[:3] < here[:3]:
            self._saved = None
        return here, self._saved.position if self._saved else here

    def _run(self, items: Iterator[T], start: Position, batch_size: int | None, length: int | None) -> Iterator[T]:
        self._arrive()
        self._steps.settle()
        self.position, self.was_broken, self._is_loop_finished, this = start, True, False, object()
        before = None if self._steps.has_waiting_gradients() else self._steps.mark()
        self._global_batch.begin_loop(batch_size)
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
                self.has_broken_late = True
            raise
        finally:
            if is_evaluation := self._steps.mark() == before:
                self._steps.forget_evaluation()
            self._was_evaluation = is_evaluation and not start.done
        self.was_broken, self._is_loop_finished = self._epoch is not None, True
        if not self._was_evaluation:
            self._come_by("loop", start)
            self._listener.on_training_loop_end()

    def _on_first_boundary(self, start: Position, steps_before: int, length: int | None) -> None:
        """It shows how many batches make a step, and so at which step the stage will end."""
        self._on_boundary, self.has_broken_late = self._listener.on_boundary, False
        self._listener.on_training()
        if self._measured != start.stage:
            here, steps, total, self._measured = self.position, self._steps.total, 0, start.stage
            if length is not None:
                epochs_left = self._epochs - here.epoch - 1 if self._epoch is not None else 0
                batches_left = length * (1 + epochs_left) - here.done
                total = steps + batches_left * (steps - steps_before) // (here.done - start.done)
            self._monitor.heartbeat_writer.set_total_steps(total)
        self._listener.on_boundary()

    def _leave_body(self) -> bool:
        was_in_body, self._body = self.is_in_batch and self._monitor.is_initialized, None
        if was_in_body and "step" in self._monitor.heartbeat_writer.open_sections:
            self._monitor.end_section("step")
        return was_in_body

    def _finish_batch(self) -> bool:
        is_boundary = self._steps.end_batch()
        self.position = Position(*self.position[:3], self.position.done + 1)
        self._monitor.heartbeat_writer.end_batch(self._steps.settled)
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
