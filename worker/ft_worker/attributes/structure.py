"""What training does to a model's layers, and a restarted script may not do again: it prunes them, or compiles them."""

import itertools
import operator
from typing import Any

import torch
from torch.nn.utils import prune

from ft_worker import torch_private
from ft_worker.protocol.client import notice_inexact

_ITSELF = ""  # in the place of a submodule's name, for a layer that `Module.compile` has compiled
_FORWARD = "forward"  # and for one whose method the script has replaced by a compiled one


class Structure:
    def __init__(self) -> None:
        self._layers: dict[str, torch.nn.Module] = {}
        self._submodules: list[Any] = []  # a live view for each layer that has any
        self._hooks: list[dict[int, Any]] = []
        self._seen: list[object] = []
        self._pruned: list[tuple[str, str]] = []  # the names of a layer and of its parameter
        self._compiled: dict[tuple[str, str], dict[str, Any] | None] = {}  # with the options, if they can be saved
        self._first_pruned: list[tuple[str, str]] = []
        self._first_compiled: set[tuple[str, str]] = set()
        self._to_compile: dict[tuple[str, str], dict[str, Any] | None] = {}

    def add(self, layers: dict[str, torch.nn.Module]) -> None:
        self._layers |= layers
        self._submodules += filter(None, (torch_private.state_tables(each)[2].values() for each in layers.values()))
        self._hooks += map(torch_private.forward_pre_hooks, layers.values())
        self.track_hook_results()
        self._first_pruned = self._pruned

    def track_hook_results(self) -> None:
        """What is compiled before the training, a restarted script compiles by itself, or means not to."""
        self._look()
        self._first_compiled = set(self._compiled)

    def state_dict(self) -> dict[str, Any]:
        self._look()
        state: dict[str, Any] = {} if self._pruned == self._first_pruned else {"pruned": self._pruned}
        if self._to_compile or not self._first_compiled.issuperset(self._compiled):
            compiled = sorted((self._compiled | self._to_compile).items())
            state["compiled"] = [each for each in compiled if each[0] not in self._first_compiled]
        return state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """It gives the layers the keys that they had. The model's own state then fills the masks."""
        self._look()
        pruned, self._to_compile = saved.get("pruned", self._first_pruned), dict(saved.get("compiled", ()))
        for name, key in self._pruned:
            if (name, key) not in pruned:
                prune.remove(self._layers[name], key)
        for name, key in pruned:
            if (name, key) not in self._pruned and hasattr(self._layers.get(name), key):
                prune.identity(self._layers[name], key)

    def compile_again(self, *, is_same_program: bool) -> None:
        """Compile what the script has not by the resume point. An edited script may be meant to compile no more."""
        self._look()
        for (name, key), options in self._to_compile.items():
            if (name, key) in self._compiled or name not in self._layers:
                continue
            if options is None or not is_same_program:
                notice_inexact(f"{_joined(name, key)} had been compiled, and the script has not compiled it again")
            elif key == _ITSELF:
                self._layers[name].compile(**options)
            else:
                setattr(self._layers[name], key, torch.compile(getattr(self._layers[name], key), **options))
        self._to_compile = {}

    def _look(self) -> None:
        now = [
            *itertools.chain.from_iterable(self._submodules),
            *itertools.chain.from_iterable(map(dict.values, filter(None, self._hooks))),
            *torch_private.compiled_calls(self._layers.values()),
            *filter(None, map(dict.get, map(vars, self._layers.values()), itertools.repeat(_FORWARD))),
        ]
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return
        self._seen, self._pruned, self._compiled = now, [], {}
        for name, layer in self._layers.items():
            self._pruned += [(name, key) for key in torch_private.pruned_names(layer)]
            children = torch_private.state_tables(layer)[2].items()
            found = [(key, each) for key, each in children if torch_private.is_compiled_wrapper(each)]
            found += [(_ITSELF, each) for each in torch_private.compiled_calls([layer])]
            if torch_private.is_compiled_function(forward := vars(layer).get(_FORWARD)):
                found.append((_FORWARD, forward))
            for key, each in found:
                self._compiled[name, key] = torch_private.compile_options(each)


def _joined(name: str, key: str) -> str:
    return f"{name}.{key}".removesuffix(".")
