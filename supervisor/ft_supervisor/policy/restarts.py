"""Decides whether a job restarts and how soon, and tells a request to stop from a fault.

`--max-restarts` is a total. Without it only a job that can resume is restarted, and its budget refills whenever it gets
further than before. An *outage* is a series of OSErrors or timeouts in a job that has made progress. Its restarts come
ever more slowly, and are limited by time in place of their number.
"""

import signal
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

from ft_supervisor.policy.attribution import Fault
from ft_worker.protocol import exit_codes

_MAX_IDENTITIES = 100  # a fault that comes back only after so many others is not what holds the job up
_LONGEST_DELAY = 60.0
_LONG_ATTEMPT = 600.0  # seconds after which a lower step counts as progress too, as in the next of several trainings

_Identity = tuple[str, int]


class Resumability(IntEnum):
    """Whether a restart would resume, as one rank shows it. The highest value of any rank holds for the job."""

    UNKNOWN = auto()
    EARLIER = auto()  # it could before, and nothing has trained since
    NO = auto()
    YES = auto()
    INCOMPLETE = auto()  # this rank's part of the state lacks something

    @property
    def is_possible(self) -> bool:
        return self in (Resumability.EARLIER, Resumability.YES)


@dataclass(frozen=True)
class RestartBudget:
    max_restarts: int = 10
    is_given: bool = True  # by the user
    futile_limit: int = 3
    outage_limit: float = 600.0


@dataclass(frozen=True)
class FailedAttempt:
    fault: Fault
    progressed: bool | None  # None where no rank could have shown it
    refusal: str | None = None  # a rank's request not to restart
    can_resume: bool = True
    seconds: float = 0.0  # since the attempt before it ended

    @property
    def may_be_futile(self) -> bool:
        """Say whether it can be evidence that restarting does not help."""
        return self.progressed is not None and not self.fault.is_from_outside

    @property
    def identity(self) -> _Identity | None:
        signature, step = self.fault.signature, self.fault.culprit.step
        return None if signature is None or step is None else (signature, step)


@dataclass(frozen=True)
class Outage:
    tries: int = 1
    seconds: float = 0.0  # from its first fault to its last

    def delay(self, limit: float) -> float:
        """Return the time until the next try. The first comes at once."""
        return max(min(2.0 ** min(self.tries - 2, 16), _LONGEST_DELAY, limit - self.seconds), 0.0) * (self.tries > 1)


@dataclass(frozen=True)
class RestartHistory:
    """A job's failed attempts, in a size that does not grow with their number, which is its length."""

    last: FailedAttempt | None = None
    count: int = 0
    without_progress: int = 0  # in a row
    repeats: Mapping[_Identity, int] = field(
        default_factory=dict
    )  # how often each fault came at each step, oldest first
    spent: int = 0  # restarts since the default budget last refilled
    furthest: int = -1  # the step at which it last refilled
    has_progressed: bool = False
    outage: Outage | None = None  # one that has begun since the budget last refilled

    def __len__(self) -> int:
        return self.count

    def after(self, failed: FailedAttempt, is_outage: bool = False) -> "RestartHistory":
        """Return the history with one more failed attempt, which counts as a restart."""
        is_further = self._is_further(failed)
        spent, outage = (0, None) if is_further else (self.spent, self.outage)
        if not (is_outage and outage):  # all the tries of one outage use up one restart of the budget that refills
            spent += 1
        if outage:
            outage = Outage(outage.tries + 1 if is_outage else outage.tries, outage.seconds + failed.seconds)
        elif is_outage:
            outage = Outage()
        repeats, without_progress = dict(self.repeats), self.without_progress
        if failed.may_be_futile and not is_outage:
            without_progress += 1
            if identity := failed.identity:
                repeats[identity] = repeats.pop(identity, 0) + 1
        if len(repeats) > _MAX_IDENTITIES:
            del repeats[next(iter(repeats))]
        return RestartHistory(
            last=failed,
            count=self.count + 1,
            without_progress=0 if failed.progressed else without_progress,
            repeats=repeats,
            spent=spent,
            furthest=(failed.fault.culprit.step or 0) if is_further else self.furthest,
            has_progressed=self.has_progressed or bool(failed.progressed),
            outage=outage,
        )

    def most_restarts(self, budget: RestartBudget) -> int:
        """Return the number of the last restart that the job would get, with no more progress."""
        return budget.max_restarts + (0 if budget.is_given else self.count - self.spent)

    def _is_further(self, failed: FailedAttempt) -> bool:
        """Steps that are only redone do not count, or a job that always fails at one place would never end."""
        if not failed.progressed or self.last is None:
            return bool(failed.progressed)
        now, before = failed.fault, self.last.fault
        if (step := now.culprit.step) is not None:
            return step > self.furthest or (step != before.culprit.step and failed.seconds >= _LONG_ATTEMPT)
        # A script that only sends heartbeats does not say where it is.
        if not now.culprit.optimizer_steps and now.culprit.status == -signal.SIGKILL:
            return now.diagnosis != "out_of_memory"
        return (now.signature, now.culprit.optimizer_steps) != (before.signature, before.culprit.optimizer_steps)


@dataclass(frozen=True)
class GiveUp:
    exit_code: int
    reason: str


def is_outage(history: RestartHistory, failed: FailedAttempt, budget: RestartBudget) -> bool:
    """`history` does not have `failed` yet. Before any progress, an OSError is more likely a wrong path."""
    has_progressed = history.has_progressed or bool(failed.progressed)
    return budget.outage_limit > 0 and has_progressed and failed.fault.may_be_outage


def give_up(history: RestartHistory, budget: RestartBudget, is_outage: bool = False) -> GiveUp | None:
    """Return why the job ends after the last attempt in `history`, or None if it restarts."""
    if (last := history.last) is None:
        return None
    if last.fault.is_fatal:
        return GiveUp(exit_codes.UNRECOVERABLE, "the error is fatal, so restarting cannot help")
    if last.refusal:
        return GiveUp(exit_codes.UNRECOVERABLE, f"a rank asked for no restart: {last.refusal}")
    if not (budget.is_given or last.can_resume):
        reason = "it is not restarted, since it may train from the start again and overwrite what it has saved"
        return GiveUp(exit_codes.OUT_OF_RESTARTS, f"{reason}. If the script resumes by itself, add --max-restarts 10")
    if is_outage and (outage := history.outage):
        if outage.seconds >= budget.outage_limit and outage.tries >= budget.futile_limit:
            tries = f"{outage.tries} tries in {outage.seconds:.0f} s"
            return GiveUp(exit_codes.UNRECOVERABLE, f"{tries} got no further (--ft-outage-timeout)")
    elif (limit := budget.futile_limit) and last.may_be_futile:
        if last.identity and history.repeats[last.identity] >= limit:
            return GiveUp(exit_codes.UNRECOVERABLE, f"the same fault came {limit} times after step {last.identity[1]}")
        if history.without_progress >= limit:
            return GiveUp(exit_codes.UNRECOVERABLE, f"{limit} attempts in a row made no progress")
    if len(history) <= history.most_restarts(budget):
        return None
    if budget.is_given:
        return GiveUp(exit_codes.OUT_OF_RESTARTS, f"no restart is left (--max-restarts {budget.max_restarts})")
    reason = f"no restart is left: {budget.max_restarts} in a row got no further. --max-restarts sets a total"
    return GiveUp(exit_codes.OUT_OF_RESTARTS, reason)


def stop_requested_by(status: int, stop_signals: Collection[int]) -> int | None:
    """Return the signal that a rank's exit stands for, if the rank was told to stop rather than failed."""
    if status == exit_codes.STOPPED:
        return signal.SIGTERM
    # A rank that is still starting up has no handler yet, and shells and handlers exit with 128 plus the signal.
    # Other stop signals that end a rank are faults: SIGQUIT, say.
    number = -status if status < 0 else status - 128
    if number in stop_signals and number in (signal.SIGTERM, signal.SIGUSR1):
        return number
    return None


def has_stopped_as_asked(status: int, stop_signals: Collection[int]) -> bool:
    """Say whether a rank that was asked to stop has ended for that reason."""
    return status in (exit_codes.FINISHED, exit_codes.STOPPED) or not {-status, status - 128}.isdisjoint(stop_signals)


def signal_for_rank(received: int, passed_on: Collection[int], caught: Collection[int]) -> int:
    """Choose the one signal that gives a rank, which has handlers for `caught`, its best chance to save.

    Python always catches SIGINT, so that says nothing of the script, and a handler for SIGTERM is preferred.
    """
    if received in passed_on and received in caught and received != signal.SIGINT:
        return received
    if signal.SIGTERM in caught:
        return signal.SIGTERM
    return received if received in caught else signal.SIGTERM
