"""The steps that the workload's ranks report, and what they say about a job's faults. All functions here are pure."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple


class Step(NamedTuple):
    at: float
    pid: int
    restarts: int  # inside that process
    rank: int
    size: int  # the ranks that took part
    number: int

    @property
    def incarnation(self) -> tuple[int, int]:
        """What tells a rank from the one that replaces it, also where that runs in the same process."""
        return self.pid, self.restarts


def steps_redone(steps: Sequence[Step], first_after: Step, old_incarnations: set[tuple[int, int]]) -> int:
    reached = max(each.number for each in steps if each.incarnation in old_incarnations)
    return max(reached + 1 - first_after.number, 0)


def goodput(steps: Sequence[Step], began: float, ended: float, ranks: int) -> float:
    """Return the work that was kept between two times, as a share of what all ranks do in that time with no fault.

    A step of fewer ranks counts for its share of the batch. The speed with no fault is the job's own mean speed
    between its faults, so saves and a system's overhead do not count against it.
    """
    own = [each for each in steps if each.rank == 0]
    inside = [each for each in own if began <= each.at <= ended]
    step_time = statistics.mean(
        b.at - a.at for a, b in pairwise(inside) if a.incarnation == b.incarnation and b.size == ranks
    )
    before = max(each.number for each in own if each.at <= inside[0].at)
    kept = {each.number: each.size for each in inside if before < each.number <= inside[-1].number}
    return sum(kept.values()) / ranks * step_time / (inside[-1].at - inside[0].at)
