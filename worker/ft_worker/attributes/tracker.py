"""Saves and restores what training changes in the attributes of models, hooks and a framework's objects.

Only what changes counts as state. The rest is a setting, or belongs to the process, as a path or a handle does, and
stays as the restarted script has made it.
"""

import copy
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ft_worker import torch_private
from ft_worker.attributes import changes, holders, kinds
from ft_worker.attributes.changes import AttributeTable, Submodules, UntouchedTables
from ft_worker.attributes.codec import KEEP_CURRENT, Decoder, Encoder, MissingObject, Unsaveable
from ft_worker.attributes.origins import Origins, pickle_digest
from ft_worker.attributes.structure import Structure
from ft_worker.identity.identity import refuse_unless_resuming_anyway
from ft_worker.protocol.client import how_to_resume_anyway, notice_inexact
from ft_worker.state import quantized

_NO_STATE = ("training", "log", "log_dict")
_PRIVATE_STATE = ("_hparams", "_update_count")  # of Lightning and torchmetrics
_METHODS = (types.FunctionType, types.MethodDescriptorType)  # wrappers set and unset these on the object

_COMM_HOOK, _CANNOT = "communication hook", "cannot resume: "


class AttributeTracker:
    def __init__(
        self,
        elsewhere: Iterable[tuple[str, Any]],
        on_loss: Callable[[str], None],
        limits: str = "",
        *,
        refuses_losses: bool = True,
    ) -> None:
        """`elsewhere` names the objects that are saved in another way. `on_loss` is told what cannot be saved.

        If `limits` differ on a resume, values that the start hooks derive, such as a total of steps, are not restored.
        Without `refuses_losses`, state that lacks something resumes with a warning.
        """
        self.structure, self._on_incomplete = Structure(), _refuse if refuses_losses else _warn
        self._slots: list[holders.Slots] = []
        self._wrappers: list[torch.nn.Module] = []
        self._hook_count = 0
        self._origins, self._on_loss, self._limits = Origins(elsewhere), on_loss, limits
        self._tables: dict[str, AttributeTable] = {}
        self._reported = ""
        self._missing: list[str] = []
        self._is_first_epoch = True
        self._submodules, self._untouched = Submodules(self._origins), UntouchedTables({})
        self._hook_rounds = 0
        self._is_resumed = False
        self._first_pickles: dict[str, int | None] = {}

    def add(
        self,
        name: str,
        owner: Any,
        *,
        tracks_public: bool = True,
        has_own_state: bool = False,
        ignored: Collection[str] = (),
        always: Collection[str] = (),
        also: Collection[str] = (),
    ) -> None:
        """Track the attributes that the script's classes name, and with `tracks_public` all public ones.

        With `has_own_state` it is trusted to save what cannot be saved here. `always` are saved even if unchanged.
        `also` are further names to track, and `ignored` are never tracked.
        """
        kind, used, skipped = type(owner), kinds.names_in_own_code(type(owner)), {*ignored, *_NO_STATE}

        def is_tracked(key: Any) -> bool:
            if type(key) is not str or key in skipped or isinstance(getattr(kind, key, 0), _METHODS):
                return False
            is_named = key in always or key in also or key in (used or ())
            return is_named or (tracks_public and (key[:1] != "_" or key in _PRIVATE_STATE))

        table = AttributeTable(name, kind.__name__, getattr(owner, "__dict__", {}), is_tracked, self._origins)
        table.is_strict, table.skips_large = used is not None and not has_own_state, has_own_state
        table.changed.update(always)
        self._tables[name] = table

    def add_model(
        self, name: str, model: torch.nn.Module, *, has_own_state: bool = False, is_flat: bool = False
    ) -> None:
        """With `is_flat` its parameters are FSDP1's views, which are plain attributes and mostly have no memory."""
        # The model's code may keep a private attribute on one of torch's layers.
        named = (kinds.names_in_own_code(type(model)) or frozenset()).difference(vars(torch.nn.Module()))
        layers = {
            f"{name}.{path}" if path else name: module
            for path, module in changes.layers_of(model)
            if not isinstance(module, torch.jit.ScriptModule)  # its attributes are not Python's
        }
        self.structure.add(layers)
        self._wrappers += filter(torch_private.fsdp1_size, model.modules()) if is_flat else ()
        for own, module in layers.items():
            is_top = own == name
            views = [key for key, value in vars(module).items() if is_flat and isinstance(value, torch.Tensor)]
            views += quantized.CACHES * quantized.is_layer(module)
            views += changes.derived_weights(module)
            self.add(own, module, has_own_state=has_own_state and is_top, ignored=views, also=() if is_top else named)
            if not has_own_state:
                self._submodules.add(own, module)
            if unsaved := changes.unsaved_buffers(module):
                table = AttributeTable(f"{own}:", type(module).__name__, *unsaved, self._origins, is_broadcast=True)
                self._tables[f"{own}:"] = table

    def add_held_objects(self) -> None:
        """Also track what only an attribute holds: modules, such as a callback's metric, and `holders`."""
        while self._origins.modules or self._origins.holders:
            self._add_holders()
            if self._origins.modules:
                self.add_model(*self._origins.modules.popitem())

    def save_all_tensors(self) -> None:
        """Save the tracked tensors even while they are unchanged, since another launch may give them other values."""
        tensors = (path for path, each in self._origins.objects.items() if isinstance(each, torch.Tensor))
        self._origins.written.update(path for path in tensors if not path.startswith("@"))

    def add_comm_hooks(self, ddp_modules: Iterable[torch.nn.Module]) -> None:
        """Track their communication hooks, also those that are registered until the training begins."""
        self._wrappers += ddp_modules
        self._origins.add_elsewhere((f"wrapper {number}", each) for number, each in enumerate(self._wrappers))
        self._add_new_comm_hooks()
        self.add_held_objects()

    @property
    def is_incomplete(self) -> bool:
        """Whether the loaded state refers to objects that the script had yet to make, and so must be loaded again."""
        return bool(self._missing)

    def problem(self) -> str:
        """Say what cannot be saved, as far as that is known before the training."""
        return next((cause for each in self._tables.values() for cause in each.iterators()), "")

    def track_hook_results(self, *, is_of_epoch: bool, skips_loaded: bool = False) -> None:
        """Call it after the hooks that begin the training or an epoch. A resume runs them again, to make their objects.

        For an epoch's hooks, that holds only of the attributes that they set in the first epoch.
        With `skips_loaded`, what has just been loaded is not taken for their result, which may spare a second load.
        """
        self._hook_rounds += 1
        self._read_slots()
        for table in self._tables.values():
            if not is_of_epoch:
                keys = table.with_new_objects()
                table.track_hook_results(key for key in keys if not (skips_loaded and table.is_as_loaded(key)))
                if not self._is_resumed:
                    table.note_settings()
            elif self._is_first_epoch or table.set_each_epoch:
                table.set_each_epoch.update(table.with_new_objects() if self._is_first_epoch else ())
                table.track_hook_results(table.set_each_epoch)
        if not is_of_epoch or self._is_first_epoch:
            self._submodules.track_hook_results()
        if not is_of_epoch:
            self.structure.track_hook_results()
            self._add_new_comm_hooks()
            self._add_holders()
        self._is_first_epoch &= not is_of_epoch
        self._origins.modules.clear()
        self._origins.holders.clear()

    def state_dict(self) -> dict[str, Any]:
        self._origins.find_writes()
        self._read_slots()
        encoder, tables, unsaveable = Encoder(self._origins), {}, self._submodules.replaced()
        if sum(map(len, map(torch_private.comm_hooks, self._wrappers))) != self._hook_count:
            unsaveable.append("a communication hook has been registered during the training")
        are_untouched = self._untouched.are_untouched(self._origins.written)
        for name, table in (self._untouched.others if are_untouched else self._tables).items():
            if saved := table.encode_changes(encoder, unsaveable):
                tables[name] = saved, sorted(table.set_each_epoch), table.settings()
        if not are_untouched:
            self._untouched = UntouchedTables(self._tables)
        if cause := next(iter(unsaveable), ""):
            self._report_unsaveable(cause)
        # This count makes the state differ at the resume point, so it is loaded again after the hooks have made more.
        hook_rounds = self._hook_rounds * bool(self._missing)
        return {
            "tables": tables,
            "lost": cause,
            "adoptions": hook_rounds,
            "limits": self._limits,
            **self._submodules.state_dict(),
            **self.structure.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["lost"]:
            self._on_incomplete(f"{saved['lost']}, which could not be saved")
        self._origins.find_writes()
        self._read_slots()
        self.structure.load_state_dict(saved)
        self._submodules.load_state_dict(saved)
        self._untouched = UntouchedTables({})
        decoder, self._missing, self._is_first_epoch = Decoder(self._origins), [], False
        self._is_resumed, keeps_derived = True, self._hook_rounds and saved.get("limits") != self._limits
        for name, table in self._tables.items():  # all of them first, since two may hold the same object
            table.undo_all_but(saved["tables"].get(name, [{}])[0])
        for name, table in self._tables.items():
            values, set_each_epoch, settings = saved["tables"].get(name, ({}, [], []))
            table.set_each_epoch.update(set_each_epoch)
            kept = dict.fromkeys(settings if keeps_derived else (), KEEP_CURRENT)
            self._missing += table.restore(values | kept, decoder)
            table.note_settings(settings)
        for each in self._slots:
            each.write()
        late = (name for name in saved["tables"] if name.startswith(("+", _COMM_HOOK)) and name not in self._tables)
        self._missing += (name.lstrip("+").partition("/")[0] for name in late)

    def encode(self, name: str, value: Any, *, is_first: bool) -> Any:
        """Encode what a `state_dict` has given. What it gives at first, a restarted script makes again."""
        origins = self._origins
        if is_first:
            origins.add(name, value, is_written=True)
            origins.holders.clear()  # the owner's `load_state_dict` is to restore them
            self._first_pickles[name] = pickle_digest(value)
        origins.find_writes()
        encoder = Encoder(origins)
        try:
            node = encoder.encode(value)
            if (path := next(filter(origins.has_changed_unseen, encoder.unread), None)) is not None:
                raise Unsaveable(type(origins.objects[path]))
        except Unsaveable as error:
            if (first := self._first_pickles.get(name)) is not None and first == pickle_digest(value):
                return KEEP_CURRENT  # a setting, which is copied at each call
            self._report_unsaveable(cause := f"{name} holds a {error.args[0].__name__}")
            return "lost", cause
        return node

    def decode(self, name: str, node: Any, current: Any) -> Any:
        """Call it after `load_state_dict`."""
        if type(node) is tuple and node[0] == "lost":
            _refuse(f"{node[1]}, which could not be saved")
            return current
        try:
            value = Decoder(self._origins).decode(node, current)
        except MissingObject:
            self.note_missing(name)
            return current
        # Its owner may clear its own container, and then fill it from this one.
        return copy.copy(value) if value is current and isinstance(value, kinds.CONTAINERS) else value

    def note_missing(self, name: str) -> None:
        """Call it after `load_state_dict`, for an object that the hooks have yet to make."""
        self._missing.append(name)

    def check_restored(self, *, is_in_epoch: bool) -> None:
        """Raise CheckpointError if the hooks before the resume point have not made all that the state refers to."""
        set_each_epoch = {f"{each.owner}.{key}" for each in self._tables.values() for key in each.set_each_epoch}
        if missing := [each for each in self._missing if is_in_epoch or each not in set_each_epoch]:
            self._on_incomplete(f"{_CANNOT}{missing[0]} held an object that the script has not made again")
        self._missing = []
        for table in self._tables.values():
            table.forget_loaded()

    def _add_table(self, name: str, owner: str, live: dict[str, Any], is_tracked: Callable[[Any], bool]) -> Any:
        self._tables[name] = table = AttributeTable(name, owner, live, is_tracked, self._origins)
        self._untouched, table.is_strict = UntouchedTables({}), True
        return table

    def _add_holders(self) -> None:
        while self._origins.holders:
            path, holder = self._origins.holders.popitem()
            lives = {path: vars(holder)} if type(holder).__dictoffset__ else {}
            if (slots := holders.Slots(holder)).names:
                self._slots.append(slots)
                lives[f"{path}/slots"] = slots.live
            is_cell = isinstance(holder, types.CellType)
            for name, live in lives.items():
                owner = path if is_cell else type(holder).__name__
                table = self._add_table(name, owner, live, holders.state_names(holder, live))
                table.is_strict = is_cell or kinds.is_user_class(type(holder))
                table.is_librarys = not table.is_strict

    def _add_new_comm_hooks(self) -> None:
        self._hook_count = 0
        for number, wrapper in enumerate(self._wrappers):
            for index, (hook, state) in enumerate(torch_private.comm_hooks(wrapper)):
                self._hook_count += 1
                if (name := f"{_COMM_HOOK} {number}.{index}") in self._tables:
                    continue
                kept = {"state": state, **dict(holders.kept_by(hook))}
                self._add_table(name, getattr(hook, "__name__", _COMM_HOOK), kept, bool)
                for key, each in kept.items():
                    if variables := holders.globals_of(each):
                        self._add_table(f"{name}/{key}/globals", each.__module__, *variables)

    def _read_slots(self) -> None:
        for each in self._slots:
            each.read()

    def _report_unsaveable(self, cause: str) -> None:
        if not self._reported:
            self._reported = cause
            self._on_loss(cause)


def _warn(cause: str) -> None:
    notice_inexact(cause.removeprefix(_CANNOT), if_drawn=True)


def _refuse(cause: str) -> None:
    refuse_unless_resuming_anyway(f"{cause}. To go on without it, {how_to_resume_anyway()}")
    notice_inexact(cause)
