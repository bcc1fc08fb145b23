"""Patches `Trainer.train`, so that each call sends heartbeats, and is saved and resumed where that is possible."""

import contextlib
import functools
import inspect
from typing import Any

from ft_worker import active_session, distributed
from ft_worker.adapters import framework_session, patching, places
from ft_worker.adapters.auto_session import Fit, use_heartbeats_only
from ft_worker.adapters.fit_data import FitOutline
from ft_worker.adapters.fit_start import start_of
from ft_worker.adapters.framework_session import FrameworkSession
from ft_worker.adapters.transformers import private
from ft_worker.adapters.transformers.driver import TrainerDriver, settings_of, why_unresumable, why_unsupported
from ft_worker.adapters.transformers.fallback import TrainerFallback, allow_loading_on_cpu_ranks
from ft_worker.adapters.transformers.own_checkpoints import OwnCheckpoints
from ft_worker.monitor import sections
from ft_worker.monitor.client import AdapterClient, RankMonitorClient
from ft_worker.startup import setup_end
from ft_worker.training.schedule import Schedule

_SAVE_EVERY, _KEEP = "10m", 2
_OF_THE_OPTIMIZER = ("optim", "learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
_ENDS_OF_STEP = ("on_step_end", "on_epoch_end")  # a callback can end an epoch between the batches of a step
_ENDS_OF_BATCH = ("on_step_end", "on_substep_end", "on_prediction_step")


def adapt(trainer_class: Any) -> None:
    original, signature = trainer_class.train, inspect.signature(trainer_class.train)

    @functools.wraps(original)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        setup_end.reach_fit(kwargs.get("resume_from_checkpoint"))
        if active_session.session is not None or (place := places.in_run_folder("transformers", "train")) is None:
            return original(trainer, *args, **kwargs)
        call = signature.bind(trainer, *args, **kwargs)
        with places.inside_fit(), contextlib.ExitStack() as undo:
            monitor = _add_heartbeats(undo, trainer)
            if problem := why_unresumable(trainer, is_trial=call.arguments.get("trial") is not None):
                use_heartbeats_only(monitor, TrainerDriver.name, problem)
            else:
                given = call.arguments.get("resume_from_checkpoint")
                call.arguments["resume_from_checkpoint"] = _add_session(undo, trainer, place, monitor, given)
            return original(*call.args, **call.kwargs)

    trainer_class.train = train
    private.fill_caches()


def _add_session(
    undo: contextlib.ExitStack, trainer: Any, place: places.Place, monitor: RankMonitorClient, given: Any
) -> Any:
    """Patch the Trainer. Return the checkpoint that it is to load in the place of the one that the script has given."""
    start = start_of(trainer.model, {}, [trainer.args, trainer.model, trainer.train_dataset], [], given)
    fit = Fit(place, start, Schedule(_SAVE_EVERY, _KEEP), monitor, is_required=False)
    outline = FitOutline.of(trainer.model, [trainer.train_dataset], settings_of(trainer, *_OF_THE_OPTIMIZER))
    resume = framework_session.choose(place, start, outline, distributed.rank(), distributed.world_size())
    session = FrameworkSession(undo, TrainerDriver.name, "Trainer", fit, resume)
    TrainerFallback(undo, trainer, session, own := OwnCheckpoints(trainer, place.folder), resume.notes or {})
    if resume.path:
        allow_loading_on_cpu_ranks()
        return resume.path
    if problem := why_unsupported(trainer):
        session.use(problem)
    else:
        TrainerDriver(undo, trainer, fit, own, session.use)
    return own.choose_intact(given)


def _add_heartbeats(undo: contextlib.ExitStack, trainer: Any) -> RankMonitorClient:
    """For any version of transformers. It patches the callback handler, so the script finds only its own callbacks."""
    monitor = AdapterClient()

    def on_event(original: Any) -> Any:
        event = original.args[0]
        if event == "on_step_begin" and not monitor.is_initialized:  # a training with no session is monitored too
            monitor.init_workload_monitoring()
        if event == "on_step_begin" and not sections.is_open(monitor, "step"):
            monitor.start_section("step")
        elif event in _ENDS_OF_STEP:
            sections.end_if_open(monitor, "step")
        if event in _ENDS_OF_BATCH and monitor.is_initialized:
            monitor.send_heartbeat()
        return original()

    def evaluate(original: Any) -> Any:
        # It calls itself for each of several datasets.
        if not monitor.is_initialized or sections.is_open(monitor, "validation"):
            return original()
        monitor.start_section("validation")
        try:
            return original()
        finally:
            monitor.end_section("validation")

    undo.callback(monitor.shutdown_workload_monitoring)
    patching.wrap(undo, trainer.callback_handler, "call_event", on_event)
    patching.wrap(undo, trainer, "evaluate", evaluate)
    for name in private.savers_of(trainer):
        patching.wrap(undo, trainer, name, functools.partial(sections.in_checkpoint_section, monitor))
    return monitor
