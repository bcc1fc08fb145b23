"""The parts of the contest. Each returns its samples, by contender and measure. `None` is a try that never got there.

Within a part the contenders take turns, since a machine's speed drifts.
"""

import contextlib
import json
import os
import random
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from launchers import running

from contest import record
from contest.contenders import BARE_FORK, EVERYONE, INPROCESS, JOBS, RUN, TORCHRUN, UNCHANGED, Contender, Setup
from contest.trial import Fault, Stuck, Trial, trial_of

Samples = dict[str, dict[str, list[float | None]]]
Measures = dict[str, float | None]

RANKS = (2, 4, 8, 16)
MEGABYTES = (10, 100, 1000, 2000)
TURNS = {"small": (10, 15, 3), "gpt": (4, 30, 9), "100M": (3, 14, 9)}  # steps in a turn, turns in a job, and jobs
SAVES = ((102, 1), (1024, 1), (1024, 2))  # MiB and ranks
GROWERS = (UNCHANGED, RUN, TORCHRUN, BARE_FORK)
STAGES = {
    "notice": "Noticing the fault, and blame",
    "teardown": "Rescue, and teardown",
    "script": "The script's start and imports. For the bare fork, all before that too",
    "group": "The process group",
    "model": "Building the model, the optimizer and DDP",
    "load": "Loading the state",
    "step": "The first step",
}
KILL_PERIOD = 30
_MOST_SPARES = 2  # in one job. Each kill uses one up, and those that wait poll on the same cores


class Options(NamedTuple):
    contenders: list[Contender]
    rounds: int
    ranks: int
    seed: int
    minutes: float  # of goodput with `Run`
    other_minutes: float  # and for each of the others

    def among(self, wanted: Iterable[Contender]) -> list[Contender]:
        return [each for each in wanted if each in self.contenders]


class _Book:
    def __init__(self) -> None:
        self.samples: Samples = defaultdict(lambda: defaultdict(list))

    def add(self, name: str, measures: Measures) -> None:
        for measure, value in measures.items():
            self.samples[name][measure].append(value if value is None else float(f"{value:.5g}"))
        print(f"{name}: {', '.join(f'{k} {v if v is None else round(v, 3)}' for k, v in measures.items())}", flush=True)

    @contextlib.contextmanager
    def trial(self, contender: Contender, setup: Setup, measure: str) -> Iterator[Trial]:
        """A job that gets stuck counts as a failed try of `measure`."""
        with trial_of(contender, setup) as trial:
            try:
                yield trial
            except Stuck as stuck:
                print(f"{contender.name} got stuck:\n{stuck}", file=sys.stderr)
                self.add(contender.name, {measure: None})


def _recover(trial: Trial, size: int, patience: float = 120) -> tuple[Fault, record.Step, record.Step]:
    """Strike, and return the first step after that, and the first of `size` ranks."""
    since = len(trial.steps())
    fault = trial.strike()
    going = trial.first(lambda each: each.life not in fault.lives, since, patience)
    return fault, going, trial.first(lambda each: each.life not in fault.lives and each.size >= size, since, patience)


def _stages(trial: Trial, fault: Fault, step: record.Step) -> Measures:
    """Return how long each stage of a restart took. A stage is over when the last rank is through it."""
    ends = {stage: float(at) for at, _, stage in sorted(trial.lines("stages")) if fault.at < float(at) < step.at}
    if (log := trial.folder / "events.jsonl").exists():
        names, offset = {"fault": "notice", "attempt_started": "teardown"}, time.time() - time.monotonic()
        events = map(json.loads, log.read_text().splitlines())
        ends |= {names[each["kind"]]: each["time"] - offset for each in events if each["kind"] in names}
    ends = {stage: (ends | {"step": step.at})[stage] for stage in STAGES if stage in ends or stage == "step"}
    return {f"stage {stage}": end - start for (stage, end), start in zip(ends.items(), [fault.at, *ends.values()])}  # noqa: B905


def starts(options: Options) -> Samples:
    book = _Book()
    for contender in options.contenders * options.rounds:
        with book.trial(contender, Setup(options.ranks, None), "start") as trial:
            book.add(contender.name, {"start": trial.settle(60).at - trial.began, "memory": trial.megabytes()})
    return book.samples


def kills(options: Options) -> Samples:
    book, dice = _Book(), random.Random(options.seed)
    for _ in range(options.rounds):
        moments = [(dice.randrange(50, 75), dice.uniform(0, 0.025)) for _ in range(2)]
        for contender in options.contenders:
            with book.trial(contender, Setup(options.ranks, "kill", len(moments)), "kill") as trial:
                trial.settle(50)
                for steps, delay in moments:
                    trial.settle(steps)
                    time.sleep(delay)
                    fault, going, whole = _recover(trial, options.ranks)
                    measures = {"kill": whole.at - fault.at, "going": going.at - fault.at}
                    measures["redone"] = record.steps_redone(trial.steps(), going, fault.lives)
                    has_stages = contender.kind in ("ours", "floor")
                    book.add(contender.name, measures | (_stages(trial, fault, whole) if has_stages else {}))
    return book.samples


def _silences(fault: str) -> Callable[[Options], Samples]:
    def part(options: Options) -> Samples:
        book = _Book()
        able = [each for each in options.contenders if each.kind != "floor" and (each.can_shrink or fault != "node")]
        for contender in able * options.rounds:
            with book.trial(contender, Setup(options.ranks, fault), fault) as trial:
                trial.settle(60)
                struck, going, _ = _recover(trial, 1, patience=60)
                book.add(contender.name, {fault: going.at - struck.at})
        return book.samples

    return part


def goodput(options: Options) -> Samples:
    book = _Book()
    for contender in [each for each in options.contenders if each.kind != "floor"]:
        dice = random.Random(options.seed)
        count = round((options.minutes if contender == RUN else options.other_minutes) * 60 / KILL_PERIOD)
        most = _MOST_SPARES if contender == INPROCESS else count
        for share in [min(count - done, most) for done in range(0, count, most)]:
            with book.trial(contender, Setup(options.ranks, "kill", share), "goodput") as trial:
                book.add(contender.name, {"goodput": _goodput_of(trial, dice), "kills": share})
    return book.samples


def _goodput_of(trial: Trial, dice: random.Random) -> float:
    trial.settle(40)
    began = time.monotonic()
    for period in range(trial.setup.faults):
        time.sleep(max(began + (period + dice.uniform(0.1, 0.5)) * KILL_PERIOD - time.monotonic(), 0))
        _recover(trial, trial.setup.ranks)
    time.sleep(max(began + trial.setup.faults * KILL_PERIOD - time.monotonic(), 0))
    return record.goodput(trial.steps(), began, time.monotonic(), trial.setup.ranks)


def _take_turn(trial: Trial, gates: list[int]) -> float:
    before = len(trial.lines("turns-0"))
    for gate in gates:
        os.write(gate, b".")
    return float(trial.wait_for(lambda: trial.lines("turns-0")[before:])[0][0])


def _take_turns(contenders: list[Contender], setup: Setup, turns: int) -> dict[str, float]:
    """Return each one's mean step. All jobs are alive at once, since the drift is more than their difference."""
    with contextlib.ExitStack() as stack:
        trials = {each.name: stack.enter_context(trial_of(each, setup)) for each in contenders}
        sides = {}
        for name, trial in trials.items():
            trial.wait_for(lambda: all(trial.lines(f"turns-{rank}") for rank in range(setup.ranks)))  # noqa: B023
            gates = [stack.enter_context(open(path, "wb")).fileno() for path in trial.folder.glob("gate-*")]
            sides[name] = trial, gates
        time.sleep(2)  # for the standbys to be forked
        rounds = [{name: _take_turn(*side) for name, side in sides.items()} for _ in range(2 + turns)][2:]
    return {name: statistics.mean(each[name] for each in rounds) for name in sides}


def steps(options: Options) -> Samples:
    """A sample is a whole job, since one start of a job is a little faster than the next for all its life."""
    book, dice = _Book(), random.Random(options.seed)
    for model, (length, turns, jobs) in TURNS.items():
        wanted = {"small": EVERYONE[:-1], "gpt": [RUN, UNCHANGED, TORCHRUN]}.get(model, [RUN, TORCHRUN])
        chosen = options.among(wanted)
        setup = Setup(options.ranks, None, arguments=(f"--model={model}", f"--turn={length}", "--save-every=1000000"))
        for _ in range(jobs):
            for name, seconds in _take_turns(dice.sample(chosen, len(chosen)), setup, turns).items():
                book.add(name, {model: seconds})
    return book.samples


def saves(options: Options) -> Samples:
    book = _Book()
    for size, ranks in SAVES:
        with running("ft_launcher", ranks, JOBS / "saves.py", size) as job:
            job.wait_for(lambda: job.lines()[-1:] and job.lines()[-1][0] == "end", pause=0.5)
            for way, seconds in job.lines()[:-1]:
                book.add(way, {f"{size} {ranks}": float(seconds)})
    return book.samples


def _growth(options: Options, setups: dict[int, tuple[Setup, int]]) -> Samples:
    """Each setup comes with the steps between its kills."""
    book = _Book()
    for size, (setup, between) in setups.items():
        for contender in options.among(GROWERS):
            with book.trial(contender, setup, f"kill {size}") as trial:
                trial.settle(between)
                book.add(contender.name, {f"memory {size}": trial.megabytes()})
                for index in range(options.rounds):
                    trial.settle(between * bool(index))
                    fault, _, whole = _recover(trial, setup.ranks)
                    book.add(contender.name, {f"kill {size}": whole.at - fault.at})
    return book.samples


def ranks(options: Options) -> Samples:
    return _growth(options, {count: (Setup(count), 50) for count in RANKS})


def state(options: Options) -> Samples:
    setups = {}
    for size in MEGABYTES:
        between = max(1000 // size, 2)
        setups[size] = Setup(options.ranks, arguments=(f"--model={size}", f"--save-every={between}")), between
    return _growth(options, setups)


PARTS = {
    "starts": starts,
    "kills": kills,
    "freezes": _silences("freeze"),
    "nodes": _silences("node"),
    "goodput": goodput,
    "steps": steps,
    "saves": saves,
    "ranks": ranks,
    "state": state,
}
