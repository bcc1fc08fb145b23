"""Every private name of Lightning and torchmetrics that this package uses. A test notices when one changes."""

import builtins
import contextlib
import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from ft_worker.adapters import patching
from ft_worker.adapters.lightning import PACKAGES
from ft_worker.adapters.releases import Releases

if TYPE_CHECKING:
    from ft_worker.adapters.lightning.driver import LightningDriver

_TRACKERS = {
    f"{path}.{which}": operator.attrgetter(f"{path}.{which}")
    for which in ("total", "current")
    for path in (
        "epoch_progress",
        "epoch_loop.batch_progress",
        "epoch_loop.scheduler_progress",
        "epoch_loop.automatic_optimization.optim_progress.optimizer.step",
        "epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad",
        "epoch_loop.manual_optimization.optim_step_progress",
        "epoch_loop.val_loop.batch_progress",
    )
}
_VALUES = (  # from the trainer
    "should_stop",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop.val_loop.batch_progress.is_last_batch",
)
# These would mislead the hooks on the way to a saved position, and so are set once it is reached.
_LATE_VALUES = ("accumulate_grad_batches", "fit_loop._restarting", "_logger_connector._first_loop_iter")
_SHOWN_METRICS = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_OF_A_RESULT = ("has_reset", "_update_count", "_forward_cache")
_OF_MODEL_CHECKPOINT = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")

OLDEST_PUBLIC_API = 1, 6  # `trainer.strategy` came then
RELEASES = Releases(
    oldest=(2, 4),
    newest=(2, 6),
    names={
        "trainer.trainer:Trainer": "_run_stage() _run_sanity_check() _logger_connector",
        "trainer.trainer:Trainer._run": "_run_stage",
        "trainer.trainer:Trainer._run_stage": "_run_sanity_check run",
        "loops.fit_loop": "_set_sampler_epoch(dataloader,epoch)",
        "loops.fit_loop:_FitLoop": """skip done _should_accumulate() epoch_progress epoch_loop _restarting _data_fetcher
            _combined_loader _combined_loader_states_to_load _should_reload_train_dl _last_train_dl_reload_epoch""",
        "loops.fit_loop:_FitLoop.run": "setup_data skip on_run_start done on_advance_start on_advance_end",
        "loops.fit_loop:_FitLoop.setup_data": "_load_combined_loader_states",
        "loops.training_epoch_loop:_TrainingEpochLoop": """done batch_progress scheduler_progress val_loop _results
            automatic_optimization manual_optimization _batches_that_stepped
            on_advance_end(data_fetcher) _should_check_val_fx(data_fetcher) _should_accumulate()
            _num_ready_batches_reached() update_lr_schedulers(interval,update_plateau_schedulers)""",
        "loops.training_epoch_loop:_TrainingEpochLoop.run": "on_run_start on_advance_end",
        "loops.evaluation_loop:_EvaluationLoop": """setup_data() batch_progress _seen_batches_per_dataloader
            _combined_loader _should_reload_val_dl _last_val_dl_reload_epoch""",
        "loops.optimization.automatic:_AutomaticOptimization": "optim_progress",
        "loops.optimization.manual:_ManualOptimization": "optim_step_progress",
        "loops.progress:_BatchProgress": "total current is_last_batch",
        "loops.progress:_ProcessedTracker": "processed completed",
        "loops.progress:_OptimizerProgress": "step zero_grad",
        "loops.fetchers:_PrefetchDataFetcher": "fetched done batches combined_loader",
        "utilities.combined_loader:CombinedLoader": "_flattened flattened _iterator",
        "utilities.combined_loader:_MaxSizeCycle": "_idx _consumed",
        "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": " ".join(
            (*_SHOWN_METRICS, "_first_loop_iter")
        ),
        "trainer.connectors.logger_connector.result": "_Sync _ResultMetric",
        "trainer.connectors.logger_connector.result:_Metadata": "reduce_fx sync _sync metric_attribute",
        "trainer.connectors.logger_connector.result:_Sync": "should rank_zero_only group _group",
        "trainer.connectors.logger_connector.result:_ResultMetric": "meta is_tensor has_reset _defaults _update_count",
        "trainer.connectors.accelerator_connector:_AcceleratorConnector": """_choose_and_init_cluster_environment()
            _cluster_environment_flag _num_nodes_flag _parallel_devices""",
        "strategies.launchers.subprocess_script": "_launch_process_observer",
        "strategies.launchers": "_MultiProcessingLauncher",
        "callbacks:ModelCheckpoint": " ".join(_OF_MODEL_CHECKPOINT),
        "loggers:TensorBoardLogger": "_root_dir _name _version _experiment",
        "loggers:CSVLogger": "_root_dir _name _version _experiment",
        "loggers.csv_logs:ExperimentWriter": "_check_log_dir_exists() metrics_keys metrics_file_path",
    },
)


def package_of(trainer: Any) -> ModuleType:
    return next(each for each in map(sys.modules.get, PACKAGES) if each and isinstance(trainer, each.Trainer))


def add_listener(undo: contextlib.ExitStack, trainer: Any, listener: "LightningDriver") -> None:
    """Lightning's hooks come before a batch's or an epoch's last effects, so the listener goes into the loops."""
    fit_loop, epoch_loop, val_loop = _loops(trainer)
    wrap = functools.partial(patching.wrap, undo)

    def patch_loader(original: Callable[[], None]) -> None:
        original()
        if not isinstance(fit_loop._combined_loader, _CombinedLoader):
            patching.mix_in(undo, fit_loop._combined_loader, _CombinedLoader, listener)

    def load_if_due(kind: str, original: Callable[[], None]) -> None:
        loop = loop_of(trainer, kind)
        if loop._combined_loader is None or getattr(loop, f"_should_reload_{kind}_dl"):
            listener.load_data(kind, original)

    patching.mix_in(undo, fit_loop, _FitLoop, listener)
    wrap(trainer, "_run_stage", listener.run_stage)
    wrap(trainer, "_run_sanity_check", listener.check_sanity)
    wrap(fit_loop, "setup_data", functools.partial(load_if_due, "train"))
    wrap(val_loop, "setup_data", functools.partial(load_if_due, "val"))
    wrap(fit_loop, "_load_combined_loader_states", patch_loader)  # the last call before a new loader's first pass
    wrap(fit_loop, "run", listener.run_loop)
    wrap(fit_loop, "on_advance_start", listener.begin_epoch)
    wrap(fit_loop, "on_run_start", listener.begin_training)
    wrap(fit_loop, "on_advance_end", listener.end_epoch)
    wrap(epoch_loop, "on_run_start", listener.begin_batches)
    wrap(epoch_loop, "on_advance_end", listener.end_batch)


class _FitLoop:
    OVERRIDES = ("skip", "done")

    @property
    def skip(self: Any) -> bool:
        return not self.ft_listener.is_unfinished and bool(self.ft_plain.skip.fget(self))

    @property
    def done(self: Any) -> bool:
        return not self.ft_listener.is_in_mid_epoch and bool(self.ft_plain.done.fget(self))


class _CombinedLoader:
    OVERRIDES = ("__iter__", "__next__")

    def __iter__(self: Any) -> Any:
        loaders, self._flattened = self._flattened, self.ft_listener.wrap_loaders(self._flattened)
        try:
            self.ft_plain.__iter__(self)
        finally:
            self._flattened = loaders
        try:
            self.ft_has_length = len(self) >= 0
        except (TypeError, NotImplementedError):
            self.ft_has_length = False
        return self

    def __next__(self: Any) -> Any:
        if not self.ft_has_length:
            self.ft_listener.before_fetch_ahead()
        return self.ft_plain.__next__(self)


def _loops(trainer: Any) -> tuple[Any, Any, Any]:
    return trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop


def loop_of(trainer: Any, kind: str) -> Any:
    return _loops(trainer)[0 if kind == "train" else 2]


def counters(trainer: Any) -> dict[str, Any]:
    """Lightning's own `state_dict` of its loops takes ten times as long, and loading it switches on a lossy restart."""
    loop = trainer.fit_loop
    return {
        "trackers": {name: vars(find(loop)).copy() for name, find in _TRACKERS.items()},
        "values": dict(zip(_VALUES + _LATE_VALUES, _all_values(trainer), strict=True)),
        "validated": dict(loop.epoch_loop.val_loop._seen_batches_per_dataloader),
    }


_all_values = operator.attrgetter(*_VALUES, *_LATE_VALUES)


def set_counters(trainer: Any, saved: dict[str, Any], *, is_at_position: bool) -> None:
    for name, find in _TRACKERS.items():
        vars(find(trainer.fit_loop)).update(saved["trackers"][name])
    for name in _VALUES + _LATE_VALUES * is_at_position:
        path, _, last = name.rpartition(".")
        setattr(operator.attrgetter(path)(trainer) if path else trainer, last, saved["values"][name])
    trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader.update(saved["validated"])


def unsaved_attributes(trainer: Any, callback: Any) -> tuple[str, ...]:
    """Return what one of Lightning's callbacks leaves out of its `state_dict`, and needs at the end of the fit."""
    is_swa = isinstance(callback, package_of(trainer).callbacks.StochasticWeightAveraging)
    return ("momenta", "_accumulate_grad_batches") * is_swa


def steps_on_old_gradients(trainer: Any) -> bool:
    """Whether SWA's epoch for BatchNorm is next. It has no backward pass, and steps on the gradients that it finds."""
    kind = package_of(trainer).callbacks.StochasticWeightAveraging
    ends = (each.swa_end for each in trainer.callbacks if isinstance(each, kind) and each._model_contains_batch_norm)
    return any(trainer.current_epoch + trainer.is_last_batch > each for each in ends)


def lottery_tickets(trainer: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return each weight that a `ModelPruning` resets, with the copy that it is reset to."""
    pairs, kind = [], package_of(trainer).callbacks.ModelPruning
    for callback in (each for each in trainer.callbacks if isinstance(each, kind)):
        for original in (callback._original_layers or {}).values():
            for number, name in original["names"]:
                layer = callback._parameters_to_prune[number][0]
                pairs.append((getattr(layer, f"{name}_orig", getattr(layer, name)), getattr(original["data"], name)))
    return pairs


def forget_own_restart(trainer: Any) -> None:
    """Lightning may have loaded the script's `ckpt_path`."""
    fit_loop, epoch_loop, val_loop = _loops(trainer)
    for loop in (fit_loop, epoch_loop, val_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
        loop._restarting = False
        if hasattr(loop, "on_iteration_done"):  # from 2.5 on
            loop.on_iteration_done()
    fit_loop._combined_loader_states_to_load = []


def mend_own_restart(undo: contextlib.ExitStack, trainer: Any, *, is_at_batch_start: bool) -> None:
    """Keep Lightning's restart in mid-epoch from changing the schedule. A release may lack these names.

    Left alone, it steps the epoch's schedulers twice and the plateau ones not at all. Depending on the release and the
    checkpoint, it also repeats a validation, and trains a batch too many or too few.
    """

    def begin_batches(original: Callable[[], None]) -> None:
        original()
        for loop in loops:
            loop._restarting = False

    with contextlib.suppress(AttributeError):
        fit_loop, epoch_loop, _ = _loops(trainer)
        loops, progress = [fit_loop, *[epoch_loop] * is_at_batch_start], epoch_loop.batch_progress
        patching.wrap(undo, epoch_loop, "on_run_start", begin_batches)
        if is_at_batch_start:
            progress.is_last_batch = False
        elif not hasattr(epoch_loop, "restarted_on_train_batch_end"):  # from 2.5 on it does this itself
            for tracker in (progress.current, progress.total):
                tracker.completed = tracker.processed


def callback_metrics(trainer: Any) -> dict[str, Any]:
    """Unlike `trainer.callback_metrics`, it computes nothing, so one rank may call it. A release may lack the names."""
    return getattr(getattr(trainer, "_logger_connector", None), "_callback_metrics", {})


def time_limits(trainer: Any) -> list[Any]:
    """Return the seconds that `max_time` or a `Timer` allows."""
    return [getattr(each, "_duration", None) for each in trainer.callbacks if hasattr(each, "time_remaining")]


def epoch_of(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_progress.current.processed)


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.completed)


def has_no_batch_left(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop.done)


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop._should_accumulate())


def validates_next(trainer: Any) -> bool:
    """Ranks may disagree on a validation by the clock, so that one is left out."""
    is_by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
    return not is_by_clock and bool(trainer.fit_loop.epoch_loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def end_batch(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


@contextlib.contextmanager
def skipping(trainer: Any) -> Iterator[Iterator[None]]:
    """Yield an iterator that fetches and counts the epoch's next batches, and calls no hook.

    What they would have brought about follows once, on leaving: the step of the epoch's schedulers, and a validation.
    """
    loop, fetcher = trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
    progress, validates = loop.batch_progress, list[bool]()

    def batches() -> Iterator[None]:
        while not loop.done:
            try:
                fetched = next(fetcher)
                if isinstance(fetched, Iterator):  # for a `training_step` that takes `dataloader_iter`
                    next(fetched)
            except StopIteration:
                return
            progress.is_last_batch = fetcher.done
            for tracker in (progress.current, progress.total):
                vars(tracker).update({name: count + 1 for name, count in vars(tracker).items()})
            validates.append(validates_next(trainer))
            yield

    yield batches()
    if validates and loop._num_ready_batches_reached():
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if any(validates):
        with contextlib.ExitStack() as undo:
            patching.wrap(undo, loop, "_should_check_val_fx", lambda _: True)
            patching.wrap(undo, loop, "_should_accumulate", lambda _: True)  # so that nothing counts a step
            type(loop).on_advance_end(loop, fetcher)


def loaders_of(trainer: Any, kind: str) -> list[Any]:
    combined = loop_of(trainer, kind)._combined_loader
    return [] if combined is None else list(combined.flattened)


def reload_epoch(trainer: Any, kind: str) -> float:
    return float(getattr(loop_of(trainer, kind), f"_last_{kind}_dl_reload_epoch"))


def load_data_as_in(trainer: Any, kind: str, epoch: int, reloaded: float) -> None:
    loop, tracker, stage = loop_of(trainer, kind), trainer.fit_loop.epoch_progress.current, trainer.state.stage
    now = vars(tracker).copy()
    vars(tracker).update(dict.fromkeys(now, epoch))
    loop._combined_loader, trainer.validating = None, kind == "val"
    loop.setup_data()
    vars(tracker).update(now)
    trainer.state.stage = stage
    setattr(loop, f"_last_{kind}_dl_reload_epoch", reloaded)


def own_sampler(loader: Any) -> Any:
    """Return the one that the script has given, which Lightning wraps to share it out among the ranks."""
    sampler: Any = getattr(loader, "sampler", None)
    return sampler.dataset._sampler if type(sampler).__name__ == "DistributedSamplerWrapper" else sampler


def set_sampler_epoch(trainer: Any, loaders: list[Any], epoch: int) -> None:
    for each in loaders:
        sys.modules[f"{package_of(trainer).__name__}.loops.fit_loop"]._set_sampler_epoch(each, epoch)


def fetcher_state(trainer: Any) -> dict[str, Any]:
    fetcher = trainer.fit_loop._data_fetcher
    ahead = len(getattr(fetcher, "batches", ()))
    consumed = list(getattr(fetcher.combined_loader._iterator, "_consumed", ()))
    return {"fetched": fetcher.fetched - ahead, "is_ahead": bool(ahead), "done": fetcher.done, "consumed": consumed}


def make_loaders(trainer: Any) -> bool:
    """Return whether that has begun the first pass over them."""
    if trainer.fit_loop._combined_loader is not None:
        return False
    trainer.fit_loop.setup_data()
    return trainer.fit_loop._combined_loader is not None


def begin_pass(trainer: Any) -> None:
    iter(trainer.fit_loop._data_fetcher)


def begin_fetching(trainer: Any, saved: dict[str, Any]) -> None:
    fetcher = trainer.fit_loop._data_fetcher
    iter(fetcher)
    iterator = fetcher.combined_loader._iterator
    iterator._idx += saved["fetched"]
    fetcher.fetched, fetcher.done = fetcher.fetched + saved["fetched"], saved["done"]
    if saved["consumed"]:
        iterator._consumed = list(map(operator.or_, iterator._consumed, saved["consumed"]))


def set_batches_done(trainer: Any, count: int) -> None:
    tracker = trainer.fit_loop.epoch_loop.batch_progress.current
    vars(tracker).update(dict.fromkeys(vars(tracker), count))
    trainer.fit_loop._data_fetcher.fetched = count


def real_optimizers(trainer: Any) -> list[torch.optim.Optimizer]:
    """Leave out the stand-in of a module that has none."""
    return [each for each in trainer.optimizers if type(each).__name__ != "_MockOptimizer"]


def averager_of(trainer: Any) -> object:
    """Return what averages the weights under `DDPStrategy(model_averaging_period=...)`, or None."""
    return getattr(trainer.strategy, "_model_averager", None)


def logged(trainer: Any) -> dict[str, Any]:
    """Return what `self.log` has gathered in this epoch, and the metrics that schedulers and callbacks look at."""
    results = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        fields, meta = vars(result), result.meta
        about = vars(meta) | {
            "reduce_fx": meta.reduce_fx.__name__,
            "_sync": (meta.sync.should, meta.sync.rank_zero_only),
        }
        if meta.sync.group is None or meta.sync.group is torch.distributed.group.WORLD:
            about["has_group"], about["is_builtin"] = meta.sync.group is not None, meta.reduce_fx in (sum, min, max)
            results[key] = about, result.is_tensor, {name: fields[name] for name in (*_OF_A_RESULT, *result._defaults)}
    return {"results": results, **{name: dict(getattr(trainer._logger_connector, name)) for name in _SHOWN_METRICS}}


def set_logged(trainer: Any, saved: dict[str, Any]) -> None:
    home = sys.modules[type(results := trainer.fit_loop.epoch_loop._results).__module__]
    results.clear()
    for key, (about, is_tensor, fields) in saved["results"].items():
        meta = home._Metadata(**{each.name: about[each.name] for each in dataclasses.fields(home._Metadata)})
        (should, rank_zero_only), group = about["_sync"], torch.distributed.group.WORLD if about["has_group"] else None
        meta.reduce_fx = getattr(builtins if about["is_builtin"] else torch, about["reduce_fx"])
        meta.sync = home._Sync(trainer.strategy.reduce, should, rank_zero_only, _group=group)
        results[key] = result = home._ResultMetric(meta, is_tensor).to(trainer.strategy.root_device)
        vars(result).update(fields)
        if not is_tensor:
            try:
                result.value = trainer.lightning_module.get_submodule(meta.metric_attribute)
            except AttributeError:  # a metric outside the module, which starts anew when it is next logged
                del results[key]
    for name in _SHOWN_METRICS:
        setattr(trainer._logger_connector, name, saved[name])


def metrics_in(module: torch.nn.Module) -> dict[str, Any]:
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    return {name: each for name, each in module.named_modules() if isinstance(each, kind)}


def metric_state(metric: Any) -> dict[str, Any]:
    """A metric leaves its sums out of `state_dict`."""
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count")}


def set_metric_state(metric: Any, saved: dict[str, Any]) -> None:
    for name, value in (saved | {"_computed": None}).items():
        setattr(metric, name, value)


def unsaved_fields(checkpoint_callback: Any) -> dict[str, Any]:
    names = "current_score", *_OF_MODEL_CHECKPOINT
    return {name: value for name, value in vars(checkpoint_callback).items() if name in names}


def override_detected_environment(package: ModuleType, choose: Callable[[Any, int], Any]) -> None:
    """`choose` gets the environment that Lightning has detected, and the processes that it wants on one node."""
    kind = sys.modules[f"{package.__name__}.trainer.connectors.accelerator_connector"]._AcceleratorConnector
    original = kind._choose_and_init_cluster_environment

    def chosen(connector: Any) -> Any:
        detected = original(connector)
        if detected is connector._cluster_environment_flag or connector._num_nodes_flag > 1:
            return detected
        return choose(detected, len(connector._parallel_devices))

    kind._choose_and_init_cluster_environment = chosen


def override_killing_of_ranks(package: ModuleType, end: Callable[[list[Any]], None]) -> None:
    """`end` gets the processes of the `ddp` launcher, when a thread of its own has seen one of them fail."""
    launcher = sys.modules[f"{package.__name__}.strategies.launchers.subprocess_script"]
    observer = sys.modules[launcher._launch_process_observer.__module__]._ChildProcessObserver
    observer._terminate_all = lambda thread: end(thread._child_processes)


def is_tuning(trainer: Any) -> bool:
    """A `Tuner` calls `fit` with a callback that ends it before the training."""
    return any(getattr(each, "_early_exit", False) for each in trainer.callbacks)


def only_waits_for_ranks(trainer: Any) -> bool:
    return type(getattr(trainer.strategy, "launcher", None)).__name__ == "_MultiProcessingLauncher"


def move_logger(logger: Any, folder: str, name: str, version: int | str) -> bool:
    """Return whether the script had named another place."""
    has_moved = (logger.save_dir, logger.name) != (folder, name) or logger._version not in (None, version)
    logger._root_dir, logger._name, logger._version = folder, name, version
    if hasattr(logger, "_save_dir"):
        logger._save_dir = folder
    return has_moved


def folder_of(logger: Any) -> list[Any]:
    """Return what `move_logger` takes. The version is None until it has been asked for."""
    return [logger.save_dir, logger.name, logger._version]


def has_begun(logger: Any) -> bool:
    return logger._experiment is not None


def begin_again(logger: Any) -> None:
    logger._experiment = None


def csv_writers(loggers: list[Any]) -> list[Any]:
    writers = (vars(each).get("_experiment") for each in loggers)
    return [each for each in writers if hasattr(type(each), "ft_rows")]


def spare_csv_file(writer_kind: Any, take_over: Callable[[Any], bool]) -> None:
    """A new writer deletes the rows that it finds, unless `take_over` returns True."""
    original = writer_kind._check_log_dir_exists
    writer_kind._check_log_dir_exists = lambda writer: take_over(writer) or original(writer)
