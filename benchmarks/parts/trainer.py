"""What `ft_launcher` costs the `Trainer` job in its first steps, in which the memory for snapshots is made ready."""

from benchmarks import real_jobs
from benchmarks.real_jobs import TRAINER
from benchmarks.recorder import Options, Recorder
from benchmarks.results import Results
from benchmarks.systems import TORCHRUN
from benchmarks.tables import Table, cell, markdown

_PART, _STEPS = "trainer-start", 20


def first_steps(options: Options, recorder: Recorder) -> None:
    """The order alternates, so that a drift of the machine's speed falls on both alike."""
    systems, last_step = options.among([TRAINER.ours, TORCHRUN]), options.size(_STEPS, smoke=3)
    for _ in range(options.rounds):
        systems.reverse()
        for system in systems:
            with real_jobs.started(TRAINER, system) as trial:
                found = real_jobs.digests(trial, last_step)
                began = max(each.at for each in trial.marks() if each.stage == "train")
                recorder.add(system.name, {"seconds": trial.reach(last_step).at - began})
            if system == TORCHRUN:
                real_jobs.keep_as_clean(TRAINER, found)
            else:
                real_jobs.check_bits(recorder, system, TRAINER, found)


def _table(results: Results) -> str:
    rows = [[name, cell(results, _PART, name, "seconds")] for name in results.rows(_PART)]
    if ratio := results.paired_ratio(_PART, TRAINER.ours.name, TORCHRUN.name, "seconds"):
        rows.append(["ft_launcher against torchrun", "{:.3f} ± {:.3f}".format(*ratio)])
    return markdown([f"The first {_STEPS} steps of the `Trainer` job", "Seconds"], rows)


PARTS = {_PART: first_steps}
TABLES = {"trainer_start": Table([_PART], _table)}
