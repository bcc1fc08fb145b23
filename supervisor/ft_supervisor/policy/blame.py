"""Which rank caused a fault. When one rank fails the others soon do too, so the first seen may be a victim."""

import re
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from ft_supervisor.policy.hangs import Deadline
from ft_worker.protocol import exit_codes

# What a process brings on itself. Any other signal came from outside.
_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGTRAP, signal.SIGSYS}
_LOST_PEER = re.compile(
    r"(closed|reset) by peer|Connection (refused|was likely closed)|Broken pipe|remote process exit"
)


@dataclass(frozen=True)
class Error:
    """An exception that a rank said it is ending with."""

    type: str
    text: str
    place: str
    stack: str
    at: float
    exit_code: int

    @property
    def is_from_a_lost_peer(self) -> bool:
        return (self.type == "RuntimeError" or self.type.startswith("Dist")) and bool(_LOST_PEER.search(self.text))


@dataclass(frozen=True)
class Evidence:
    rank: int
    pid: int
    status: int | None = None  # an exit code, or minus a signal; None while the rank lives
    error: Error | None = None
    is_stopped: bool = False
    step: int | None = None  # finished steps, where the rank counts them
    is_attached: bool = False


@dataclass(frozen=True)
class Fault:
    cause: Literal["signal", "exception", "exit", "hang"]
    culprit: Evidence
    is_fatal: bool = False
    is_from_outside: bool = False
    deadline: Deadline | None = None
    is_certain: bool = True  # False where the ranks are all silent, and nothing tells which waits for which

    @property
    def signature(self) -> str | None:
        """What makes two faults the same one. An exception's text is left out, since it may hold addresses."""
        error = self.culprit.error
        if self.cause == "exception" and error:
            return f"{error.type} at {error.place}"
        return None if self.cause == "hang" else f"status {self.culprit.status}"


def blame_failure(ranks: Sequence[Evidence], fatal_codes: Collection[int]) -> Fault:
    """Blame one of `ranks`, of which at least one has failed."""
    fatal_codes = {exit_codes.HOPELESS, *fatal_codes}

    def is_fatal(each: Evidence) -> bool:
        return each.status in fatal_codes or (each.error is not None and each.error.exit_code in fatal_codes)

    def innocence(each: Evidence) -> tuple[int, float]:
        at = each.error.at if each.error else 0.0
        if is_fatal(each):
            return 0, at
        if each.error and not each.error.is_from_a_lost_peer and not _was_killed(each):
            return 2, at
        if each.error and not _was_killed(each):
            return 5, at
        # NCCL's watchdog aborts the ranks that waited, and a rank that reports nothing may be a victim too.
        return (4 if each.status == -signal.SIGABRT else 1 if (each.status or 0) < 0 else 3), at

    culprit = min((each for each in ranks if each.status or each.error), key=innocence)
    if _was_killed(culprit) or ((culprit.status or 0) < 0 and not culprit.error):
        return Fault("signal", culprit, is_fatal(culprit), is_from_outside=_was_killed(culprit))
    is_exception = culprit.error is not None and culprit.error.type != "SystemExit"
    return Fault("exception" if is_exception else "exit", culprit, is_fatal(culprit))


def blame_hang(ranks: Sequence[Evidence], passed: Deadline, running: Sequence[Deadline]) -> Fault:
    """Blame a living rank for the deadline that has `passed`. `running` holds all the deadlines."""
    living = [each for each in ranks if each.status is None]
    if stopped := [each for each in living if each.is_stopped]:
        return Fault("hang", stopped[0], is_from_outside=True, deadline=passed)
    if raised := [each for each in living if each.error]:
        return Fault("exception", raised[0], deadline=passed)
    late = next(each for each in living if each.rank == passed.rank)
    if passed.kind == "first_heartbeat" and (absent := [each for each in living if not each.is_attached]):
        return Fault("hang", absent[0], deadline=passed)
    alike = {each.rank for each in running if (each.kind, each.section) == (passed.kind, passed.section)}
    silent = {each.rank for each in running if each.rank in alike and each.since < passed.since + passed.limit / 2}
    return Fault("hang", late, deadline=passed, is_certain=silent == {passed.rank})


def _was_killed(each: Evidence) -> bool:
    return each.status is not None and each.status < 0 and -each.status not in _CRASHES
