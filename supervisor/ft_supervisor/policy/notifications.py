"""Decides which node tells a person of the job's end, and how often a person hears of anything else."""

import math
from dataclasses import dataclass

from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.updates import NodeDesc

_BURST, _PERIOD = 5, 600.0


@dataclass(frozen=True)
class Speaker:
    """What a node is to tell when no node closes the job. One that has not joined a job speaks for itself."""

    of_death: bool = True  # of its launcher. That of any other member is a fault, of which the leader tells
    of_other_ends: bool = True  # as when the store is lost, and every node exits


def speaker(job: JobState, node: NodeDesc) -> Speaker:
    """The store's host cannot be counted on to tell that the store is lost, since its machine may be gone."""
    nodes = job.participants
    witness = next((each for each in nodes if not job.nodes[each].hosts_store), job.leader)
    return Speaker(of_death=node.id == job.leader, of_other_ends=node.id == witness and job.end is None)


class RateLimit:
    """Lets `_BURST` messages through at once, and then one in each `_PERIOD`."""

    def __init__(self) -> None:
        self._free_at = -math.inf  # when all of the burst is available again

    def take(self, now: float) -> float:
        """Return how long the next message must wait."""
        self._free_at = max(self._free_at, now) + _PERIOD
        return max(self._free_at - _BURST * _PERIOD - now, 0.0)
