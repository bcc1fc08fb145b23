"""What a kill costs a job that has a slow set-up or a large state, and where that time goes."""

import functools
import random
import statistics
import time
from typing import NamedTuple

from benchmarks import real_jobs, stages, steps
from benchmarks.real_jobs import RANKS, TRAINER, Job
from benchmarks.recorder import Measures, Options, Recorder, in_launches
from benchmarks.results import Results
from benchmarks.systems import INPROCESS, NVIDIAS_OLDER, TORCHRUN, TUNED_TORCHRUN, System
from benchmarks.tables import Table, cell, markdown, number, times_stuck
from benchmarks.workload_trial import Recovery, WorkloadTrial


class Case(NamedTuple):
    title: str
    job: Job
    is_random: bool = False  # whether our launcher's kills come at any instant of a step, and not early in it

    @property
    def systems(self) -> list[System]:
        """The in-process restart needs an edited script."""
        tuned = [TUNED_TORCHRUN] * (self.job.megabytes >= 1000 and not self.job.setup_seconds)
        return [self.job.ours, TORCHRUN, *tuned, NVIDIAS_OLDER, *[INPROCESS] * (self.job.script == "large")]


def _large(megabytes: int, *flags: str, setup_seconds: float = 0, is_setup_first: bool = False) -> Job:
    return Job("large", megabytes, flags, setup_seconds, 1 if megabytes >= 1000 else 0.5, is_setup_first)


CASES = {
    "setup-first": Case("DDP, 1 GB, 20 s of set-up", _large(1000, setup_seconds=20, is_setup_first=True)),
    "lightning": Case("Unchanged Lightning, 100 MB, 15 s of set-up", Job("lightning", 100, (), 15, 0.5)),
    "trainer": Case("Unchanged `Trainer` on distilgpt2, 1 GB", TRAINER, is_random=True),
    "ddp-100": Case("DDP, 100 MB, no set-up", _large(100)),
    "ddp-1000": Case("DDP, 1 GB, no set-up", _large(1000)),
    "ddp-2000": Case("DDP, 2 GB, no set-up", _large(2000)),
    "fsdp2-100": Case("FSDP2, 100 MB, no set-up", _large(100, "--fsdp2")),
    "fsdp2-1000": Case("FSDP2, 1 GB, no set-up", _large(1000, "--fsdp2")),
    "fsdp2-2000": Case("FSDP2, 2 GB, no set-up", _large(2000, "--fsdp2")),
    "compiled": Case("DDP, 100 MB, compiled", _large(100, "--compile")),
}
DDP_SIZES = {CASES[name].job.megabytes: name for name in ("ddp-100", "ddp-1000", "ddp-2000")}
_HEADLINE = ("setup-first", "lightning", "trainer", "ddp-1000", "ddp-2000")
_KILLS = 5
_STEPS_BEFORE_THE_FIRST_KILL = 5
_FLOOR = "floor"
_COMPILATIONS = ("graphs at first", "files at first", "graphs again", "files again")
# The scripts' stages, under the names of the table's columns.
_STAGES = {
    "Detect": ["notice"],
    "Rescue, teardown": ["teardown"],
    "Start": ["script"],
    "Set-up": ["setup"],
    "Group": ["group"],
    "Model": ["model"],
    "Wrap": ["train", "wrap"],
    "Load": ["load"],
    "First step": ["step"],
}


def kills(case: Case, options: Options, recorder: Recorder) -> None:
    job, rng = case.job, random.Random(options.seed)
    if options.is_smoke:
        job = job._replace(megabytes=12, setup_seconds=min(job.setup_seconds, 1))
    for system in options.among(case.systems):
        is_random = case.is_random and system.kind == "ours"
        count = options.faults or options.size(2 * _KILLS if is_random else _KILLS, smoke=1)
        # Each kill uses up a spare of the in-process restart, and those that wait poll on the same cores.
        for share in in_launches(count, 2 if system == INPROCESS else _KILLS):
            with recorder.unless_stuck(system, "kill"):
                with real_jobs.started(job, system, share) as trial:
                    recoveries = _kill_and_recover(trial, system, is_random, rng)
                    found = real_jobs.digests(trial)
                    _record(trial, system, recoveries, recorder)
                real_jobs.check_bits(recorder, system, job, found)
    if options.selects(_FLOOR):
        for stage, seconds in real_jobs.floors(job.megabytes_of_a_rank):
            recorder.add(_FLOOR, {f"stage {stage}": seconds}, is_shown=False)


def _kill_and_recover(trial: WorkloadTrial, system: System, is_random: bool, rng: random.Random) -> list[Recovery]:
    """Our launcher gets two steps between kills, since it has work to do after a restart. The others have none."""
    trial.reach(_STEPS_BEFORE_THE_FIRST_KILL)
    pause = (0, 2 * stages.ordinary_step(trial.steps(), trial.marks())) if is_random else (0.05, 0.3)
    recoveries = []
    for _ in range(trial.setup.faults):
        if recoveries and system.kind == "ours":
            trial.reach(recoveries[-1].full_step.number + 1, after=recoveries[-1].full_step.at)
        time.sleep(rng.uniform(*pause))
        recoveries.append(trial.break_and_recover(RANKS, timeout=300))
    return recoveries


def _record(trial: WorkloadTrial, system: System, recoveries: list[Recovery], recorder: Recorder) -> None:
    ordinary = stages.ordinary_step(trial.steps(), trial.marks())
    for each in recoveries:
        recorder.add(system.name, _measures(trial, each, ordinary))
    recorder.add(system.name, {"ordinary step": ordinary})
    if "--compile" in trial.setup.arguments:
        counts = dict.fromkeys(_COMPILATIONS, 0)
        for at, kind in trial.lines("compiled"):
            counts[f"{kind}s {'again' if float(at) > recoveries[0].fault_at else 'at first'}"] += 1
        recorder.add(system.name, counts)
        recorder.check(counts["graphs at first"] and counts["files at first"], f"{system.name}: no compilation seen")
        if system.kind == "ours":
            recorder.check(not counts["graphs again"] + counts["files again"], "a restart has compiled again")


def _measures(trial: WorkloadTrial, recovery: Recovery, ordinary: float) -> Measures:
    times = trial.stage_times(recovery)
    times["step"] -= ordinary
    return {
        "kill": recovery.full_step.at - recovery.fault_at - ordinary,
        "redone": steps.steps_redone(trial.steps(), recovery.first_step, recovery.old_incarnations),
        **{f"stage {stage}": seconds for stage, seconds in times.items()},
    }


def _columns(part: str) -> list[System]:
    return [CASES[part].job.ours, TORCHRUN, NVIDIAS_OLDER, INPROCESS]


def _speed_up(results: Results, part: str) -> str:
    ours, theirs = (results.median(part, each.name, "kill") for each in _columns(part)[:2])
    return f"{theirs / ours:.1f}" if ours > 0 and theirs > 0 else ""


def _remark(results: Results, part: str, system: System) -> str:
    return "; **other bits than a clean run**" * (0 in results.samples(part, system.name, "same bits"))


def _kills_table(results: Results) -> str:
    def seconds(part: str, system: System) -> str:
        if system not in CASES[part].systems:
            return "needs edits"
        count = len(results.samples(part, system.name, "kill"))
        kills = f"; {count} kill{'s' * (count > 1)}" * (count not in (0, _KILLS))
        return cell(results, part, system.name, "kill") + kills + _remark(results, part, system)

    rows = [
        [
            case.title,
            *(seconds(part, each) for each in _columns(part)),
            _speed_up(results, part),
            cell(results, part, case.job.ours.name, "redone", "{:g}".format),
        ]
        for part, case in CASES.items()
        if part in results.parts
    ]
    head = ["Job", "ft_launcher, s", "torchrun, s", f"{NVIDIAS_OLDER.name}, s", f"{INPROCESS.name}, s"]
    head += ["Times as fast as torchrun", "Steps that ft_launcher redid"]
    return "\n\n".join([markdown(head, rows), *filter(None, ["\n".join(_sentences(results))])])


def _sentences(results: Results) -> list[str]:
    """Each is left out until its figures have been measured, since NaN is greater than nothing."""
    found, small, large, ours = [], DDP_SIZES[100], DDP_SIZES[1000], CASES[DDP_SIZES[100]].job.ours.name
    if (growth := results.median(large, ours, "kill") / results.median(small, ours, "kill")) > 0:
        found.append(f"- From 100 MB to 1 GB, ten times the state takes {growth:.1f} times the time.")
    load, copy = results.median(large, ours, "stage load"), results.median(large, _FLOOR, "stage plain-copy")
    if load / copy > 0:
        ratio = f"{load / copy:.2f} times the {number(copy)} s of a plain copy into new memory"
        found.append(f"- Restoring 1 GB takes {number(load)} s, which is {ratio}.")
    if redone := results.samples("trainer", TRAINER.ours.name, "redone"):
        counts = f"{sum(each <= 1 for each in redone)} redid at most one step, and {redone.count(0)} redid none"
        found.append(f"- Of {len(redone)} kills of the `Trainer` job at random instants, {counts}.")
    for part, case in CASES.items():
        own, tuned = (results.median(part, each.name, "kill") for each in (case.job.ours, TUNED_TORCHRUN))
        if tuned / own > 0:
            time_and_ratio = f"{number(tuned)} s, which is {tuned / own:.1f} times ft_launcher's time"
            found.append(f"- {case.title}: {TUNED_TORCHRUN.name} takes {time_and_ratio}.")
    return found


def _stages_table(results: Results) -> str:
    def row(title: str, part: str, name: str) -> list[str]:
        def seconds(measures: list[str]) -> str:
            """A stage that only some restarts went through counts as 0 in the others."""
            samples, count = results.rows(part)[name], len(results.samples(part, name, "redone"))
            found = [samples[each] + [0] * (count - len(samples[each])) for each in measures if each in samples]
            return f"{sum(map(statistics.median, found)):.2f}" if found else ""

        ordinary = results.spread(part, name, "ordinary step")
        times = [seconds([f"stage {stage}" for stage in each]) for each in _STAGES.values()]
        return [title, name, *times, f"{ordinary.median:.2f}" if ordinary else ""]

    rows = []
    for part, case in CASES.items():
        names = [name for name in (*(each.name for each in case.systems), _FLOOR) if name in results.rows(part)]
        rows += [row("" if index else case.title, part, name) for index, name in enumerate(names)]
    return markdown(["Job", "Seconds under", *_STAGES, "An ordinary step"], rows)


def _compilations_table(results: Results) -> str:
    rows = [
        [system.name, *(cell(results, "compiled", system.name, each, "{:g}".format) for each in _COMPILATIONS)]
        for system in CASES["compiled"].systems
        if system.name in results.rows("compiled")
    ]
    head = ["Compiled under", "Graphs at the start", "C++ files at the start", "Graphs again", "C++ files again"]
    return markdown(head, rows)


def _headline(results: Results) -> str:
    """The README's table of these jobs."""

    def seconds(part: str, system: System) -> str:
        if system not in CASES[part].systems:
            return "needs edits"
        spread, samples = results.spread(part, system.name, "kill"), results.samples(part, system.name, "kill")
        text = f"{spread.median:.{2 if spread.median < 1 else 1}f} s" if spread else ""
        return (text + times_stuck(samples, "; " * bool(text)) or "not run") + _remark(results, part, system)

    rows = []
    for part in filter(results.parts.__contains__, _HEADLINE):
        ours, torchruns, *nvidias = (seconds(part, each) for each in _columns(part))
        rows.append([CASES[part].title, ours, torchruns, _speed_up(results, part), *nvidias])
    head = ["What a kill costs", "ft_launcher", "torchrun", "Times as fast", NVIDIAS_OLDER.name, INPROCESS.name]
    return markdown(head, rows)


PARTS = {name: functools.partial(kills, case) for name, case in CASES.items()}
TABLES = {
    "real": Table(list(PARTS), _kills_table),
    "real_stages": Table(list(PARTS), _stages_table),
    "compilations": Table(["compiled"], _compilations_table),
}
HEADLINE = Table(_HEADLINE, _headline)
