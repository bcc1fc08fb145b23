"""Whether a failed job restarts."""

from collections.abc import Sequence
from dataclasses import dataclass

from ft_supervisor.policy.blame import Fault
from ft_worker.protocol import exit_codes


@dataclass(frozen=True)
class FailedAttempt:
    fault: Fault
    progressed: bool | None  # None where no rank could have shown it
    refusal: str | None = None  # a rank's request not to restart


@dataclass(frozen=True)
class GiveUp:
    exit_code: int
    reason: str


def give_up(history: Sequence[FailedAttempt], max_restarts: int, futile_limit: int) -> GiveUp | None:
    """Return why the job ends after the last attempt in `history`, or None if it restarts."""
    last = history[-1]
    if last.fault.is_fatal:
        return GiveUp(exit_codes.HOPELESS, "the error is fatal, so restarting cannot help")
    if last.refusal:
        return GiveUp(exit_codes.HOPELESS, f"a rank asked for no restart: {last.refusal}")
    if futile_limit and _counts(last):
        if _repeats(history) >= futile_limit:
            step = last.fault.culprit.step
            return GiveUp(exit_codes.HOPELESS, f"the same fault came {futile_limit} times after step {step}")
        if _without_progress(history) >= futile_limit:
            return GiveUp(exit_codes.HOPELESS, f"{futile_limit} attempts in a row made no progress")
    if len(history) > max_restarts:
        return GiveUp(exit_codes.OUT_OF_RESTARTS, f"no restart is left (--max-restarts {max_restarts})")
    return None


def _counts(attempt: FailedAttempt) -> bool:
    return attempt.progressed is not None and not attempt.fault.is_from_outside


def _repeats(history: Sequence[FailedAttempt]) -> int:
    def identity(attempt: FailedAttempt) -> tuple[str | None, int | None]:
        return attempt.fault.signature, attempt.fault.culprit.step

    last = identity(history[-1])
    return 0 if None in last else sum(identity(each) == last for each in history if _counts(each))


def _without_progress(history: Sequence[FailedAttempt]) -> int:
    count = 0
    for attempt in reversed(history):
        if attempt.progressed:
            break
        count += _counts(attempt)
    return count
