"""Where a `trainer.train` is, and how a resumed one gets back there.

There is a boundary after each step and what follows it, and another before a step's evaluation or Trainer's own save.
An epoch's end has none: it is redone from the last step. Trainer's own resume is not used, since it loses the sums of
the loss and the batch that was read ahead. A resumed training starts like a new one, skips the finished epochs, runs
`on_epoch_begin`, and is put back to the saved state when its loop begins to iterate.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker import distributed
from ft_worker.adapters.transformers import private
from ft_worker.adapters.transformers.dataloader import ResumableLoaders, start_workers
from ft_worker.adapters.transformers.private import Call, Epoch, StepMetrics
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.identity.identity import IdentityCheck
from ft_worker.protocol.client import notice, notice_inexact
from ft_worker.training.loops import LoopListener, Loops, Position
from ft_worker.training.progress import Progress

_AFTER_STEP, _BEFORE_EVALUATION = 0, 1  # as `Position.loop`
_FINISHED = 1  # as `Position.stage`


class TrainerLoops(Loops):
    batches_ahead = 1  # as Accelerate's loaders do

    def __init__(self, session: LoopListener, trainer: Any, check: IdentityCheck, attributes: AttributeTracker) -> None:
        super().__init__(session)
        self._trainer, self._check, self._attributes = trainer, check, attributes
        self._loaders = ResumableLoaders(
            trainer, check, self.second_loaders, lambda: session.monitor.heartbeat_writer.excuse_silence()
        )
        self._own: dict[str, Any] = {}  # the part of the saved progress that is this class's
        self._number = self._trained = 0  # of the epoch, and its batches so far
        self._skipped = 0  # by Trainer itself, in the epoch in which it resumed from one of its checkpoints
        self._began: dict[str, Any] = {}  # `trainer.state`'s counters at the epoch's start
        self._metrics, self._has_stepped = StepMetrics(), False
        self._batching = _batching_of(trainer)
        self.is_epoch_all_skipped = False
        self.output: tuple[Any, ...] | None = None  # of `train`, once it has finished
        session.steps.finished = trainer.state.global_step

    @property
    def epoch_to_resume(self) -> int | None:
        """None if the training had finished."""
        return None if self.position.stage == _FINISHED else self.position.epoch

    def is_undone(self, event: Any) -> bool:
        """Whether a logger's event came after the state that resumes. Older releases did not save the time."""
        if "time" in self._own:
            return bool(event.wall_time > self._own["time"])
        return bool(event.step > self._trainer.state.global_step)

    def resume(self, progress: Progress) -> None:
        super().resume(progress)
        self._own = saved = progress["transformers"]
        self.output, layout = saved["output"], self._batching
        if saved["layout"]["samples"] != layout["samples"]:
            lengths = layout["samples"], saved["layout"]["samples"]
            self._check.refuse_or_warn(["the dataset's length is {}, and was {}".format(*lengths)], is_about_data=True)
        if self.output is not None and self._trainer.state.max_steps > progress["step"] >= saved["max_steps"]:
            self._extend(saved, progress["step"])
        elif self.output is None and saved["layout"] != layout:
            notice_inexact(
                "the ranks or the batches have changed, so the step count decides where in the data it goes on"
            )
            self._position_by_step(saved, progress["step"])

    def progress_at(self, position: Position) -> dict[str, object]:
        trainer = self._trainer
        own = {
            "data": self._loaders.position(),
            "last": (self._number, self._trained),
            "counters": self._loaders.attributes.state_dict(),
            "skipped": self._skipped,
            "began": self._began,
            "figures": [each.item() if hasattr(each, "item") else each for each in self._metrics],
            "control": trainer.control.state()["args"],
            "kept_loaders": list(private.kept_loaders(trainer)),
            "layout": self._batching,
            "max_steps": trainer.state.max_steps,
            "output": self.output,
            "time": time.time(),
        }
        return super().progress_at(position) | {"transformers": own}

    def begin_training(self) -> None:
        self._monitor.heartbeat_writer.set_total_steps(self._trainer.state.max_steps)
        if self.is_resuming:
            self._listener.on_fast_forward()

    def begin_epoch(self, original: Call) -> Any:
        """A resumed epoch's callbacks see the counters that they saw at its start."""
        state = vars(self._trainer.state)
        now = {name: state[name] for name in ("epoch", "global_step")}
        if not self.is_resuming:
            self._began = now
            return original()
        state.update(self._own["began"])
        control = original()
        state.update(now)
        return control

    def run_epoch(self, epoch: Epoch, start: tuple[int, int]) -> None:
        """`start` is the epoch and batch of the checkpoint that Trainer has loaded."""
        self._number, self._metrics, self.is_epoch_all_skipped = epoch.number, StepMetrics(), False
        if not self.is_resuming:
            self._trained = self._skipped = start[1] if epoch.number == start[0] else 0
            loader = epoch.loader_after(self._skipped)
            epoch.run(_Batches(loader, lambda: self._skipping(self._loaders.start(loader))), start)
            return
        self._trained, self._skipped, self._began = self.position.done, self._own["skipped"], self._own["began"]
        loader = epoch.loader_after(self._skipped)
        epoch.resume(lambda begun: _Batches(loader, lambda: self._resume_epoch(epoch, loader, begun)), self._trained)

    def end_batch(self, *, has_stepped: bool) -> None:
        self._trained, self._has_stepped = self._trained + 1, has_stepped
        self.skips.count_batch(has_stepped)

    def follow_step(self, original: Call, metrics: StepMetrics, is_resumable: Callable[[], bool]) -> None:
        if not self._has_stepped:
            private.with_metrics(original, self._metrics)()
            return
        self._metrics, self._has_stepped = metrics, False
        self._steps.end_batch()
        self._steps.finished = self._trainer.state.global_step  # which also counts a step that the scaler has skipped
        self._monitor.heartbeat_writer.end_batch(self._steps.finished)
        if _takes_long_next(self._trainer) and is_resumable():
            self._pass_boundary(_BEFORE_EVALUATION)
        original()
        if is_resumable():
            self._pass_boundary(_AFTER_STEP)

    def end_epoch(self) -> None:
        """Call it before `on_epoch_end`. Trainer's limits are worked out for epochs from which nothing is skipped."""
        args, state, control = self._trainer.args, self._trainer.state, self._trainer.control
        if self.is_epoch_all_skipped:  # Trainer takes it for the end of the data
            control.should_training_stop = False
        if args.max_steps <= 0 and args.save_strategy == "steps" and self._ends_short_after(self._number):
            control.should_save |= state.global_step % state.save_steps != 0  # as after the last step

    def needs_epoch_after(self, number: int) -> bool:
        """Whether skips have used up the epochs that Trainer has planned for the script's `max_steps`."""
        return self._trainer.args.max_steps > 0 and self._ends_short_after(number)

    def _ends_short_after(self, number: int) -> bool:
        state = self._trainer.state
        is_last = number + 1 >= state.num_train_epochs and not self._trainer.control.should_training_stop
        # A training that resumes at its last step has yet to get to the end of that step's epoch.
        return self.skips.has_skipped and is_last and state.global_step < state.max_steps + self.is_resuming

    def end_training(self, output: tuple[Any, ...]) -> None:
        self.position, self.output = Position(_FINISHED), output

    def restore_position(self) -> None:
        """End the fast-forward, if there is one: put the loaders and the state back as they were saved."""
        if not self.is_resuming:
            return
        saved = self._own
        for key in saved["kept_loaders"]:
            if (loader := private.kept_loader(self._trainer, key)) is not None:
                start_workers(loader)
        if saved["counters"]:
            self._loaders.attributes.load_state_dict(saved["counters"])
        self._metrics = StepMetrics(*saved["figures"])
        self._end_fast_forward()
        vars(self._trainer.control).update(saved["control"])
        if saved.get("is_extended"):
            private.undo_final_sum(self._trainer)

    def _resume_epoch(self, epoch: Epoch, loader: Any, begun: Call) -> Iterator[Any]:
        begun()
        batches = self._loaders.resume(loader, self._own["data"]) if self._own["data"] else None
        self.restore_position()
        self._attributes.check_restored(is_in_epoch=True)
        if self.position.loop == _BEFORE_EVALUATION:
            epoch.follow_step(self._metrics)
            self._pass_boundary(_AFTER_STEP)
        control = self._trainer.control
        if control.should_training_stop or control.should_epoch_stop or self._trained == self._batching["batches"]:
            return iter(())  # the loop would fetch once more before it ends
        return self._skipping(self._loaders.start(loader) if batches is None else batches)

    def _skipping(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Trainer counts only the batches that it gets, and copes with an epoch that has fewer than its length."""
        self.second_loaders.begin_batches(is_under_way=self._trained > 0)
        while True:
            if (step := self._steps.finished) >= self.skips.due_after:
                index, size = self._skipped + self._loaders.batches_done(), self._batching["accumulation"]
                count = self.skips.pass_over(([] for _ in batches), step, self._number, index, size)
                self.is_epoch_all_skipped = count > 0 and self._trained == 0
            try:
                batch = next(batches)
            except StopIteration:
                return
            self.is_epoch_all_skipped = False
            yield batch

    def _extend(self, saved: dict[str, Any], step: int) -> None:
        weights = " from the best model, which it had loaded," * bool(self._trainer.args.load_best_model_at_end)
        notice(f"the training had finished at step {step}, and goes on{weights} to its higher limit.")
        self.output, saved["control"], saved["is_extended"] = None, {}, True
        epoch, trained = saved.get("last", (0, 0))
        if saved["data"] and saved["layout"] == self._batching and trained != self._batching["batches"]:
            self.position = Position(0, epoch, _AFTER_STEP, trained)
        else:
            self._position_by_step(saved, step)
            saved["began"] = {"epoch": self.position.epoch, "global_step": step}

    def _position_by_step(self, saved: dict[str, Any], step: int) -> None:
        """Go on where Trainer would from a checkpoint, so that its limit of steps and its scheduler still fit."""
        accumulation, batches = self._batching["accumulation"], self._batching["batches"]
        epoch, steps = divmod(step, -(-batches // accumulation)) if batches else (0, step)
        self.position = Position(0, epoch, self.position.loop, steps * accumulation)
        saved.update(data=None, counters=None, skipped=self.position.done)

    def _pass_boundary(self, kind: int) -> None:
        self.position = Position(0, self._number, kind, self._trained)
        self._listener.on_boundary()


class _Batches:
    """Takes the loader's place in one epoch."""

    def __init__(self, loader: Any, begin: Callable[[], Iterator[Any]]) -> None:
        self._loader, self._begin = loader, begin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return self._begin()


def _takes_long_next(trainer: Any) -> bool:
    """Whether an evaluation or a save follows. `should_save` is no guide: a callback may set it on one rank only."""
    state = trainer.state
    saves = trainer.args.save_strategy == "steps" and state.save_steps > 0 and state.global_step % state.save_steps == 0
    return bool(saves or trainer.control.should_evaluate)


def _batching_of(trainer: Any) -> dict[str, Any]:
    loader = trainer.callback_handler.train_dataloader
    return {
        "ranks": distributed.world_size(),
        "batch_size": trainer.args.train_batch_size,
        "accumulation": trainer.args.gradient_accumulation_steps,
        "batches": _length(loader),
        "samples": _length(trainer.train_dataset),
    }


def _length(collection: Any) -> int | None:
    try:
        return len(collection)
    except TypeError:
        return None
