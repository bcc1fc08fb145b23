"""Gives each `trainer.train()` of a script that knows nothing of `ft_launcher` heartbeats, and resume if it can."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from ft_worker import active_session
from ft_worker.adapters import patching, places
from ft_worker.adapters.auto_session import Claim
from ft_worker.adapters.fit_start import start_of
from ft_worker.adapters.transformers import driver, private
from ft_worker.adapters.transformers.driver import Training
from ft_worker.adapters.transformers.own_checkpoints import Saves
from ft_worker.monitor.client import AdapterClient, RankMonitorClient
from ft_worker.monitor.sections import in_checkpoint_section


def adapt(kind: Any) -> None:
    plain, signature = kind.train, inspect.signature(kind.train)

    @functools.wraps(plain)
    def train(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if active_session.session is not None or (place := places.in_run_folder("transformers", "train")) is None:
            return plain(trainer, *args, **kwargs)
        call = signature.bind(trainer, *args, **kwargs)
        with places.inside_fit(), watching(trainer) as monitor, contextlib.ExitStack() as undo:
            if problem := driver.problem_with(trainer, is_trial=call.arguments.get("trial") is not None):
                driver.go_on_unsaved(monitor, problem)
            else:
                saves, given = Saves(trainer, place.folder), call.arguments.get("resume_from_checkpoint")
                call.arguments["resume_from_checkpoint"] = saves.whole_start(given)
                start = start_of(trainer.model, {}, [trainer.args, trainer.model, trainer.train_dataset], [], given)
                undo.enter_context(Training(trainer, Claim(place, start, is_unasked=True), monitor, saves).attached())
            return plain(*call.args, **call.kwargs)

    kind.train = train


# Heartbeats and sections for one `train`, with any version of transformers.


_ENDS_OF_STEP = ("on_step_end", "on_epoch_end")  # a callback can end an epoch between the batches of a step
_ENDS_OF_BATCH = ("on_step_end", "on_substep_end", "on_prediction_step")


@contextlib.contextmanager
def watching(trainer: Any) -> Iterator[RankMonitorClient]:
    """It listens at the callback handler, so that the script finds only its own callbacks there."""
    monitor = AdapterClient()

    def is_open(section: str) -> bool:
        return monitor.is_initialized and section in monitor.heartbeat_writer.open_sections

    def on_event(plain: Any) -> Any:
        event = plain.args[0]
        if event == "on_step_begin" and not monitor.is_initialized:  # a training with no session is watched too
            monitor.init_workload_monitoring()
        if event == "on_step_begin" and not is_open("step"):
            monitor.start_section("step")
        elif event in _ENDS_OF_STEP and is_open("step"):
            monitor.end_section("step")
        if event in _ENDS_OF_BATCH and monitor.is_initialized:
            monitor.send_heartbeat()
        return plain()

    def evaluate(plain: Any) -> Any:
        if not monitor.is_initialized or is_open("validation"):  # it calls itself for each of several datasets
            return plain()
        monitor.start_section("validation")
        try:
            return plain()
        finally:
            monitor.end_section("validation")

    with contextlib.ExitStack() as undo:
        undo.callback(monitor.shutdown_workload_monitoring)
        patching.wrap(undo, trainer.callback_handler, "call_event", on_event)
        patching.wrap(undo, trainer, "evaluate", evaluate)
        for name in private.savers_of(trainer):
            patching.wrap(undo, trainer, name, functools.partial(in_checkpoint_section, monitor))
        yield monitor
