"""The `Driver` for `Trainer`: it puts one `trainer.train` in an `AutoSession`, and passes on what its loop does."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ft_worker import distributed
from ft_worker.adapters import patching, releases
from ft_worker.adapters.auto_session import AutoSession, Driver, Fit
from ft_worker.adapters.transformers import hub_cache, pretrained, private, tensorboard, trl
from ft_worker.adapters.transformers.loops import TrainerLoops
from ft_worker.adapters.transformers.own_checkpoints import OwnCheckpoints
from ft_worker.adapters.transformers.private import Call, Epoch, StepMetrics
from ft_worker.adapters.transformers.state import TrainingState
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError
from ft_worker.identity.schedules import Schedules
from ft_worker.state import quantized
from ft_worker.state.stateful import unwrapped
from ft_worker.training.session import Session

_DISTRIBUTED_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
# These update the weights during the backward pass, with state that their `state_dict` does not have.
_UNSAVEABLE_OPTIMIZERS = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")
# The arguments that make a training what it is, and that its optimizer does not show.
_HYPERPARAMETERS = (
    *("seed", "data_seed", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("lr_scheduler_type", "lr_scheduler_kwargs"),
)


def why_unresumable(trainer: Any, *, is_trial: bool) -> str:
    """Return what rules out any resume, or "". It is the same on all ranks, and asks none of them."""
    if is_trial:
        return "it is a trial of a hyperparameter search"
    if (used := trainer.args.world_size) != distributed.world_size():
        return f"the Trainer uses {used} of the job's {distributed.world_size()} ranks"
    return ""


def why_unsupported(trainer: Any) -> str:
    """As `why_unresumable`, for what rules out patching the loop."""
    if problem := releases.problem(sys.modules["transformers"], private.RELEASES):
        return problem
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may start it again with other batches"
    if (kind := trainer.accelerator.distributed_type.value) not in _DISTRIBUTED_TYPES:
        return f"Accelerate's distributed type is {kind}"
    if private.has_own_loop(trainer):
        return f"{type(trainer).__name__} has a training loop of its own"
    return ""


def settings_of(trainer: Any, *others: str) -> dict[str, Any]:
    """Any argument that a subclass of `TrainingArguments` has added counts too."""
    arguments = trainer.args
    base = next(each for each in type(arguments).__mro__ if each.__module__.startswith("transformers."))
    added = {each.name for each in dataclasses.fields(arguments)} - {each.name for each in dataclasses.fields(base)}
    settings = {name: getattr(arguments, name, None) for name in (*_HYPERPARAMETERS, *others, *sorted(added))}
    model = unwrapped(trainer.model)
    unsaved = {"the digest of the quantized weights": quantized.digest(model)}
    return unsaved | settings | {"peft_config": getattr(model, "peft_config", {})}


class TrainerDriver(Driver[TrainerLoops]):
    name, first_hook = "trainer.train", "on_train_begin"

    def __init__(
        self,
        undo: contextlib.ExitStack,
        trainer: Any,
        fit: Fit,
        own_checkpoints: OwnCheckpoints,
        fall_back: Callable[[str], None],
    ) -> None:
        """Patch the Trainer until `undo` closes. The session begins after `on_train_begin`, and ends with `undo`."""
        self._trainer, self._own_checkpoints = trainer, own_checkpoints
        self._session, self._undo = AutoSession(self, fit, fall_back), undo
        self._start = 0, 0  # the epoch and batch of the checkpoint that Trainer has loaded
        self._epoch = -1  # the last that Trainer has begun
        self._has_resumed = self._has_checked_state = False
        patching.wrap(undo, trainer.callback_handler, "call_event", self._on_event)
        patching.wrap(undo, trainer, private.LOAD_OPTIMIZER, self._session.before_own_load)
        private.add_listener(undo, trainer, self)

    # What the session asks

    def problem(self) -> str:
        if (name := type(unwrapped(self._trainer.optimizer)).__name__) in _UNSAVEABLE_OPTIMIZERS:
            return f"{name} does not give its state"
        if any(isinstance(each, DTensor) for each in self._trainer.model.parameters()):
            return "the model is sharded"
        return quantized.problem(self._trainer.model) or trl.problem(self._trainer)

    def state(self, on_unsaved: Callable[[str], None]) -> TrainingState:
        self._state, self._structure = TrainingState(self._trainer, on_unsaved), self._structure_now()
        return self._state

    def identity(self) -> tuple[list[Any], dict[str, Any]]:
        trainer = self._trainer
        return [trainer.train_dataset], trl.digests(trainer) | settings_of(trainer)

    def schedules(self) -> Schedules:
        return Schedules([unwrapped(self._trainer.optimizer)], [self._trainer.lr_scheduler])

    def scheduler_steps(self, scheduler: object, progress: dict[str, Any]) -> int:
        return int(progress["step"])

    def loops(self, session: Session[Any]) -> TrainerLoops:
        self._folder, self._check = session.folder, session.check
        return TrainerLoops(session, self._trainer, session.check, self._state.attributes)

    def ddp_modules(self) -> list[DistributedDataParallel]:
        return [each for each in self._trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel)]

    # What Trainer's loop calls in the place of `original`, through `private.add_listener`

    def choose_start(self, epoch: int, batches: int) -> None:
        """Trainer would start there. It is made to count its epochs from 0 instead, and `run_epoch` skips."""
        self._start = epoch, batches

    def run_epoch(self, epoch: Epoch) -> None:
        self._run_epoch(epoch)
        while (loops := self._session.loops) and loops.needs_epoch_after(epoch.number):
            self._run_epoch(epoch := epoch.begin_next())

    def _run_epoch(self, epoch: Epoch) -> None:
        loops = self._session.loops
        if self._is_epoch_skipped():
            if loops is not None and loops.output is not None:
                self._trainer.control.should_training_stop = True
        elif loops is None:
            epoch.run_original(self._start)
        else:
            loops.run_epoch(epoch, self._start)

    def follow_step(self, original: Call, metrics: StepMetrics) -> None:
        """`original` logs, evaluates and saves, as far as those are due after a step or an epoch."""
        if loops := self._session.loops:
            loops.follow_step(original, metrics, self._is_still_resumable)
        else:
            original()

    def evaluate(self, original: Call) -> Any:
        """An earlier attempt has made any evaluation that comes during the fast-forward, as `eval_on_start` does."""
        return {} if (loops := self._session.loops) and loops.is_resuming else original()

    def save(self, original: Call) -> None:
        self._session.check_finite()
        self._session.note_own_checkpoint(self._own_checkpoints.next_path)
        original()

    def finalize(self, original: Call) -> Any:
        if (loops := self._session.loops) and loops.output is not None:
            output = self._finalize_again(original, loops.output)
            loops.restore_position()
        else:
            if loops:
                loops.restore_position()  # if the limits are now below the position
            if self._has_resumed:
                self._own_checkpoints.forget_lost_best()
            output = original()
            if loops:
                metrics = {key: each for key, each in output.metrics.items() if type(each) in (int, float, bool, str)}
                loops.end_training((output.global_step, output.training_loss, metrics))
        self._is_still_resumable()  # or there is no last save
        return output

    def _finalize_again(self, original: Call, saved: tuple[Any, ...]) -> Any:
        """Run the callbacks and the clean-up, but log nothing, and neither load nor delete a checkpoint."""
        state = self._trainer.state
        with contextlib.ExitStack() as undo:
            patching.wrap(undo, self._trainer, "log", lambda _: None)
            undo.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
            state.best_model_checkpoint = None
            return type(original())(*saved)

    def _on_event(self, original: Any) -> Any:
        event, loops = original.args[0], self._session.loops
        if event == "on_epoch_begin":
            self._epoch += 1
            if self._is_epoch_skipped():
                return self._trainer.control
            if loops is None:
                return original()
            control = loops.begin_epoch(original)
            self._state.attributes.track_hook_results(is_of_epoch=True)
            return control
        if event == "on_epoch_end" and loops is not None:
            loops.end_epoch()
        control = original()
        if event == "on_train_begin":
            self._begin_session()
        elif event in ("on_substep_end", "on_step_end") and loops is not None:
            loops.end_batch(has_stepped=event == "on_step_end")
        return control

    def _begin_session(self) -> None:
        self._undo.enter_context(self._session)
        if loops := self._session.loops:
            hub_cache.on_training_begun()
            if distributed.rank() == 0:
                pretrained.keep(self._trainer, self._folder, is_restart=self._check.saved == self._check.identity)
                tensorboard.continue_log(self._trainer, self._folder, loops.is_undone if loops.is_resuming else None)
            loops.begin_training()
            if loops.is_resuming:  # Trainer must not skip or load anything in a later epoch
                self._has_resumed, self._start = True, (-1, 0)

    def _is_epoch_skipped(self) -> bool:
        if (loops := self._session.loops) is None or not self._has_resumed:
            return self._epoch < self._start[0]
        return loops.is_resuming and (loops.epoch_to_resume is None or self._epoch < loops.epoch_to_resume)

    def _structure_now(self) -> list[object]:
        trainer, optimizer = self._trainer, unwrapped(self._trainer.optimizer)
        return [id(trainer.model), id(optimizer), id(trainer.lr_scheduler)]

    def _is_still_resumable(self) -> bool:
        """Give the session up if a restarted script could not load the state as it is now."""
        if self._session.loops is None:
            return False
        problem = self._session.problem_with_groups()
        if self._structure_now() != self._structure:
            problem = "the script has changed its model, optimizer or scheduler"
        elif not problem and not self._has_checked_state:  # an optimizer makes its state in its first step
            self._has_checked_state = True
            try:
                self._state.live_tensors()
            except CheckpointError as error:
                problem = str(error)
            problem = Peers.of_default_group().first_problem(problem)
        if problem:
            step = self._trainer.state.global_step
            self._session.give_up(f"nothing is saved from step {step} on, so a resume goes back before it: {problem}.")
        return not problem
