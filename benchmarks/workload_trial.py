"""A trial of a training under one system: its steps as they come, and the faults that can be done to it."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from benchmarks.stages import Mark, stage_times
from benchmarks.steps import Step
from benchmarks.systems import Setup, System
from benchmarks.trial import Trial
from support.runner import ask_each, kill_together


class Recovery(NamedTuple):
    fault_at: float
    old_incarnations: set[tuple[int, int]]  # those that had made steps before the fault
    first_step: Step  # of any rank after the fault
    full_step: Step  # the first in which the wanted number of ranks took part


class WorkloadTrial(Trial):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.began = setup, time.monotonic()
        self._steps: list[Step] = []

    def steps(self) -> list[Step]:
        self._steps += [Step(float(at), *map(int, rest)) for at, *rest in map(str.split, self.new_lines("steps"))]
        return self._steps

    def train_for(self, steps: int) -> Step:
        """Wait until all ranks have made so many more steps together, and return the first of them."""
        since = len(self.steps())
        began = self._first(lambda each: each.size == self.setup.ranks, since)
        self._first(lambda each: each.size == self.setup.ranks and each.number >= began.number + steps, since)
        return began

    def reach(self, number: int, after: float = 0, timeout: float = 300) -> Step:
        """Wait until a rank has finished that step, and not before that time."""
        return self._first(lambda each: each.number >= number and each.at >= after, 0, timeout)

    def break_and_recover(self, ranks: int, timeout: float = 120) -> Recovery:
        """Cause the setup's fault, and wait until so many ranks train again."""
        victims = self._victims()
        since, old, at = len(self.steps()), {each.incarnation for each in self._steps}, time.monotonic()
        if self.setup.fault == "node":
            kill_together(victims)
        else:
            victims[0].send_signal(signal.SIGKILL if self.setup.fault == "kill" else signal.SIGSTOP)
        first = self._first(lambda each: each.incarnation not in old, since, timeout)
        full = self._first(lambda each: each.incarnation not in old and each.size >= ranks, since, timeout)
        return Recovery(at, old, first, full)

    def marks(self) -> list[Mark]:
        return [Mark(float(at), int(pid), stage) for at, pid, stage in self.lines("stages")]

    def stage_times(self, recovery: Recovery) -> dict[str, float]:
        new = {each.pid for each in self.steps() if each.incarnation not in recovery.old_incarnations}
        ended = {pid for pid, _ in recovery.old_incarnations} - new
        marks = [each for each in self.marks() if each.process not in ended]
        marks += [Mark(each["at"], 0, "notice") for each in self.events("fault")]
        marks += [Mark(each["at"], 0, "teardown") for each in self.events("attempt_started")]
        return stage_times(marks, recovery.fault_at, recovery.full_step.at)

    def megabytes(self) -> float:
        """Return the memory of all its processes. A page that they share is counted once."""
        return sum(ask_each(self.processes(), lambda each: each.memory_full_info().pss).values()) / 1e6

    def _victims(self) -> list[psutil.Process]:
        """Return the last node or the last rank, since the first hosts the store of some systems."""
        if self.setup.fault == "node":
            return self.runners[-1].processes()
        return [psutil.Process(next(each.pid for each in reversed(self.steps()) if each.rank == self.setup.ranks - 1))]

    def _first(self, is_wanted: Callable[[Step], bool], since: int, timeout: float = 120) -> Step:
        """Wait for such a step among those from the index `since` on."""
        return min(self.wait_for(lambda: list(filter(is_wanted, self.steps()[since:])), timeout))


@contextlib.contextmanager
def workload_trial(system: System, setup: Setup) -> Iterator[WorkloadTrial]:
    with WorkloadTrial(setup) as trial:
        for rank in range(setup.ranks):
            os.mkfifo(trial.folder / f"turn-{rank}")
        # Nodes that share this machine would all take its first GPU.
        devices = {"CUDA_VISIBLE_DEVICES": ""} if setup.nodes > 1 else {}
        for command in system.commands(setup):
            trial.new_runner(OMP_NUM_THREADS="1", **devices, **system.variables).execute(*command)
        yield trial
