"""The optimizers and schedulers as the script has set them up, before saved state replaces their settings."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ft_worker.identity import hyperparameters
from ft_worker.identity.hyperparameters import Settings, format_value

_IGNORED_KEYS = {"foreach", "fused", "capturable", "differentiable", "params", "param_names"}
_RATE_KEYS = re.compile(r".*lrs?|base_values|eta_min")
_PROGRESS_KEYS = re.compile(r"_.*(?<!milestones)|last_.*|best|num_bad_epochs|cooldown_counter|T_cur|T_i|verbose")
_LENGTH_KEYS = re.compile(
    r"[Tt](_(?!mul).*)?|.*(_t|_end|_start)|.*(step|iter|epoch|milestone|total|warm|period|length).*"
)


class Schedules:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], schedulers: Sequence[object]) -> None:
        self._optimizers, self._schedulers = list(optimizers), list(schedulers)
        self._groups = [[_copy_of(group) for group in each.param_groups] for each in optimizers]
        self._attributes = [(each, _copy_of(vars(each))) for outer in schedulers for each in _with_inner(outer)]
        self.schedulers = [each for each, _ in self._attributes]
        self.rates = [[_rate_of(each, group) for group in each.param_groups] for each in optimizers]
        self.hyperparameters, self.lengths = Settings(), Settings()
        for number, optimizer in enumerate(self._optimizers):
            self.hyperparameters[f"optimizer {number}"] = type(optimizer).__name__
            for index, group in enumerate(self._groups[number]):
                self._describe_group(group, f" of optimizer {number}, group {index}")
        for number, (scheduler, attributes) in enumerate(self._attributes):
            self.hyperparameters[f"scheduler {number}"] = type(scheduler).__name__
            self._describe_scheduler(attributes, f" of scheduler {number}")

    def has_any_of(self, names: Sequence[str]) -> bool:
        return any(name in self.hyperparameters or name in self.lengths for name in names)

    def apply(self, saved_rates: list[list[float]], changed: Sequence[str], scale: float) -> None:
        """Once state is loaded, go on as if the training had had the script's settings from its start.

        `changed` names those that differ from the saved ones. The same data now take `scale` times as many steps.
        """
        for number, (optimizer, before) in enumerate(zip(self._optimizers, saved_rates, strict=False)):
            schedulers = [each for each in self._schedulers if getattr(each, "optimizer", None) is optimizer]
            groups = list(zip(optimizer.param_groups, self._groups[number], strict=False))
            if schedulers and len(groups) == len(optimizer.param_groups) and all(map(_can_replay, schedulers)):
                for group, settings in groups:
                    group.update(copy.deepcopy(settings))
                for each in schedulers:
                    self._replay(each, scale)
                continue
            with_rates = zip(groups, before, self.rates[number], strict=False)
            for index, ((group, settings), old, new) in enumerate(with_rates):
                rate = group.get("lr")
                for key, value in settings.items():
                    if _RATE_KEYS.fullmatch(key) or f"{key} of optimizer {number}, group {index}" in changed:
                        group[key] = copy.deepcopy(value)
                if rate is not None and (old or not new):
                    group["lr"] = rate * (new / old if old else 1)
            for index, (scheduler, attributes) in enumerate(self._attributes):
                for key, value in attributes.items() if getattr(scheduler, "optimizer", None) is optimizer else ():
                    if key in ("base_lrs", "base_values") or f"{key} of scheduler {index}" in changed:
                        setattr(scheduler, key, copy.deepcopy(value))

    def _replay(self, outer: Any, scale: float) -> None:
        first = _counter_of(outer)
        attributes = next(found for each, found in self._attributes if each is first)
        steps = int((first.last_epoch - attributes["last_epoch"]) * scale)
        for scheduler, attributes in self._attributes:
            if any(scheduler is each for each in _with_inner(outer)):
                vars(scheduler).update(copy.deepcopy(attributes))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped
            for _ in range(steps):
                outer.step()

    def _describe_group(self, group: Mapping[str, object], where: str) -> None:
        cycled = ("momentum", "betas") if "base_momentum" in group else ()
        for key, value in group.items():
            if not (_RATE_KEYS.fullmatch(key) or key in cycled or hyperparameters.is_option(key)):
                self.hyperparameters[key + where] = format_value(value)

    def _describe_scheduler(self, attributes: Mapping[str, object], where: str) -> None:
        for key, value in attributes.items():
            if _PROGRESS_KEYS.fullmatch(key) or key in ("base_lrs", "base_values"):
                continue
            # They follow from the number of steps, of ranks, or from the learning rate, which is compared by itself.
            is_derived = _LENGTH_KEYS.fullmatch(key) or _RATE_KEYS.fullmatch(key) or hyperparameters.is_option(key)
            (self.lengths if is_derived else self.hyperparameters)[key + where] = format_value(value)


def _copy_of(attributes: Mapping[str, object]) -> dict[str, Any]:
    return {
        key: copy.deepcopy(value) for key, value in attributes.items() if key not in _IGNORED_KEYS and _is_data(value)
    }


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return hyperparameters.is_plain(value) or (isinstance(value, torch.Tensor) and value.is_leaf and not value.dim())


def _rate_of(optimizer: torch.optim.Optimizer, group: Mapping[str, object]) -> float:
    """An optimizer with state has been loaded by the script, and its groups have the rate of some later step."""
    rate = group.get("initial_lr", (optimizer.defaults if optimizer.state else group).get("lr"))
    return float(rate) if isinstance(rate, int | float | torch.Tensor) else 0.0


def _with_inner(scheduler: object) -> Iterator[object]:
    yield scheduler
    for value in vars(scheduler).values():
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, LRScheduler):
                yield from _with_inner(each)


def _counter_of(scheduler: object) -> Any:
    """A ChainedScheduler leaves the counting to those in it."""
    return next((each for each in _with_inner(scheduler) if hasattr(each, "last_epoch")), None)


def _can_replay(scheduler: object) -> bool:
    """Whether its rates follow from the number of its steps alone."""
    return all(
        getattr(getattr(each, "step", None), "__module__", "") == LRScheduler.__module__
        and not isinstance(each, ReduceLROnPlateau)
        for each in _with_inner(scheduler)
    )
