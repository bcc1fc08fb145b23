"""Has Lightning write its own checkpoints for a `FrameworkSession`, with the public API that it has had since 1.6.

A checkpoint is written as a step's first batch begins. Lightning's counters are then complete. One from
`on_train_batch_end` has a batch too few, which a resume trains on top.
"""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ft_worker.adapters import patching
from ft_worker.adapters.framework_session import FrameworkSession, Resume
from ft_worker.adapters.lightning import loggers, private
from ft_worker.state import rng
from ft_worker.state.serialize import deserialize, serialize


class LightningFallback:
    def __init__(self, undo: contextlib.ExitStack, trainer: Any, session: FrameworkSession, resume: Resume) -> None:
        self._trainer, self._session, self._notes = trainer, session, resume.notes or {}
        self._undo, self._is_saving, self._resumed_from = undo, False, resume.path
        self._error: Exception | None = None
        patching.wrap(undo, trainer, "save_checkpoint", self._on_save)
        patching.wrap(undo, trainer.strategy, "on_train_end", self._end_training)  # after all the script's hooks
        # In a new logger's folder, a `ModelCheckpoint` would forget its best models.
        for callback, folder in zip(self._model_checkpoints(), self._notes.get("folders", ()), strict=False):
            callback.dirpath = folder

    def begin_fit(self) -> None:
        """A fit that had finished may return before `on_train_start`."""
        trainer = self._trainer
        schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
        is_plain = "DeepSpeed" not in type(trainer.strategy).__name__  # its engine has loaded them already
        self._session.check_optimizers(trainer.optimizers, schedulers, may_retune=is_plain)
        if self._notes.get("limits") == self._limits():
            self.begin_training()
            self._finish()
            trainer.should_stop = True
            self._undo.callback(self._restore_end)

    def end_fit(self) -> None:
        """Lightning skips the training if the checkpoint has reached the limits, as the script's last one has."""
        if self._notes and self._session.problem:
            self.begin_training()
            self._end_training(lambda: None)

    def begin_training(self) -> None:
        if self._session.problem:
            if self._notes:
                private.mend_own_restart(self._undo, self._trainer, is_at_batch_start="batch" in self._notes)
                self._restore_unsaved()
            loggers.drop_rows(self._notes.get("rows"), self._trainer.loggers)
            step = self._trainer.global_step or self._session.steps.total  # it is loaded after `on_fit_start`
            self._session.begin(step, loggers.records_of(self._trainer, has_ended=False))

    def begin_batch(self, index: int) -> None:
        trainer, session = self._trainer, self._session
        is_boundary = session.is_running and index % trainer.accumulate_grad_batches == 0
        if is_boundary and session.at_boundary(trainer.global_step):
            self._save({"batch": index})

    def end_batch(self) -> None:
        self._session.count_step(self._trainer.global_step)

    def _restore_unsaved(self) -> None:
        """Lightning's checkpoint has neither an early stop nor the metrics that callbacks and scripts read."""
        trainer, notes = self._trainer, self._notes
        # A finished fit that trains on has higher limits.
        trainer.should_stop = notes.get("should_stop", False) and notes.get("limits") in (None, self._limits())
        for name, value in notes.get("metrics", {}).items():
            private.callback_metrics(trainer)[name] = torch.tensor(float(value), device=trainer.strategy.root_device)

    def _restore_end(self) -> None:
        """Leave all as the finished fit did. The next one may use this Trainer, and is known by its random numbers."""
        self._restore_unsaved()
        with contextlib.suppress(FileNotFoundError):  # the job had fewer ranks
            rng.restore(deserialize(self._generators_beside(Path(str(self._resumed_from))).read_bytes(), [].pop))

    def _generators_beside(self, checkpoint: Path) -> Path:
        return checkpoint.with_name(f"generators-{self._trainer.global_rank}")

    def _end_training(self, original: Callable[[], None]) -> None:
        original()
        if self._session.is_running:  # it is not while a tuner trains
            self._save({"limits": self._limits()})
            self._finish()

    def _finish(self) -> None:
        self._session.finish(loggers.records_of(self._trainer, has_ended=True) if self._session.is_running else [])

    def _save(self, notes: dict[str, Any]) -> None:
        trainer, began = self._trainer, time.monotonic()
        path = self._session.new_folder(trainer.global_step) / "last.ckpt"
        with contextlib.ExitStack() as undo:
            undo.callback(setattr, self, "_is_saving", False)
            self._is_saving, self._error = True, None
            if self._saves_in_background():
                undo.callback(setattr, trainer.strategy, "checkpoint_io", wrapper := trainer.strategy.checkpoint_io)
                trainer.strategy.checkpoint_io = wrapper.checkpoint_io
            patching.wrap(undo, trainer.strategy, "save_checkpoint", self._noting_error)  # before Lightning's barrier
            self._noting_error(lambda: trainer.save_checkpoint(str(path), weights_only=False))
        if "limits" in notes and self._error is None:
            with contextlib.suppress(OSError):
                self._generators_beside(path).write_bytes(serialize(rng.capture())[0])
        self._session.on_saved(trainer.global_step, path, began, self._all_notes() | notes, self._error)

    def _noting_error(self, save: Callable[[], None]) -> None:
        try:
            save()
        except Exception as error:
            self._error = error

    def _on_save(self, original: Any) -> None:
        began, given = time.monotonic(), dict(zip(("filepath", "weights_only"), original.args, strict=False))
        original()
        given |= original.keywords
        is_whole = not given.get("weights_only") and self._session.is_running and not self._saves_in_background()
        if is_whole and not self._is_saving:
            path, step = Path(os.fspath(given["filepath"])), self._trainer.global_step
            self._session.add_scripts_checkpoint(step, path, began, self._all_notes())

    def _saves_in_background(self) -> bool:
        return any(each.__name__ == "AsyncCheckpointIO" for each in type(self._trainer.strategy.checkpoint_io).__mro__)

    def _all_notes(self) -> dict[str, Any]:
        loggers.write_rows(self._trainer.loggers)
        folders = [each.dirpath and os.fspath(each.dirpath) for each in self._model_checkpoints()]
        metrics = private.callback_metrics(self._trainer).items()
        return {
            "folders": folders,
            "rows": loggers.count_rows(self._trainer.loggers),
            "should_stop": bool(self._trainer.should_stop),
            # As text, since JSON has no NaN.
            "metrics": {name: str(each.item()) for name, each in metrics if _is_number(each)},
        }

    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]

    def _limits(self) -> list[Any]:
        return [self._trainer.max_epochs, self._trainer.max_steps, *private.time_limits(self._trainer)]


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point()
