"""Whether a failed job restarts."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ft_supervisor.policy.blame import Fault
from ft_worker.protocol import exit_codes

_MOST_IDENTITIES = 100  # a fault that comes back only after so many others is not what holds the job up

_Identity = tuple[str, int]


@dataclass(frozen=True)
class FailedAttempt:
    fault: Fault
    progressed: bool | None  # None where no rank could have shown it
    refusal: str | None = None  # a rank's request not to restart

    @property
    def may_be_futile(self) -> bool:
        """Say whether it can be evidence that restarting does not help."""
        return self.progressed is not None and not self.fault.is_from_outside

    @property
    def identity(self) -> _Identity | None:
        signature, step = self.fault.signature, self.fault.culprit.step
        return None if signature is None or step is None else (signature, step)


@dataclass(frozen=True)
class History:
    """A job's failed attempts, in a size that does not grow with their number, which is its length."""

    last: FailedAttempt | None = None
    count: int = 0
    without_progress: int = 0  # in a row
    repeats: Mapping[_Identity, int] = field(default_factory=dict)  # the one that came last is last

    def __len__(self) -> int:
        return self.count

    def after(self, failed: FailedAttempt) -> "History":
        repeats = dict(self.repeats)
        if failed.may_be_futile and (identity := failed.identity):
            repeats[identity] = repeats.pop(identity, 0) + 1
        if len(repeats) > _MOST_IDENTITIES:
            del repeats[next(iter(repeats))]
        without_progress = 0 if failed.progressed else self.without_progress + failed.may_be_futile
        return History(failed, self.count + 1, without_progress, repeats)


@dataclass(frozen=True)
class GiveUp:
    exit_code: int
    reason: str


def give_up(history: History, max_restarts: int, futile_limit: int) -> GiveUp | None:
    """Return why the job ends after the last attempt in `history`, or None if it restarts."""
    if (last := history.last) is None:
        return None
    if last.fault.is_fatal:
        return GiveUp(exit_codes.HOPELESS, "the error is fatal, so restarting cannot help")
    if last.refusal:
        return GiveUp(exit_codes.HOPELESS, f"a rank asked for no restart: {last.refusal}")
    if futile_limit and last.may_be_futile:
        if last.identity and history.repeats[last.identity] >= futile_limit:
            step = last.fault.culprit.step
            return GiveUp(exit_codes.HOPELESS, f"the same fault came {futile_limit} times after step {step}")
        if history.without_progress >= futile_limit:
            return GiveUp(exit_codes.HOPELESS, f"{futile_limit} attempts in a row made no progress")
    if len(history) > max_restarts:
        return GiveUp(exit_codes.OUT_OF_RESTARTS, f"no restart is left (--max-restarts {max_restarts})")
    return None
