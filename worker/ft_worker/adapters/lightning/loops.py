"""Where a Lightning fit is, and how a resumed one gets back there.

There are three kinds of boundary: after a step whose validation is still to come, after a step and all that follows it,
and after an epoch. Lightning's own restart is not used. A resumed fit starts like a new one, runs the hooks that begin
the training and the epoch, and is then put back to the saved state, counters and data position.
"""

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any

from ft_worker import torch_private
from ft_worker.adapters.lightning import PACKAGES, loggers, private
from ft_worker.adapters.lightning.dataloader import ResumableLoaders
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.data.introspection import LoaderInfo
from ft_worker.state import rng, tree
from ft_worker.training.loops import LoopListener, Loops, Position
from ft_worker.training.progress import Progress

_AFTER_BATCH, _BEFORE_VALIDATION = 0, 1  # as `Position.loop`


class LightningLoops(Loops):
    def __init__(
        self, session: LoopListener, trainer: Any, loaders: ResumableLoaders, attributes: AttributeTracker
    ) -> None:
        super().__init__(session)
        self._trainer, self._loaders, self._loads, self._loader_states = trainer, loaders, loaders.loads, loaders.states
        self._was_final = self._is_on_boundary = self._has_counted = False
        self._attributes = attributes
        self._own: dict[str, Any] = {}  # the part of the saved progress that is this class's
        self._started: list[Any] = []  # the validation loaders whose workers the fast-forward has started
        self._sums_up_epochs = any(map(_has_own_epoch_end, [trainer.lightning_module, *trainer.callbacks]))
        session.steps.finished = trainer.global_step

    @property
    def is_unfinished(self) -> bool:
        return self.is_resuming and not self._was_final

    @property
    def is_in_mid_epoch(self) -> bool:
        return self.is_resuming and self.position.done > 0

    @property
    def saved_at(self) -> float | None:
        """The time of the state that has been loaded. Older releases did not save it."""
        return self._own.get("time", math.inf) if self._own else None

    def resume(self, progress: Progress) -> None:
        super().resume(progress)
        self._own, self._was_final = progress["lightning"], progress["is_final"]

    def progress_at(self, position: Position) -> dict[str, object]:
        trainer, fetcher = self._trainer, private.fetcher_state(self._trainer) if position.done else None
        own = {
            "counters": private.counters(trainer),
            "fetcher": fetcher,
            "data": self._loaders.position(fetcher["is_ahead"]) if fetcher else None,
            "batches": trainer.num_training_batches,
            "loads": {kind: (each, private.reload_epoch(trainer, kind)) for kind, each in self._loads.items()},
            "has_workers": list(map(torch_private.has_live_workers, private.loaders_of(trainer, "val"))),
            "rows": loggers.count_rows(trainer.loggers),
            "time": time.time(),
        }
        return super().progress_at(position) | {"lightning": own}

    def close(self) -> None:
        super().close()
        for loader in filter(torch_private.has_live_workers, self._started):  # Lightning ends only those it has used
            torch_private.end_workers(loader)

    def begin_fast_forward(self) -> None:
        """Call it for a fit that resumes, before Lightning's loop starts."""
        trainer, saved, self._loaders.yields_nothing = self._trainer, self._own, True
        self._listener.on_fast_forward()
        private.forget_own_restart(trainer)
        private.set_counters(trainer, saved["counters"], is_at_position=False)
        for kind, (load, reloaded) in saved["loads"].items():
            if self._loads.get(kind) != load:
                _load_again(trainer, kind, load, reloaded)
                self._loads[kind] = load
        # Persistent workers draw a seed when they start, which they had done.
        for loader, has_workers in zip(private.loaders_of(trainer, "val"), saved["has_workers"], strict=False):
            if has_workers and LoaderInfo(loader).has_persistent_workers:
                iter(loader)
                self._started.append(loader)
        (loggers.keep_rows if self._was_final else loggers.drop_rows)(saved["rows"], trainer.loggers)

    def begin_batches(self) -> None:
        self._global_batch.begin_loop(self._loaders.batch_size)
        if self._trainer.train_dataloader is not None:  # or Lightning would make it, to count its batches
            self._monitor.heartbeat_writer.set_total_steps(self._trainer.estimated_stepping_batches)
        if self.is_resuming:
            self.restore_position()
            if self.position.loop == _BEFORE_VALIDATION:
                self._has_counted = True
                private.end_batch(self._trainer)
        self.second_loaders.begin_batches(is_under_way=self.position.done > 0)
        self.skips.begin_loop()
        self._skip_if_due()

    def end_batch(self, validate_if_due: Callable[[], None]) -> None:
        trainer = self._trainer
        if not self._has_counted:
            self._count_batch()
            if self._is_on_boundary and private.validates_next(trainer):
                self._pass_boundary(_BEFORE_VALIDATION)
        self._has_counted = False
        validate_if_due()
        if self._is_on_boundary:
            self._pass_boundary(_AFTER_BATCH)
            self._skip_if_due()

    def end_epoch(self) -> None:
        self._loaders.end_epoch()
        self._steps.count_steps_outside_batch()
        self.position = Position(0, private.epoch_of(self._trainer))
        self._monitor.heartbeat_writer.excuse_silence()
        if self._is_on_boundary:
            self._listener.on_boundary()

    def end_training(self) -> None:
        self.restore_position(has_run_hooks=False)  # if there was nothing left to train
        self.has_ended_early = not self._was_final  # the position does not show that `on_train_end` has run

    def restore_position(self, *, has_run_hooks: bool = True) -> None:
        """End the fast-forward, if there is one: put the counters, loaders and state back as they were saved."""
        if not self.is_resuming:
            return
        saved, trainer, loaders = self._own, self._trainer, private.loaders_of(self._trainer, "train")
        if not self.is_in_mid_epoch:  # the end of the last pass may be played again
            private.set_sampler_epoch(trainer, loaders, max(self.position.epoch - 1, 0))
        self._loaders.restore(loaders, saved["data"])
        if self.is_in_mid_epoch:
            private.begin_fetching(trainer, saved["fetcher"])
        private.set_counters(trainer, saved["counters"], is_at_position=self.is_in_mid_epoch)
        if not self.is_in_mid_epoch:
            trainer.accumulate_grad_batches = saved["counters"]["values"]["accumulate_grad_batches"]
        elif saved["batches"] != (length := trainer.num_training_batches) and not saved["fetcher"]["done"]:
            private.set_batches_done(trainer, min(self._loaders.batches_behind(), length - 1))
        is_in_epoch, self._is_on_boundary = self.is_in_mid_epoch, True
        self._end_fast_forward()
        if has_run_hooks:
            self._attributes.check_restored(is_in_epoch=is_in_epoch)

    def _count_batch(self) -> None:
        trainer, steps = self._trainer, self._steps
        had_stepped, self._is_on_boundary = steps.finished, steps.end_batch()
        if trainer.lightning_module.automatic_optimization:  # Lightning also counts a step that the scaler has skipped
            steps.finished = trainer.global_step
            self._is_on_boundary = steps.finished > had_stepped and not private.is_accumulating(trainer)
        self._monitor.heartbeat_writer.end_batch(steps.finished)
        self._global_batch.count_batch(self._is_on_boundary)
        self.skips.count_batch(self._is_on_boundary)

    def _skip_if_due(self) -> None:
        if self._steps.finished >= self.skips.due_after:
            trainer, step = self._trainer, self._steps.finished
            size = trainer.accumulate_grad_batches if trainer.lightning_module.automatic_optimization else 0
            epoch, index = private.epoch_of(trainer), private.batches_done(trainer)
            with private.skipping(trainer) as batches:
                self.skips.pass_over((self._loaders.last_samples() for _ in batches), step, epoch, index, size)

    def _pass_boundary(self, kind: int) -> None:
        if self._sums_up_epochs and private.has_no_batch_left(self._trainer):
            return  # resumed here, `on_train_epoch_end` would find its list of outputs empty, and fail at every attempt
        self.position = Position(0, private.epoch_of(self._trainer), kind, private.batches_done(self._trainer))
        self._listener.on_boundary()


def conditions_of_load(trainer: Any) -> str:
    """Return what a hook that makes a loader may go by: the epoch, the random generators, and counts of its own."""
    tables = _attributes_of_makers(trainer)
    counts = [{key: value for key, value in each.items() if type(value) in (int, float)} for each in tables]
    return tree.as_text([private.epoch_of(trainer), rng.capture_host(), *counts])


def _load_again(trainer: Any, kind: str, conditions: str, reloaded: float) -> None:
    epoch, generators, *counts = tree.from_text(conditions)
    rng.restore(generators)
    with contextlib.ExitStack() as undo:
        for table, then in zip(_attributes_of_makers(trainer), counts, strict=False):
            undo.callback(table.update, {key: table[key] for key in then if key in table})
            table.update(then)
        private.load_data_as_in(trainer, kind, epoch, reloaded)


def _attributes_of_makers(trainer: Any) -> list[dict[str, Any]]:
    return [getattr(each, "__dict__", {}) for each in (trainer.lightning_module, trainer.datamodule)]


def _has_own_epoch_end(owner: Any) -> bool:
    return not getattr(owner.on_train_epoch_end, "__module__", "").startswith((*PACKAGES, "ft_worker."))
