"""What the script trains with, and has not put in `Run`'s state.

Schedulers and gradient scalers are small, and are saved all the same. An optimizer is refused, and so is one that the
script makes later, since a resumed script may skip the line that makes it.
"""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ft_worker.errors import CheckpointError
from ft_worker.protocol import env_vars
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import tree
from ft_worker.state.state import State
from ft_worker.state.stateful import trains
from ft_worker.training.step_counter import StepCounter

_ONE_OPTIMIZER = (
    "Keep one optimizer, made with all parameters that will ever train, and change it with `for group in "
    'optimizer.param_groups: group["lr"] = ...` or `optimizer.state.clear()`. Or give each phase a Run and a folder'
)

_of_earlier_runs = weakref.WeakSet[Any]()


class Omissions:
    def __init__(self, state: State, given: Mapping[str, Any], omitted: Sequence[Any], around: Sequence[Any]) -> None:
        """`given` is the script's own dict. `around` has the optimizers, schedulers and scalers that there are."""
        self._state, self._given, self._entries = state, given, dict(given)
        self._known = weakref.WeakSet(each for each in around if not any(each is one for one in _optimizers(omitted)))
        self._lacking = weakref.WeakSet(_optimizers(omitted))  # refused only if they step: they may be left over
        self._late = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()  # with the batch of their first step
        self._groups = {id(each): len(each.param_groups) for each in state.optimizers}
        self._idle: list[tuple[Any, str]] = []  # refused only if their state changes: they may be left over too
        self._unnamed = self._adopt(omitted)
        held = held_by(state)
        _of_earlier_runs.update([*self._unnamed.values(), *(each for each in around if id(each) in held)])

    @property
    def schedulers(self) -> list[Any]:
        """All that act on the state's optimizers, whether they are in the state or not."""
        optimizers = set(map(id, self._state.optimizers))
        owners = (each for each in (*self._state.owners, *self._unnamed.values()) if not hasattr(each, "param_groups"))
        return [each for each in owners if id(getattr(each, "optimizer", None)) in optimizers]

    def give(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._unnamed.items()}

    def as_text(self) -> str:
        return tree.as_text(self.give()) if self._unnamed else ""

    def take(self, text: str) -> None:
        saved = tree.from_text(text) if text else {}
        for name, each in self._unnamed.items():
            if name in saved:
                each.load_state_dict(saved[name])
            else:
                notice_inexact(f"the saved state lacks the script's {type(each).__name__}, which starts anew")

    def watch(self, steps: StepCounter) -> Any:
        """Return the handle of a hook, which refuses a new optimizer once it has outlived a batch."""

        def on_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
            if torch.compiler.is_compiling():
                return
            if optimizer not in self._known:
                self._on_late_step(optimizer, steps.batches)
            elif self._groups.get(id(optimizer)) not in (None, len(optimizer.param_groups)):
                del self._groups[id(optimizer)]
                refuse(
                    "the script has added a group to its optimizer, so the saved state would not fit at a restart. "
                    "Make the optimizer with all groups, and hold back those that train later with "
                    "requires_grad_(False). Or give each phase a Run and a folder"
                )

        return register_optimizer_step_pre_hook(on_step)

    def check_entries(self) -> None:
        for name, owner in self._entries.items():
            if self._given.get(name, owner) is not owner:
                is_optimizer = isinstance(owner, torch.optim.Optimizer)
                advice = _ONE_OPTIMIZER if is_optimizer else "Change it in place, or give each phase a Run and a folder"
                refuse(f"the script has replaced state[{name!r}], and Run saves the one that it was given. {advice}")
        for each, before in self._idle:
            if _text_of(each) != before:
                self._idle = [pair for pair in self._idle if pair[0] is not each]
                _refuse_lack_of(each)

    def check_late(self, omitted: Sequence[Any]) -> None:
        self._lacking.update(_optimizers(omitted))
        for each in omitted:
            if each not in self._known and each not in self._lacking:
                kind = type(each).__name__
                refuse(
                    f"the script makes its {kind} inside Run, where nothing saves it. Make it before, and {_add(each)}"
                )

    def _adopt(self, omitted: Sequence[Any]) -> dict[str, Any]:
        def name_of(each: Any) -> str:
            places = [
                place for place, one in enumerate(self._state.optimizers) if one is getattr(each, "optimizer", None)
            ]
            return f"{type(each).__name__}{places}"

        counts, unnamed = Counter(map(name_of, omitted)), {}
        new = Counter(name_of(each) for each in omitted if each not in _of_earlier_runs)
        for each in omitted:
            if each in self._lacking:
                continue
            if counts[name_of(each)] > 1 and (each in _of_earlier_runs or new[name_of(each)] > 1):
                self._idle.append((each, _text_of(each)))
            else:
                _text_of(each)  # state that cannot be saved fails now
                unnamed[name_of(each)] = each
        return unnamed

    def _on_late_step(self, optimizer: torch.optim.Optimizer, batch: int) -> None:
        if optimizer in self._lacking:
            self._known.add(optimizer)
            _refuse_lack_of(optimizer)
        if (
            self._late.setdefault(optimizer, batch) == batch
        ):  # one that lives for a batch, as in MAML, is redone with it
            return
        self._known.add(optimizer)
        parameters = [
            each for some in self._state.optimizers for group in some.param_groups for each in group["params"]
        ]
        matters = trains(optimizer, iter(parameters)) or (
            trains(optimizer, iter(self._state.parameters)) and not is_stateless(optimizer)
        )
        if matters and id(optimizer) not in held_by(self._state):
            refuse(f"the script has made a new {type(optimizer).__name__}, which Run does not save. {_ONE_OPTIMIZER}")


def held_by(state: State) -> set[int]:
    """Look one level down too: SequentialLR saves its schedulers, and a wrapper the optimizer in it."""
    held = [
        each
        for owner in state.owners
        for each in (owner, *getattr(owner, "__dict__", {}).values())
        if not _leaves_out(owner, each)
    ]
    return {id(each) for item in held for each in (item if type(item) in (list, tuple) else [item])}


def _leaves_out(owner: Any, inner: Any) -> bool:
    """A wrapper such as SAM inherits a `state_dict` that knows nothing of the optimizer in it."""
    is_inherited = getattr(type(owner), "state_dict", None) is torch.optim.Optimizer.state_dict
    return is_inherited and isinstance(inner, torch.optim.Optimizer) and inner.state is not owner.state


def _text_of(omitted: Any) -> str:
    return tree.as_text({type(omitted).__name__: omitted.state_dict()})


def is_stateless(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.SGD and not any(group["momentum"] for group in optimizer.param_groups)


def among(found: Sequence[Any], state: State) -> list[Any]:
    """Return those of the `found` objects whose state a restart would lose."""
    saved, schedulers = held_by(state), [each for each in found if isinstance(each, LRScheduler)]
    inner = (
        each for outer in schedulers for some in vars(outer).values() if type(some) in (list, tuple) for each in some
    )
    saved |= set(map(id, inner))

    def matters(each: Any) -> bool:
        if isinstance(each, torch.optim.Optimizer):
            is_scheduled = any(getattr(one, "optimizer", None) is each for one in schedulers)
            return trains(each, iter(state.parameters)) and (is_scheduled or not is_stateless(each))
        if isinstance(each, LRScheduler):
            return any(getattr(each, "optimizer", None) is optimizer for optimizer in state.optimizers)
        return isinstance(each, torch.amp.GradScaler) and each.is_enabled()

    return [each for each in found if id(each) not in saved and matters(each)]


def _optimizers(objects: Sequence[Any]) -> list[torch.optim.Optimizer]:
    return [each for each in objects if isinstance(each, torch.optim.Optimizer)]


def _refuse_lack_of(omitted: Any) -> None:
    refuse(f"Run's state lacks the script's {type(omitted).__name__}, and must have it: {_add(omitted)}")


def _add(omitted: Any) -> str:
    name = (
        "optimizer"
        if isinstance(omitted, torch.optim.Optimizer)
        else "scheduler"
        if isinstance(omitted, LRScheduler)
        else "scaler"
    )
    return f'add it to the state: ft.Run(folder, {{..., "{name}": {name}}})'


def refuse(problem: str) -> None:
    """A checkpoint that was made without it can only be resumed as it is."""
    if not env_vars.resumes_anyway():
        raise CheckpointError(problem)
    notice_inexact(problem.partition(". ")[0])
