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
from ft_worker.adapters.fit_start import Start, start_of
from ft_worker.adapters.lightning import PACKAGES
from ft_worker.monitor.client import AdapterClient, RankMonitorClient
from ft_worker.protocol import env_vars
from ft_worker.training.schedule import Schedule

if TYPE_CHECKING:
    from ft_worker.adapters.fit_start import Start


class LightningCallback:
    """Checkpoints, exact resume, heartbeats and a graceful stop for `trainer.fit`. `ft_launcher` adds one by itself.

    It is a `Callback` of `lightning` and of `pytorch_lightning`, whichever have been imported.

    Args:
        folder: Where the checkpoints are, in `fit-0` for the first fit that it has seen, and so on. Without it they
            belong to `ft_launcher`'s run id.
        save_every: An int counts optimizer steps. A string such as "10m" is a duration. None turns periodic saves off.
        keep: How many of the newest checkpoints stay.
    """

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
        self._next: tuple[places.Place, Start] | None = None  # from `Trainer.fit`, under `ft_launcher`
        self._is_unasked = False
        self._monitor: RankMonitorClient | None = None
        self._undo: contextlib.ExitStack | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        kind = vars(type(self)).get("_declared", type(self))
        return _remade, (kind, [name for name in PACKAGES if name in sys.modules]), vars(self) | _AT_REST

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Only now, since they bring in DCP.
        from ft_worker.adapters.auto_session import Claim
        from ft_worker.adapters.lightning import driver

        self._end()
        if stage != "fit" or self is not next(
            each for each in trainer.callbacks if isinstance(each, LightningCallback)
        ):
            return
        (place, start), self._next = self._next or (places.in_run_folder("lightning", "fit"), None), None
        if (place := self._place or place) is None:  # inside another fit
            return
        start = start or start_of_fit(trainer, module, trainer.datamodule, None)
        self._monitor, self._undo = AdapterClient(), contextlib.ExitStack()
        self._undo.callback(self._monitor.shutdown_workload_monitoring)
        claim = Claim(place, start, is_unasked=self._is_unasked)
        self._undo.enter_context(driver.attached(trainer, claim, self._schedule(), self._monitor))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._end()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._end()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._open("step")

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._close("step")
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
            if not self._monitor.is_initialized:  # a fit that cannot be resumed is watched all the same
                self._monitor.init_workload_monitoring()
            self._close(section)
            self._monitor.start_section(section)

    def _close(self, section: str) -> None:
        if (
            self._monitor is not None
            and self._monitor.is_initialized
            and section in self._monitor.heartbeat_writer.open_sections
        ):
            self._monitor.end_section(section)

    def _end(self) -> None:
        undo, self._undo, self._monitor = self._undo, None, None
        if undo is not None:
            undo.close()


_AT_REST = {"_monitor": None, "_undo": None}


def _checked_place(folder: str | os.PathLike[str]) -> places.Place:
    from ft_worker.training import folder_choice

    folder_choice.check(os.fspath(folder))
    return places.in_own_folder(Path(folder).absolute(), "fit")


@functools.cache
def _joined(kind: type, bases: tuple[type, ...]) -> Any:
    return type(kind.__name__, (kind, *bases), {"__module__": kind.__module__, "_declared": kind})


def _remade(kind: type[LightningCallback], packages: list[str]) -> LightningCallback:
    for name in packages:
        __import__(name)
    return kind.__new__(kind)


# How a Lightning fit sets out.


def start_of_fit(trainer: Any, module: Any, data: Any, ckpt_path: Any) -> Start:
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
    return start_of(
        module, settings, [module, data, data.dataset if isinstance(data, DataLoader) else None], hints, ckpt_path
    )
