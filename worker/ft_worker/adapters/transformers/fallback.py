"""Has Trainer write its own checkpoints for a `FrameworkSession`, through `TrainerControl`.

Those that the script has not asked for go to the fit's folder. In its output folder they would push the script's own
out under `save_total_limit`, or else pile up.
"""

import contextlib
import functools
import time
from pathlib import Path
from typing import Any

import torch

from ft_worker import distributed
from ft_worker.adapters import patching
from ft_worker.adapters.framework_session import FrameworkSession
from ft_worker.adapters.transformers import hub_cache, private, tensorboard
from ft_worker.adapters.transformers.own_checkpoints import OwnCheckpoints
from ft_worker.adapters.transformers.private import Call
from ft_worker.state.stateful import unwrapped

_AFTER_TORCHS_OWN = 97  # a priority among `torch.load`'s ways to place a tensor


@functools.cache
def allow_loading_on_cpu_ranks() -> None:
    """With several ranks on the CPU, Trainer loads its optimizer to the device "cpu:0", which `torch.load` refuses."""
    torch.serialization.register_package(
        _AFTER_TORCHS_OWN, lambda _: None, lambda storage, device: storage if device.startswith("cpu:") else None
    )


class TrainerFallback:
    def __init__(
        self,
        undo: contextlib.ExitStack,
        trainer: Any,
        session: FrameworkSession,
        own: OwnCheckpoints,
        notes: dict[str, Any],
    ) -> None:
        self._trainer, self._session, self._own, self._saved_notes = trainer, session, own, notes
        self._redirection = undo.enter_context(contextlib.ExitStack())
        self._folder: Path | None = None  # while a save is under way that the script has not asked for
        self._error: Exception | None = None
        self._began, self._has_put_off, self._has_checked_optimizer = 0.0, False, False
        patching.wrap(undo, trainer.callback_handler, "call_event", self._on_event)
        if hasattr(trainer, private.SAVE):
            patching.wrap(undo, trainer, private.SAVE, self._save)
        if hasattr(trainer, private.LOAD_OPTIMIZER):
            patching.wrap(undo, trainer, private.LOAD_OPTIMIZER, self._load_optimizer)

    def _load_optimizer(self, original: Call) -> None:
        self._check_optimizer(is_loaded=getattr(self._trainer, "is_deepspeed_enabled", False))
        original()

    def _check_optimizer(self, *, is_loaded: bool) -> None:
        if not self._has_checked_optimizer:
            self._has_checked_optimizer, scheduler = True, self._trainer.lr_scheduler
            schedulers = [getattr(scheduler, "scheduler", scheduler)]  # inside Accelerate's wrapper
            self._session.check_optimizers([unwrapped(self._trainer.optimizer)], schedulers, may_retune=not is_loaded)

    def _on_event(self, original: Any) -> Any:
        event = original.args[0]
        self._redirection.close()  # callbacks see the script's arguments
        if self._folder is not None and event != "on_log":
            self._end_our_save(self._folder, is_written=event == "on_save")
            if event == "on_save":
                return self._trainer.control
        control = original()
        if event == "on_epoch_begin" and self._session.problem:
            self._check_optimizer(is_loaded=True)
            self._begin()
        elif event == "on_train_end":
            self._session.finish([])
        elif event == "on_step_end" and self._session.is_running:
            self._end_step(control)
        elif event == "on_save" and self._session.is_running:
            self._end_scripts_save(control)
        if self._folder is not None:
            self._redirect(self._folder)
        return control

    def _begin(self) -> None:
        session, step = self._session, self._trainer.state.global_step
        session.begin(step, [])
        for callback, count in zip(self._early_stops(), self._saved_notes.get("patience", ()), strict=False):
            callback.early_stopping_patience_counter = count  # which Trainer does not restore by default
        hub_cache.on_training_begun()
        if session.is_running and distributed.rank() == 0:
            tensorboard.continue_log(self._trainer, session.folder, (lambda event: event.step > step) if step else None)

    def _end_step(self, control: Any) -> None:
        """A step that ends the training is never saved, since Trainer would take one more after loading it."""
        state, session = self._trainer.state, self._session
        session.count_step(state.global_step)
        self._began = time.monotonic()
        if control.should_training_stop:
            return
        is_last_but_one = state.global_step == state.max_steps - 1  # all that a restart after the training redoes
        if not session.at_boundary(state.global_step) and not is_last_but_one:
            return
        if control.should_save and not self._is_model_only():
            return  # the script's will do
        # Trainer does not make up for an evaluation, a save or an epoch's end that was due after the step it loads.
        is_busy = control.should_evaluate or control.should_save
        if (is_busy or float(state.epoch).is_integer()) and not self._has_put_off and not is_last_but_one:
            self._has_put_off = True
        elif not is_busy or session.is_stopping:
            control.should_evaluate, control.should_save = False, True
            self._folder, self._has_put_off = session.new_folder(state.global_step), False

    def _redirect(self, folder: Path) -> None:
        arguments = {
            "output_dir": str(folder),
            "save_total_limit": None,
            "save_only_model": False,
            "push_to_hub": False,
        }
        for owner, values in (self._trainer.args, arguments), (self._trainer.state, {"best_global_step": None}):
            for name in values.keys() & vars(owner).keys():
                self._redirection.callback(vars(owner).__setitem__, name, vars(owner)[name])
                vars(owner)[name] = values[name]  # some releases freeze the arguments

    def _save(self, original: Call) -> None:
        if self._folder is None:
            self._began = time.monotonic()
            self._own.write(original)
            return
        try:
            original()
        except Exception as error:
            self._error = error

    def _end_our_save(self, folder: Path, *, is_written: bool) -> None:
        step, error = self._trainer.state.global_step, self._error
        self._folder, self._error, self._trainer.control.should_save = None, None, False
        error = error if is_written else RuntimeError("its loop does not heed TrainerControl.should_save")
        self._session.on_saved(step, folder / f"checkpoint-{step}", self._began, self._notes(), error)

    def _end_scripts_save(self, control: Any) -> None:
        arguments, step = self._trainer.args, self._trainer.state.global_step
        if not self._is_model_only() and not control.should_training_stop:
            self._has_put_off = False
            path = Path(arguments.output_dir, f"checkpoint-{step}")
            self._session.on_saved(step, path, self._began, self._notes(), None)

    def _notes(self) -> dict[str, Any]:
        return {"patience": [each.early_stopping_patience_counter for each in self._early_stops()]}

    def _early_stops(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if hasattr(each, "early_stopping_patience_counter")]

    def _is_model_only(self) -> bool:
        return getattr(self._trainer.args, "save_only_model", False)
