"""Which parameters each group of an optimizer has. Fine-tuning adds groups as it goes.

An optimizer loads only the state of the groups that it has, and a resumed script may or may not come past the line that
adds one. So the groups are put back before the state is loaded, and adding one again does no harm.
"""

import contextlib
import functools
import json
import sys
import types
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.optim import Optimizer

from ft_worker.errors import CheckpointError
from ft_worker.state.state import State
from ft_worker.state.stateful import parameters_of

_Members = list[list[list[int | None]]]  # by optimizer and group: each parameter's place among the state's
_Functions = list[list[int | str | None]]  # by scheduler and group: a place among its first functions, or a name


class Groups:
    def __init__(self, state: State, schedulers: Iterable[object], is_resuming: Callable[[], bool]) -> None:
        """Make it once the state has been inspected, and before it is loaded."""
        self._state, self._is_resuming = state, is_resuming
        modules = (each for each in state.owners if isinstance(each, torch.nn.Module))
        known: list[torch.Tensor] = [each for module in modules for each in module.parameters()]
        known += [*parameters_of(*state.optimizers), *(some[0] for some in state.weights.values())]
        self._parameters = list({id(each): each for each in known}.values())
        self._places = {id(each): place for place, each in enumerate(self._parameters)}
        # A LambdaLR has a function for each group, which its state dict leaves out.
        self._schedulers = [vars(each) for each in schedulers if "lr_lambdas" in vars(each)]
        self._first_functions = [list(each["lr_lambdas"]) for each in self._schedulers]
        self._first, self._seen = self._describe(), self._signature()
        self._text = self._problem = ""
        self._patches, self._is_patched = contextlib.ExitStack(), False

    def as_text(self) -> str:
        """Return "" while they are as the script has first made them."""
        if (signature := self._signature()) != self._seen:
            self._seen, (members, functions) = signature, (now := self._describe())
            self._text = "" if now == self._first else json.dumps(now)
            self._state.stepped.update(map(id, parameters_of(*self._state.optimizers)))
            self._problem = ""
            if any(None in group for groups in members for group in groups):
                self._problem = "the script has given its optimizer a parameter that the state did not have at first"
            elif any(None in each for each in functions):
                self._problem = "the script has given its scheduler a function that is not at the top level of a module"
        return self._text

    def problem(self) -> str:
        """Say why a restarted script could not be given the groups as they are now, or return ""."""
        self.as_text()
        return self._problem

    def load(self, text: str) -> None:
        if text == self.as_text():
            return
        members, functions = json.loads(text or json.dumps(self._first))
        try:
            for optimizer, groups in zip(self._state.optimizers, members, strict=True):
                _regroup(optimizer, [[self._parameters[place] for place in each] for each in groups])
            for scheduler, first, names in zip(self._schedulers, self._first_functions, functions, strict=False):
                scheduler["lr_lambdas"] = [_named(each) if isinstance(each, str) else first[each] for each in names]
        except (LookupError, TypeError, ValueError) as error:
            raise CheckpointError(f"the groups that its optimizer has gained do not fit: {error!r}") from error
        self._seen = []
        self.as_text()
        if not self._is_patched:
            self._is_patched = True
            for kind in {Optimizer, *map(type, self._state.optimizers)}:  # a wrapper may inherit the method
                self._allow_adding_again(kind)

    def close(self) -> None:
        self._patches.close()

    def _signature(self) -> list[object]:
        sizes = ([len(group["params"]) for group in each.param_groups] for each in self._state.optimizers)
        return [*sizes, *(list(each["lr_lambdas"]) for each in self._schedulers)]

    def _describe(self) -> tuple[_Members, _Functions]:
        members = [
            [[self._places.get(id(each)) for each in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._state.optimizers
        ]
        both = zip(self._schedulers, self._first_functions, strict=True)
        return members, [[_name_of(each, first) for each in scheduler["lr_lambdas"]] for scheduler, first in both]

    def _allow_adding_again(self, kind: type[Optimizer]) -> None:
        """Until the state is loaded once more, an empty group stands in, for the script to extend its scheduler to.

        The class is patched, since Lightning's wrapper calls the class's method on itself.
        """
        original = kind.add_param_group

        @functools.wraps(original)
        def add_param_group(optimizer: Optimizer, param_group: dict[str, object]) -> None:
            if self._is_resuming() and isinstance(given := param_group.get("params"), Iterable):
                param_group["params"] = given = [given] if isinstance(given, torch.Tensor) else list(given)
                held = set(map(id, parameters_of(optimizer)))
                if any(id(each[1] if isinstance(each, tuple) else each) in held for each in given):
                    optimizer.param_groups.append(optimizer.defaults | param_group | {"params": []})
                    return
            original(optimizer, param_group)

        if "add_param_group" in vars(kind):
            self._patches.callback(setattr, kind, "add_param_group", original)
        else:
            self._patches.callback(delattr, kind, "add_param_group")
        kind.add_param_group = add_param_group  # type: ignore[method-assign, assignment]


def _regroup(optimizer: Optimizer, groups: list[list[torch.Tensor]]) -> None:
    """Their settings come with the state. New ones go through `add_param_group`, which an optimizer may override."""
    del optimizer.param_groups[len(groups) :]
    for group, parameters in zip(optimizer.param_groups, groups, strict=False):
        if list(map(id, group["params"])) != list(map(id, parameters)):
            group["params"] = parameters
    has_names = "param_names" in optimizer.param_groups[0]
    for parameters in groups[len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [("", each) for each in parameters] if has_names else parameters})


def _name_of(function: object, first: Sequence[object]) -> int | str | None:
    if (place := next((at for at, each in enumerate(first) if _are_alike(function, each)), None)) is not None:
        return place
    name = f"{getattr(function, '__module__', '')}:{getattr(function, '__qualname__', '')}"
    with contextlib.suppress(KeyError):
        return name if _named(name) is function else None
    return None


def _named(name: str) -> object:
    module, _, function = name.partition(":")
    return vars(sys.modules[module])[function]


def _are_alike(one: object, other: object) -> bool:
    """A script may write the same lambda twice."""
    if not (isinstance(one, types.FunctionType) and isinstance(other, types.FunctionType)):
        return one == other

    def parts(function: types.FunctionType) -> list[object]:
        code, held = function.__code__, [each.cell_contents for each in function.__closure__ or ()]
        ids = map(id, (function.__globals__, *held, *(function.__defaults__ or ())))
        return [code.co_code, code.co_consts, code.co_names, *ids]

    return one is other or parts(one) == parts(other)
