"""The `Driver` for Lightning: it puts one `trainer.fit` in an `AutoSession`, and passes on what its loops do."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import SubsetRandomSampler

from ft_worker import distributed
from ft_worker.adapters import patching, releases
from ft_worker.adapters.auto_session import AutoSession, Driver, Fit, use_heartbeats_only
from ft_worker.adapters.fit_records import LoggerRecord
from ft_worker.adapters.framework_session import FrameworkSession, Resume
from ft_worker.adapters.lightning import loggers, private
from ft_worker.adapters.lightning.dataloader import ResumableLoaders
from ft_worker.adapters.lightning.fallback import LightningFallback
from ft_worker.adapters.lightning.loops import LightningLoops, conditions_of_load
from ft_worker.adapters.lightning.state import LightningState
from ft_worker.data.workers import shielding_forked_workers
from ft_worker.errors import CheckpointError
from ft_worker.identity.schedules import Schedules
from ft_worker.monitor.sections import in_checkpoint_section
from ft_worker.training.coordinator import stop_signals
from ft_worker.training.session import Session

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy")


def attach(undo: contextlib.ExitStack, trainer: Any, fit: Fit, resume: Resume | None) -> LightningFallback | None:
    """Call it in the `setup` hook, since `configure_optimizers` may already begin the first pass over the data.

    `resume` is None if `Trainer.fit` is not patched, so that nothing could give it a checkpoint.
    """
    fallback = None

    def use_heartbeats(problem: str) -> None:
        use_heartbeats_only(fit.monitor, LightningDriver.name, problem)
        loggers.drop_rows(None, trainer.loggers)

    if trainer.world_size != distributed.world_size():
        use_heartbeats(f"the Trainer uses {trainer.world_size} of the job's {distributed.world_size()} ranks")
    elif not trainer.fast_dev_run:
        fall_back: Callable[[str], None] = use_heartbeats
        if resume is not None:
            session = FrameworkSession(undo, LightningDriver.name, "Lightning", fit, resume)
            fallback, fall_back = LightningFallback(undo, trainer, session, resume), session.use
        if problem := _why_unsupported(trainer) or (resume and resume.problem):
            fall_back(problem)
        else:
            private.add_listener(undo, trainer, driver := LightningDriver(trainer, fit, fall_back))
            patching.wrap(undo, trainer, "save_checkpoint", driver.save)
            patching.wrap(undo, trainer.strategy, "load_optimizer_state_dict", driver.before_own_load)
    patching.wrap(undo, trainer, "save_checkpoint", functools.partial(in_checkpoint_section, fit.monitor))
    return fallback


def _why_unsupported(trainer: Any) -> str:
    """Return what rules out patching the loops at all, or ""."""
    package, strategy = private.package_of(trainer), trainer.strategy
    if problem := releases.problem(package, private.RELEASES):
        return problem
    kinds = tuple(getattr(package.strategies, name, ()) for name in _STRATEGIES)
    if not isinstance(strategy, kinds) or strategy.handles_gradient_accumulation or strategy.root_device.type == "xla":
        return f"its strategy is {type(strategy).__name__}"
    return ""


class LightningDriver(Driver[LightningLoops]):
    name, first_hook = "trainer.fit", "on_train_start"

    def __init__(self, trainer: Any, fit: Fit, fall_back: Callable[[str], None]) -> None:
        self._trainer, self._session = trainer, AutoSession(self, fit, fall_back)
        self._loaders = ResumableLoaders(lambda: fit.monitor.heartbeat_writer.excuse_silence())
        self._is_loading = self._has_put_off_first_pass = False

    # What the session asks

    def problem(self) -> str:
        is_lazy = any(map(torch.nn.parameter.is_lazy, self._trainer.lightning_module.parameters()))
        return "the module has lazy parameters" if is_lazy else ""

    def state(self, on_unsaved: Callable[[str], None]) -> LightningState:
        self._state, self._optimizers = LightningState(self._trainer, on_unsaved), list(self._trainer.optimizers)
        return self._state

    def identity(self) -> tuple[list[Any], dict[str, Any]]:
        trainer = self._trainer
        loaders = private.loaders_of(trainer, "train")
        if trainer.ckpt_path and trainer.reload_dataloaders_every_n_epochs:  # they are those of that file's epoch
            loaders = []
        data = [getattr(each, "dataset", each) for each in loaders]
        # Folds may share a dataset, and differ only in their samplers.
        data += [each.indices for each in map(private.own_sampler, loaders) if isinstance(each, SubsetRandomSampler)]
        settings = {
            "module": trainer.lightning_module.hparams,
            "data": getattr(trainer.datamodule, "hparams", {}),
            "gradient_clip": trainer.gradient_clip_val,
        }
        return data, settings

    def schedules(self) -> Schedules:
        schedulers = [each.scheduler for each in self._trainer.lr_scheduler_configs]
        return Schedules(private.real_optimizers(self._trainer), schedulers)

    def scheduler_steps(self, scheduler: object, progress: dict[str, Any]) -> int:
        config = next(each for each in self._trainer.lr_scheduler_configs if each.scheduler is scheduler)
        _, epoch, _, done = progress["position"]
        epoch += done == progress["lightning"]["batches"]  # it steps with the epoch's last batch
        return int((progress["step"] if config.interval == "step" else epoch) // config.frequency)

    def on_fit_found(self, records: list[LoggerRecord]) -> None:
        loggers.undo_wrong_moves(self._trainer, records)

    def loops(self, session: Session[Any]) -> LightningLoops:
        self._fit_session = session
        return LightningLoops(session, self._trainer, self._loaders, self._state.attributes)

    def ddp_modules(self) -> list[DistributedDataParallel]:
        model = self._trainer.strategy.model
        return [model] if isinstance(model, DistributedDataParallel) else []

    def logger_records(self, *, has_ended: bool) -> list[LoggerRecord]:
        return loggers.records_of(self._trainer, has_ended=has_ended)

    # What Lightning's loops call in the place of `original`, through `private.add_listener`

    @property
    def is_unfinished(self) -> bool:
        """Whether a resumed fit has hooks left to run, even if its counters are at their limits."""
        return (loops := self._session.loops) is not None and loops.is_unfinished

    @property
    def is_in_mid_epoch(self) -> bool:
        return (loops := self._session.loops) is not None and loops.is_in_mid_epoch

    def run_stage(self, original: Callable[[], Any]) -> Any:
        # The session needs the loaders now, to identify the fit. Their first pass draws random numbers, so it waits.
        self._loaders.yields_nothing = True
        self._has_put_off_first_pass = private.make_loaders(self._trainer)
        self._loaders.yields_nothing = False
        with self._session:
            if (loops := self._session.loops) is not None and loops.is_resuming:
                loops.begin_fast_forward()
            elif lost := getattr(self._trainer, "ft_abandoned_start", None):
                raise CheckpointError(
                    f"the fit must begin again, and a rollback has abandoned its ckpt_path {lost}, which it had "
                    "written itself. Give it another, or none"
                )
            else:
                loggers.drop_rows(None, self._trainer.loggers)
            if loops is not None and self._trainer.is_global_zero:
                folder, has_gone_back = self._fit_session.folder, bool(self._fit_session.rollbacks)
                loggers.cut_abandoned_events(self._trainer.loggers, folder, has_gone_back, loops.saved_at)
            result = original()
            if loops := self._session.loops:
                loops.end_training()
        return result

    def run_loop(self, original: Callable[[], None]) -> None:
        if self._has_put_off_first_pass and not self._is_resuming():
            self._load(functools.partial(private.begin_pass, self._trainer))
        original()

    def check_sanity(self, original: Callable[[], None]) -> None:
        if not self._is_resuming():
            original()

    def load_data(self, kind: str, original: Callable[[], None]) -> None:
        if self._is_resuming() and private.loaders_of(self._trainer, kind):
            return  # a reload that is due belongs after the fast-forward
        self._loaders.loads[kind] = conditions_of_load(self._trainer)
        self._load(original)

    def begin_training(self, original: Callable[[], None]) -> None:
        original()
        if loops := self._session.loops:
            self._state.attributes.track_hook_results(is_of_epoch=False)
            if not loops.is_in_mid_epoch:
                loops.restore_position()

    def begin_epoch(self, original: Callable[[], None]) -> None:
        original()
        if self._session.loops:
            self._state.attributes.track_hook_results(is_of_epoch=True)

    def begin_batches(self, original: Callable[[], None]) -> None:
        original()
        if loops := self._session.loops:
            loops.begin_batches()

    def end_batch(self, original: Callable[[], None]) -> None:
        if loops := self._loops_if_resumable():
            self._state.state_filter.is_training = True
            loops.end_batch(original)
        else:
            original()

    def end_epoch(self, original: Callable[[], None]) -> None:
        original()
        if loops := self._loops_if_resumable():
            loops.end_epoch()

    def before_own_load(self, original: Callable[[], None]) -> None:
        self._session.before_own_load(original)

    def save(self, original: Any) -> None:
        self._session.check_finite()
        self._session.note_own_checkpoint(original.args[0] if original.args else original.keywords["filepath"])
        original()

    def wrap_loaders(self, loaders: list[Any]) -> list[Any]:
        epoch = private.epoch_of(self._trainer)
        if self._is_loading:  # Lightning sets the epoch after it has begun this pass
            private.set_sampler_epoch(self._trainer, loaders, epoch)
        return self._loaders.wrap(loaders, epoch)

    def before_fetch_ahead(self) -> None:
        self._loaders.before_fetch_ahead()

    def _is_resuming(self) -> bool:
        return (loops := self._session.loops) is not None and loops.is_resuming

    def _load(self, make_loaders: Callable[[], None]) -> None:
        """Make the loaders. Workers that they start before the session has begun must survive a stop signal too."""
        self._is_loading = True
        with shielding_forked_workers(set() if self._session.loops else set(stop_signals())):
            make_loaders()
        self._is_loading = False

    def _loops_if_resumable(self) -> LightningLoops | None:
        problem = self._session.problem_with_groups()
        if self._session.loops and self._trainer.optimizers != self._optimizers:
            problem = "the script has replaced its optimizers"
        if problem:
            step = self._trainer.global_step
            self._session.give_up(f"{problem} by step {step}. Nothing is saved from here on, and a resume goes back.")
        return self._session.loops
