"""What each part is given: the options of the run, and a recorder for its samples."""

import contextlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from benchmarks.results import Samples
from benchmarks.systems import SYSTEMS, Setup, System
from benchmarks.workload_trial import WorkloadTrial, workload_trial
from support.runner import WaitFailed

T = TypeVar("T")
Measures = Mapping[str, float | None]


class Options(NamedTuple):
    """The flags of `bench.py`."""

    only: Sequence[str]
    is_smoke: bool
    rounds: int
    ranks: int
    seed: int
    minutes: float
    other_minutes: float
    faults: int | None

    def selects(self, name: str) -> bool:
        """A system's whole name selects only that system."""
        wholes = {each.name for each in SYSTEMS}
        return not self.only or any(word == name if word in wholes else word in name for word in self.only)

    def among(self, systems: Iterable[System]) -> list[System]:
        """Return those that are selected and installed."""
        return [each for each in systems if self.selects(each.name) and not each.why_absent]

    def size(self, full: T, *, smoke: T) -> T:
        return smoke if self.is_smoke else full

    def sizes(self, ascending: Sequence[T]) -> Sequence[T]:
        return ascending[:1] if self.is_smoke else ascending


def shares(total: int, parts: int) -> list[int]:
    return [len(range(first, total, parts)) for first in range(parts)]


def in_launches(faults: int, most: int) -> list[int]:
    """Share the faults out among as few launches as will do."""
    return shares(faults, math.ceil(faults / most))


class Recorder:
    def __init__(self) -> None:
        self.samples: Samples = {}
        self.failures: list[str] = []

    def add(self, row: str, measures: Measures, *, is_shown: bool = True) -> None:
        """Store one sample of each measure. None stands for a try that got stuck."""
        for measure, value in measures.items():
            rounded = None if value is None else float(f"{value:.5g}")
            self.samples.setdefault(row, {}).setdefault(measure, []).append(rounded)
        shown = (f"{measure} {'stuck' if value is None else f'{value:.4g}'}" for measure, value in measures.items())
        if is_shown:
            print(f"{row}: {', '.join(shown)}", flush=True)

    def check(self, is_right: bool, failure: str) -> None:
        if not is_right:
            self.failures.append(failure)

    @contextlib.contextmanager
    def unless_stuck(self, system: System, measure: str) -> Iterator[None]:
        """If a job gets stuck, that is recorded as a failed try of `measure`."""
        try:
            yield
        except WaitFailed as error:
            print(f"{system.name} got stuck: {error}", file=sys.stderr)
            self.add(system.name, {measure: None})

    @contextlib.contextmanager
    def trial(self, system: System, setup: Setup, measure: str) -> Iterator[WorkloadTrial]:
        with workload_trial(system, setup) as trial, self.unless_stuck(system, measure):
            yield trial
