"""One `trainer.train` as a `Session`: it enters and leaves that, and passes on what Trainer's loop does."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ft_worker import distributed
from ft_worker.adapters import auto_session, patching
from ft_worker.adapters.auto_session import Claim
from ft_worker.adapters.transformers import private
from ft_worker.adapters.transformers.loops import TrainingLoops
from ft_worker.adapters.transformers.own_checkpoints import Saves
from ft_worker.adapters.transformers.private import Epoch, Figures, Plain
from ft_worker.adapters.transformers.state import TrainingState
from ft_worker.distributed import Peers
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.state.state import State
from ft_worker.training.heap_scan import Surroundings, of_wrappers
from ft_worker.training.schedule import Schedule
from ft_worker.training.session import Session

_SAVE_EVERY, _KEEP = "10m", 2
_HYPERPARAMETERS = (
    *("seed", "data_seed", "max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha"),
    *("lr_scheduler_type", "lr_scheduler_kwargs"),
)


class Training:
    def __init__(self, trainer: Any, claim: Claim, monitor: RankMonitorClient, saves: Saves) -> None:
        self._trainer, self._claim, self._monitor, self._saves = trainer, claim, monitor, saves
        self._start = 0, 0  # the epoch and batch of the checkpoint that Trainer has loaded
        self._epoch = -1  # the last that Trainer has begun
        self._session: Session | None = None
        self._loops: TrainingLoops | None = None
        self._members: list[object] = []
        self._has_resumed = self._has_checked = self._is_finished = False

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            patching.wrap(undo, self._trainer.callback_handler, "call_event", self._on_event)
            undo.enter_context(private.listening(self._trainer, self))
            try:
                yield
            except BaseException as error:
                self._leave(error)
                raise
            self._leave(None)

    def choose_start(self, epoch: int, batches: int) -> None:
        self._start = epoch, batches

    def run_epoch(self, epoch: Epoch) -> None:
        if self._is_skipped():
            if self._loops is not None and self._loops.output is not None:
                self._trainer.control.should_training_stop = True
        elif self._loops is None:
            epoch.run_plain(self._start)
        else:
            self._loops.run_epoch(epoch, self._start)

    def follow_step(self, plain: Plain, figures: Figures) -> None:
        if self._loops is None:
            plain()
        else:
            self._loops.follow_step(plain, figures, self._is_sound)

    def evaluate(self, plain: Plain) -> Any:
        return {} if self._loops is not None and self._loops.is_resuming else plain()  # as for `eval_on_start`

    def save(self, plain: Plain) -> None:
        if self._session is not None:
            self._session.check_finite()
        self._saves.write(plain)

    def finalize(self, plain: Plain) -> Any:
        if (loops := self._loops) is not None and loops.output is not None:
            output = self._finalize_again(plain, loops.output)
            loops.arrive()
        else:
            if loops is not None:
                loops.arrive()  # if the limits are now below the position
            if self._has_resumed:
                self._saves.forget_lost_best()
            output = plain()
            if loops is not None:
                loops.end_training((output.global_step, output.training_loss, _plain_numbers(output.metrics)))
        if self._session is not None and self._is_sound():
            self._is_finished = True
            with contextlib.suppress(SaveFailed):  # it has been reported
                self._session.finish()
        return output

    def _finalize_again(self, plain: Plain, saved: tuple[Any, ...]) -> Any:
        """Run the callbacks and the clean-up, but log nothing, and neither load nor delete a checkpoint."""
        state = self._trainer.state
        with contextlib.ExitStack() as undo:
            patching.wrap(undo, self._trainer, "log", lambda _: None)
            undo.callback(setattr, state, "best_model_checkpoint", state.best_model_checkpoint)
            state.best_model_checkpoint = None
            return type(plain())(*saved)

    def _on_event(self, plain: Any) -> Any:
        event, loops = plain.args[0], self._loops
        if event == "on_epoch_begin":
            self._epoch += 1
            if self._is_skipped():
                return self._trainer.control
            if loops is None:
                return plain()
            control = loops.begin_epoch(plain)
            self._state.attributes.track_hook_results(is_of_epoch=True)
            return control
        control = plain()
        if event == "on_train_begin":
            self._enter()
        elif event in ("on_substep_end", "on_step_end") and loops is not None:
            loops.end_batch(has_stepped=event == "on_step_end")
        return control

    def _is_skipped(self) -> bool:
        if self._loops is None or not self._has_resumed:
            return self._epoch < self._start[0]
        first = self._loops.epoch_to_resume
        return self._loops.is_resuming and (first is None or self._epoch < first)

    def _enter(self) -> None:
        trainer, claim, check = self._trainer, self._claim, None
        problem = problem_once_prepared(trainer) or ""
        on_loss = functools.partial(auto_session.lose_attribute, self._monitor, "on_train_begin")
        try:
            if not problem:
                self._state = state = TrainingState(trainer, on_loss)
                problem = state.attributes.problem()
            if not problem:
                state.inspect()
                check = claim.check_for(state, [trainer.lr_scheduler], [trainer.train_dataset], _settings_of(trainer))
        except Exception as error:  # a script that has not asked for any of this must run even where it cannot be had
            problem = str(error) if isinstance(error, CheckpointError) else repr(error)
        problem, checkpoints = claim.make(check, problem)
        if problem or check is None:
            go_on_unsaved(self._monitor, problem)
            return
        self._check, self._members = check, self._members_now()
        schedule = Schedule(_SAVE_EVERY, _KEEP)
        self._monitor.shutdown_workload_monitoring()
        self._session = Session(state, schedule, self._monitor, self._make_loops, self._survey)
        self._session.enter(checkpoints.root, checkpoints, check)
        claim.confirm(check, [])
        assert self._loops is not None
        self._loops.set_out()
        if self._loops.is_resuming:
            self._has_resumed, self._start = True, (-1, 0)  # Trainer must not skip or load anything in a later epoch

    def _make_loops(self, *arguments: Any) -> TrainingLoops:
        self._loops = TrainingLoops(self._trainer, self._check, self._state.attributes, *arguments)
        return self._loops

    def _survey(self, state: State) -> Surroundings:
        wrappers = [each for each in self._trainer.model_wrapped.modules() if isinstance(each, DistributedDataParallel)]
        return of_wrappers(state, wrappers)

    def _members_now(self) -> list[object]:
        trainer, optimizer = self._trainer, private.real_optimizer(self._trainer)
        sizes = [len(each["params"]) for each in optimizer.param_groups]
        return [id(trainer.model), id(optimizer), id(trainer.lr_scheduler), sizes]

    def _is_sound(self) -> bool:
        """Leave the session if a restarted script could not load the state as it is now."""
        if self._session is None:
            return False
        problem = ""
        if self._members_now() != self._members:
            problem = "the script has changed its model, optimizer or scheduler"
        elif not self._has_checked:  # an optimizer makes its state in its first step
            self._has_checked = True
            try:
                self._state.live_tensors()
            except CheckpointError as error:
                problem = str(error)
            problem = Peers.of_default_group().first_problem(problem)
        if problem:
            text = f"nothing is saved from step {self._trainer.state.global_step} on, so a resume goes back before it"
            self._leave(None)
            auto_session.go_on_unsaved(self._monitor, f"{text}: {problem}.")
        return not problem

    def _leave(self, error: BaseException | None) -> None:
        session, self._session, self._loops = self._session, None, None
        if session is not None:
            session.leave(error)
            self._claim.end([], is_finished=self._is_finished)


def _settings_of(trainer: Any) -> dict[str, Any]:
    """Return those of the arguments that the optimizer does not show, and those that a subclass has added."""
    arguments = trainer.args
    stock = next(each for each in type(arguments).__mro__ if each.__module__.startswith("transformers."))
    added = {each.name for each in dataclasses.fields(arguments)} - {each.name for each in dataclasses.fields(stock)}
    return {name: getattr(arguments, name, None) for name in (*_HYPERPARAMETERS, *sorted(added))}


def _plain_numbers(metrics: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metrics.items() if type(value) in (int, float, bool, str)}


# Which trainings can be resumed exactly. Any other runs as it would under torchrun, with heartbeats.


_DISTRIBUTED_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU")
# These update the weights during the backward pass, with state that their `state_dict` does not have.
_HOLLOW_OPTIMIZERS = ("LayerWiseDummyOptimizer", "Lomo", "AdaLomo")


def problem_with(trainer: Any, *, is_trial: bool) -> str | None:
    """What is known before `train` is called. It is the same on all ranks, and asks none of them."""
    if not private.is_supported(version := sys.modules["transformers"].__version__):
        versions = " to ".join(f"{major}.{minor}" for major, minor in (private.OLDEST, private.NEWEST))
        return f"transformers is {version}, and the supported versions are {versions}"
    if is_trial:
        return "it is a trial of a hyperparameter search"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may start it again with other batches"
    if (kind := trainer.accelerator.distributed_type.value) not in _DISTRIBUTED_TYPES:
        return f"Accelerate's distributed type {kind} is not supported"
    if private.has_own_loop(trainer):
        return f"{type(trainer).__name__} has a training loop of its own"
    if (used := trainer.args.world_size) != distributed.world_size():
        return f"the Trainer uses {used} of the job's {distributed.world_size()} ranks"
    return None


def problem_once_prepared(trainer: Any) -> str | None:
    if (name := type(private.real_optimizer(trainer)).__name__) in _HOLLOW_OPTIMIZERS:
        return f"{name} does not give its state"
    if getattr(trainer.model, "is_quantized", False):
        return "the model is quantized"
    if any(isinstance(each, DTensor) for each in trainer.model.parameters()):
        return "the model is sharded"
    return None


def go_on_unsaved(monitor: RankMonitorClient, problem: str) -> None:
    auto_session.go_on_unsaved(monitor, f"trainer.train sends heartbeats, but is not saved or resumed: {problem}.")
