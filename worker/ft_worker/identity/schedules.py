"""The optimizers and schedulers as the script has set them up, before saved state replaces their settings.

That set-up is part of a training's identity. So a value that the user has changed differs between two set-ups, and one
that the schedule or the loop has moved does not.
"""

import copy
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ft_worker.identity import functions, hyperparameters
from ft_worker.identity.hyperparameters import Settings, format_value
from ft_worker.state import tree
from ft_worker.state.schedulers import with_inner

Table = dict[str, Any]  # a group's settings, or a scheduler's attributes
Tables = dict[str, Table]  # by what follows a key in messages, such as " of scheduler 0"

RATE_KEYS = re.compile(r".*lrs?|base_values|eta_min")
IN_FUNCTION = " in the function"
PHASES = "_schedule_phases"  # all that OneCycleLR keeps of its `pct_start`
_MOST_MEMBERS = 4096
_IGNORED_KEYS = {"foreach", "fused", "capturable", "differentiable", "params", "param_names"}
_PROGRESS_KEYS = re.compile(r"_.*(?<!milestones)|last_.*|best|num_bad_epochs|cooldown_counter|T_cur|T_i|verbose")
_LENGTH_KEYS = re.compile(
    r"[Tt](_(?!mul).*)?|.*(_t|_end|_start)|.*(step|iter|epoch|milestone|total|warm|period|length).*"
)


class Schedules:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[object]) -> None:
        self.optimizers, self._given = list(optimizers), list(schedulers)
        inner = {id(each) for outer in schedulers for each in with_inner(outer) if each is not outer}
        self.outermost = [each for each in schedulers if id(each) not in inner]
        self.kinds = [" + ".join(type(each).__name__ for each in with_inner(outer)) for outer in self.outermost]
        self.first = {where: copy_of(table) for where, table in self.tables().items()}
        self.rates = [[_rate_of(each, group) for group in each.param_groups] for each in optimizers]
        self._counters = list(map(_counters_of, self.outermost))
        self.hyperparameters, self.lengths = Settings(), Settings()
        for number, optimizer in enumerate(self.optimizers):
            self.hyperparameters[f"optimizer {number}"] = type(optimizer).__name__
            for index in range(len(optimizer.param_groups)):
                self._describe_group(of_group(number, index))
        for where, scheduler in self.schedulers().items():
            self.hyperparameters[where.removeprefix(" of ")] = type(scheduler).__name__
            self._describe_scheduler(scheduler, where)

    def schedulers(self) -> dict[str, object]:
        """Return all, the inner ones too. They are looked up each time, since loading may replace those."""
        found = (each for outer in self._given for each in with_inner(outer))
        return {f" of scheduler {number}": each for number, each in enumerate(found)}

    def tables(self) -> Tables:
        """Return the live ones."""
        found: Tables = {}
        for number, optimizer in enumerate(self.optimizers):
            found |= {of_group(number, index): each for index, each in enumerate(optimizer.param_groups)}
        for where, scheduler in self.schedulers().items():
            found[where] = vars(scheduler)
            for name, function in _functions_of(scheduler, where).items():
                found[name] = getattr(function, "__dict__", {})  # a LambdaLR saves those of a callable object
        return found

    def has_objects_of(self, other: "Schedules") -> bool:
        return list(map(id, self.optimizers + self._given)) == list(map(id, other.optimizers + other._given))

    def as_text(self) -> str:
        """Return the set-up's numbers. Its texts may be secrets, and are known by their digests only."""
        kept = {
            where: {key: each for key, each in table.items() if _is_numeric(each)}
            for where, table in self.first.items()
        }
        return tree.as_text(kept) if self.optimizers else ""

    def steps_taken(self) -> list[int]:
        """Return how often each of the outermost schedulers has stepped since the set-up."""
        return [
            max((table[key] - first for key, first in keys if type(table.get(key)) is int), default=0)
            for table, keys in self._counters
        ]

    def _describe_group(self, where: str) -> None:
        group = self.first[where]
        cycled = ("momentum", "betas") if "base_momentum" in group else ()
        for key, value in group.items():
            if key not in ("lr", "initial_lr", *cycled):
                is_derived = RATE_KEYS.fullmatch(key) or hyperparameters.is_option(key)
                (self.lengths if is_derived else self.hyperparameters)[key + where] = format_value(value)

    def _describe_scheduler(self, scheduler: object, where: str) -> None:
        for key, value in self.first[where].items():
            if _PROGRESS_KEYS.fullmatch(key) or key in ("base_lrs", "base_values"):
                continue
            # They follow from the number of steps, of ranks, or from the learning rate, which is compared by itself.
            is_derived = _LENGTH_KEYS.fullmatch(key) or RATE_KEYS.fullmatch(key) or hyperparameters.is_option(key)
            (self.lengths if is_derived else self.hyperparameters)[key + where] = format_value(value)
        if phases := self.first[where].get(PHASES):
            self.lengths[f"the end of each phase{where}"] = format_value([each["end_step"] for each in phases])
        for name, function in _functions_of(scheduler, where).items():
            self.lengths |= {key + name: value for key, value in functions.describe(function).items()}


def of_group(optimizer: int, group: int) -> str:
    return f" of optimizer {optimizer}, group {group}"


def copy_of(table: Mapping[str, object]) -> Table:
    return {key: copy.deepcopy(value) for key, value in table.items() if key not in _IGNORED_KEYS and _is_data(value)}


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return hyperparameters.is_plain(value) or (isinstance(value, torch.Tensor) and value.is_leaf and not value.dim())


def _is_numeric(value: Any) -> bool:
    """It goes into every snapshot, so a rate for each step, worked out ahead, is left out."""
    if type(value) in (list, tuple, Counter):
        members = [*value, *value.values()] if type(value) is Counter else value
        return len(members) <= _MOST_MEMBERS and all(map(_is_numeric, members))
    return value is None or type(value) in (bool, int, float, torch.Tensor) or isinstance(value, np.number)


def _rate_of(optimizer: torch.optim.Optimizer, group: Mapping[str, object]) -> float:
    """An optimizer with state has been loaded by the script, and its groups have the rate of some later step."""
    rate = group.get("initial_lr", (optimizer.defaults if optimizer.state else group).get("lr"))
    return float(rate) if isinstance(rate, int | float | torch.Tensor) else 0.0


def _functions_of(scheduler: object, where: str) -> dict[str, object]:
    """A function that serves several groups in a row is named for the first."""
    found: dict[str, object] = {}
    for key, value in vars(scheduler).items():
        members = value if isinstance(value, list | tuple) else [value]
        for index, each in enumerate(members):
            if (
                callable(each)
                and not isinstance(each, type | torch.nn.Module)
                and not (index and each is members[index - 1])
            ):
                name = f" {key}" * (key != "lr_lambdas") + f" for group {index}" * bool(index)
                found[f"{IN_FUNCTION}{name}{where}"] = each
    return found


def _counters_of(scheduler: object) -> tuple[Table, list[tuple[str, int]]]:
    """A ChainedScheduler leaves the counting to those in it. In a home-made one, any integer may be the count."""
    for table in map(vars, with_inner(scheduler)):
        if type(table.get("last_epoch")) is int:
            return table, [("last_epoch", table["last_epoch"])]
    return vars(scheduler), [(key, value) for key, value in vars(scheduler).items() if type(value) is int]
