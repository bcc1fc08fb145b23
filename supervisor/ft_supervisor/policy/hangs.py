"""Decides when a rank counts as hung, from its heartbeats and sections. `stalls.py` does so for jobs that have none.

Ranks wait for each other, so one rank's slow section silences all of them. While any rank is in a section that has a
limit, that limit replaces every rank's heartbeat limit, and heartbeats count again from the section's end. `Run`
opens the section "step" by itself, so under `Run` that section's limit and the out-of-section limit pause as well.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ft_worker.protocol.slot import MonotonicTime, Reading

Kind = Literal[
    "first_heartbeat",
    "heartbeat",
    "section",
    "out_of_section",
    "stopped",
    # These need no heartbeats. See `stalls.py`.
    "exit",  # the process lives on after an uncaught exception
    "deserted",  # a spawned rank has failed, and its peers live on
    "collective",
    "idle",
    "setup",  # a rank spins in a group's set-up, and the job is otherwise idle
    "nccl_error",  # NCCL has failed, and its watchdog has yet to end the rank
    "gave_up",  # the timeout of the script's own process group
]


@dataclass(frozen=True)
class MonitoredRank:
    """A living rank: what its clients have written, and since when its process has been seen stopped."""

    rank: int
    readings: Sequence[Reading]
    stopped_since: MonotonicTime | None = None


@dataclass(frozen=True)
class Deadline:
    rank: int
    kind: Kind
    since: MonotonicTime
    limit: float
    section: str | None = None

    @property
    def at(self) -> float:
        return self.since + self.limit


def deadlines(ranks: Sequence[MonitoredRank], awake_since: float, heartbeat_limit: float | None) -> list[Deadline]:
    """Return the limits that are running, the first to pass first. Time before `awake_since` does not count.

    `heartbeat_limit` is the configured one. It also bounds how long a process may be stopped, inside a section or not.
    """
    everyone = [reading for each in ranks for reading in each.readings]
    attached = [reading for reading in everyone if reading.attached_at is not None]
    is_excused = any(section.limit for reading in attached for section in reading.sections)
    is_run_excused = any(each.limit and each.name != "step" for reading in attached for each in reading.sections)
    excused_until = max([awake_since, *(reading.excused_until for reading in everyone)])
    stopped_limit = max((reading.heartbeat_limit or 0 for reading in attached), default=0) or heartbeat_limit

    def of(watched: MonitoredRank) -> Iterator[Deadline]:
        rank = watched.rank
        if watched.stopped_since is not None and stopped_limit:
            yield Deadline(rank, "stopped", max(watched.stopped_since, awake_since), stopped_limit)
        for reading in watched.readings:
            if reading.attached_at is None:
                continue
            is_run = reading.step is not None
            is_paused, since = is_run and is_run_excused, excused_until if is_run else awake_since
            for section in reading.sections:
                if section.limit and not (is_paused and section.name == "step"):
                    began = max(section.since, since if section.name == "step" else awake_since)
                    yield Deadline(rank, "section", began, section.limit, section.name)
            if reading.outside_limit and not reading.sections and not is_paused:
                yield Deadline(rank, "out_of_section", max(reading.outside_since, since), reading.outside_limit)
            if is_excused:
                continue
            if reading.last_heartbeat is None and reading.initial_limit:
                yield Deadline(rank, "first_heartbeat", max(reading.attached_at, excused_until), reading.initial_limit)
            if reading.last_heartbeat is not None and reading.heartbeat_limit:
                yield Deadline(rank, "heartbeat", max(reading.last_heartbeat, excused_until), reading.heartbeat_limit)

    return sorted((deadline for each in ranks for deadline in of(each)), key=lambda deadline: deadline.at)
