"""The loops that `Run` hands to a script: they keep a position, fast-forward to a saved one, and find boundaries."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from ft_worker.data import sampler
from ft_worker.data.loader import LoaderPass
from ft_worker.monitor.sections import end_if_open
from ft_worker.protocol.client import notice
from ft_worker.state import rng, tree
from ft_worker.training.loop_checks import PersistentLoaders
from ft_worker.training.loops import LoopListener, Loops, Position
from ft_worker.training.progress import Progress
from ft_worker.training.second_loaders import members_to_skip

T = TypeVar("T")
_AT_END = "end"  # as the cursor of a loop that has no pass of its own

_MOST_SOURCES = 8  # that are remembered as those of training loops


class RunLoopListener(LoopListener, Protocol):
    persistent_loaders: PersistentLoaders

    def on_first_loop(self) -> None: ...

    def on_pass(self, loader: object, *, is_resumed: bool) -> None:
        """A loop is about to yield the batches of `loader`, which is None for `run.steps`."""

    def on_training(self) -> None:
        """The loop under way has reached its first boundary, so it is no evaluation."""

    def on_training_loop_end(self) -> None: ...

    def on_turns_skipped(self) -> None:
        """`run.steps` has passed over some turns, whose batches the script would have made itself."""

    def is_in_eval_mode(self) -> bool:
        """Whether the script has switched its model to evaluation since it entered `Run`."""


class RunLoops(Loops):
    _listener: RunLoopListener

    def __init__(self, listener: RunLoopListener) -> None:
        super().__init__(listener)
        self.has_broken_after_work = False  # by a `break` at a body's end, which a resume would not reach
        self.skips_everything = False
        self._pass: LoaderPass | None = None
        # The generators at the latest epoch's start and loop's end. What the script drew there, it draws again.
        self._rng_at: dict[str, tuple[list[int], str]] = {}
        self._is_rng_postponed = False
        self._on_boundary: Callable[[], None] = listener.on_boundary
        self._stages_begun = 0
        self._epoch_count = 0
        self._estimated_stage = -1  # the last one whose total of steps has been worked out
        self._epoch: Position | None = None  # the start of the epoch under way
        self._loops_in_epoch = 0
        self._is_loop_finished = self._was_evaluation = False
        self._body: object | None = None  # stands for the loop whose body is running
        self._source = ""  # of the batches of the loop under way, as far as a restart can tell it from others
        self._trained_on: list[str] = []

    @property
    def has_begun(self) -> bool:
        return self._stages_begun > 0

    @property
    def is_in_batch(self) -> bool:
        return self._body is not None

    @property
    def is_in_epoch_tail(self) -> bool:
        return self._epoch is not None and self._loops_in_epoch > 0 and not self.is_in_batch

    @property
    def is_fast_forwarding(self) -> bool:
        return self.is_resuming and self.has_begun and not self.skips_everything

    def resume(self, progress: Progress) -> None:
        super().resume(progress)
        self._rng_at, self._trained_on = progress["streams_at"], progress.get("trained_on", [])
        self._listener.persistent_loaders.resume(progress.get("started_loaders"))

    def skip_everything(self) -> None:
        """The earlier attempt had broken out of its loops, so none of them yields anything."""
        self.skips_everything = self.has_ended_early = True

    def postpone_saved_rng(self, first_rng: dict[str, Any]) -> None:
        """Give the code before the loops the generators of the first attempt, so that it splits the data alike."""
        if self._saved is not None and self.position != Position():
            self._is_rng_postponed = True
            rng.restore(first_rng)

    def restore_postponed_rng(self) -> None:
        if self._is_rng_postponed and self._saved is not None:
            self._is_rng_postponed = False
            rng.restore(self._saved["rng"])

    def progress_at(self, position: Position) -> dict[str, object]:
        progress = super().progress_at(position)
        progress["streams_at"], progress["trained_on"] = self._rng_at, self._trained_on
        progress.update(self._listener.persistent_loaders.state())
        return progress

    def close(self) -> None:
        super().close()
        self._pass = None

    def enumerate(self, items: Iterable[T], start: int) -> Iterator[tuple[int, T]]:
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
        stage, self._epoch_count = self._begin_stage(), count
        if self.skips_everything or (self._saved and self.position.stage > stage):
            return
        if self._saved is None:
            self.position = Position(stage)
        elif self.position.loop == self.position.done == 0 or self.position.epoch >= count:
            self._end_fast_forward()
        self.has_ended_early = True  # unless the loop gets to its end
        try:
            for epoch in range(self.position.epoch, count):
                self._epoch, self._loops_in_epoch, self._is_loop_finished = Position(stage, epoch), 0, False
                sampler.set_epoch_of_all(epoch)  # for one that is hidden inside the script's own wrapper
                self.has_broken_after_work = False
                self._record_or_replay_rng("epoch", self._epoch)
                yield epoch
                self._leave_body()  # of a loop that was broken out of, and that something still refers to
                self._steps.count_steps_outside_batch()
                self.position, self._saved, self._pass = self._epoch.next_epoch(), None, None
                self._epoch = None
                self._monitor.heartbeat_writer.excuse_silence()
                if not self._steps.has_waiting_gradients():
                    self._listener.on_boundary()
            self.has_ended_early = False
        finally:
            if self._epoch is not None and self._is_loop_finished:  # a `break` in the epoch's tail, which has run
                self.position, self.has_broken_after_work = self._epoch.next_epoch(), True
            self._epoch = None

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        self._listener.persistent_loaders.give_own_generator(loader)
        if self.is_in_batch:
            yield from self._nested(loader)
            return
        here, start = self._begin_loop()
        loop, saved, states = f"{here.stage}/{here.loop}", self._saved, self._loader_states
        is_under_way = start is not None and start.done > 0
        was_used = states.restore(loop, loader, is_under_way=is_under_way, is_late=saved is None)
        if start is None:
            return
        if (others := members_to_skip(loader)) is not None and not (saved and saved["bookmark"] and start.done):
            yield from self._zipped(loader, others, start)
            return
        with self._undoing_evaluation():
            self._pass = this = LoaderPass(loader, start.epoch if self._epoch is not None else None, str(here[:3]))
            self._listener.on_pass(this.info.loader, is_resumed=bool(saved and start.done))
            if saved and saved["bookmark"] and start.done:
                excuse = self._monitor.heartbeat_writer.excuse_silence
                batches = states.resume_pass(loop, this, saved["bookmark"], saved["cursor"], start.done, excuse)
            else:
                states.begin(loop, this)
                self._end_fast_forward()
                batches = this.start(was_used)
            self._source = f"{type(getattr(this.info.loader, 'dataset', this.info.loader)).__name__} {this.info.length}"
            try:
                yield from self._run(batches, start, this.info.batch_size, this.info.batch_count)
            finally:
                self._loader_states.end(loop, self.position.done)

    def _zipped(self, batches: Iterable[T], others: list[Iterator[object]], start: Position) -> Iterator[T]:
        """The loaders in a `zip` are second loaders, so none of their batches need be read again."""
        with self._undoing_evaluation():
            self._pass, self._source = None, "zip None"
            self._listener.on_pass(batches, is_resumed=bool(self._saved and start.done))
            for each in others:
                collections.deque(itertools.islice(each, start.done), 0)
            has_ended = self._saved is not None and self._saved["cursor"] == _AT_END and start.done
            yield from self._run(iter(() if has_ended else batches), start, None, None)

    def steps(self, count: int) -> Iterator[int]:
        if self.is_in_batch:
            yield from self._nested(range(count))
        elif (start := self._begin_loop()[1]) is not None:
            with self._undoing_evaluation():
                self._pass, self._source = None, f"steps {count}"
                self._listener.on_pass(None, is_resumed=False)
                yield from self._run(iter(range(start.done, count)), start, None, count)

    @contextlib.contextmanager
    def _undoing_evaluation(self) -> Iterator[None]:
        """Put the position back after a loop that did not train, since only some ranks may have run that."""
        before = self.position, self.has_ended_early, self._is_loop_finished, self._pass
        self._was_evaluation = False
        try:
            yield
        finally:
            if self._was_evaluation:
                self.position, self.has_ended_early, self._is_loop_finished, self._pass = before

    def _place_in_pass(self, position: Position) -> tuple[str | None, str]:
        if self._pass is None or not position.done:
            return None, _AT_END if position.done and self._is_loop_finished else ""
        return self._pass.state_text, self._pass.cursor(position.done)

    def _record_or_replay_rng(self, kind: str, where: Position) -> None:
        """Record the generators' state here, or during the fast-forward put back the one that was recorded."""
        if self._saved is None:
            earlier = self._rng_at if kind == "loop" else {}
            state = rng.capture() | self._listener.persistent_loaders.state()
            self._rng_at = earlier | {kind: (list(where[:3]), tree.as_text(state))}
        elif kind in self._rng_at and self._rng_at[kind][0] == list(where[:3]) and not self.skips_everything:
            rng.restore(recorded := tree.from_text(self._rng_at[kind][1]))
            self._listener.persistent_loaders.lend_generators(recorded.get("started_loaders"))

    def _lend_generators_as_saved(self) -> None:
        if self._saved:
            self._listener.persistent_loaders.lend_generators(self._saved.get("started_loaders"))

    def _end_fast_forward(self) -> None:
        self._lend_generators_as_saved()
        super()._end_fast_forward()

    def _begin_stage(self) -> int:
        if not self.has_begun:
            self._listener.on_first_loop()
            self.restore_postponed_rng()
            self._lend_generators_as_saved()
            if self._saved and not self.skips_everything:
                self._listener.on_fast_forward()
        self._stages_begun += 1
        return self._stages_begun - 1

    def _begin_loop(self) -> tuple[Position, Position | None]:
        """Return the loop's beginning, and where it starts now: None if an earlier attempt finished it."""
        if self._epoch is None:
            here = Position(self._begin_stage())
        else:
            here = self._epoch._replace(loop=self._loops_in_epoch)
            self._loops_in_epoch += 1
        saved = self.position if self._saved else here
        if self.skips_everything or saved[:3] > here[:3]:
            self._record_or_replay_rng("loop", here)
            return here, None
        if saved[:3] < here[:3]:
            self._saved = None
            return here, here
        return here, saved

    def _run(self, items: Iterator[T], start: Position, batch_size: int | None, length: int | None) -> Iterator[T]:
        self._end_fast_forward()
        self.second_loaders.begin_batches(is_under_way=start.done > 0)
        self._steps.count_steps_outside_batch()
        self.position, self.has_ended_early, self._is_loop_finished, this = start, True, False, object()
        before = None if self._steps.has_waiting_gradients() else self._steps.signature()
        # Outside `epochs`, each of the script's own epochs is a stage.
        self.phase = length if self._epoch is None and self._pass else (start.stage, start.loop)
        self._global_batch.begin_loop(batch_size)
        self._on_boundary = functools.partial(self._on_first_boundary, start, self._steps.total, length)
        self.skips.begin_loop()
        if self._steps.finished >= self.skips.due_after and (start.done or self._is_about_to_train()):
            before = None if self._skip(items) else before  # it counts as a training, even with no batch left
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
                    if self._steps.finished >= self.skips.due_after:
                        self._skip(items)
        except GeneratorExit:  # a `break`, or an exception on its way out
            if self._body is this and self._leave_body() and self._steps.batch_has_stepped:
                self._finish_batch()
                self.has_broken_after_work = True
            raise
        finally:
            if is_evaluation := self._steps.signature() == before:
                self._steps.forget_evaluation()
            self._was_evaluation = is_evaluation and not start.done
        self.has_ended_early, self._is_loop_finished = self._epoch is not None, True
        if not self._was_evaluation:
            self._record_or_replay_rng("loop", start)
            self._listener.on_training_loop_end()

    def _is_about_to_train(self) -> bool:
        """An evaluation must skip nothing. In doubt, a skip waits until the loop has made a step."""
        is_known = self._source in self._trained_on if self._trained_on else not self._listener.is_in_eval_mode()
        return is_known and torch.is_grad_enabled() and not self._steps.has_waiting_gradients()

    def _skip(self, items: Iterator[object]) -> int:
        here, this = self.position, self._pass
        batches = (this.samples(done) if this else [] for done, _ in enumerate(items, here.done + 1))
        count = self.skips.pass_over(batches, self._steps.finished, here.epoch, here.done)
        self.position = here._replace(done=here.done + count)
        if count and this is None:
            self._listener.on_turns_skipped()
        return count

    def _on_first_boundary(self, start: Position, steps_before: int, length: int | None) -> None:
        """A loop's first boundary shows how many batches make a step, and so at which step the stage will end."""
        self._on_boundary, self.has_broken_after_work = self._listener.on_boundary, False
        self._listener.on_training()
        if self._source not in self._trained_on:
            self._trained_on = [*self._trained_on, self._source][-_MOST_SOURCES:]
        if self._estimated_stage != start.stage:
            here, steps, total, self._estimated_stage = self.position, self._steps.total, 0, start.stage
            if length is not None:
                epochs_left = self._epoch_count - here.epoch - 1 if self._epoch is not None else 0
                batches_left = length * (1 + epochs_left) - here.done
                total = steps + batches_left * (steps - steps_before) // (here.done - start.done)
            self._monitor.heartbeat_writer.set_total_steps(total)
        self._listener.on_boundary()

    def _leave_body(self) -> bool:
        """Return whether a body was running. A generator may also be closed long after its `Run` has been left."""
        was_in_body, self._body = self._body is not None and self._monitor.is_initialized, None
        if was_in_body:
            end_if_open(self._monitor, "step")
        return was_in_body

    def _finish_batch(self) -> bool:
        is_boundary = self._steps.end_batch()
        stage, epoch, loop, done = self.position
        self.position = Position(stage, epoch, loop, done + 1)
        self._monitor.heartbeat_writer.end_batch(self._steps.finished)
        self._global_batch.count_batch(is_boundary)
        self.skips.count_batch(is_boundary)
        return is_boundary

    def _nested(self, items: Iterable[T]) -> Iterator[T]:
        """A loop inside a batch, such as a validation. It is part of that batch, and is redone with it."""
        step = self._steps.total
        for item in items:
            yield item
            self._monitor.send_heartbeat()
        if self._steps.total != step:
            notice("a loop of Run's trains inside another. Only the outer one's position is saved.")
