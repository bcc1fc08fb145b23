"""Patches `Trainer.fit`, so that an unchanged script gets a `LightningCallback` and keeps its loggers' folders."""

import functools
import inspect
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

from ft_worker import distributed, torch_private
from ft_worker.adapters import framework_session, places, releases
from ft_worker.adapters.fit_data import FitOutline
from ft_worker.adapters.fit_start import FitStart
from ft_worker.adapters.lightning import loggers, private, subprocess_ranks
from ft_worker.adapters.lightning.callback import LightningCallback, start_of_fit
from ft_worker.checkpoint import disk, rollbacks, script_checkpoints
from ft_worker.startup import setup_end


def adapt(package: ModuleType) -> None:
    if releases.number_of(package) < private.OLDEST_PUBLIC_API:
        return
    original, signature = package.Trainer.fit, inspect.signature(package.Trainer.fit)

    @functools.wraps(original)
    def fit(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        setup_end.reach_fit(kwargs.get("ckpt_path"))
        # Here, since `ddp_spawn` runs the callback's hooks in a new process for each fit.
        if (place := places.in_run_folder("lightning", "fit")) is None:
            return original(trainer, *args, **kwargs)
        given = (call := signature.bind(trainer, *args, **kwargs)).arguments
        if not isinstance(given["model"], torch.nn.Module):  # Lightning says what is wrong
            return original(trainer, *args, **kwargs)
        data = given["datamodule"] if given.get("datamodule") is not None else given.get("train_dataloaders")
        start = start_of_fit(trainer, given["model"], data, given.get("ckpt_path"))
        own = next((each for each in trainer.callbacks if isinstance(each, LightningCallback)), None)
        callback = own or LightningCallback()
        resume = _choose(trainer, callback.own_place() or place, start, given["model"], data)
        given["ckpt_path"] = resume.path or given.get("ckpt_path")
        trainer.ft_abandoned_start = None
        if _is_abandoned(given["ckpt_path"], callback.own_place() or place):  # our own state takes its place
            trainer.ft_abandoned_start, given["ckpt_path"] = given["ckpt_path"], None
        if own is None:
            callback.is_added_by_launcher, trainer.callbacks = True, [callback, *trainer.callbacks]
        callback.prepare_fit(place, start, resume)
        loggers.move_to_earlier_fit(trainer.loggers, callback.own_place() or place, start, data)
        try:
            with places.inside_fit(), subprocess_ranks.passing_stops_on(trainer):
                return original(*call.args, **call.kwargs)
        finally:  # a script may go on to read `trainer.callbacks[0]`
            trainer.callbacks = [each for each in trainer.callbacks if not getattr(each, "is_added_by_launcher", False)]

    package.Trainer.fit = fit
    if not releases.problem(package, private.RELEASES):
        subprocess_ranks.adapt(package)
        loggers.adapt(package)


def _is_abandoned(ckpt_path: Any, place: places.Place) -> bool:
    """A script may name a file that the fit writes again and again, such as last.ckpt."""
    if not isinstance(ckpt_path, str | Path) or disk.exists(path := Path(ckpt_path)):
        return False
    has_gone_back = any(disk.exists(each / rollbacks.FILE) for each in disk.glob(place.folder, f"{place.kind}-*"))
    return has_gone_back and path.name in script_checkpoints.moved_from(path.parent)


def _choose(trainer: Any, place: places.Place, start: FitStart, module: Any, data: Any) -> framework_session.Resume:
    module = torch_private.unwrap(module)
    settings = {"module": getattr(module, "hparams", {}), "data": getattr(data, "hparams", {})}
    settings["gradient_clip"] = trainer.gradient_clip_val
    outline = FitOutline.of(module, [data.dataset] if isinstance(data, DataLoader) else [], settings)
    if trainer.fast_dev_run or private.is_tuning(trainer) or trainer.world_size < distributed.world_size():
        return framework_session.Resume(outline)  # it has no record, and must not be taken for the fit after it
    size = 1 if private.only_waits_for_ranks(trainer) else trainer.world_size
    return framework_session.choose(place, start, outline, trainer.global_rank, size)
