"""All that a Trainer's next steps depend on, besides its counters, data and random generators, as a `State`."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ft_worker import torch_private
from ft_worker.adapters.extra_state import FitState, StateFilter, describe
from ft_worker.adapters.lightning import PACKAGES, private
from ft_worker.attributes import kinds
from ft_worker.attributes.changes import model_state_members
from ft_worker.attributes.kinds import STATE_ERRORS
from ft_worker.attributes.tracker import AttributeTracker
from ft_worker.checkpoint import disk
from ft_worker.protocol.client import notice, notice_inexact
from ft_worker.state import tree
from ft_worker.state.implicit_state import Modes
from ft_worker.state.stateful import ModuleStateful, Stateful, named_like

_HOOKS = "on_save_checkpoint", "on_load_checkpoint"
_HAS_RUN = "ft_has_run"
_WEIGHTS = "ft_weights"  # the entries that hold the module's own state dict, whose keys change when a layer is compiled


class LightningState(FitState):
    def __init__(self, trainer: Any, on_unsaved: Callable[[str], None]) -> None:
        module, model, optimizers = trainer.lightning_module, trainer.strategy.model, private.real_optimizers(trainer)
        self.attributes = _attributes_of(trainer, on_unsaved)
        self._settings, self._describe = module.hparams, partial(_name_of, trainer)
        self.state_filter = state_filter = StateFilter(self.attributes)
        is_lenient = torch_private.unwrap(model) is module and not module.strict_loading
        # They are loaded in this order.
        super().__init__(
            {
                "trainer": _TrainerParts(trainer, state_filter, self.attributes),
                "model": _LenientModule(module) if is_lenient else model,
                **{f"optimizer{index or ''}": each for index, each in enumerate(optimizers)},
                "schedulers": _Schedulers(
                    trainer, state_filter, self.attributes, lambda each: id(each) in self.new_schedulers
                ),
            }
        )
        if (averager := private.averager_of(trainer)) is not None:
            self.add_implied("averager", averager)


def _attributes_of(trainer: Any, on_unsaved: Callable[[str], None]) -> AttributeTracker:
    module, data, package = trainer.lightning_module, trainer.datamodule, private.package_of(trainer)
    elsewhere = [*model_state_members(module), ("wrapper", trainer.strategy.model)]
    elsewhere += [(f"optimizer {number}", each) for number, each in enumerate(trainer.optimizers)]
    elsewhere += [(f"scheduler {number}", each.scheduler) for number, each in enumerate(trainer.lr_scheduler_configs)]
    limits = f"{trainer.max_epochs} {trainer.max_steps} {trainer.world_size}"
    attributes = AttributeTracker(elsewhere, on_unsaved, limits)
    is_flat = isinstance(trainer.strategy, package.strategies.FSDPStrategy)
    attributes.add_model("module", module, has_own_state=_has_checkpoint_hooks(module), is_flat=is_flat)
    if data is not None:
        attributes.add("data", data, has_own_state=type(data).state_dict is not package.LightningDataModule.state_dict)
    seen = Counter[str]()
    for each in trainer.callbacks:
        seen[name := type(each).__name__] += 1
        bases = {kind.__name__ for kind in type(each).__mro__ if kind.__module__.startswith((*PACKAGES, "ft_worker."))}
        has_own_state = _has_checkpoint_hooks(each) or type(each).state_dict.__module__ != package.Callback.__module__
        is_own, also = bases == {"Callback"}, private.unsaved_attributes(trainer, each)
        attributes.add(f"{name} {seen[name]}", each, tracks_public=is_own, has_own_state=has_own_state, also=also)
    attributes.add_held_objects()
    return attributes


def _name_of(trainer: Any) -> str:
    module, optimizers = trainer.lightning_module, private.real_optimizers(trainer)
    name, kinds = type(module).__name__, " and ".join(type(each).__name__ for each in optimizers) or "no optimizer"
    if isinstance(trainer.strategy, private.package_of(trainer).strategies.FSDPStrategy):
        return f"{name} (with {kinds})"  # its shapes depend on the number of ranks, and loading checks them
    return describe(module, kinds)


class _LenientModule(ModuleStateful):
    """A module with `strict_loading=False`, whose `state_dict` may leave out what is frozen."""

    def load_state_dict(self, state: Any) -> None:
        self.owner.load_state_dict(named_like(state, self.owner.state_dict()), strict=False)


class _Schedulers(Stateful):
    """The schedulers are looked up each time, since a hook may swap them."""

    def __init__(
        self, trainer: Any, state_filter: StateFilter, attributes: AttributeTracker, is_new: Callable[[object], bool]
    ) -> None:
        super().__init__(trainer)
        self._filter, self._attributes, self._is_new = state_filter, attributes, is_new

    def state_dict(self) -> Any:
        return [
            (
                type(each).__name__,
                self._filter.capture(each.state_dict, f"scheduler {number}"),
                kinds.name_of(type(each)) or "",
                list(vars(each)),
            )
            for number, each in enumerate(config.scheduler for config in self.owner.lr_scheduler_configs)
        ]

    def load_state_dict(self, state: Any) -> None:
        configs = self.owner.lr_scheduler_configs
        for number, (config, (name, saved, *how_to_make)) in enumerate(zip(configs, state, strict=False)):
            if self._is_new(config.scheduler):
                continue
            if type(config.scheduler).__name__ == name:
                self._filter.load(config.scheduler, saved, f"scheduler {number}")
            elif how_to_make:  # older releases kept none
                self._swap(config, f"scheduler {number}", saved, *how_to_make)

    def _swap(self, config: Any, owner: str, saved: Any, class_name: str, keys: list[str]) -> None:
        """The hook that swapped it may never do so again. Most schedulers are their state and their optimizer."""
        with contextlib.suppress(*STATE_ERRORS):
            kind = kinds.named(class_name)
            scheduler = object.__new__(kind)
            scheduler.optimizer = config.scheduler.optimizer
            self._filter.load(scheduler, saved, owner)
            if vars(scheduler).keys() >= set(keys):
                config.scheduler = scheduler
                return
        self._attributes.note_missing(owner)


class _TrainerParts(Stateful):
    """Callbacks, the data module, the precision plugin, metrics, and what hooks have done to the module's set-up."""

    def __init__(self, trainer: Any, state_filter: StateFilter, attributes: AttributeTracker) -> None:
        super().__init__(trainer)
        self._filter, self._attributes = state_filter, attributes
        module, self._package = trainer.lightning_module, private.package_of(trainer)
        self._modes = Modes(module)
        self._metrics, self._hooks = private.metrics_in(module), _CheckpointHooks(trainer)

    def state_dict(self) -> Any:
        capture = self._filter.capture
        checkpointers = {name: private.unsaved_fields(each) for name, each in self._checkpointers().items()}
        states = {name: state for name, each in self._stateful().items() if (state := capture(each.state_dict, name))}
        metrics = {name: capture(partial(private.metric_state, each), name) for name, each in self._metrics.items()}
        stale = self._modes.parameters if private.steps_on_old_gradients(self.owner) else []
        return {
            "states": states,
            "checkpointers": checkpointers,
            "metrics": metrics,
            "hooks": capture(self._hooks.save, "on_save_checkpoint"),
            "attributes": self._attributes.state_dict(),
            "tickets": [weight.data_ptr() == copy.data_ptr() for weight, copy in private.lottery_tickets(self.owner)],
            "gradients": [each.grad for each in stale],
            "logged": private.logged(self.owner),
            **self._modes.state_dict(),
        }

    def load_state_dict(self, state: Any) -> None:
        if "attributes" in state:
            self._attributes.load_state_dict(state["attributes"])
        # On a CPU, the first reset makes a weight and its copy share their memory, and so later ones change nothing.
        tickets = zip(private.lottery_tickets(self.owner), state.get("tickets", ()), strict=False)
        for weight, copy in (pair for pair, is_shared in tickets if is_shared):
            copy.data = weight.data
        self._hooks.load(self._filter.restore(self._hooks.save, state["hooks"], "on_save_checkpoint"))
        for name, each in self._checkpointers().items():
            _keep_earlier_folder(each, state["states"].get(name, {}).get("dirpath"))
            vars(each).update(state["checkpointers"].get(name, {}))
        for name, each in self._stateful().items():
            if name in state["states"]:
                self._filter.load(each, state["states"][name], name)
        for name in self._metrics.keys() & state["metrics"].keys():
            get_state = partial(private.metric_state, metric := self._metrics[name])
            private.set_metric_state(metric, self._filter.restore(get_state, state["metrics"][name], name))
        private.set_logged(self.owner, state["logged"])
        self._modes.load_state_dict(state)
        for parameter, gradient in zip(self._modes.parameters, state.get("gradients", ()), strict=False):
            parameter.grad = gradient
        older = tree.from_text(state.get("groups", "[]"))
        for optimizer, groups in zip(private.real_optimizers(self.owner), older, strict=False):
            self._regroup(optimizer, groups)

    def _stateful(self) -> dict[str, Any]:
        trainer = self.owner
        others = {"the precision plugin": trainer.precision_plugin, "the data module": trainer.datamodule}
        callbacks = {each.state_key: each for each in trainer.callbacks}
        return callbacks | {name: each for name, each in others.items() if each is not None}

    def _checkpointers(self) -> dict[str, Any]:
        kind = self._package.callbacks.ModelCheckpoint
        return {each.state_key: each for each in self.owner.callbacks if isinstance(each, kind)}

    def _regroup(self, optimizer: torch.optim.Optimizer, groups: list[list[Any]]) -> None:
        """Older releases saved here the groups that fine-tuning had added."""
        if len(groups) != len(optimizer.param_groups) and not any(None in each for each in groups):
            first, parameters = optimizer.param_groups[0], self._modes.parameters
            optimizer.param_groups[:] = [first | {"params": [parameters[at] for at in each]} for each in groups]


def _keep_earlier_folder(checkpointer: Any, folder: str | None) -> None:
    """A `ModelCheckpoint` forgets its best checkpoints in another folder, as one with a new uuid is at each start."""
    if folder is None or (named := checkpointer.dirpath) == folder:
        return
    if "://" not in folder and not disk.exists(folder):  # it has none yet, or the job has been moved
        return
    checkpointer.dirpath = folder
    if "://" not in f"{named}{folder}" and os.path.realpath(named) != os.path.realpath(folder):
        with contextlib.suppress(OSError):  # for a script that goes on to read from the folder that it has named
            os.makedirs(os.path.dirname(named), exist_ok=True)
            os.symlink(os.path.abspath(folder), named)
    notice(f"the script names a new folder for its checkpoints, which go on in {folder} instead.")


class _CheckpointHooks:
    """State that a module or a callback keeps through `on_save_checkpoint` and `on_load_checkpoint`.

    Only an object that has both is asked. One that only saves does it for the side effect, such as writing a file, and
    must not be made to at every snapshot.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._package, module = trainer, private.package_of(trainer), trainer.lightning_module
        owners = [*((each, (trainer, module)) for each in trainer.callbacks), (module, ())]
        self._owners = [(owner, arguments) for owner, arguments in owners if _has_checkpoint_hooks(owner)]

    def save(self) -> dict[str, Any]:
        """Return the entries that the hooks add to a checkpoint, replace or extend."""
        if not self._owners:
            return {}
        checkpoint = self._checkpoint()
        before = {key: (value, set(value) if isinstance(value, dict) else None) for key, value in checkpoint.items()}
        for owner, arguments in self._owners:
            owner.on_save_checkpoint(*arguments, checkpoint)

        def is_theirs(key: str, value: Any) -> bool:
            original, keys = before.get(key, (None, None))
            return key not in before or value is not original or (keys is not None and not keys.issuperset(value))

        theirs = {key: value for key, value in checkpoint.items() if is_theirs(key, value)}
        weights = [key for key, value in theirs.items() if value is before["state_dict"][0]]
        return {_HAS_RUN: True, _WEIGHTS: weights} | theirs

    def load(self, saved: dict[str, Any]) -> None:
        if not (saved and self._owners):
            return
        checkpoint = self._checkpoint()
        weights = {key: named_like(saved[key], checkpoint["state_dict"]) for key in saved.get(_WEIGHTS, ())}
        checkpoint |= {key: value for key, value in saved.items() if key not in (_HAS_RUN, _WEIGHTS)} | weights
        for owner, arguments in reversed(self._owners):
            try:
                owner.on_load_checkpoint(*arguments, checkpoint)
            except STATE_ERRORS as error:
                notice_inexact(f"on_load_checkpoint of {type(owner).__name__} has raised {error!r}")

    def _checkpoint(self) -> dict[str, Any]:
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._package.__version__,
            "state_dict": module.state_dict(),
            "callbacks": {},
            "loops": {},
            "optimizer_states": [],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(module.hparams),
        }


def _has_checkpoint_hooks(owner: Any) -> bool:
    if any(kind.__module__.startswith("nvidia_resiliency_ext.") for kind in type(owner).__mro__):
        return False  # these calculate timeouts there, from a real save
    bases = ("callbacks.callback", "core.hooks")
    return not any(getattr(getattr(owner, name), "__module__", "").endswith(bases) for name in _HOOKS)
