"""Saves and restores what training changes in the attributes of a framework's objects.

Only what changes counts as state. The rest is a setting, or belongs to the process, as a path or a handle does, and
stays as the restarted script has made it.
"""

import copy
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ft_worker.attributes import changes, kinds
from ft_worker.attributes.changes import AttributeTable, Submodules, UntouchedTables
from ft_worker.attributes.codec import KEEP_CURRENT, Decoder, Encoder, MissingObject, Unsaveable
from ft_worker.attributes.origins import Origins, pickle_digest
from ft_worker.identity.identity import refuse_unless_resuming_anyway
from ft_worker.protocol.client import how_to_resume_anyway, notice_inexact
from ft_worker.state import quantized

_NO_STATE = ("training", "log", "log_dict")
_PRIVATE_STATE = ("_hparams", "_update_count")  # of Lightning and torchmetrics
_METHODS = (types.FunctionType, types.MethodDescriptorType)  # wrappers set and unset these on the object


class AttributeTracker:
    def __init__(self, elsewhere: Iterable[tuple[str, Any]], on_loss: Callable[[str], None], limits: str = "") -> None:
        """`elsewhere` names the objects that are saved in another way. `on_loss` is told what cannot be saved.

        If `limits` differ on a resume, values that the start hooks derive, such as a total of steps, are not restored.
        """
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
        for path, module in changes.layers_of(model):
            own = f"{name}.{path}" if path else name
            views = [key for key, value in vars(module).items() if is_flat and isinstance(value, torch.Tensor)]
            views += quantized.CACHES * quantized.is_layer(module)
            self.add(own, module, has_own_state=has_own_state and not path, ignored=views, also=named if path else ())
            if not has_own_state:
                self._submodules.add(own, module)
            if unsaved := changes.unsaved_buffers(module):
                table = AttributeTable(f"{own}:", type(module).__name__, *unsaved, self._origins, is_broadcast=True)
                self._tables[f"{own}:"] = table

    def add_held_modules(self) -> None:
        """Also track the modules that only an attribute holds, such as a callback's metric."""
        while self._origins.modules:
            self.add_model(*self._origins.modules.popitem())

    def problem(self) -> str:
        """Say what cannot be saved, as far as that is known before the training."""
        return next((cause for each in self._tables.values() for cause in each.iterators()), "")

    def track_hook_results(self, *, is_of_epoch: bool) -> None:
        """Call it after the hooks that begin the training or an epoch. A resume runs them again, to make their objects.

        For an epoch's hooks, that holds only of the attributes that they set in the first epoch.
        """
        self._hook_rounds += 1
        for table in self._tables.values():
            if not is_of_epoch:
                table.track_hook_results(table.with_new_objects())
                if not self._is_resumed:
                    table.note_settings()
            elif self._is_first_epoch or table.set_each_epoch:
                table.set_each_epoch.update(table.with_new_objects() if self._is_first_epoch else ())
                table.track_hook_results(table.set_each_epoch)
        if not is_of_epoch or self._is_first_epoch:
            self._submodules.track_hook_results()
        self._is_first_epoch &= not is_of_epoch
        self._origins.modules.clear()

    def state_dict(self) -> dict[str, Any]:
        self._origins.find_writes()
        encoder, tables, unsaveable = Encoder(self._origins), {}, self._submodules.replaced()
        are_untouched = self._untouched.are_untouched()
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
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["lost"]:
            _refuse(f"{saved['lost']}, which could not be saved")
        self._origins.find_writes()
        self._submodules.load_state_dict(saved)
        self._untouched = UntouchedTables({})
        decoder, self._missing, self._is_first_epoch = Decoder(self._origins), [], False
        self._is_resumed, keeps_derived = True, self._hook_rounds and saved.get("limits") != self._limits
        for name, table in self._tables.items():
            values, set_each_epoch, settings = saved["tables"].get(name, ({}, [], []))
            table.set_each_epoch.update(set_each_epoch)
            kept = dict.fromkeys(settings if keeps_derived else (), KEEP_CURRENT)
            self._missing += table.restore(values | kept, decoder)
            table.note_settings(settings)

    def encode(self, name: str, value: Any, *, is_first: bool) -> Any:
        """Encode what a `state_dict` has given. What it gives at first, a restarted script makes again."""
        origins = self._origins
        if is_first:
            origins.add(name, value, is_written=True)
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
            _refuse(f"cannot resume: {missing[0]} held an object that the script has not made again")
        self._missing = []

    def _report_unsaveable(self, cause: str) -> None:
        if not self._reported:
            self._reported = cause
            self._on_loss(cause)


def _refuse(cause: str) -> None:
    refuse_unless_resuming_anyway(f"{cause}. To go on without it, {how_to_resume_anyway()}")
    notice_inexact(cause)
