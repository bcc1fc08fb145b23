"""Compares a drill's runs by their traces: the first step that differs, its likely cause, and each fault's cost."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ft_supervisor.events.schema import Event, Fault, Injected
from ft_worker.protocol import traces
from ft_worker.protocol.traces import Row

Key = tuple[int, int, str]  # step, rank, optimizer
_UNKNOWN = (
    "state that the drill does not see, such as a buffer, a GradScaler, an EMA or a generator of the script's own. "
    "From three ranks up, DDP also sums an attempt's first gradients in another order, unless Run restores it."
)
_NOT_DETERMINISTIC = (
    "a kernel that is not deterministic, or a generator that the drill does not see. "
    "Try torch.use_deterministic_algorithms(True)."
)
_NOT_RESTORED = "After the restart they were those of no earlier step, so they are not saved or loaded exactly."


class Trace:
    """The steps of one run, as its ranks have written them down."""

    def __init__(self, folder: Path) -> None:
        self.rows = {rank: traces.read(traces.path(folder, rank)) for rank in traces.ranks_in(folder)}
        self.kept: dict[Key, Row] = {}  # the steps that the run's result comes from
        self.undone: dict[Key, list[Row]] = {}
        for rank, rows in self.rows.items():
            for row in rows:
                step = row["step"]
                while (key := (step, rank, row["optimizer"])) in self.kept:  # a resume undoes all that came after
                    self.undone.setdefault(key, []).append(self.kept.pop(key))
                    step += 1
                self.kept[row["step"], rank, row["optimizer"]] = row

    @property
    def steps(self) -> int:
        return max((step for step, _, _ in self.kept), default=0)

    @property
    def step_time(self) -> float:
        ends = {row["step"]: row["time"] for rows in list(self.rows.values())[:1] for row in rows}
        return float(statistics.median([b - a for a, b in pairwise(ends.values())] or [0.0]))

    @property
    def saves(self) -> list[int]:
        """The steps after which rank 0 wrote a file."""
        return sorted({row["step"] - 1 for row in self.rows.get(0, ()) if row["has_saved"] and row["step"] > 1})

    @property
    def has_seen_samples(self) -> bool:
        return any(row["inputs"] for row in self.kept.values())

    def resume_before(self, key: Key) -> Row | None:
        """Return the first row of the attempt that made this step, unless that is the job's first attempt."""
        attempt, (_, rank, optimizer) = self.kept[key]["attempt"], key
        rows = (row for row in self.rows[rank] if (row["attempt"], row["optimizer"]) == (attempt, optimizer))
        return next(rows) if attempt else None


@dataclass(frozen=True)
class Difference:
    step: int
    what: str
    causes: list[str]  # the likeliest first
    resumed_from: int | None  # None where no restart came before it
    is_from_restart: bool  # for certain: an attempt before had made this step as the clean run did


def first_difference(clean: Trace, other: Trace) -> Difference | None:
    last = {key[1:]: key[0] for key in sorted(other.kept)}
    # A step in the middle is missing where a rank was killed before it could write it down.
    keys = {*other.kept, *(key for key in clean.kept if key[0] > last.get(key[1:], 0))}
    differing = [key for key in sorted(keys) if _differences(clean.kept.get(key), other.kept.get(key))]
    if not differing:
        return None
    step = differing[0][0]
    keys_at_step = [key for key in differing if key[0] == step]
    if not (pairs := [key for key in keys_at_step if key in clean.kept and key in other.kept]):
        return _other_length(clean, other, keys_at_step[0])
    parts = dict.fromkeys(each for key in pairs for each in _differences(clean.kept[key], other.kept[key]))
    causes: dict[tuple[int, str], str] = {}
    for key in pairs:  # one rank's fault spreads to all with the gradients
        for order, topic, text in _causes(clean, other, key):
            causes.setdefault((order, topic), text)
    resume = other.resume_before(pairs[0])
    by_topic = {topic: causes[order, topic] for order, topic in sorted(causes)}
    return Difference(
        step,
        f"the {_listed(list(parts))} differ{'s' * (list(parts) == ['optimizer state'])}",
        [f"{topic}. {text}" for topic, text in by_topic.items()] or [_UNKNOWN if resume else _NOT_DETERMINISTIC],
        resume["step"] - 1 if resume else None,
        any(not _differences(clean.kept[key], row) for key in pairs for row in other.undone.get(key, ())),
    )


def _differences(clean: Row | None, other: Row | None) -> list[str]:
    if clean is None or other is None:
        return ["steps"]
    is_same = {
        "parameters": clean["after"][0] == other["after"][0],
        "optimizer state": clean["after"][1] == other["after"][1],
        "samples": _has_same_inputs(clean, other),
    }
    return [name for name in is_same if not is_same[name]]


def _has_same_inputs(clean: Row, other: Row) -> bool:
    """An attempt may begin with forward passes that train nothing, so only the ends must match."""
    return all(a == b for a, b in zip(reversed(clean["inputs"]), reversed(other["inputs"]), strict=False))


def _other_length(clean: Trace, other: Trace, key: Key) -> Difference:
    latest = max((each for each in other.kept if each[1:] == key[1:]), default=None)
    resume = other.resume_before(latest) if latest else None
    what = f"rank {key[1]} ends after step {latest[0] if latest else 0}, and the clean run after step {clean.steps}"
    cause = "the loop's position. The script does not go on from the step that it saved."
    if resume and resume["restored"] == "nothing":
        cause = f"the parameters. {_NOT_RESTORED}"
    return Difference(key[0], what, [cause] if resume else [], resume["step"] - 1 if resume else None, False)


def _causes(clean: Trace, other: Trace, key: Key) -> Iterator[tuple[int, str, str]]:
    """Yield each with its place in the order of likelihood."""
    ours, theirs, resume, rank = clean.kept[key], other.kept[key], other.resume_before(key), key[1]
    if resume is theirs and resume["restored"] == "nothing":
        yield 0, "the parameters", _NOT_RESTORED
        return  # its step is a guess, so nothing else can be compared
    if key[0] == 1 and ours["before"][0] != theirs["before"][0]:
        yield 0, "RNG", "The first parameters differ. Call torch.manual_seed before the model is made."
        return
    if ours["before"][1] != theirs["before"][1]:
        yield 1, "optimizer state", "It is not what that step had left. Save and load optimizer.state_dict()."
    if ours["settings"] != theirs["settings"]:
        what = "The optimizer's settings differ"
        if ours["lr"] != theirs["lr"]:
            what = f"The learning rate is {theirs['lr']:.6g}, and {ours['lr']:.6g} in the clean run"
        yield 2, "the scheduler", f"{what}.{' Save and load scheduler.state_dict().' * bool(resume)}"
    streams = _differing_generators(clean, other, key, must_be_seeded=resume is not None)
    if streams:
        names = _listed([f"{name}'s" for name in streams])
        advice = "Save and load each rank's state, or use ft_worker.Run" if resume else "Seed it on every rank"
        what = f"{names} random numbers are not those of the clean run on rank {rank}"
        yield 4, "RNG not restored" if resume else "RNG", f"{what}. {advice}."
    has_other_batch = ours["batch"] != theirs["batch"]
    if _has_same_inputs(ours, theirs) and (ours["inputs"] or not has_other_batch):
        return
    advice = " Go on from the saved position in the epoch, as ResumableDistributedSampler does." * bool(resume)
    matches = (each for each, row in clean.kept.items() if each[1:] == key[1:] and _is_same_data(row, theirs))
    if same := next(matches, None):
        yield 3, "data order", f"Rank {rank} got the samples of the clean run's step {same[0]}.{advice}"
    elif has_other_batch or not (streams or ours["batch"]):
        yield 5, "data order", f"Rank {rank} got other samples, or the same with another augmentation.{advice}"


def _is_same_data(clean: Row, other: Row) -> bool:
    return bool(clean["inputs"] and clean["inputs"][-1:] == other["inputs"][-1:])


def _differing_generators(clean: Trace, other: Trace, key: Key, must_be_seeded: bool) -> list[str]:
    """Return the random streams that differ, of those that the step draws from."""
    step, own = key[0], key[1:]
    streams, neighbour = clean.kept[key]["streams"], clean.kept.get((step - 1 if step > 1 else 2, *own))
    firsts = clean.rows[key[1]][0]["streams"], other.rows[key[1]][0]
    return [
        name
        for name, state in streams.items()
        if state != other.kept[key]["streams"].get(name)
        and (neighbour is None or state != neighbour["streams"].get(name))
        and (not must_be_seeded or firsts[1]["attempt"] or firsts[0].get(name) == firsts[1]["streams"].get(name))
    ]


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


@dataclass(frozen=True)
class Cost:
    injected: Injected
    detection: float | None = None  # None if the launcher saw no fault
    restart: float | None = None  # until the next step began. None if there was none
    resumed_from: int | None = None
    steps_redone: int = 0
    total: float = 0.0


def costs(events: list[Event], trace: Trace, step_time: float) -> list[Cost]:
    """Return what each injected fault cost, from the event log and the times of the steps around it."""
    faults = {each.attempt: each for each in events if isinstance(each, Fault)}
    return [_cost(each, faults.get(each.attempt), trace, step_time) for each in events if isinstance(each, Injected)]


def _cost(injected: Injected, fault: Fault | None, trace: Trace, step_time: float) -> Cost:
    if fault is None or injected.rank is None or injected.step is None:
        return Cost(injected)
    detection = max(fault.time - injected.time, 0.0)
    first = next((row for row in trace.rows.get(injected.rank, ()) if row["attempt"] > fault.attempt), None)
    if first is None:
        return Cost(injected, detection, total=detection)
    finished = injected.step if injected.during_save else injected.step - 1
    restart, redone = max(first["time"] - step_time - fault.time, 0.0), max(finished - (first["step"] - 1), 0)
    return Cost(injected, detection, restart, first["step"] - 1, redone, detection + restart + redone * step_time)
