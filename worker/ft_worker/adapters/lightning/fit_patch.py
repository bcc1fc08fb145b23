"""Patches `Trainer.fit`, so that an unchanged script gets a `LightningCallback` and keeps its loggers' folders."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from ft_worker.adapters import patching, places
from ft_worker.adapters.lightning import loggers, private, subprocess_ranks
from ft_worker.adapters.lightning.callback import LightningCallback, start_of_fit
from ft_worker.startup import setup_end


def adapt(package: ModuleType) -> None:
    original, signature = package.Trainer.fit, inspect.signature(package.Trainer.fit)

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        setup_end.reach_fit(kwargs.get("ckpt_path"))
        # Here, since `ddp_spawn` runs the callback's hooks in a new process for each fit.
        if (place := places.in_run_folder("lightning", "fit")) is None:
            return original(trainer, *args, **kwargs)
        given = signature.bind(trainer, *args, **kwargs).arguments
        if not isinstance(given["model"], torch.nn.Module):  # Lightning says what is wrong
            return original(trainer, *args, **kwargs)
        data = given["datamodule"] if given.get("datamodule") is not None else given.get("train_dataloaders")
        start = start_of_fit(trainer, given["model"], data, given.get("ckpt_path"))
        callback = next((each for each in trainer.callbacks if isinstance(each, LightningCallback)), None)
        if callback is None:
            callback = LightningCallback()
            callback.is_added_by_launcher, trainer.callbacks = True, [callback, *trainer.callbacks]
        loggers.move_to_earlier_fit(trainer.loggers, callback.prepare_fit(place, start), start, data)
        try:
            with places.inside_fit(), subprocess_ranks.passing_stops_on(trainer):
                return original(trainer, *args, **kwargs)
        finally:  # a script may go on to read `trainer.callbacks[0]`
            trainer.callbacks = [each for each in trainer.callbacks if not getattr(each, "is_added_by_launcher", False)]

    package.Trainer.fit = fit
    if not patching.why_version_unsupported(package, *private.VERSIONS):
        subprocess_ranks.adapt(package)
        loggers.adapt(package)
