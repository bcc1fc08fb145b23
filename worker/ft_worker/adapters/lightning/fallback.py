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

from ft_worker.adapters import patching
from ft_worker.adapters.framework_session import FrameworkSession, Resume
from ft_worker.adapters.lightning import loggers, private


class LightningFallback:
    def __init__(self, undo: contextlib.ExitStack, trainer: Any, session: FrameworkSession, resume: Resume) -> None:
        self._trainer, self._session, self._notes = trainer, session, resume.notes or {}
        self._undo, self._is_saving = undo, False
        self._error: Exception | None = None
        patching.wrap(undo, trainer, "save_checkpoint", self._on_save)
        patching.wrap(undo, trainer.strategy, "on_train_end", self._end_training)  # after all the script's hooks
        # In a new logger's folder, a `ModelCheckpoint` would forget its best models.
        for callback, folder in zip(self._model_checkpoints(), self._notes.get("folders", ()), strict=False):
            callback.dirpath = folder

    def begin_fit(self) -> None:
        """A fit that had finished may return before `on_train_start`."""
        if self._notes.get("limits") == self._limits():
            self._trainer.should_stop = True  # which Lightning does not save
            self.begin_training()
            self._finish()

    def begin_training(self) -> None:
        if self._session.problem:
            if self._notes:
                private.mend_own_restart(self._undo, self._trainer, is_at_batch_start="batch" in self._notes)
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
        return {"folders": folders, "rows": loggers.count_rows(self._trainer.loggers)}

    def _model_checkpoints(self) -> list[Any]:
        return [each for each in self._trainer.checkpoint_callbacks if hasattr(each, "best_k_models")]

    def _limits(self) -> list[Any]:
        return [self._trainer.max_epochs, self._trainer.max_steps]
