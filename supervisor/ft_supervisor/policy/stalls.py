"""Whether a job is hung, with no heartbeats to go by. Killing a healthy job is worse than finding a hang late.

*Progress* is a step, heartbeat, section, forward pass or finished collective on any rank. *Life* is CPU use or I/O in
any of the job's processes. A job that has life and no progress is warned of, and never killed.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ft_supervisor.policy.hangs import Deadline

_SAMPLES_IN_A_LIMIT = 30


@dataclass(frozen=True)
class Limits:
    """Seconds, or None for no limit."""

    freeze: float | None
    collective: float | None
    idle: float | None
    warning: float | None
    gap_factor: float

    @property
    def sample_period(self) -> float:
        return min(each or 600.0 for each in (self.collective, self.idle, self.warning)) / _SAMPLES_IN_A_LIMIT


@dataclass(frozen=True)
class Ailing:
    """Since when each thing has been wrong with a rank, if it is."""

    rank: int
    stopped_since: float | None = None
    raised_at: float | None = None  # its main thread has ended on an exception, and the process lives on
    deserted_at: float | None = None  # a spawned rank has failed, and its peers live on


@dataclass(frozen=True)
class Sample:
    """What the time since the sample before has shown."""

    has_life: bool = True
    is_deadlocked: bool = False  # every rank waits in a collective, and no process computes or transfers


class StallClock:
    def __init__(self, limits: Limits, gaps: dict[str, float], now: float) -> None:
        """`gaps` has the longest time without progress in each phase. It is added to, and outlives the attempt."""
        self.progress_at = self._life_at = self._unlocked_at = self._rested_at = now
        self._limits, self._gaps = limits, gaps
        self._phases: Collection[str] = ["start-up"]
        self._has_warned = False

    def note_progress(self, now: float, phases: Collection[str]) -> None:
        """`phases` are those that the ranks are in from now on."""
        for phase in self._phases:
            self._gaps[phase] = max(self._gaps.get(phase, 0.0), now - self.progress_at)
        self.progress_at = self._life_at = self._unlocked_at = now
        self._phases, self._has_warned = phases, False

    def note_sample(self, now: float, sample: Sample) -> None:
        self._life_at = now if sample.has_life else self._life_at
        self._unlocked_at = self._unlocked_at if sample.is_deadlocked else now

    def rest_until(self, then: float) -> None:
        """Let no time count before `then`: the job was suspended, or in a debugger."""
        if then > self._rested_at:
            self._rested_at, self.progress_at = then, max(self.progress_at, then)
            self._life_at, self._unlocked_at = max(self._life_at, then), max(self._unlocked_at, then)

    def deadlines(self, ranks: Sequence[Ailing], has_timeout: bool) -> list[Deadline]:
        """Return the limits that are running, the first to pass first. A user's timeout replaces the idle limit."""
        limits, found = self._limits, []
        for each in ranks if limits.freeze else ():
            assert limits.freeze
            if each.stopped_since is not None:
                found.append(Deadline(each.rank, "stopped", max(each.stopped_since, self._rested_at), limits.freeze))
            if each.raised_at is not None:
                found.append(Deadline(each.rank, "exit", max(each.raised_at, self._rested_at), limits.freeze))
            if each.deserted_at is not None:
                found.append(Deadline(each.rank, "deserted", max(each.deserted_at, self.progress_at), limits.freeze))
        if ranks and limits.collective:
            found.append(Deadline(ranks[0].rank, "collective", self._unlocked_at, self._stretched(limits.collective)))
        if ranks and limits.idle and not has_timeout:
            found.append(Deadline(ranks[0].rank, "idle", self._life_at, self._stretched(limits.idle)))
        return sorted(found, key=lambda deadline: deadline.at)

    def is_idle(self, now: float) -> bool:
        return now - self._life_at >= (now - self.progress_at) / 2

    def take_warning(self, now: float, shows_progress: bool, has_timeout: bool) -> bool:
        """Say, once in a stall, that it is time to warn."""
        is_due = not self._has_warned and self.is_stalled(now, shows_progress, has_timeout)
        self._has_warned |= is_due
        return is_due

    def is_stalled(self, now: float, shows_progress: bool, has_timeout: bool) -> bool:
        """Where progress cannot be seen, or the user has a timeout for it, only idleness is a stall."""
        since = self.progress_at if shows_progress and not has_timeout else self._life_at
        return self._limits.warning is not None and now - since >= self._stretched(self._limits.warning)

    def _stretched(self, limit: float) -> float:
        return max(limit, *(self._limits.gap_factor * self._gaps.get(phase, 0.0) for phase in self._phases))
