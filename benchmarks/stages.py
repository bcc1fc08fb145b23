"""Splits a recovery into its stages. All functions here are pure."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.steps import Step


class Mark(NamedTuple):
    """A process is through a stage."""

    at: float
    process: int
    stage: str


def stage_times(marks: Iterable[Mark], began: float, ended: float) -> dict[str, float]:
    """Return how long each stage between a fault and the end of the next step took. What is left is the stage `step`.

    A stage is over when the last process is through it for the first time. Scripts differ in their stages' order.
    """
    firsts = {(process, stage): at for at, process, stage in sorted(marks, reverse=True) if began < at < ended}
    ends = {stage: at for (_, stage), at in sorted(firsts.items(), key=lambda item: item[1])} | {"step": ended}
    times = {}
    for stage in sorted(ends, key=ends.__getitem__):
        times[stage], began = ends[stage] - began, ends[stage]
    return times


def ordinary_step(steps: Sequence[Step], marks: Sequence[Mark]) -> float:
    """Return the median of rank 0's steps, without an attempt's first, and its second, in which DDP rebuilds buckets.

    A step begins at the last mark before it, if there is one, so that a save at an epoch's end is no part of it.
    """
    own = [each for each in steps if each.rank == 0]
    return statistics.median(
        step.at - max([last.at, *(each.at for each in marks if each.process == step.pid and each.at < step.at)])
        for earlier, last, step in zip(own, own[1:], own[2:], strict=False)
        if earlier.incarnation == step.incarnation
    )
