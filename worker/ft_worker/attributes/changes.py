"""Finds what training has changed in one object: its attributes, a module's buffers, or its submodules."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ft_worker import torch_private
from ft_worker.attributes import kinds
from ft_worker.attributes.codec import KEEP_CURRENT, Decoder, Encoder, MissingObject, Unsaveable
from ft_worker.attributes.origins import Contents, Origins, device_of
from ft_worker.protocol.client import notice_inexact
from ft_worker.state.implicit_state import Modes

_ABSENT = object()
_DELETED = ("gone",)
_WRAPPED = ("_orig_mod", "_wrapped_module")
_LARGE, _SMALL = 1 << 20, 1024  # elements


class AttributeTable:
    """One object's attributes, or a module's buffers."""

    is_strict = False  # an attribute that cannot be saved is reported
    is_librarys = False  # it is left as it is, unless all that has changed in it can be saved
    skips_large = False  # the object's own `state_dict` is trusted to hold its large tensors

    def __init__(
        self,
        name: str,
        owner: str,
        live: dict[str, Any],
        is_tracked: Callable[[Any], bool],
        origins: Origins,
        is_broadcast: bool = False,
    ) -> None:
        self.changed: set[str] = set()
        self._is_reported = False
        self._name, self.owner, self._live, self._is_tracked, self._origins = name, owner, live, is_tracked, origins
        self._ids = self._first_ids = [*map(id, live.values())]
        self.set_each_epoch: set[str] = set()  # the attributes that the hooks at an epoch's start set
        self._set_at_start: dict[str, Any] = {}  # as the hooks that begin the training have set them
        self._first = {key: value for key, value in live.items() if is_tracked(key)}
        self._contents: dict[str, Contents] = {}
        self._loaded: dict[str, Any] = {}
        self._undo: dict[str, Any] = {}
        self._iterators = {key for key, value in self._first.items() if kinds.is_live_iterator(value)}
        for key, value in self._first.items():
            if type(value) not in kinds.SCALARS:
                contents = origins.add(f"{name}/{key}", value, is_broadcast=is_broadcast)
                if contents.views or contents.lengths or contents.writable:
                    self._contents[key] = contents
                if contents.views and not contents.lengths and len(contents.members) <= _SMALL:
                    with contextlib.suppress(Unsaveable):
                        self._undo[key] = Encoder(origins, has_runs=False).encode(value)

    def with_new_objects(self) -> list[str]:
        """Return the attributes that may hold objects that have been made since they were last tracked."""
        live, known = self._live, self._origins.paths
        if not self._contents and [*map(id, live.values())] == self._first_ids:
            return []
        return [
            key
            for key, value in live.items()
            if type(value) not in kinds.SCALARS
            and (id(value) not in known or (key in self._contents and not self._contents[key].is_unchanged(set())))
            and self._is_tracked(key)
        ]

    def is_as_loaded(self, key: str) -> bool:
        return self._loaded.get(key, _ABSENT) is self._live[key]

    def forget_loaded(self) -> None:
        self._loaded = {}

    def track_hook_results(self, keys: Iterable[str]) -> None:
        for key in self._live.keys() & keys:
            self._origins.add(f"+{self._name}/{key}", self._live[key], is_written=True)
            if kinds.is_live_iterator(self._live[key]):
                self._iterators.add(key)

    def note_settings(self, keys: Iterable[str] | None = None) -> None:
        """Note attributes as settings. By default, the integers, round floats and strings that hooks have set."""
        live = self._live
        if keys is None:
            keys = [key for key, value in live.items() if _is_round(value) and value is not self._first.get(key)]
        self._set_at_start = {key: live[key] for key in keys if key in live and self._is_tracked(key)}

    def settings(self) -> list[str]:
        """Return those of the noted attributes that training has never changed."""
        self._set_at_start = {key: value for key, value in self._set_at_start.items() if self._live.get(key) is value}
        return sorted(self._set_at_start)

    def plain_attributes(self) -> tuple[dict[str, Any], dict[str, Any], Collection[Contents]] | None:
        """Return the live attributes, their first values and what those held, if none has changed."""
        return None if self.changed or self._iterators else (self._live, self._first, self._contents.values())

    def iterators(self) -> list[str]:
        return [f"{self.owner}.{key} is an iterator" for key in sorted(self._iterators) if self.is_strict]

    def encode_changes(self, encoder: Encoder, unsaveable: list[str]) -> dict[str, Any] | None:
        live = self._live
        is_same = [*map(id, live.values())] == self._ids
        if is_same and not (self.changed or self._contents or self._iterators):
            return None
        self.changed.update(self._changes(is_same))
        unsaveable += self.iterators()
        saved, seen_before = {}, len(encoder.seen)
        for key in sorted(self.changed):
            seen, elements = len(encoder.seen), encoder.elements
            try:
                node = encoder.encode(live[key], key) if key in live else _DELETED
            except Unsaveable as error:
                node = KEEP_CURRENT
                unsaveable += [cause := f"{self.owner}.{key} holds a {error.args[0].__name__}"] * self.is_strict
                if self.is_librarys and key[:1] != "_" and not self._is_reported:
                    self._is_reported = True
                    notice_inexact(f"{cause}, which cannot be saved", if_drawn=True)
            if node is KEEP_CURRENT or (self.skips_large and encoder.elements - elements > _LARGE):
                node = KEEP_CURRENT
                while len(encoder.seen) > (seen_before if self.is_librarys else seen):
                    encoder.seen.popitem()
                if self.is_librarys:
                    return None
            saved[key] = node
        return saved

    def undo_all_but(self, saved: dict[str, Any]) -> None:
        """The earlier attempt had those at their first values, as with a flag that an epoch sets and a step clears."""
        for key in {*self.changed, *self._changes(False)}.difference(saved).intersection(self._first):
            self._live[key] = self._first[key]
            if key in self._undo:
                with contextlib.suppress(MissingObject):
                    Decoder(self._origins).decode(self._undo[key])

    def restore(self, saved: dict[str, Any], decoder: Decoder) -> list[str]:
        """Return the attributes that cannot be put back, or not yet."""
        live, missing = self._live, []
        self.changed.update(saved)
        for key, node in saved.items():
            if type(node) is tuple and node[0] in (_DELETED[0], KEEP_CURRENT[0]):
                if node[0] == _DELETED[0]:
                    live.pop(key, None)
                continue
            try:
                live[key] = self._loaded[key] = decoder.decode_named(node, live.get(key))
            except MissingObject:
                missing.append(f"{self.owner}.{key}")
        return missing

    def _changes(self, is_same: bool) -> Iterator[str]:
        live, first, written = self._live, self._first, self._origins.written
        if not is_same:
            self._ids = [*map(id, live.values())]
            yield from (
                key for key, value in live.items() if value is not first.get(key, _ABSENT) and self._is_tracked(key)
            )
            yield from first.keys() - live.keys()
        for key, contents in self._contents.items():
            if key not in self.changed and not contents.is_unchanged(written):
                yield key


def _is_round(value: Any) -> bool:
    return type(value) in (int, bool, str) or (type(value) is float and float(f"{value:.6g}") == value)


class UntouchedTables:
    """The tables that training leaves alone, as it does those of most layers. One comparison covers them all."""

    def __init__(self, tables: dict[str, AttributeTable]) -> None:
        plain = {name: found for name, table in tables.items() if (found := table.plain_attributes())}
        self.others = {name: table for name, table in tables.items() if name not in plain}
        self._is_known, self._lives = bool(tables), [live for live, _, _ in plain.values()]
        self._lengths = [*map(len, self._lives)]
        self._holders = [live for live, first, _ in plain.values() for _ in first]
        self._keys = [key for _, first, _ in plain.values() for key in first]
        self._values = [value for _, first, _ in plain.values() for value in first.values()]
        self._contents = merged = Contents()
        for each in (each for _, _, contents in plain.values() for each in contents):
            merged.views += each.views
            merged.members += each.members
            merged.lengths += each.lengths
            merged.writable |= each.writable

    def are_untouched(self, written: set[str]) -> bool:
        is_same = all(map(operator.is_, map(dict.get, self._holders, self._keys), self._values))
        is_same = is_same and [*map(len, self._lives)] == self._lengths
        return self._is_known and is_same and self._contents.is_unchanged(written)


class Submodules:
    """Notices a submodule that training has replaced by one of another kind, such as another loss.

    One that training has added as a copy of another, such as an average, is made again, for the model's state to fill.
    """

    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self._copies: list[tuple[str, str, str]] = []
        self._owners: dict[str, torch.nn.Module] = {}
        self._tables: dict[str, dict[str, Any]] = {}
        self._kinds: dict[str, dict[str, str]] = {}
        self._ids: list[int] = []

    def add(self, name: str, module: torch.nn.Module) -> None:
        if kinds.names_in_own_code(type(module)) is not None:
            self._owners[name] = module
            self._tables[name] = torch_private.state_tables(module)[2]
            self._kinds[name] = _kinds_in(self._tables[name])

    def track_hook_results(self) -> None:
        """The weights are loaded before the hooks run, so a submodule that they add must have none."""
        for name, table in self._tables.items():
            for key, kind in _kinds_in(table).items():
                if self._kinds[name].get(key) != kind and not table[key].state_dict():
                    self._kinds[name][key] = kind

    def replaced(self) -> list[str]:
        if (ids := [id(each) for table in self._tables.values() for each in table.values()]) == self._ids:
            return []
        found, self._copies = [], []
        for name, table in self._tables.items():
            for key, kind in _kinds_in(table).items():
                if key not in self._kinds[name] and (original := self._origins.model_like(table[key])):
                    self._copies.append((name, key, original))
                elif self._kinds[name].get(key) != kind:
                    found.append(f"{name}.{key} has become a {kind}")
        self._ids = [] if found else ids
        return found

    def state_dict(self) -> dict[str, Any]:
        """Call it after `replaced`."""
        modules = {at: self._tables[at[0]][at[1]] for at in self._copies}
        return {"copies": [(*at, device_of(each), Modes(each).state_dict()) for at, each in modules.items()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, key, original, device, modes in saved.get("copies", ()):
            if name in self._owners:
                if self._tables[name].get(key) is None:
                    setattr(self._owners[name], key, self._origins.copy_of(original, device))
                Modes(self._tables[name][key]).load_state_dict(modes)


def _kinds_in(modules: dict[str, Any]) -> dict[str, str]:
    return {key: type(torch_private.unwrap(each)).__name__ for key, each in modules.items() if each is not None}


def layers_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Like `named_modules`, without torch's wrappers such as DDP, which a restarted script may apply differently."""
    for path, module in model.named_modules():
        is_torchs = type(module).__module__.startswith(("torch.distributed", "torch._dynamo", "torch.nn.parallel"))
        if not is_torchs or kinds.names_in_own_code(type(module)) is not None:
            yield ".".join(each for each in path.split(".") if not each.endswith(_WRAPPED)), module


def model_state_members(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield the modules and tensors that the model's own `state_dict` covers, each with a name."""
    for path, module in layers_of(model):
        yield f"model.{path}", module
        unsaved = unsaved_buffers(module)
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not (unsaved and unsaved[1](name)):
                yield f"{path}:{name}", tensor


def derived_weights(module: torch.nn.Module) -> list[str]:
    """Return the attributes that `weight_norm` and `spectral_norm` compute anew before each forward pass."""
    hooks = torch_private.forward_pre_hooks(module).values()
    return [each.name for each in hooks if isinstance(each, WeightNorm | SpectralNorm)]


def unsaved_buffers(module: torch.nn.Module) -> tuple[dict[str, Any], Callable[[Any], bool]] | None:
    """Return its buffers, and a test for those that its `state_dict` leaves out, if there are any."""
    names = torch_private.non_persistent_buffers(module)
    return (torch_private.state_tables(module)[1], names.__contains__) if names else None
