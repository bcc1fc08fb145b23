"""Kills and freezes random ranks at random instants, counts the steps that are redone, and audits each job."""

import random
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import history
from benchmarks.audited_trial import ScheduledTrial
from benchmarks.recorder import Options, Recorder, in_launches, shares
from benchmarks.results import Results
from benchmarks.tables import Table, markdown
from support.runner import signal_each


class Case(NamedTuple):
    name: str
    arguments: Sequence[str]  # of the script
    step_time: float  # the seconds of sleep in each step
    ranks: Sequence[int]  # the faults are shared out among jobs of these sizes
    faults: int
    heartbeat_timeout: float  # which finds a freeze
    least_share: float  # of the faults, which must redo at most one step


_CASES = (
    Case("DDP, steps of 10 ms", [], 0.01, (2, 3, 4), 200, heartbeat_timeout=1, least_share=0.95),
    Case("DDP, steps of 40 ms", [], 0.04, (2, 3, 4), 200, heartbeat_timeout=2, least_share=0.95),
    Case("DDP, 25 MB of state", ["--width=1400"], 0.01, (2,), 20, heartbeat_timeout=2, least_share=0),
    Case("FSDP2", ["--fsdp2"], 0.01, (2, 3, 4), 200, heartbeat_timeout=2, least_share=0),
)
_MOST_FAULTS_IN_A_JOB = 25
_MOST_STEPS_BETWEEN = 30


def faults(options: Options, recorder: Recorder) -> None:
    for case in _CASES:
        if options.selects(case.name):
            count = options.faults or options.size(case.faults, smoke=2)
            run_case(case._replace(faults=count, ranks=options.sizes(case.ranks)), options.seed, recorder)


def run_case(case: Case, seed: int, recorder: Recorder) -> None:
    rng = random.Random(seed)
    for ranks, share in zip(case.ranks, shares(case.faults, len(case.ranks)), strict=True):
        for count in in_launches(share, _MOST_FAULTS_IN_A_JOB):
            _run_job(case, ranks, count, rng, recorder)
    share = _share_within_one_step(recorder.samples[case.name]["redone"])
    recorder.check(share >= case.least_share, f"{case.name}: only {share:.1%} of the faults redid at most one step")


def _run_job(case: Case, ranks: int, count: int, rng: random.Random, recorder: Recorder) -> None:
    with ScheduledTrial(1, ranks, [*case.arguments, "--save-every=50", "--reduce-loss"]) as trial:
        trial.start(f"--ft-rank-heartbeat-timeout={case.heartbeat_timeout}", step_time=case.step_time)
        attempt = None
        for _ in range(count):
            # A random number of steps pass, and then a random part of the time that one takes.
            attempt, processes = trial.train_for(rng.randint(2, _MOST_STEPS_BETWEEN), after=attempt)
            time.sleep(rng.random() * history.mean_step_time(trial.history(), attempt))
            signal_each([rng.choice(processes)], rng.choice([signal.SIGKILL, signal.SIGSTOP]))
        trial.train_for(1, after=attempt)
        violations, reported = trial.finish_and_audit(), len(trial.events("fault"))
        for redone in history.steps_redone(trial.history()):
            recorder.add(case.name, {"redone": redone})
        rescues = sum(each["origin"].startswith("rescued") for each in trial.events("resumed"))
    recorder.add(case.name, {"ranks": ranks, "rescues": rescues, "violations": len(violations)})
    recorder.check(not violations, f"{case.name}, {ranks} ranks: {'; '.join(violations[:20])}")
    recorder.check(
        reported == count, f"{case.name}, {ranks} ranks: {count} faults were caused, and {reported} reported"
    )


def _share_within_one_step(redone: Sequence[float]) -> float:
    return sum(each <= 1 for each in redone) / len(redone)


def _table(results: Results) -> str:
    rows = [
        [
            name,
            f"{len(samples['redone'])}, of which {sum(samples['rescues']):g} were rescued",
            f"{samples['violations'].count(0)} of {len(samples['violations'])}",
            f"{_share_within_one_step(samples['redone']):.1%}. The worst redid {max(samples['redone']):g}",
        ]
        for name, samples in results.rows("faults").items()
    ]
    return markdown(["Job", "Faults", "Jobs that passed the audit", "Faults that redid at most one step"], rows)


PARTS = {"faults": faults}
TABLES = {"faults": Table(["faults"], _table)}
