"""Whether a Slurm job that has stopped is put back in the queue.

`scancel`, the time limit and preemption all arrive as SIGTERM, and `scontrol requeue` brings even a cancelled job back.
Only the controller's view of the job tells them apart.
"""

import math
import signal
from typing import NamedTuple

FROM_A_PERSON = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)  # a job that these stop is never requeued
_LAST_MINUTES = 15 * 60.0  # in which SIGTERM is taken for the warning of `--signal=TERM@...`


class SlurmJobState(NamedTuple):
    state: str
    reason: str
    time_left: float
    time_limit: float
    is_preempted: bool
    restarts: int
    is_batch: bool
    allows_requeue: bool
    ends_at: float = math.inf  # in Unix seconds


class Decision(NamedTuple):
    is_requeued: bool
    reason: str


def decide(number: int, job: SlurmJobState, restarts: int, max_requeues: int, margin: float) -> Decision:
    """`number` is the signal that stopped the job, and `restarts` Slurm's count when this launcher started."""
    if job.restarts > restarts:
        return Decision(False, "Slurm has requeued it already")
    is_over_its_limit = job.state in ("COMPLETING", "TIMEOUT") and job.reason == "TimeLimit"
    if job.state not in ("RUNNING", "SIGNALING") and not is_over_its_limit:
        return Decision(False, "it was cancelled")
    if not job.is_batch:
        return Decision(False, "only a batch job can be")
    if not job.allows_requeue:
        return Decision(False, "it was not submitted with --requeue")
    if job.restarts >= max_requeues:
        return Decision(False, f"--ft-max-requeues ({max_requeues}) is used up")
    if job.is_preempted:
        return Decision(True, "it is being preempted")
    if is_over_its_limit or job.time_left <= margin:
        return Decision(True, "its time limit is near")
    if number != signal.SIGTERM or job.time_left <= _LAST_MINUTES:
        return Decision(True, "it got a warning signal")
    return Decision(False, "SIGTERM came with no preemption, and long before the time limit")
