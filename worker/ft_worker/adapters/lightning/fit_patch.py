"""Gives a script that knows nothing of `ft_launcher` the callback, one log, and Lightning's own launcher."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from ft_worker.adapters import places
from ft_worker.adapters.lightning import loggers, private, subprocess_ranks
from ft_worker.adapters.lightning.callback import LightningCallback, start_of_fit


def adapt(package: ModuleType) -> None:
    plain, signature = package.Trainer.fit, inspect.signature(package.Trainer.fit)

    @functools.wraps(plain)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        # Here, since `ddp_spawn` runs the callback's hooks in a new process for each fit.
        if (place := places.in_run_folder("lightning", "fit")) is None:
            return plain(trainer, *args, **kwargs)
        given = signature.bind(trainer, *args, **kwargs).arguments
        if not isinstance(given["model"], torch.nn.Module):  # Lightning says what is wrong
            return plain(trainer, *args, **kwargs)
        data = given["datamodule"] if given.get("datamodule") is not None else given.get("train_dataloaders")
        start = start_of_fit(trainer, given["model"], data, given.get("ckpt_path"))
        if not (found := [each for each in trainer.callbacks if isinstance(each, LightningCallback)]):
            found = [LightningCallback()]
            found[0]._is_unasked = True
            trainer.callbacks = [*found, *trainer.callbacks]
        found[0]._next = place, start
        loggers.go_on_with_fit(trainer.loggers, found[0]._place or place, start, data)
        try:
            with places.inside_fit(), subprocess_ranks.passing_stops_on(trainer):
                return plain(trainer, *args, **kwargs)
        finally:  # a script may go on to read `trainer.callbacks[0]`
            trainer.callbacks = [each for each in trainer.callbacks if not getattr(each, "_is_unasked", False)]

    package.Trainer.fit = fit
    if private.is_supported(package):
        subprocess_ranks.adapt(package)
        loggers.adapt(package)
