"""Gives loaded optimizers and schedulers the settings that the script has now, from the resumed step on.

Most of torch's schedulers compute each rate from the one before, so new settings alone would not change it. Both the
old and the new set-up are therefore played up to the resumed step. A value on which they agree stays as it was loaded.
Any other gets the new one. If a loaded rate is not what the old set-up gives, a plateau or the script's loop has moved
it, and the new one is moved by the same factor.
"""

import contextlib
import copy
import inspect
import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ft_worker.errors import CheckpointError
from ft_worker.identity.schedules import IN_FUNCTION, PHASES, RATE_KEYS, Schedules, Tables, copy_of, of_group
from ft_worker.state import tree
from ft_worker.state.schedulers import with_inner

# The entries of its state that torch's optimizer makes in its first step, and only if a setting is on.
_STATE_OF = {"amsgrad": "max_exp_avg_sq", "centered": "grad_avg", "momentum": "momentum_buffer"}


class Earlier(NamedTuple):
    """What is known of the set-up that has made the state."""

    text: str  # from `Schedules.as_text`. Older state has none
    rates: list[list[float]]
    changed: Collection[str]  # the names of the settings that differ
    has_same_kinds: bool  # of schedulers


def retune(schedules: Schedules, earlier: Earlier, replaced: dict[int, int], scale: float) -> None:
    """`replaced` has, by their places, the steps of the schedulers that got no state.

    The same data now take `scale` times as many steps.
    """
    loaded = {where: copy_of(table) for where, table in schedules.tables().items()}
    counts = enumerate(zip(schedules.outermost, schedules.steps_taken(), strict=True))
    plays = [(each, replaced.get(at, count)) for at, (each, count) in counts if count >= 0 and _can_play(each)]
    old = _old_set_up(schedules, earlier, loaded)
    is_known = earlier.text and earlier.has_same_kinds and not any(IN_FUNCTION in each for each in earlier.changed)
    played = None
    with contextlib.suppress(CheckpointError):
        played = _play(schedules, old, plays) if is_known else None
    new = _play(schedules, schedules.first, [(each, int(count * scale)) for each, count in plays])
    if played is None:  # so nothing shows that a value has been moved
        outer = [*(each for each, _ in plays), *(schedules.outermost[at] for at in replaced)]
        ids = {id(each) for one in outer for each in with_inner(one)}
        old |= {where: loaded[where] for where, each in schedules.schedulers().items() if id(each) in ids}
    old = played or old
    for number, (optimizer, rates) in enumerate(zip(schedules.optimizers, schedules.rates, strict=True)):
        names = [of_group(number, index) for index in range(len(optimizer.param_groups))]
        befores = earlier.rates[number] if number < len(earlier.rates) else rates
        for where, before, rate in zip(names, befores, rates, strict=False):
            if not plays and (before or rate):
                old[where]["lr"], new[where]["lr"] = before, rate
            if "lr" in loaded[where] and played is None and (plays or not earlier.has_same_kinds):
                old[where]["lr"] = loaded[where]["lr"]
    _write(schedules, loaded, old, new)


def _old_set_up(schedules: Schedules, earlier: Earlier, loaded: Tables) -> Tables:
    saved, found = tree.from_text(earlier.text) if earlier.text else {}, Tables()
    for where, first in schedules.first.items():
        own = saved.get(where, {}) if earlier.has_same_kinds or "scheduler" not in where else {}
        differing = (
            key for key in first if key + where in earlier.changed or key == PHASES or RATE_KEYS.fullmatch(key)
        )
        found[where] = first | {key: loaded[where][key] for key in differing if key in loaded.get(where, ())} | own
    return found


def _play(schedules: Schedules, set_up: Tables, plays: Sequence[tuple[Any, int]]) -> Tables:
    """Return the tables as they are after so many steps of each scheduler. The live ones are left that way."""
    with contextlib.ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
        for optimizer, rates in zip(schedules.optimizers, schedules.rates, strict=True):
            _shorten(undo, optimizer.param_groups, len(rates))  # the set-up knows nothing of added groups
            own = vars(optimizer)  # a home-made scheduler may step its optimizer too
            undo.callback(own.update, {"step": own["step"]}) if "step" in own else undo.callback(own.pop, "step")
            own["step"] = lambda *_, **__: None
        tables = {where: table for where, table in schedules.tables().items() if where in set_up}
        for where, table in tables.items():
            table.update(copy.deepcopy(set_up[where]))
            if "lr_lambdas" in table and "base_lrs" in table:
                _shorten(undo, table["lr_lambdas"], len(table["base_lrs"]))
        for scheduler, count in plays:
            try:
                for _ in range(count):
                    scheduler.step()
            except Exception as error:
                name = type(scheduler).__name__
                raise CheckpointError(f"the script's new {name} cannot take {count} steps: {error!r}") from error
        return {where: copy_of(table) for where, table in tables.items()}


def _shorten(undo: contextlib.ExitStack, members: list[Any], length: int) -> None:
    undo.callback(members.extend, members[length:])
    del members[length:]


def _can_play(scheduler: object) -> bool:
    """Whether its rates follow from the number of its steps alone."""
    if any(isinstance(each, ReduceLROnPlateau) for each in with_inner(scheduler)):
        return False
    arguments = inspect.signature(getattr(scheduler, "step", lambda _: None)).parameters.values()
    return all(each.name == "epoch" and each.default is None for each in arguments)


def _write(schedules: Schedules, loaded: Tables, old: Tables, new: Tables) -> None:
    tables = schedules.tables()
    for where, settings in new.items():
        before, was = loaded[where], old.get(where, {})
        changed = {
            key: _merged(key, before[key], was.get(key), each) for key, each in settings.items() if key in before
        }
        tables[where].update(settings | before | changed)
    for number, (optimizer, rates) in enumerate(zip(schedules.optimizers, schedules.rates, strict=True)):
        first = loaded[of_group(number, 0)]
        for group in optimizer.param_groups[len(rates) :]:  # one that was added follows where it is like the first
            alike = (key for key, value in first.items() if key in group and group[key] == value)
            group.update({key: copy.deepcopy(optimizer.param_groups[0][key]) for key in alike})
        _complete_state(optimizer)


def _merged(key: str, loaded: Any, old: Any, new: Any) -> Any:
    if old == new:
        return loaded
    if not (RATE_KEYS.fullmatch(key) or key == "weight_decay"):
        return new
    if all(isinstance(each, list) for each in (loaded, old, new)) and loaded and len(old) == len(new):
        found = [_merged(key, *each) for each in zip(loaded, old, new, strict=False)]
        return found + [found[0] if found and each == loaded[0] else each for each in loaded[len(found) :]]
    if not all(isinstance(each, int | float | torch.Tensor) for each in (loaded, old, new)):
        return new
    rate = float(new) if not old or math.isclose(loaded, old) else float(loaded) * (float(new) / float(old))
    return torch.full_like(loaded, rate) if isinstance(loaded, torch.Tensor) else rate


def _complete_state(optimizer: torch.optim.Optimizer) -> None:
    if isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.RMSprop):
        for group in optimizer.param_groups:
            for parameter in filter(optimizer.state.get, group["params"]):
                for key in {_STATE_OF[each] for each in _STATE_OF if group.get(each)} - optimizer.state[
                    parameter
                ].keys():
                    optimizer.state[parameter][key] = torch.zeros_like(parameter)
