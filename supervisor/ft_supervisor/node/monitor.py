"""The rank monitor: reads the ranks' slots until one is overdue, or something else needs the launcher."""

import time
from collections.abc import Callable, Sequence

from ft_supervisor.config.job_spec import JobSpec
from ft_supervisor.node.rank import Rank
from ft_supervisor.policy import blame, hangs
from ft_supervisor.policy.blame import Fault
from ft_supervisor.processes.guard import Guard
from ft_supervisor.processes.loop import Loop

# A check that comes this late means that the launcher itself was not running. A frozen cgroup gets no SIGCONT.
_OVERSLEPT = 0.5


def watch(
    ranks: Sequence[Rank], is_over: Callable[[], object], spec: JobSpec, loop: Loop, guard: Guard
) -> Fault | None:
    """Return the first hang, or None once `is_over`."""
    due = time.monotonic()
    while not loop.until(is_over, due - time.monotonic()):
        now = time.monotonic()  # before the slots are read, so that a delay here cannot make a rank look late
        if now > due + _OVERSLEPT or guard.is_suspended():
            loop.note_suspension()
        watched = [rank.watched(now) for rank in ranks if rank.is_alive]
        running = hangs.deadlines(watched, loop.awake_since, spec.settings.rank_heartbeat_timeout)
        if running and running[0].at <= now:
            evidence = [rank.evidence() for rank in ranks]
            if evidence[running[0].rank].status is None and not any(each.status for each in evidence):
                return blame.blame_hang(evidence, running[0], running)
        due = min([now + spec.check_interval, *(each.at for each in running if each.at > now)])
    return None
