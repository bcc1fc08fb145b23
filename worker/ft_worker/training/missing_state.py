"""What the script trains with, and has not put in `Run`'s state.

Schedulers and gradient scalers are small, and are saved all the same. An optimizer is refused, and so is one that the
script makes later, since a resumed script may skip the line that makes it.
"""

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from ft_worker.identity.identity import refuse_unless_resuming_anyway
from ft_worker.protocol.client import notice_inexact
from ft_worker.state import tree
from ft_worker.state.schedulers import is_scheduler, with_inner
from ft_worker.state.state import State
from ft_worker.state.stateful import parameters_of, plain_part, trains, wrapped_by
from ft_worker.state.wrappers import driven_by, leads_to
from ft_worker.training.step_counter import StepCounter

Updater = Optimizer | LRScheduler | GradScaler  # what takes part in updating the weights, and has a state of its own

_KEEP_ONE_OPTIMIZER = (
    "Keep one optimizer, made with all parameters that will ever train, and change it with `for group in "
    'optimizer.param_groups: group["lr"] = ...` or `optimizer.state.clear()`. Or give each phase a Run and a folder'
)

_saved_by_earlier_runs = weakref.WeakSet[Updater]()


class MissingState:
    def __init__(
        self, state: State, given: Mapping[str, object], missing: Sequence[Updater], updaters: Sequence[Updater]
    ) -> None:
        """`given` is the script's own dict. `missing` are those of the `updaters` that it lacks."""
        self._state, self._given, self._entries = state, given, dict(given)
        # An earlier phase may have left objects behind, so these two kinds are refused only once they are used.
        self._missing_optimizers = weakref.WeakSet(each for each in missing if isinstance(each, Optimizer))
        self._ambiguous: list[tuple[Updater, str]] = []  # which no name would tell apart, each with its state
        self._known = weakref.WeakSet(each for each in updaters if each not in self._missing_optimizers)
        self._first_batch_of_new = weakref.WeakKeyDictionary[Optimizer, int]()
        self._saved_anyway = self._name_each(missing)
        self._parts = {name: plain_part(each) for name, each in self._saved_anyway.items()}
        held = _ids_held_by(state)
        _saved_by_earlier_runs.update([*self._saved_anyway.values(), *(each for each in updaters if id(each) in held)])

    @property
    def optimizers(self) -> list[Optimizer]:
        """The state's own, and then those that other kinds of objects in it hold."""
        held = (each for owner in self._state.owners for each in wrapped_by(owner) if isinstance(each, Optimizer))
        others = (each for each in held if not any(leads_to(each, own) for own in self._state.optimizers))
        return list({id(each): each for each in (*self._state.optimizers, *others)}.values())

    @property
    def schedulers(self) -> list[object]:
        """All that act on those optimizers: in the state, outside it, and inside a wrapper such as Accelerate's."""
        optimizers, owners = self.optimizers, [*self._state.owners, *self._saved_anyway.values()]

        def acts(each: object) -> bool:
            return not hasattr(each, "param_groups") and bool(driven_by(each, optimizers))

        own = [each for each in owners if acts(each) and not _held_by_plain(each)]
        held = (each for owner in owners for each in _held_by_plain(owner) if acts(each))
        return list({id(each): each for each in (*own, *held)}.values())

    def state_dict(self) -> dict[str, object]:
        return {name: each.state_dict() for name, each in self._parts.items()}

    def as_text(self) -> str:
        return tree.as_text(self.state_dict()) if self._saved_anyway else ""

    def load(self, text: str) -> None:
        saved = tree.from_text(text) if text else {}
        for name, each in self._saved_anyway.items():
            if id(each) in self._state.new_schedulers:
                continue
            if name in saved:
                self._parts[name].load_state_dict(saved[name])
            else:
                notice_inexact(f"the saved state lacks the script's {type(each).__name__}, which starts anew")

    def watch_optimizers(self, steps: StepCounter) -> RemovableHandle:
        """Refuse an optimizer that steps and is not saved."""

        def on_step(optimizer: Optimizer, *_: object) -> None:
            if torch.compiler.is_compiling():
                return
            if optimizer not in self._known:
                self._on_unknown_step(optimizer, steps.batches)

        return register_optimizer_step_pre_hook(on_step)

    def check(self) -> None:
        """Refuse an entry that the script has replaced, and an ambiguous object that it has used."""
        for name, owner in self._entries.items():
            if self._given.get(name, owner) is not owner:
                in_place = "Change it in place, or give each phase a Run and a folder"
                advice = _KEEP_ONE_OPTIMIZER if isinstance(owner, Optimizer) else in_place
                refuse(f"the script has replaced state[{name!r}], and Run saves the one that it was given. {advice}")
        for each, before in self._ambiguous:
            if _text_of(each) != before:
                self._ambiguous = [pair for pair in self._ambiguous if pair[0] is not each]
                _refuse_missing(each)

    def refuse_late_objects(self, missing: Sequence[Updater]) -> None:
        """`missing` is what the state lacks by the first loop."""
        self._missing_optimizers.update(each for each in missing if isinstance(each, Optimizer))
        for each in missing:
            if each not in self._known and not isinstance(each, Optimizer):
                problem = f"the script makes its {type(each).__name__} inside Run, where nothing saves it"
                refuse(f"{problem}. Make it before, and {_how_to_add(each)}")

    def _name_each(self, missing: Sequence[Updater]) -> dict[str, Updater]:
        """Return the schedulers and scalers by names that are the same in each attempt."""

        def name_of(each: Updater) -> str:
            own = driven_by(each, self._state.optimizers)
            return f"{type(each).__name__}{[at for at, one in enumerate(self._state.optimizers) if one in own]}"

        counts, named = Counter(map(name_of, missing)), dict[str, Updater]()
        new = Counter(name_of(each) for each in missing if each not in _saved_by_earlier_runs)
        for each in (each for each in missing if not isinstance(each, Optimizer)):
            name, text = name_of(each), _text_of(each)  # state that cannot be saved fails now
            if counts[name] > 1 and (each in _saved_by_earlier_runs or new[name] > 1):
                self._ambiguous.append((each, text))
            else:
                named[name] = each
        return named

    def _on_unknown_step(self, optimizer: Optimizer, batch: int) -> None:
        if optimizer in self._missing_optimizers:
            self._known.add(optimizer)
            _refuse_missing(optimizer)
        if self._first_batch_of_new.setdefault(optimizer, batch) == batch:
            return  # one that lives for a batch, as in MAML, is redone with that batch
        self._known.add(optimizer)
        matters = trains(optimizer, parameters_of(*self._state.optimizers)) or (
            trains(optimizer, self._state.parameters) and not _is_stateless(optimizer)
        )
        if matters and id(optimizer) not in _ids_held_by(self._state):
            problem = f"the script has made a new {type(optimizer).__name__}, which Run does not save"
            refuse(f"{problem}. {_KEEP_ONE_OPTIMIZER}")


def missing_among(updaters: Sequence[Updater], state: State) -> list[Updater]:
    """Return those whose state a restart would lose."""
    saved, schedulers = _ids_held_by(state), [each for each in updaters if isinstance(each, LRScheduler)]
    outer = [*schedulers, *filter(is_scheduler, state.owners)]
    saved |= {
        id(inner) for each in outer for inner in with_inner(each) if inner is not each
    }  # saved with the outer one

    def matters(each: Updater) -> bool:
        if isinstance(each, Optimizer):
            is_scheduled = any(getattr(one, "optimizer", None) is each for one in schedulers)
            return trains(each, state.parameters) and (is_scheduled or not _is_stateless(each))
        if isinstance(each, LRScheduler):
            return bool(driven_by(each, state.optimizers))
        return each.is_enabled()

    return [each for each in updaters if id(each) not in saved and matters(each)]


def refuse(problem: str) -> None:
    """With --ft-resume-anyway it only warns, since a checkpoint that lacks something can only be resumed as it is."""
    refuse_unless_resuming_anyway(problem)
    notice_inexact(problem.partition(". ")[0])


def _ids_held_by(state: State) -> set[int]:
    """Look one level down too: SequentialLR saves its schedulers, and a trainer the optimizer in it."""
    held = [
        each
        for owner in (part.owner for part in state.parts.values())
        for each in (owner, *getattr(owner, "__dict__", {}).values())
        if not _leaves_out(owner, each)
    ]
    return {id(each) for item in held for each in (item if type(item) in (list, tuple) else [item])}


def _held_by_plain(owner: object) -> list[object]:
    """Return the schedulers in an object that is none itself."""
    return [] if is_scheduler(owner) else list(filter(is_scheduler, getattr(owner, "__dict__", {}).values()))


def _leaves_out(owner: object, inner: object) -> bool:
    return isinstance(owner, LRScheduler) and isinstance(inner, Optimizer)


def _is_stateless(optimizer: Optimizer) -> bool:
    return type(optimizer) is torch.optim.SGD and not any(group["momentum"] for group in optimizer.param_groups)


def _text_of(updater: Updater) -> str:
    return tree.as_text({type(updater).__name__: plain_part(updater).state_dict()})


def _refuse_missing(updater: Updater) -> None:
    refuse(f"Run's state lacks the script's {type(updater).__name__}, and must have it: {_how_to_add(updater)}")


def _how_to_add(updater: Updater) -> str:
    names = {Optimizer: "optimizer", LRScheduler: "scheduler", GradScaler: "scaler"}
    name = next(name for kind, name in names.items() if isinstance(updater, kind))
    return f'add it to the state: ft.Run(folder, {{..., "{name}": {name}}})'
