"""All that training changes in the attributes of some objects.

Only what changes is taken for state. The rest is a setting, or belongs to the process, as a path or a handle does, and
stays as the restarted script has made it.
"""

import copy
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from ft_worker.adapters.attributes import kinds
from ft_worker.adapters.attributes.changes import Layers, Table, Untouched, layers_of, unsaved_buffers
from ft_worker.adapters.attributes.codec import LEFT, Decoder, Encoder, Missing, Unsaveable
from ft_worker.adapters.attributes.origins import Origins, pickled
from ft_worker.errors import CheckpointError
from ft_worker.protocol import client, env_vars
from ft_worker.protocol.client import notice_inexact

_NO_STATE = ("training", "log", "log_dict")
_PRIVATE_STATE = ("_hparams", "_update_count")  # of Lightning and torchmetrics
_METHODS = (types.FunctionType, types.MethodDescriptorType)  # wrappers set and unset these on the object


class AttributeTracker:
    def __init__(self, elsewhere: Iterable[tuple[str, Any]], on_loss: Callable[[str], None], limits: str = "") -> None:
        """`elsewhere` names the objects that are saved in another way. `on_loss` hears of what cannot be saved.

        Under other `limits`, what the hooks that begin the training work out, such as a total of steps, stays theirs.
        """
        self._origins, self._on_loss, self._limits = Origins(elsewhere), on_loss, limits
        self._tables: dict[str, Table] = {}
        self._said = ""
        self._missing: list[str] = []
        self._is_first_epoch = True
        self._layers, self._untouched = Layers(self._origins), Untouched({})
        self._adoptions = 0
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
        """Watch the attributes that the script's own classes name, but for `stock`, and with `is_open` all public ones.

        With `has_own_state` it is trusted to save what cannot be saved here. `always` are saved even if unchanged.
        `also` are further names to watch.
        """
        kind, used = type(owner), kinds.names_in_own_code(type(owner))

        def counts(key: Any) -> bool:
            if (
                type(key) is not str
                or key in ignored
                or key in _NO_STATE
                or isinstance(getattr(kind, key, 0), _METHODS)
            ):
                return False
            is_named = key in always or key in also or key in (used or ())
            return is_named or (tracks_public and (key[:1] != "_" or key in _PRIVATE_STATE))

        table = Table(name, kind.__name__, getattr(owner, "__dict__", {}), counts, self._origins)
        table.is_strict, table.skips_large = used is not None and not has_own_state, has_own_state
        table.changed.update(always)
        self._tables[name] = table

    def add_model(
        self, name: str, model: torch.nn.Module, *, has_own_state: bool = False, is_flat: bool = False
    ) -> None:
        """With `is_flat` its parameters are FSDP1's views, which are plain attributes and mostly have no memory."""
        # The model's code may keep a private attribute on one of torch's layers.
        named = (kinds.names_in_own_code(type(model)) or frozenset()).difference(vars(torch.nn.Module()))
        for path, module in layers_of(model):
            own = f"{name}.{path}" if path else name
            views = [key for key, value in vars(module).items() if is_flat and isinstance(value, torch.Tensor)]
            self.add(own, module, has_own_state=has_own_state and not path, ignored=views, also=named if path else ())
            if not has_own_state:
                self._layers.add(own, module)
            if unsaved := unsaved_buffers(module):
                table = Table(f"{own}:", type(module).__name__, *unsaved, self._origins, is_broadcast=True)
                self._tables[f"{own}:"] = table

    def add_held_modules(self) -> None:
        """Those that only attributes hold, such as a callback's metric, have attributes too."""
        while self._origins.modules:
            self.add_model(*self._origins.modules.popitem())

    def problem(self) -> str:
        """Say what, from the start, cannot be saved."""
        return next((cause for each in self._tables.values() for cause in each.iterators()), "")

    def track_hook_results(self, *, is_of_epoch: bool) -> None:
        """Call it after the hooks that begin the training or an epoch. What they make, a resume has them make again.

        That holds of an epoch's only for the attributes that they have set in the first.
        """
        self._adoptions += 1
        for table in self._tables.values():
            if not is_of_epoch:
                table.track_hook_results(table.unknown())
                if not self._is_resumed:
                    table.note_settings()
            elif self._is_first_epoch or table.renewed:
                table.renewed.update(table.unknown() if self._is_first_epoch else ())
                table.track_hook_results(table.renewed)
        if not is_of_epoch or self._is_first_epoch:
            self._layers.track_hook_results()
        self._is_first_epoch &= not is_of_epoch
        self._origins.modules.clear()

    def state_dict(self) -> dict[str, Any]:
        self._origins.look()
        encoder, tables, lost = Encoder(self._origins), {}, self._layers.replaced()
        are_untouched = self._untouched.are_so()
        for name, table in (self._untouched.others if are_untouched else self._tables).items():
            if saved := table.state_dict(encoder, lost):
                tables[name] = saved, sorted(table.renewed), table.settings()
        if not are_untouched:
            self._untouched = Untouched(self._tables)
        if cause := next(iter(lost), ""):
            self._lose(cause)
        # With the count the state differs on arrival, and so is loaded again once the hooks have made what it lacked.
        adoptions = self._adoptions * bool(self._missing)
        return {
            "tables": tables,
            "lost": cause,
            "adoptions": adoptions,
            "limits": self._limits,
            **self._layers.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if saved["lost"]:
            _refuse(f"{saved['lost']}, which could not be saved")
        self._origins.look()
        self._layers.load_state_dict(saved)
        self._untouched = Untouched({})
        decoder, self._missing, self._is_first_epoch = Decoder(self._origins), [], False
        self._is_resumed, are_worked_out = True, self._adoptions and saved.get("limits") != self._limits
        for name, table in self._tables.items():
            values, renewed, settings = saved["tables"].get(name, ({}, [], []))
            table.renewed.update(renewed)
            self._missing += table.load_state_dict(
                values | dict.fromkeys(settings if are_worked_out else (), LEFT), decoder
            )
            table.note_settings(settings)

    def encode(self, name: str, value: Any, *, is_first: bool) -> Any:
        """Encode what a `state_dict` has given. What it gives at first, a restarted script makes again."""
        origins = self._origins
        if is_first:
            origins.add(name, value, is_written=True)
            self._first_pickles[name] = pickled(value)
        origins.look()
        encoder = Encoder(origins)
        try:
            node = encoder.encode(value)
            if (path := next(filter(origins.has_changed_unseen, encoder.unread), None)) is not None:
                raise Unsaveable(type(origins.objects[path]))
        except Unsaveable as error:
            if (first := self._first_pickles.get(name)) is not None and first == pickled(value):
                return LEFT  # a setting, which is copied at each call
            self._lose(cause := f"{name} holds a {error.args[0].__name__}")
            return "lost", cause
        return node

    def decode(self, name: str, node: Any, current: Any) -> Any:
        """Call it after `take`."""
        if type(node) is tuple and node[0] == "lost":
            _refuse(f"{node[1]}, which could not be saved")
            return current
        try:
            value = Decoder(self._origins).decode(node, current)
        except Missing:
            self.note_missing(name)
            return current
        # Its owner may clear its own container, and then fill it from this one.
        return copy.copy(value) if value is current and isinstance(value, kinds.CONTAINERS) else value

    def note_missing(self, name: str) -> None:
        """Call it after `take`, for what the hooks on the way have yet to make."""
        self._missing.append(name)

    def check_restored(self, *, is_in_epoch: bool) -> None:
        """Raise CheckpointError if the hooks on the way have not made all that the state refers to."""
        renewed = {f"{each.owner}.{key}" for each in self._tables.values() for key in each.renewed}
        if missing := [each for each in self._missing if is_in_epoch or each not in renewed]:
            _refuse(f"cannot resume: {missing[0]} held an object that the script has not made again")
        self._missing = []

    def _lose(self, cause: str) -> None:
        if not self._said:
            self._said = cause
            self._on_loss(cause)


def _refuse(cause: str) -> None:
    if not env_vars.resumes_anyway():
        anyway = "add --ft-resume-anyway=on" if client.is_supervised() else f"set {env_vars.RESUME_ANYWAY}=1"
        raise CheckpointError(f"{cause}. To go on without it, {anyway}")
    notice_inexact(cause)
