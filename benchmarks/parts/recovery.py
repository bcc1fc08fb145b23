"""What a fault costs under each system: the time until training goes on, the steps redone, and goodput."""

import random
import time

from benchmarks import steps
from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import BARE_FORK, INPROCESS, RUN, SUPERVISORS, SYSTEMS, TORCHRUN, UNCHANGED, Setup
from benchmarks.tables import Column, Table, cell, markdown, ranking
from benchmarks.workload_trial import WorkloadTrial

RANKS = (2, 4, 8, 16)
GROWTH_SYSTEMS = (UNCHANGED, RUN, TORCHRUN, BARE_FORK)
KILL_PERIOD = 30
_STAGES = {
    "notice": "Noticing the fault, and finding the culprit",
    "teardown": "Rescue, and teardown",
    "script": "The script's start and imports. For the bare fork, all before that too",
    "group": "The process group",
    "model": "Building the model, the optimizer and DDP",
    "load": "Loading the state",
    "step": "The first step",
}
_MOST_SPARES = 2  # in one job. Each kill uses one up, and those that wait poll on the same cores


def kills(options: Options, recorder: Recorder) -> None:
    rng = random.Random(options.seed)
    for _ in range(options.rounds):
        moments = [(rng.randrange(50, 75), rng.uniform(0, 0.025)) for _ in range(2)]
        for system in options.among(SYSTEMS):
            with recorder.trial(system, Setup(options.ranks, "kill", len(moments)), "kill") as trial:
                trial.train_for(50)
                for count, delay in moments:
                    trial.train_for(count)
                    time.sleep(delay)
                    recovery = trial.break_and_recover(options.ranks)
                    measures = {
                        "kill": recovery.full_step.at - recovery.fault_at,
                        "any rank": recovery.first_step.at - recovery.fault_at,
                        "redone": steps.steps_redone(trial.steps(), recovery.first_step, recovery.old_incarnations),
                    }
                    stages = trial.stage_times(recovery) if system.kind in ("ours", "baseline") else {}
                    recorder.add(system.name, measures | {f"stage {name}": each for name, each in stages.items()})


def freezes(options: Options, recorder: Recorder) -> None:
    _time_a_timeout(options, recorder, Setup(options.ranks, "freeze"))


def lost_node(options: Options, recorder: Recorder) -> None:
    _time_a_timeout(options, recorder, Setup(options.ranks, "node", nodes=2))


def _time_a_timeout(options: Options, recorder: Recorder, setup: Setup) -> None:
    able = [each for each in options.among(SUPERVISORS) if each.can_shrink or setup.fault != "node"]
    for system in able * options.rounds:
        with recorder.trial(system, setup, setup.fault) as trial:
            trial.train_for(60)
            recovery = trial.break_and_recover(ranks=1, timeout=60)
            recorder.add(system.name, {setup.fault: recovery.first_step.at - recovery.fault_at})


def goodput(options: Options, recorder: Recorder) -> None:
    for system in options.among(SUPERVISORS):
        rng, minutes = random.Random(options.seed), options.minutes if system == RUN else options.other_minutes
        count = options.size(round(minutes * 60 / KILL_PERIOD), smoke=1)
        most = _MOST_SPARES if system == INPROCESS else count
        for share in [min(count - done, most) for done in range(0, count, most)]:
            with recorder.trial(system, Setup(options.ranks, "kill", share), "goodput") as trial:
                recorder.add(system.name, {"goodput": _goodput_of(trial, rng), "kills": share})


def _goodput_of(trial: WorkloadTrial, rng: random.Random) -> float:
    trial.train_for(40)
    began = time.monotonic()
    for period in range(trial.setup.faults):
        time.sleep(max(began + (period + rng.uniform(0.1, 0.5)) * KILL_PERIOD - time.monotonic(), 0))
        trial.break_and_recover(trial.setup.ranks)
    time.sleep(max(began + trial.setup.faults * KILL_PERIOD - time.monotonic(), 0))
    return steps.goodput(trial.steps(), began, time.monotonic(), trial.setup.ranks)


def more_ranks(options: Options, recorder: Recorder) -> None:
    for count in options.sizes(RANKS):
        for system in options.among(GROWTH_SYSTEMS):
            with recorder.trial(system, Setup(count), f"kill {count}") as trial:
                trial.train_for(50)
                recorder.add(system.name, {f"memory {count}": trial.megabytes()})
                for index in range(options.rounds):
                    trial.train_for(50 if index else 0)
                    recovery = trial.break_and_recover(count)
                    recorder.add(system.name, {f"kill {count}": recovery.full_step.at - recovery.fault_at})


def _recovery_table(results: Results) -> str:
    columns = {
        "Kill: all ranks train again, s": Column("kills", "kill"),
        "Kill: any rank does, s": Column("kills", "any rank"),
        "Steps redone": Column("kills", "redone", "{:g}".format),
        "Freeze, s": Column("freezes", "freeze"),
        "Lost node, s": Column("lost-node", "node"),
    }
    if not (peer := results.best("kills", "kill", "launcher")):
        return ranking(results, columns)
    theirs, unchanged, run, bare = (
        results.median("kills", name, "kill") for name in (peer, UNCHANGED.name, RUN.name, BARE_FORK.name)
    )
    return (
        f"{ranking(results, columns)}\n\n"
        f"After a kill, the fastest peer launcher ({peer}) takes {theirs / unchanged:.0f} times as long as "
        f"an unchanged script, and {theirs / run:.0f} times as long as `Run`.\n"
        f"Those two take {unchanged / bare:.2f} and {run / bare:.2f} times as long as the bare fork."
    )


def _stages_table(results: Results) -> str:
    def milliseconds(name: str, stage: str) -> str:
        spread = results.spread("kills", name, f"stage {stage}")
        return f"{spread.median * 1000:.0f}" if spread else ""

    names = [UNCHANGED.name, RUN.name, BARE_FORK.name]
    rows = [[meaning, *(milliseconds(name, stage) for name in names)] for stage, meaning in _STAGES.items()]
    return markdown(["Stage, ms", *names], rows)


def _goodput_table(results: Results) -> str:
    def row(name: str) -> list[str]:
        count = sum(results.samples("goodput", name, "kills"))
        share = cell(results, "goodput", name, "goodput", "{:.1%}".format)
        return [name, share, f"{count:g} in {count * KILL_PERIOD / 60:g} min"]

    return markdown(["", "Goodput", "Kills"], [row(each.name) for each in SUPERVISORS])


def _ranks_table(results: Results) -> str:
    def time_and_memory(name: str, size: int) -> str:
        if not results.samples("ranks", name, f"kill {size}"):
            return "not run"
        memory = results.median("ranks", name, f"memory {size}") / 1000
        return f"{cell(results, 'ranks', name, f'kill {size}')} s, {memory:.1f} GB"

    names = [each.name for each in GROWTH_SYSTEMS]
    return markdown(
        ["Ranks", *names], [[f"{size:,}", *(time_and_memory(name, size) for name in names)] for size in RANKS]
    )


PARTS = {
    "kills": kills,
    "freezes": freezes,
    "lost-node": lost_node,
    "goodput": goodput,
    "ranks": more_ranks,
}
TABLES = {
    "recovery": Table(["kills", "freezes", "lost-node"], _recovery_table),
    "stages": Table(["kills"], _stages_table),
    "goodput": Table(["goodput"], _goodput_table),
    "ranks": Table(["ranks"], _ranks_table),
}
