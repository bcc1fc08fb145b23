"""The submodules of a model."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ft_worker import torch_private
from ft_worker.adapters.attributes import kinds
from ft_worker.adapters.attributes.origins import Origins, device_of
from ft_worker.adapters.modes import Modes

_WRAPPED = ("_orig_mod", "_wrapped_module")


class Layers:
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

    def adopt(self) -> None:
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

    def give(self) -> dict[str, Any]:
        """Call it after `replaced`."""
        modules = {at: self._tables[at[0]][at[1]] for at in self._copies}
        return {"copies": [(*at, device_of(each), Modes(each).give()) for at, each in modules.items()]}

    def take(self, saved: dict[str, Any]) -> None:
        for name, key, original, device, modes in saved.get("copies", ()):
            if name in self._owners:
                if self._tables[name].get(key) is None:
                    setattr(self._owners[name], key, self._origins.copy_of(original, device))
                Modes(self._tables[name][key]).take(modes)


def _kinds_in(modules: dict[str, Any]) -> dict[str, str]:
    return {key: type(torch_private.unwrap(each)).__name__ for key, each in modules.items() if each is not None}


def layers_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Leave out torch's wrappers, which come and go, also from the paths."""
    for path, module in model.named_modules():
        is_torchs = type(module).__module__.startswith(("torch.distributed", "torch._dynamo", "torch.nn.parallel"))
        if not is_torchs or kinds.names_in_own_code(type(module)) is not None:
            yield ".".join(each for each in path.split(".") if not each.endswith(_WRAPPED)), module


def members_of(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Name what the model's own state covers."""
    for path, module in layers_of(model):
        yield f"model.{path}", module
        unsaved = unsaved_buffers(module)
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not (unsaved and unsaved[1](name)):
                yield f"{path}:{name}", tensor


def unsaved_buffers(module: torch.nn.Module) -> tuple[dict[str, Any], Callable[[Any], bool]] | None:
    """Return its buffers, and a test for those that its `state_dict` leaves out, if there are any."""
    names = torch_private.non_persistent_buffers(module)
    return (torch_private.state_tables(module)[1], names.__contains__) if names else None
