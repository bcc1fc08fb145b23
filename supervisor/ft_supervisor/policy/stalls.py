"""Whether a job is hung, with no heartbeats to go by. Killing a healthy job is worse than finding a hang late.

*Progress* is a step, heartbeat, section, forward pass or finished collective on any rank. *Activity* is CPU use or I/O
in any of the job's processes, beyond what idle libraries cause. A job with activity and no progress is only warned of.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ft_supervisor.policy.hangs import Deadline

_SAMPLES_IN_A_LIMIT = 30
SETUP_FACTOR, _RANKS_FOR_ONE_MORE = 3, 512  # a set-up may take this many times as long as a collective
_IDLE_PEER_FACTOR = 10  # and this many times as long again while it waits for an idle rank
_DEFAULT_GROUP_TIMEOUT = 1800.0  # the longest of torch's. With a longer one, a script says that it means to wait
_SETUP = "set-up"
_CPU_SHARE, _MIN_CPU = 0.02, 0.025  # of a core, and in seconds: the kernel counts in hundredths
_WANTED_SHARE = 0.5  # of the time, running or waiting for a core. A polling loop stays below this
_TRICKLE, _NCCLS_TRICKLE, _TRANSFER = 16, 1 << 10, 32 << 10  # bytes a second. NCCL's monitor polls the store
# These sample the machine for ever, and count only while they upload.
_TELEMETRY = ("wandb-core", "wandb-service", "wandb-xpu", "gpu_stats")


@dataclass(frozen=True)
class StallLimits:
    """The settings of hang detection. A limit is in seconds, or None for no limit."""

    freeze: float | None
    collective: float | None
    idle: float | None
    warning: float | None
    gap_factor: float
    world_size: int = 1

    @property
    def sample_period(self) -> float:
        return min(each or 600.0 for each in (self.collective, self.idle, self.warning)) / _SAMPLES_IN_A_LIMIT


@dataclass(frozen=True)
class RankSymptoms:
    """When a rank entered each state that counts as a hang if it lasts. None if it is not in that state."""

    rank: int
    stopped_since: float | None = None
    raised_at: float | None = None  # its main thread has ended on an exception, and the process lives on
    deserted_at: float | None = None  # a spawned rank has failed, and its peers live on


@dataclass(frozen=True)
class Waiting:
    """What a sample says of the ranks' waits since the sample before."""

    is_in_setup: bool = False  # some rank may be waiting for a group to connect
    spinning: int | None = None  # a rank that takes a core to do so
    failed: int | None = None  # a rank on which NCCL has failed
    group_timeout: float = 0.0  # the longest of the ranks' process groups


class StallClock:
    def __init__(self, limits: StallLimits, gaps: dict[str, float], now: float) -> None:
        """`gaps` has the longest time without progress in each phase. It is added to, and outlives the attempt."""
        self.progress_at = self.active_at = self._no_deadlock_at = self._no_error_at = self._counts_from = now
        self._limits, self._gaps = limits, gaps
        self._phases: Collection[str] = ["start-up"]
        self._waiting, self._last_setup = Waiting(), gaps.pop(_SETUP, 0.0)
        self._has_warned = False

    def note_progress(self, now: float, phases: Collection[str]) -> None:
        """`phases` are those that the ranks are in from now on."""
        for phase in self._phases:
            self._gaps[phase] = max(self._gaps.get(phase, 0.0), now - self.progress_at)
        self.progress_at = self.active_at = self._no_deadlock_at = now
        self._phases, self._has_warned, self._waiting = phases, False, Waiting()

    def note_sample(
        self, now: float, *, is_active: bool = True, is_deadlocked: bool = False, waiting: Waiting | None = None
    ) -> None:
        """`is_deadlocked`: since the last sample, all ranks have waited in collectives and no process has worked."""
        self.active_at = now if is_active else self.active_at
        self._no_deadlock_at = self._no_deadlock_at if is_deadlocked else now
        self._no_error_at = now if self._waiting.failed is None else self._no_error_at
        self._waiting = waiting or Waiting()
        if self._waiting.is_in_setup:
            self._gaps[_SETUP] = max(self._gaps.get(_SETUP, 0.0), now - self._no_deadlock_at)

    def ignore_time_before(self, then: float) -> None:
        """Let no time count before `then`: the job was suspended, or in a debugger."""
        if then > self._counts_from:
            self._counts_from, self.progress_at = then, max(self.progress_at, then)
            self.active_at, self._no_deadlock_at = max(self.active_at, then), max(self._no_deadlock_at, then)

    def deadlines(self, ranks: Sequence[RankSymptoms], has_timeout: bool) -> list[Deadline]:
        """Return the limits that are running, the first to pass first. A user's timeout replaces the idle limit."""
        limits, found = self._limits, []
        for each in ranks:
            if limits.freeze and each.stopped_since is not None:
                found.append(Deadline(each.rank, "stopped", max(each.stopped_since, self._counts_from), limits.freeze))
            if limits.freeze and each.raised_at is not None:
                found.append(Deadline(each.rank, "exit", max(each.raised_at, self._counts_from), limits.freeze))
            if limits.freeze and each.deserted_at is not None:
                found.append(Deadline(each.rank, "deserted", max(each.deserted_at, self.progress_at), limits.freeze))
        if (failed := self._waiting.failed) is not None:  # a second sample must find it too
            found.append(Deadline(failed, "nccl_error", self._no_error_at, limits.sample_period))
        if ranks and limits.collective:
            setup = self._setup_limit(limits.collective)
            limit = setup if self._waiting.is_in_setup else self._scaled(limits.collective)
            found.append(Deadline(ranks[0].rank, "collective", self._no_deadlock_at, limit))
            if (spinning := self._waiting.spinning) is not None:
                asked = self._waiting.group_timeout if self._waiting.group_timeout > _DEFAULT_GROUP_TIMEOUT else 0.0
                limit = max(self._scaled(_IDLE_PEER_FACTOR * setup), asked)
                found.append(Deadline(spinning, "setup", self.active_at, limit))
        if ranks and limits.idle and not has_timeout:
            found.append(Deadline(ranks[0].rank, "idle", self.active_at, self._scaled(limits.idle)))
        return sorted(found, key=lambda deadline: deadline.at)

    def is_idle(self, now: float) -> bool:
        """Say whether there has been no activity for at least half of the stall."""
        return now - self.active_at >= (now - self.progress_at) / 2

    def take_warning(self, now: float, shows_progress: bool, has_timeout: bool) -> bool:
        """Say, once in a stall, that it is time to warn."""
        is_due = not self._has_warned and self.is_stalled(now, shows_progress, has_timeout)
        self._has_warned |= is_due
        return is_due

    def is_stalled(self, now: float, shows_progress: bool, has_timeout: bool) -> bool:
        """Where progress cannot be seen, or the user has a timeout for it, only idleness is a stall."""
        since = self.progress_at if shows_progress and not has_timeout else self.active_at
        return self._limits.warning is not None and now - since >= self._scaled(self._limits.warning)

    def is_still_stalled(self, now: float, shows_progress: bool, has_timeout: bool) -> bool:
        """Unlike `is_stalled`, this stays true through a suspension, until there is progress."""
        has_lasted = self._has_warned and shows_progress and not has_timeout
        return has_lasted or self.is_stalled(now, shows_progress, has_timeout)

    def _setup_limit(self, collective: float) -> float:
        """It is twice the wait of the attempt before, at least, so a set-up that is only slow gets through in the end.

        How long a script takes to start says nothing of how long its ranks take to connect once they are all there.
        """
        limit = collective * (SETUP_FACTOR + self._limits.world_size // _RANKS_FOR_ONE_MORE)
        return max(limit if "start-up" in self._phases else self._scaled(limit), 2 * self._last_setup)

    def _scaled(self, limit: float) -> float:
        return max(limit, *(self._limits.gap_factor * self._gaps.get(phase, 0.0) for phase in self._phases))


@dataclass(frozen=True)
class Usage:
    """A process's totals since its start."""

    name: str = ""
    cpu: float = 0.0  # with its children that have ended
    io_bytes: int = 0
    sockets: Mapping[int, int] = field(default_factory=dict)  # the bytes that each TCP connection has carried
    is_in_kernel_wait: bool = False  # as for a slow disk
    queued: float = 0.0  # the seconds for which its main thread was ready to run, and had no core

    def since(self, before: "Usage") -> "UsageDelta":
        net = sum(total - before.sockets.get(inode, 0) for inode, total in self.sockets.items())
        cpu, queued = self.cpu - before.cpu, self.queued - before.queued
        return UsageDelta(self.name, cpu, self.io_bytes - before.io_bytes, net, self.is_in_kernel_wait, queued)


@dataclass(frozen=True)
class UsageDelta:
    name: str = ""
    cpu: float = 0.0
    io_bytes: int = 0
    net_bytes: int = 0
    is_in_kernel_wait: bool = False
    queued: float = 0.0


def is_active(use: UsageDelta, seconds: float, *, uses_nccl: bool = False, spins: bool = False) -> bool:
    """`spins`: it waits for NCCL or for a GPU, which takes a whole core."""
    return _exceeds(use, seconds, _NCCLS_TRICKLE if uses_nccl or spins else _TRICKLE, spins)


def is_working(use: UsageDelta, seconds: float, *, spins: bool) -> bool:
    """Say whether a pending collective may be waiting for this, as for a slow transfer or a save in the background."""
    return _exceeds(use, seconds, _TRANSFER, spins)


def _exceeds(use: UsageDelta, seconds: float, bytes_a_second: int, spins: bool) -> bool:
    if use.name.startswith(_TELEMETRY):
        return use.net_bytes > _TRANSFER * seconds
    is_starved = use.cpu + use.queued >= max(_WANTED_SHARE * seconds, _MIN_CPU)
    is_busy = use.is_in_kernel_wait or is_starved or use.cpu >= max(_CPU_SHARE * seconds, _MIN_CPU)
    return use.io_bytes + use.net_bytes > bytes_a_second * seconds or (is_busy and not spins)
