"""`LightningCallback`: heartbeats and sections from Lightning's public hooks, and a `Session` where one is possible."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from ft_worker import torch_private
from ft_worker.adapters import places
from ft_worker.adapters.fit_start import FitStart, start_of
from ft_worker.adapters.lightning import PACKAGES
from ft_worker.monitor.client import AdapterClient, RankMonitorClient
from ft_worker.monitor.sections import end_if_open
from ft_worker.protocol import client, env_vars
from ft_worker.training.schedule import Schedule

if TYPE_CHECKING:
    from ft_worker.adapters.framework_session import Resume
    from ft_worker.adapters.lightning.fallback import LightningFallback

_NOT_PICKLED = {"_monitor": None, "_undo": None, "_fallback": None}


class LightningCallback:
    """Checkpoints, exact resume, heartbeats and a graceful stop for `trainer.fit`. `ft_launcher` adds one by itself.

    It is a `Callback` of `lightning` and of `pytorch_lightning`, whichever have been imported.

    Args:
        folder: Where the checkpoints are, in `fit-0` for the first fit that it has seen, and so on. Without it they
            belong to `ft_launcher`'s run id.
        save_every: An int counts optimizer steps. A string such as "10m" is a duration. None turns periodic saves off.
        keep: How many of the newest checkpoints stay.
    """

    is_added_by_launcher = False
    _fallback: "LightningFallback | None" = None

    def __new__(cls, *_args: Any, **_kwargs: Any) -> "LightningCallback":
        if not (bases := tuple(sys.modules[name].Callback for name in PACKAGES if name in sys.modules)):
            raise RuntimeError("import lightning or pytorch_lightning before making a LightningCallback")
        return object.__new__(cls if issubclass(cls, bases) else _joined(cls, bases))  # type: ignore[arg-type]

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, *, save_every: int | str | None = "10m", keep: int = 2
    ) -> None:
        if folder is None and env_vars.run_folder() is None:
            raise ValueError("LightningCallback needs a folder, since ft_launcher has not started this script")
        self._schedule = functools.partial(Schedule, save_every, keep)
        self._schedule()  # refuses bad arguments now
        self._place = None if folder is None else _checked_place(folder)
        self._next: tuple[places.Place, FitStart, Resume] | None = None  # from `ft_launcher`'s `Trainer.fit`
        self._monitor: RankMonitorClient | None = None
        self._undo: contextlib.ExitStack | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        kind = vars(type(self)).get("_declared", type(self))
        return _remade, (kind, [name for name in PACKAGES if name in sys.modules]), vars(self) | _NOT_PICKLED

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_folder" in state:  # an earlier release has pickled it
            state |= {"_place": state["_folder"] and _checked_place(state.pop("_folder")), "_next": None}
        vars(self).update(state)

    def own_place(self) -> places.Place | None:
        """Return the folder that the script has named, if any. It may have done so in an earlier attempt's set-up."""
        if self._place is None or not client.is_supervised():
            return self._place
        return places.in_own_folder(self._place.folder, self._place.kind)

    def prepare_fit(self, place: places.Place, start: FitStart, resume: "Resume") -> None:
        """`ft_launcher`'s patch of `Trainer.fit` calls it."""
        self._next = place, start, resume

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Only now, since they bring in DCP.
        from ft_worker.adapters.auto_session import Fit
        from ft_worker.adapters.lightning import driver

        self._end()
        first = next(each for each in trainer.callbacks if isinstance(each, LightningCallback))
        if stage != "fit" or self is not first:
            return
        (place, start, resume), self._next = self._next or (places.in_run_folder("lightning", "fit"), None, None), None
        if (place := self.own_place() or place) is None:  # inside another fit
            return
        start = start or start_of_fit(trainer, module, trainer.datamodule, None)
        self._monitor, self._undo = AdapterClient(), contextlib.ExitStack()
        self._undo.callback(self._monitor.shutdown_workload_monitoring)
        fit = Fit(place, start, self._schedule(), self._monitor, is_required=not self.is_added_by_launcher)
        self._fallback = driver.attach(self._undo, trainer, fit, resume)

    def teardown(self, *_: Any, **__: Any) -> None:
        self._end()

    def on_exception(self, _trainer: Any, _module: Any, exception: BaseException) -> None:
        self._end(exception)

    def on_fit_start(self, *_: Any, **__: Any) -> None:
        if self._fallback:
            self._fallback.begin_fit()

    def on_fit_end(self, *_: Any, **__: Any) -> None:
        if self._fallback:
            self._fallback.end_fit()

    def on_train_start(self, *_: Any, **__: Any) -> None:
        if self._fallback:
            self._fallback.begin_training()

    def on_train_batch_start(self, _trainer: Any, _module: Any, _batch: Any, batch_idx: int, *_: Any) -> None:
        if self._fallback:
            self._fallback.begin_batch(batch_idx)
        self._open("step")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._close("step")
        if self._fallback:
            self._fallback.end_batch()
        if self._monitor is not None and self._monitor.is_initialized:
            self._monitor.send_heartbeat()

    def on_train_epoch_end(self, *_: Any, **__: Any) -> None:
        self._close("step")  # of a batch whose hook has ended the epoch

    def on_validation_start(self, *_: Any, **__: Any) -> None:
        self._open("validation")

    def on_validation_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self._monitor is not None and self._monitor.is_initialized and not trainer.sanity_checking:
            self._monitor.send_heartbeat()

    def on_validation_end(self, *_: Any, **__: Any) -> None:
        self._close("validation")

    def _open(self, section: str) -> None:
        if self._monitor is not None:
            if not self._monitor.is_initialized:  # a fit that cannot be resumed is monitored all the same
                self._monitor.init_workload_monitoring()
            self._close(section)
            self._monitor.start_section(section)

    def _close(self, section: str) -> None:
        if self._monitor is not None:
            end_if_open(self._monitor, section)

    def _end(self, error: BaseException | None = None) -> None:
        undo, self._undo, self._monitor, self._fallback = self._undo, None, None, None
        if undo is not None:
            undo.__exit__(None if error is None else type(error), error, None)


def _checked_place(folder: str | os.PathLike[str]) -> places.Place:
    from ft_worker.training import folder_choice

    folder_choice.check(os.fspath(folder))
    return places.in_own_folder(Path(folder).absolute(), "fit")


@functools.cache
def _joined(kind: type, bases: tuple[type, ...]) -> Any:
    """Return a subclass that is also a `Callback` of the packages that have been imported."""
    return type(kind.__name__, (kind, *bases), {"__module__": kind.__module__, "_declared": kind})


def _remade(kind: type[LightningCallback], packages: list[str]) -> LightningCallback:
    """Users' pickles name this function."""
    for name in packages:
        __import__(name)
    return kind.__new__(kind)


def start_of_fit(trainer: Any, module: Any, data: Any, ckpt_path: Any) -> FitStart:
    """`data` is the data module or the training loader, where the script has given one."""
    module = torch_private.unwrap(module)
    settings = {
        "module": getattr(module, "hparams", {}),
        "data": getattr(data, "hparams", {}),
        **{name: getattr(trainer, name, None) for name in ("accumulate_grad_batches", "limit_train_batches")},
    }
    hints = [trainer.max_epochs, trainer.max_steps, trainer.default_root_dir]
    hints += [getattr(each, "ft_own", None) for each in trainer.loggers]
    hints += [getattr(each, name, None) for each in trainer.checkpoint_callbacks for name in ("dirpath", "filename")]
    owners = [module, data, data.dataset if isinstance(data, DataLoader) else None]
    return start_of(module, settings, owners, hints, ckpt_path)
