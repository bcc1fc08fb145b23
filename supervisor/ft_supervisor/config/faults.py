"""Reads the faults of `--ft-inject`, of its YAML key and of `ftctl inject`, and draws what they leave to chance."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ft_supervisor.config import values
from ft_supervisor.errors import BadInput
from ft_worker.protocol.messages import FAULT_KINDS, Injection

# After each of these, a job with the default settings restarts by itself within seconds.
RANDOM_KINDS = ("kill", "exception", "exit", "segfault", "freeze")
_MOST = 1000
_LASTING = ("freeze", "sleep", "busy-loop", "hold-gil", "setup-hang", "slowdown")
_NOT_IN_A_SAVE = ("skip-collective", "slowdown", "damaged-checkpoint", "cuda-error", "nan")
_ONLY_FOR = {"seconds": _LASTING, "code": ("exit",), "percent": ("slowdown",)}


@dataclass(frozen=True)
class ScheduledFault:
    """One line of a schedule."""

    fault: Injection  # whose kind may be "random"
    steps: range | None = None
    count: int = 1


def _steps(value: str) -> range:
    match = re.fullmatch(r"([\d_]+) *(?:-|\u2013|\.\.) *(.+)", value)
    first, last = match.groups() if match else (value, value)
    steps = range(values.integer(1)(first), values.integer(1)(last) + 1)
    if not steps:
        raise ValueError(f"{value!r} ends before it begins")
    return steps


_FIELDS: dict[str, Callable[[str], Any]] = {
    "rank": values.integer(0),
    "node": str,
    "step": _steps,
    "during": lambda value: values.one_of("save")(value.lower()),
    "seconds": values.duration,
    "code": values.integer(1, 255),
    "percent": lambda value: values.number(1)(value.removesuffix("%")),
    "count": values.integer(1, _MOST),
}


def schedule(text: str) -> tuple[ScheduledFault, ...]:
    """`kind:field=value:field=value,kind:...`. Raise ValueError with the cause."""
    entries = []
    for one in () if values.is_nothing(text) else filter(str.strip, text.split(",")):
        kind, *pairs = one.split(":")
        fields: dict[str, str] = {}
        for pair in pairs:
            name, equals, value = map(str.strip, pair.partition("="))
            if not equals:
                raise ValueError(f"{pair.strip()!r} is not field=value, as in kill:rank=1:step=20")
            if name in fields:
                raise ValueError(f"{name} is given twice in {one.strip()!r}")
            fields[name] = value
        entries.append(entry(kind, fields))
    return tuple(entries)


def kind_named(text: str, known: Iterable[str] = FAULT_KINDS) -> str:
    return values.one_of(*known)(re.sub("[_ ]", "-", text.strip().lower()))


def entry(kind: str, fields: Mapping[str, str]) -> ScheduledFault:
    """Raise ValueError with the cause."""
    kind, given = kind_named(kind, [*FAULT_KINDS, "random"]), {}
    for spelling, value in fields.items():
        name = values.one_of(*_FIELDS)(spelling.strip().lower())
        if kind not in _ONLY_FOR.get(name, [kind]):
            raise ValueError(f"{kind} takes no {name}, which is for {', '.join(_ONLY_FOR[name])}")
        try:
            given[name] = _FIELDS[name](value.strip())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    steps, count, during_save = given.pop("step", None), given.pop("count", 1), bool(given.pop("during", None))
    if "rank" in given and "node" in given:
        raise ValueError(f"{kind} takes a rank or a node, not both")
    if during_save and kind in _NOT_IN_A_SAVE:
        raise ValueError(f"{kind} cannot come during a save")
    if kind == "setup-hang" and (steps or during_save):
        raise ValueError("setup-hang comes when the rank next joins its process group, and not in a step or a save")
    if count > len(steps or [1]):
        raise ValueError(f"count={count} needs a range of that many steps, as in step=1-{10 * count}")
    return ScheduledFault(Injection(kind, during_save=during_save, **given), steps, count)


def check_ranks(entries: Sequence[ScheduledFault], ranks: int) -> None:
    for each in entries:
        if (rank := each.fault.rank or 0) >= ranks:
            raise BadInput(f"inject {each.fault.kind}: there is no rank {rank}. The ranks are 0 to {ranks - 1}")


def draw(entries: Sequence[ScheduledFault], seed: int, can_freeze: bool) -> list[Injection]:
    """The same entries and seed give the same faults, on every node."""
    chance, faults = random.Random(seed), list[Injection]()
    kinds = [each for each in RANDOM_KINDS if can_freeze or each != "freeze"]
    for each in entries:
        for step in sorted(chance.sample(each.steps, each.count)) if each.steps else [None]:
            kind = chance.choice(kinds) if each.fault.kind == "random" else each.fault.kind
            fault = each.fault._replace(kind=kind, step=step)
            # Most scripts save on rank 0 alone.
            is_about_files = fault.during_save or kind in ("failed-write", "damaged-checkpoint")
            number = 0 if is_about_files else chance.randrange(2**30)
            faults.append(fault._replace(name=f"{len(faults) + 1}:{format_fault(fault)}", draw=number))
    return faults


def format_fault(fault: Injection) -> str:
    """Return the fault as `schedule` reads it."""
    usual = Injection(fault.kind)
    names = [name for name in _FIELDS if getattr(fault, name, None) != getattr(usual, name, None) and name != "count"]
    return ":".join(
        [fault.kind, *(f"{name}={getattr(fault, name)}" for name in names), *["during=save"] * fault.during_save]
    )
