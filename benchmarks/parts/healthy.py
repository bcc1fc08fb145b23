"""What each system costs a job that has no fault: its first start, its memory, its steps and its saves."""

import contextlib
import functools
import os
import random
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import JOBS, RUN, SUPERVISORS, SYSTEMS, TORCHRUN, UNCHANGED, Setup, System
from benchmarks.tables import Column, Table, cell, markdown, number, ranking
from benchmarks.trial import launched
from benchmarks.workload_trial import WorkloadTrial, workload_trial


class StepCase(NamedTuple):
    title: str
    model: str
    systems: Sequence[System]
    steps: int  # in a turn
    turns: int  # in a job
    jobs: int


_STEP_CASES = {
    "steps-small": StepCase("Small model", "small", SUPERVISORS, steps=10, turns=15, jobs=3),
    "steps-gpt": StepCase("The demo GPT", "gpt", [RUN, UNCHANGED, TORCHRUN], steps=4, turns=30, jobs=9),
    "steps-100m": StepCase("100M parameters", "100M", [RUN, TORCHRUN], steps=3, turns=14, jobs=9),
}
_WARM_UP_TURNS = 2
_SAVE_CASES = ((102, 1), (1024, 1), (1024, 2))  # MiB and ranks


def starts(options: Options, recorder: Recorder) -> None:
    for system in options.among(SYSTEMS) * options.rounds:
        with recorder.trial(system, Setup(options.ranks, None), "start") as trial:
            recorder.add(system.name, {"start": trial.train_for(60).at - trial.began, "memory": trial.megabytes()})


def step_times(case: StepCase, options: Options, recorder: Recorder) -> None:
    """A sample is a whole job, since one start of a job is a little faster than the next for all its life."""
    rng, systems = random.Random(options.seed), options.among(case.systems)
    arguments = f"--model={case.model}", f"--turn={case.steps}", "--save-every=1000000"
    setup, turns = Setup(options.ranks, None, arguments=arguments), options.size(case.turns, smoke=1)
    for _ in range(options.size(case.jobs, smoke=2)):
        for name, seconds in _take_turns(rng.sample(systems, len(systems)), setup, turns).items():
            recorder.add(name, {"step": seconds})


def _take_turns(systems: list[System], setup: Setup, turns: int) -> dict[str, float]:
    """Return each system's mean step. All jobs are alive at once, since the machine drifts by more than they differ."""
    with contextlib.ExitStack() as stack:
        trials = {each.name: stack.enter_context(workload_trial(each, setup)) for each in systems}
        pipes = {}
        for name, trial in trials.items():
            trial.wait_for(lambda trial=trial: all(trial.lines(f"times-{rank}") for rank in range(setup.ranks)))
            pipes[name] = [stack.enter_context(open(path, "wb")).fileno() for path in trial.folder.glob("turn-*")]
        time.sleep(2)  # for the standbys to be forked
        rounds = [
            {name: _take_turn(trials[name], pipes[name]) for name in trials} for _ in range(_WARM_UP_TURNS + turns)
        ]
    return {name: statistics.mean(each[name] for each in rounds[_WARM_UP_TURNS:]) for name in trials}


def _take_turn(trial: WorkloadTrial, pipes: list[int]) -> float:
    """Let each rank go on for one turn, and return rank 0's mean step in it."""
    before = len(trial.lines("times-0"))
    for pipe in pipes:
        os.write(pipe, b".")
    return float(trial.wait_for(lambda: trial.lines("times-0")[before:])[0][0])


def saves(options: Options, recorder: Recorder) -> None:
    for size, ranks in options.sizes(_SAVE_CASES):
        with launched(ranks, JOBS / "saves.py", size) as trial:
            trial.wait_for(lambda: any(way == "end" for way, _ in trial.lines("report")), timeout=300, interval=0.5)
            for way, seconds in trial.lines("report")[:-1]:
                recorder.add(way, {f"{size} {ranks}": float(seconds)})


def _starts_table(results: Results) -> str:
    columns = {"First start, s": Column("starts", "start"), "Memory of the whole job, MB": Column("starts", "memory")}
    return ranking(results, columns)


def _steps_table(results: Results) -> str:
    def ratio(system: System, part: str) -> str:
        if not (found := results.paired_ratio(part, system.name, TORCHRUN.name, "step")):
            return "not run" if system in _STEP_CASES[part].systems else ""
        if system == TORCHRUN:
            return f"1, which is {number(results.median(part, system.name, 'step') * 1000)} ms"
        return "{:.3f} ± {:.3f}".format(*found)

    rows = [[each.name, *(ratio(each, part) for part in _STEP_CASES)] for each in SUPERVISORS]
    return markdown(["A step, against torchrun's", *(each.title for each in _STEP_CASES.values())], rows)


def _saves_table(results: Results) -> str:
    ways = {"copy": "A memory copy"} | {way: f"`{way}`" for way in ("run.save", "torch.save", "dcp.async_save")}
    head = [f"{size:,} MiB, {ranks} rank{'s' * (ranks > 1)}" for size, ranks in _SAVE_CASES]
    rows = [
        [title, *(cell(results, "saves", way, f"{size} {ranks}") for size, ranks in _SAVE_CASES)]
        for way, title in ways.items()
    ]
    return markdown(["Pause, s", *head], rows)


PARTS = {
    "starts": starts,
    **{name: functools.partial(step_times, case) for name, case in _STEP_CASES.items()},
    "saves": saves,
}
TABLES = {
    "healthy": Table(["starts"], _starts_table),
    "steps": Table(list(_STEP_CASES), _steps_table),
    "saves": Table(["saves"], _saves_table),
}
