"""The jobs that are shaped like users', and the check that a run of one has ended on a clean run's bits."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.recorder import Recorder
from benchmarks.systems import HUGE_PAGES, JOBS, RUN, TORCHRUN, UNCHANGED, Setup, System, on_one_node
from benchmarks.trial import Trial
from benchmarks.workload_trial import WorkloadTrial, workload_trial
from support import harness

RANKS = 2
MODEL = "distilbert/distilgpt2"

Digests = dict[tuple[int, int], str]  # of the weights, by step and rank


class Job(NamedTuple):
    script: str  # the start of its scripts' names
    megabytes: int  # of the weights and the optimizer's state
    flags: tuple[str, ...] = ()
    setup_seconds: float = 0
    step_seconds: float = 0  # of sleep
    is_setup_first: bool = False  # a choice only in the large job

    @property
    def ours(self) -> System:
        return RUN if self.script == "large" else UNCHANGED

    @property
    def megabytes_of_a_rank(self) -> int:
        return self.megabytes // RANKS if "--fsdp2" in self.flags else self.megabytes

    def without_sleeps(self) -> "Job":
        """Return the quickest job that computes the same bits."""
        return self._replace(setup_seconds=0, step_seconds=0, is_setup_first=False)

    def arguments(self) -> list[str]:
        if self.script == "trainer":
            return [f"--model={model_folder()}"]
        sleeps = [f"--setup-seconds={self.setup_seconds}", f"--step-seconds={self.step_seconds}"]
        return [f"--megabytes={self.megabytes}", *sleeps, *self.flags, *["--setup-first"] * self.is_setup_first]


TRAINER = Job("trainer", 1000)
_clean_digests: dict[Job, Digests] = {}


@functools.cache
def model_folder() -> str:
    """The jobs get a folder and not a name, so that no start asks the Hub for a newer version."""
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors", "tokenizer*.json"])


@contextlib.contextmanager
def started(job: Job, system: System, kills: int = 0) -> Iterator[WorkloadTrial]:
    """A script that is to be killed saves after its first step only, so that no save competes with a recovery."""
    saves = ["--save-at=1"] if kills and job.script != "lightning" else []
    setup = Setup(RANKS, "kill" if kills else None, kills, [*job.arguments(), *saves], scripts=f"{job.script}_")
    with workload_trial(system, setup) as trial:
        yield trial


def ask_for_digests(trial: WorkloadTrial) -> None:
    (trial.folder / "wants-digests").touch()


def digests(trial: WorkloadTrial, least_step: int = 0) -> Digests:
    """Wait until all ranks have written the digest of their weights at one step, and return all that there are."""

    def complete() -> Digests | None:
        found = {(int(step), int(rank)): digest for step, rank, digest in trial.lines("digests")}
        counts = Counter(step for step, _ in found if step >= least_step)
        return found if RANKS in counts.values() else None

    ask_for_digests(trial)
    return trial.wait_for(complete, timeout=600)


def keep_as_clean(job: Job, found: Digests) -> None:
    """They must be those of a run under torchrun with no fault."""
    _clean_digests.setdefault(job.without_sleeps(), {}).update(found)


def check_bits(recorder: Recorder, system: System, job: Job, found: Digests) -> None:
    clean = _clean_digests.setdefault(job.without_sleeps(), {})
    if not found.keys() <= clean.keys():
        with started(job.without_sleeps(), TORCHRUN) as trial:
            clean |= digests(trial, max(step for step, _ in found))
    is_same = found.items() <= clean.items()
    recorder.add(system.name, {"same bits": is_same})
    recorder.check(is_same, f"{system.name}: the final weights differ from a clean run's")


@functools.cache
def floors(megabytes: int) -> list[tuple[str, float]]:
    """Return samples of the least time that each stage can take, for a rank with so much state."""
    with Trial() as trial:
        command = ["env", HUGE_PAGES, *on_one_node(harness.TORCHRUN, RANKS), JOBS / "floors.py", megabytes]
        runner = trial.new_runner(OMP_NUM_THREADS="1").execute(*command)
        trial.wait_for(lambda: runner.process.poll() == 0, timeout=600)
        return [(stage, float(seconds)) for stage, seconds in trial.lines("report")]
