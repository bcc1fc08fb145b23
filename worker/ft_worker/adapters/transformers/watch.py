"""Heartbeats and sections for one `train`, with any version of transformers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ft_worker.adapters import disguise
from ft_worker.adapters.transformers import private
from ft_worker.monitor.adapter_client import AdapterClient
from ft_worker.monitor.client import RankMonitorClient
from ft_worker.training.sections import in_checkpoint_section

_ENDS_OF_STEP = ("on_step_end", "on_epoch_end")  # a callback can end an epoch between the batches of a step
_ENDS_OF_BATCH = ("on_step_end", "on_substep_end", "on_prediction_step")


@contextlib.contextmanager
def watching(trainer: Any) -> Iterator[RankMonitorClient]:
    """It listens at the callback handler, so that the script finds only its own callbacks there."""
    monitor = AdapterClient()

    def is_open(section: str) -> bool:
        return monitor.is_initialized and section in monitor._pulse.open_sections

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
        disguise.wrap(undo, trainer.callback_handler, "call_event", on_event)
        disguise.wrap(undo, trainer, "evaluate", evaluate)
        for name in private.savers_of(trainer):
            disguise.wrap(undo, trainer, name, functools.partial(in_checkpoint_section, monitor))
        yield monitor
