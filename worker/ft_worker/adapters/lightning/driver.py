"""One `trainer.fit` as a `Session`: it decides whether that is possible, and passes on what Lightning's loops do."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import SubsetRandomSampler

from ft_worker import distributed
from ft_worker.adapters import auto_session, patching
from ft_worker.adapters.attributes.kinds import STATE_ERRORS
from ft_worker.adapters.auto_session import Claim
from ft_worker.adapters.lightning import loggers, private, rows
from ft_worker.adapters.lightning.dataloader import ResumableLoaders
from ft_worker.adapters.lightning.loops import FitLoops, conditions_of_load
from ft_worker.adapters.lightning.state import TrainerState
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.errors import CheckpointError, SaveFailed
from ft_worker.identity.identity import IdentityCheck
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.monitor.sections import in_checkpoint_section
from ft_worker.state.state import State
from ft_worker.training.coordinator import stop_signals
from ft_worker.training.heap_scan import Surroundings, of_wrappers
from ft_worker.training.schedule import Schedule
from ft_worker.training.session import Session

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


@contextlib.contextmanager
def attached(trainer: Any, claim: Claim, schedule: Schedule, monitor: RankMonitorClient) -> Iterator[None]:
    """Enter it in the `setup` hook, since `configure_optimizers` may already begin the first pass over the data."""
    with contextlib.ExitStack() as undo:
        if problem := _problem_with(trainer):
            _go_on_unsaved(trainer, monitor, problem)
        elif not trainer.fast_dev_run:
            undo.enter_context(private.listening(trainer, fit := _Fit(trainer, claim, schedule, monitor)))
            patching.wrap(undo, trainer, "save_checkpoint", fit.save)
        patching.wrap(undo, trainer, "save_checkpoint", functools.partial(in_checkpoint_section, monitor))
        yield


def _problem_with(trainer: Any) -> str | None:
    package, strategy = private.package_of(trainer), trainer.strategy
    if not private.is_supported(package):
        versions = " to ".join(dict.fromkeys(f"{major}.{minor}" for major, minor in (private.OLDEST, private.NEWEST)))
        return f"{package.__name__} is {package.__version__}, and the supported versions are {versions}"
    kinds = tuple(getattr(package.strategies, name, ()) for name in _STRATEGIES)
    if not isinstance(strategy, kinds) or strategy.handles_gradient_accumulation or strategy.root_device.type == "xla":
        return f"{type(strategy).__name__} is not supported"
    if trainer.world_size != distributed.world_size():
        return f"the Trainer uses {trainer.world_size} of the job's {distributed.world_size()} ranks"
    return None


def _go_on_unsaved(trainer: Any, monitor: RankMonitorClient, problem: str) -> None:
    auto_session.go_on_unsaved(monitor, f"trainer.fit sends heartbeats, but is not saved or resumed: {problem}.")
    rows.forget_rows(None, trainer.loggers)


class _Fit:
    def __init__(self, trainer: Any, claim: Claim, schedule: Schedule, monitor: RankMonitorClient) -> None:
        self._trainer, self._claim, self._schedule, self._monitor = trainer, claim, schedule, monitor
        self._supply = ResumableLoaders(lambda: monitor.heartbeat_writer.excuse_silence())
        self._loads: dict[str, str] = {}
        self._is_loading = self._is_pass_owed = False
        self._optimizers: list[torch.optim.Optimizer] = []
        self._session: Session | None = None
        self._loops: FitLoops | None = None
        self._is_finished = False

    @property
    def is_unfinished(self) -> bool:
        return self._loops is not None and self._loops.is_unfinished

    @property
    def is_in_mid_epoch(self) -> bool:
        return self._loops is not None and self._loops.is_in_mid_epoch

    def run_stage(self, plain: Callable[[], Any]) -> Any:
        trainer, claim = self._trainer, self._claim
        # The data say which fit this is. Their first pass draws random numbers, and so waits for its usual turn.
        self._supply.is_parked = True
        self._is_pass_owed = private.make_loaders(trainer)
        self._supply.is_parked = False
        check, problem = self._gather_state()
        problem, checkpoints = claim.make(check, problem)
        if problem or check is None:
            _go_on_unsaved(trainer, self._monitor, problem)
            return plain()
        self._optimizers = list(trainer.optimizers)
        loggers.leave_others(trainer, claim.loggers)
        self._monitor.shutdown_workload_monitoring()  # a tuner's steps have started it
        self._session = session = Session(self._state, self._schedule, self._monitor, self._make_loops, self._survey)
        try:
            session.enter(checkpoints.root, checkpoints, check)
            assert self._loops is not None
            claim.confirm(check, loggers.notes_on(trainer))
            self._loops.set_out()
            result = plain()
            self._finish()
        except BaseException as error:
            self._leave(error)
            raise
        self._leave(None)
        return result

    def run_loop(self, plain: Callable[[], None]) -> None:
        if self._is_pass_owed and not (self._loops is not None and self._loops.is_resuming):
            self._load(functools.partial(private.begin_pass, self._trainer))
        plain()

    def check_sanity(self, plain: Callable[[], None]) -> None:
        if self._loops is None or not self._loops.is_resuming:
            plain()

    def load_data(self, kind: str, plain: Callable[[], None]) -> None:
        if self._loops is not None and self._loops.is_resuming and private.loaders_of(self._trainer, kind):
            return  # a reload that is due belongs after the arrival
        self._loads[kind] = conditions_of_load(self._trainer)
        self._load(plain)

    def begin_training(self, plain: Callable[[], None]) -> None:
        plain()
        if self._loops is not None:
            self._state.attributes.track_hook_results(is_of_epoch=False)
            if not self._loops.is_in_mid_epoch:
                self._loops.arrive()

    def begin_epoch(self, plain: Callable[[], None]) -> None:
        plain()
        if self._loops is not None:
            self._state.attributes.track_hook_results(is_of_epoch=True)

    def begin_batches(self, plain: Callable[[], None]) -> None:
        plain()
        if self._loops is not None:
            self._loops.begin_batches()

    def end_batch(self, plain: Callable[[], None]) -> None:
        if loops := self._loops_if_sound():
            self._state.state_filter.is_training = True
            loops.end_batch(plain)
        else:
            plain()

    def end_epoch(self, plain: Callable[[], None]) -> None:
        plain()
        if loops := self._loops_if_sound():
            loops.end_epoch()

    def save(self, plain: Callable[[], None]) -> None:
        if self._session is not None:
            self._session.check_finite()
        plain()

    def tap(self, loaders: list[Any]) -> list[Any]:
        epoch = private.epoch_of(self._trainer)
        if self._is_loading:  # Lightning sets the epoch after it has begun this pass
            private.set_sampler_epoch(self._trainer, loaders, epoch)
        return self._supply.taps(loaders, epoch)

    def before_fetch_ahead(self) -> None:
        self._supply.note_fetch()

    def _load(self, plain: Callable[[], None]) -> None:
        self._is_loading = True
        with shielding_forked_workers(set() if self._session else set(stop_signals())):
            plain()
        self._is_loading = False

    def _gather_state(self) -> tuple[IdentityCheck | None, str]:
        """Or say why not. A script that has not asked for any of this must run even where it cannot be had."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            return None, "the module has lazy parameters"
        data = _data_of(private.loaders_of(trainer, "train"))
        if trainer.ckpt_path and trainer.reload_dataloaders_every_n_epochs:  # they are those of that file's epoch
            data = []
        on_loss = functools.partial(auto_session.lose_attribute, self._monitor, "on_train_start")
        try:
            self._state = state = TrainerState(trainer, on_loss)
            if cause := state.attributes.problem():
                return None, cause
            state.inspect()
            schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
            return self._claim.check_for(state, schedulers, data, _settings_of(trainer)), ""
        except (CheckpointError, OSError, *STATE_ERRORS) as error:
            return None, str(error) if isinstance(error, CheckpointError | OSError) else repr(error)

    def _make_loops(self, *arguments: Any) -> FitLoops:
        self._loops = FitLoops(self._trainer, self._supply, self._loads, self._state.attributes, *arguments)
        return self._loops

    def _survey(self, state: State) -> Surroundings:
        model = self._trainer.strategy.model
        wrappers = [model] if isinstance(model, DistributedDataParallel) else []
        return of_wrappers(state, wrappers)

    def _loops_if_sound(self) -> FitLoops | None:
        if self._loops is not None and self._trainer.optimizers != self._optimizers:
            text = f"the script has replaced its optimizers by step {self._trainer.global_step}"
            self._leave(None)
            auto_session.go_on_unsaved(self._monitor, f"{text}. Nothing is saved from here on, and a resume goes back.")
        return self._loops

    def _finish(self) -> None:
        if self._loops is None or self._session is None:
            return
        self._loops.end_training()
        self._is_finished = True
        try:
            self._session.finish()
        except SaveFailed:  # it has been reported
            if not self._claim.is_unasked:
                raise

    def _leave(self, error: BaseException | None) -> None:
        session, self._session, self._loops = self._session, None, None
        if session is not None:
            session.leave(error)
            self._claim.end(loggers.notes_on(self._trainer, has_ended=True), is_finished=self._is_finished)


def _data_of(loaders: list[Any]) -> list[Any]:
    """Folds may share a dataset, and differ only in their samplers."""
    subsets = [each.indices for each in map(private.own_sampler, loaders) if isinstance(each, SubsetRandomSampler)]
    return [getattr(each, "dataset", each) for each in loaders] + subsets


def _settings_of(trainer: Any) -> dict[str, Any]:
    data = {"data": getattr(trainer.datamodule, "hparams", {}), "gradient_clip": trainer.gradient_clip_val}
    return {"module": trainer.lightning_module.hparams, **data}
