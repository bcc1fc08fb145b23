"""The rank monitor: watches the ranks until one is overdue, or something else needs the launcher."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from ft_supervisor.node.node import Node
from ft_supervisor.node.oom import OomKills
from ft_supervisor.node.roster import Roster
from ft_supervisor.node.stall_watch import StallWatch
from ft_supervisor.policy import blame, hangs
from ft_supervisor.policy.blame import Fault
from ft_supervisor.policy.hangs import Deadline

# A check that comes this late means that the launcher itself was not running. A frozen cgroup gets no SIGCONT.
_OVERSLEPT = 0.5
_LONGEST_LOOK = 4.0  # at ranks that do not answer. A check that takes longer has been suspended too
_LAST_WORDS = 2.0  # for a rank that has reported its exception, to print it and run its exit handlers


class Monitor:
    def __init__(self, node: Node, roster: Roster, is_over: Callable[[], object]) -> None:
        self._node, self._roster, self._is_over = node, roster, is_over
        self._settings = node.spec.settings
        self._stalls = StallWatch(node, roster, is_over) if self._settings.hang_detection else None
        self._oom_kills = OomKills()
        self.noticed_at = 0.0  # the end of the watch, before the evidence was gathered

    def watch(self) -> Fault | None:
        """Return the first hang, or None once `is_over`."""
        node, due = self._node, time.monotonic()
        while not node.loop.until(self._is_over, due - time.monotonic()):
            # Before the slots are read, so that a delay here cannot make a rank look late.
            self.noticed_at = now = time.monotonic()
            if now > due + _OVERSLEPT or node.guard.is_suspended():
                node.loop.note_suspension()
            self._oom_kills.look()
            running = self._deadlines(now)
            if running and running[0].at <= now and (fault := self._blame_hang(running)):
                return fault
            due = min([now + node.spec.check_interval, *(each.at for each in running if each.at > now)])
            due = max(due, min(time.monotonic(), now + _LONGEST_LOOK))
        self.noticed_at = time.monotonic()
        return None

    def blame_failure(self) -> Fault:
        """Blame a rank, once one has failed. The first to exit may be a victim, and the culprit still alive."""
        self._roster.look(is_brief=True)
        if hang := self._blame_timeout():
            return hang
        self._node.loop.until(lambda: self._is_settled() or self._node.stop, _LAST_WORDS)
        return self._blame_exits()

    def _blame_timeout(self) -> Fault | None:
        """Where a rank has failed because it gave up on another, blame that one."""
        victim = self._blame_exits().culprit
        if not (self._stalls and blame.has_timed_out(victim) and self._roster.trainers):
            return None
        self._roster.look(is_thorough=True, until=lambda: self._node.stop)
        waited = self.noticed_at - self._stalls.clock.progress_at
        return blame.blame_timeout(self._roster.evidence(), Deadline(victim.rank, "gave_up", 0.0, waited))

    def _is_settled(self) -> bool:
        culprit = self._blame_exits().culprit
        is_victim = culprit.error is not None and culprit.error.is_from_a_lost_peer
        return culprit.status is not None and not (is_victim and self._roster.trainers)

    def _blame_exits(self) -> Fault:
        return blame.blame_failure(
            self._roster.evidence(), self._settings.fatal_exit_codes, self._oom_kills.is_recent()
        )

    def _deadlines(self, now: float) -> list[Deadline]:
        watched = [rank.watched(now) for rank in self._roster.living]
        set_by_user = hangs.deadlines(watched, self._node.loop.awake_since, self._settings.rank_heartbeat_timeout)
        if self._stalls is None or (set_by_user and set_by_user[0].at <= now):
            return set_by_user
        has_timeout = any(math.isfinite(each.limit) for each in set_by_user)
        return sorted(set_by_user + self._stalls.check(now, has_timeout), key=lambda each: each.at)

    def _blame_hang(self, running: list[Deadline]) -> Fault | None:
        """None if the attempt has ended in another way meanwhile."""
        self._roster.look(is_thorough=self._stalls is not None, until=self._is_over)
        evidence = self._roster.evidence()
        started = {rank.pid for rank in self._roster.started}
        if self._is_over() or any(each.status for each in evidence if each.pid in started):
            return None
        if running[0].kind in ("exit", "deserted") and any(each.status or each.error for each in evidence):
            fault = self._blame_timeout() or self._blame_exits()
            return fault if fault.deadline or fault.culprit.status else replace(fault, deadline=running[0])
        is_there = any(each.rank == running[0].rank and each.status is None for each in evidence)
        return blame.blame_hang(evidence, running[0], running, self._settings.fatal_exit_codes) if is_there else None
