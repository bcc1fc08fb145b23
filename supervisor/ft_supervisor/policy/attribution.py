"""Which rank caused a fault, from the evidence about all ranks: their exits, exceptions and stacks.

When one rank fails the others soon do too, so the first that is seen to fail may be a victim.
"""

import math
import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Literal

from ft_supervisor.policy import waits
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.samples import StackSample
from ft_worker.protocol import exit_codes
from ft_worker.protocol.slot import MonotonicTime

# The signals of a crash. Every other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS}
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Connection (refused|was likely closed)|Broken pipe|remote process exit"
    r"|watchdog detected operation error"
    r"|unhandled system error|internal error - please report"  # NCCL's words for any socket that fails, among others
)
_TIMED_OUT = re.compile(
    r"Timed out waiting|operation (timeout|timed out)|wait timeout|NCCL timeout in|failed to pass monitoredBarrier"
    r"|NCCL .* timed out after|Work timed out"
)
# These follow a timeout, or an error of the network. The second is the snapshot's own.
_ABORTED = re.compile(r"NCCL communicator was aborted|a communicator has failed")
_CUDA = re.compile(
    r"CUDA (driver )?error|CUDA out of memory|CU(BLAS|DNN|SPARSE|SOLVER|FFT)_STATUS_|unhandled cuda error"
)
_MISMATCH = re.compile(r"mismatch between collectives|DDP expects same model|params\[\d+\] in this process")
_KILLED_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly)")
_ABOUT_A_CHILD = ("ProcessExitedException", "ProcessRaisedException", "CalledProcessError", "SystemExit")
_REACTION_TIME = 1.0  # if a parent raises later than this after its children have ended, they are not the cause
JOB_WIDE_DEADLINES = ("collective", "idle")  # deadlines that belong to the whole job, and not to one rank

Cause = Literal["signal", "exception", "exit", "hang", "nccl_error"]
Diagnosis = Literal[Cause, "out_of_memory", "cuda_error", "freeze", "mismatch"]


class _Suspicion(IntEnum):
    """Of the ranks that have failed, the first in this order is the culprit."""

    FATAL = auto()
    SIGNALLED = auto()
    RAISED = auto()
    EXITED = auto()
    ABORTED = auto()  # as NCCL's watchdog ends the ranks that waited
    LOST_A_PEER = auto()
    ENDED_FROM_OUTSIDE = auto()
    PARENT = auto()
    ENDED_BY_ITS_PARENT = auto()
    TOLERATED = auto()  # its parent had gone on without it


@dataclass(frozen=True)
class RankError:
    """An exception that a rank said it is ending with."""

    type: str
    text: str
    place: str
    stack: str
    at: MonotonicTime
    exit_code: int
    is_outage: bool = False  # an OSError or a timeout

    @property
    def is_from_a_lost_peer(self) -> bool:
        return self._may_be_from_c10d and bool(_LOST_PEER.search(self.text))

    @property
    def is_from_waiting(self) -> bool:
        return self._may_be_from_c10d and bool(_TIMED_OUT.search(self.text) or _ABORTED.search(self.text))

    @property
    def is_caused_by_a_peer(self) -> bool:
        return self.is_from_a_lost_peer or self.is_from_waiting

    @property
    def _may_be_from_c10d(self) -> bool:
        return self.type == "RuntimeError" or self.type.startswith("Dist")


@dataclass(frozen=True)
class Evidence:
    rank: int
    pid: int
    status: int | None = None  # an exit code, or minus a signal; None while the rank lives
    error: RankError | None = None
    is_stopped: bool = False
    step: int | None = None  # finished steps, where the rank counts them
    is_attached: bool = False
    stack_sample: StackSample | None = None  # for a dead rank, its last one, unless the job has progressed since
    optimizer_steps: int | None = None  # in this attempt
    is_spawned: bool = False  # by another process of the job
    is_host: bool = False  # it has spawned ranks, and does not train
    ended_at: MonotonicTime | None = None
    node: str = ""

    @property
    def place(self) -> str:
        sample = self.stack_sample
        return self.error.place if self.error else sample.place if sample and self.status is None else ""

    @property
    def waits(self) -> bool:
        return self.stack_sample is not None and self.stack_sample.waits_in is not None

    @property
    def has_network_error(self) -> bool:
        return self.stack_sample is not None and self.stack_sample.nccl_error == "COMM_ERROR"


@dataclass(frozen=True)
class Fault:
    cause: Cause
    culprit: Evidence
    is_fatal: bool = False
    is_from_outside: bool = False
    deadline: Deadline | None = None
    is_certain: bool = True  # False where the culprit may as well be a victim
    finding: Diagnosis | None = None

    @property
    def diagnosis(self) -> Diagnosis:
        """The cause, or a more exact one such as `out_of_memory` where there is evidence for it."""
        text = self.culprit.error.text if self.cause == "exception" and self.culprit.error else ""
        return self.finding or (
            "cuda_error" if _CUDA.search(text) else "mismatch" if _MISMATCH.search(text) else self.cause
        )

    @property
    def may_be_outage(self) -> bool:
        """A file server that is away makes reads fail, or on a hard mount, block."""
        if self.cause in ("hang", "nccl_error"):
            return self.diagnosis == self.cause and self.culprit.status is None
        error = self.culprit.error  # also of a script that catches it and calls `sys.exit`
        return self.cause != "signal" and error is not None and error.is_outage

    @property
    def signature(self) -> str | None:
        """What makes two faults the same one. An exception's text is left out, since it may hold addresses."""
        error = self.culprit.error
        if self.cause == "exception" and error:
            return f"{error.type} at {error.place}"
        return None if self.cause == "hang" else f"status {self.culprit.status}"


def attribute_failure(ranks: Sequence[Evidence], fatal_codes: Collection[int], has_oom_kill: bool = False) -> Fault:
    """At least one of `ranks` must have failed. `has_oom_kill`: the kernel has just counted an out-of-memory kill."""
    host = next((each.error for each in ranks if each.is_host and each.error), None)
    last_end = max((each.ended_at or math.inf for each in ranks if each.is_spawned), default=math.inf)
    has_own_error = host is not None and host.type not in _ABOUT_A_CHILD
    has_gone_on = host is not None and has_own_error and host.at > last_end + _REACTION_TIME

    def suspicion(each: Evidence) -> _Suspicion:
        if each.is_spawned and has_gone_on:
            return _Suspicion.TOLERATED
        if _is_fatal(each, fatal_codes):
            return _Suspicion.FATAL
        if each.is_spawned and each.status in (-signal.SIGTERM, -signal.SIGINT):
            has_parent_raised = host and host.type == "ProcessExitedException"
            return _Suspicion.ENDED_FROM_OUTSIDE if has_parent_raised else _Suspicion.ENDED_BY_ITS_PARENT
        if _was_killed(each):
            return _Suspicion.SIGNALLED
        if each.is_host and not has_own_error:
            return _Suspicion.PARENT
        if each.error:
            return _Suspicion.LOST_A_PEER if each.error.is_caused_by_a_peer else _Suspicion.RAISED
        if each.status == -signal.SIGABRT:
            return _Suspicion.ABORTED
        return _Suspicion.SIGNALLED if (each.status or 0) < 0 else _Suspicion.EXITED

    def order(each: Evidence) -> tuple[int, float]:
        return suspicion(each), each.error.at if each.error and not _was_killed(each) else each.ended_at or 0.0

    culprit = min((each for each in ranks if each.status or each.error), key=order)
    is_fatal = _is_fatal(culprit, fatal_codes)
    has_lost_a_worker = culprit.error is not None and _KILLED_WORKER.search(culprit.error.text)
    was_oom = culprit.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or has_lost_a_worker
    finding: Diagnosis | None = "out_of_memory" if has_oom_kill and was_oom else None
    # NCCL's watchdog aborts a rank for its own CUDA error, and also for what its peers or the network have done.
    aborted = [each for each in ranks if each.status == -signal.SIGABRT and not each.error]
    may_be_a_victim = suspicion(culprit) == _Suspicion.LOST_A_PEER or (
        suspicion(culprit) == _Suspicion.ABORTED and (culprit.waits or len(aborted) > 1)
    )
    fault = Fault("signal", culprit, is_fatal, _was_killed(culprit), is_certain=not may_be_a_victim, finding=finding)
    if _was_killed(culprit) or ((culprit.status or 0) < 0 and not culprit.error):
        return fault
    return replace(fault, cause="exception" if culprit.error and culprit.error.type != "SystemExit" else "exit")


def attribute_hang(
    ranks: Sequence[Evidence], passed: Deadline, running: Sequence[Deadline], fatal_codes: Collection[int] = ()
) -> Fault:
    """`passed` is the deadline that a living rank has missed. `running` holds all the deadlines."""
    living = sorted((each for each in ranks if each.status is None), key=lambda each: each.is_host)
    if stopped := [each for each in living if each.is_stopped]:
        return _freeze(stopped[0], passed)
    if raised := [each for each in living if each.error and not each.error.is_from_waiting]:
        return replace(attribute_failure(raised, fatal_codes), deadline=passed)
    if cut_off := [each for each in living if each.has_network_error]:
        return Fault("nccl_error", cut_off[0], is_certain=False)  # it is only one end of what has broken
    late = next(each for each in living if each.rank == passed.rank)
    trainers = [each for each in living if not each.is_host]
    if suspects := awaited(ranks):
        culprit = late if late in suspects and passed.kind not in JOB_WIDE_DEADLINES else suspects[0]
        return Fault("hang", culprit, deadline=passed, is_certain=len(suspects) == 1)
    if trainers and all(each.waits for each in trainers):
        return _attribute_deadlock(ranks, trainers, passed)
    if passed.kind == "first_heartbeat" and (absent := [each for each in living if not each.is_attached]):
        return Fault("hang", absent[0], deadline=passed)
    if passed.kind in JOB_WIDE_DEADLINES:
        return Fault("hang", (trainers or living)[0], deadline=passed, is_certain=len(trainers) <= 1)
    alike = {each.rank for each in running if (each.kind, each.section) == (passed.kind, passed.section)}
    silent = {each.rank for each in running if each.rank in alike and each.since < passed.since + passed.limit / 2}
    return Fault("hang", late, deadline=passed, is_certain=silent == {passed.rank})


def has_timed_out(rank: Evidence) -> bool:
    """Say whether a rank has failed by waiting too long for another. Under NCCL it is aborted, with no exception."""
    return rank.error.is_from_waiting if rank.error else rank.status == -signal.SIGABRT and rank.waits


def attribute_timeout(ranks: Sequence[Evidence], passed: Deadline) -> Fault | None:
    """Find the living rank for which another has waited until its process group timed out, if there is one.

    `passed` has the rank that failed, and how long the job had made no progress.
    """
    suspects = [each for each in ranks if _waits_for_nobody(each)]
    if stopped := [each for each in suspects if each.is_stopped]:
        return _freeze(stopped[0], passed)
    if not suspects or any(each.has_network_error for each in ranks):
        return None
    errors = [each.error for each in ranks if each.error and each.error.is_from_waiting]
    is_timeout = any(_TIMED_OUT.search(each.text) for each in errors) or any(
        each.stack_sample and each.stack_sample.may_have_timed_out(passed.limit) for each in ranks
    )
    if not (is_timeout or errors):  # an abort that came too early for a timeout, while a peer was still at work
        return None
    return Fault("hang", suspects[0], deadline=passed, is_certain=is_timeout and len(suspects) == 1)


def awaited(ranks: Sequence[Evidence]) -> list[Evidence]:
    """Return the living ranks that wait for nobody, provided that others wait for one of them. Those come first."""
    trainers = [each for each in ranks if each.status is None and not each.is_host]
    free = [each for each in trainers if _waits_for_nobody(each)]
    if any(not each.waits and not _waits_for_nobody(each) for each in trainers):  # it has given up, on an unknown rank
        return free
    absent = set[int]().union(*(each.absent for each in waits.find(_samples(trainers))))
    is_awaited = any(each.rank in absent or each.is_stopped for each in free) and len(free) < len(trainers)
    return sorted(free, key=lambda each: each.rank not in absent) if is_awaited else []


def _samples(ranks: Sequence[Evidence]) -> dict[int, StackSample]:
    return {each.rank: each.stack_sample or StackSample() for each in ranks}


def _freeze(rank: Evidence, passed: Deadline) -> Fault:
    return Fault("hang", rank, is_from_outside=True, deadline=passed, finding="freeze")


def _waits_for_nobody(rank: Evidence) -> bool:
    has_given_up = rank.error is not None and rank.error.is_caused_by_a_peer
    return rank.status is None and not rank.is_host and (rank.is_stopped or not (rank.waits or has_given_up))


def _attribute_deadlock(ranks: Sequence[Evidence], waiting: Sequence[Evidence], passed: Deadline) -> Fault:
    """All wait. The culprit is where their waits begin, or a rank that has left."""
    origin = waits.origin(_samples(waiting))
    gone = [each for each in ranks if each.status == 0 and not each.is_host and not each.is_spawned]
    culprit = next(each for each in waiting if each.rank == origin.rank)
    if gone and not origin.is_mismatch and not (culprit.stack_sample and culprit.stack_sample.is_held_up):
        return Fault("hang", gone[0], deadline=passed, is_certain=len(gone) == 1)
    finding: Diagnosis | None = "mismatch" if origin.is_mismatch else None
    return Fault("hang", culprit, deadline=passed, is_certain=origin.is_certain, finding=finding)


def _is_fatal(rank: Evidence, fatal_codes: Collection[int]) -> bool:
    codes = {rank.status, rank.error and rank.error.exit_code}
    return not codes.isdisjoint({exit_codes.UNRECOVERABLE, *fatal_codes})


def _was_killed(each: Evidence) -> bool:
    return each.status is not None and each.status < 0 and -each.status not in _CRASHES
