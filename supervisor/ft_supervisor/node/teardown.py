"""Ends an attempt's processes: ask, wait, kill, confirm."""

import contextlib
import signal
import time
from collections.abc import Callable, Collection

import psutil

from ft_supervisor.node.rank import Rank
from ft_supervisor.node.roster import Roster
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_worker.protocol import exit_codes

_CLEAN = (None, exit_codes.FINISHED, exit_codes.STOPPED, exit_codes.INTERRUPTED)


class Teardown:
    def __init__(self, roster: Roster, are_wrappers: bool, loop: Loop, spared: Callable[[], Collection[object]]):
        """`are_wrappers`: a rank may be a shell, whose children do the work. `spared` gives the launcher's sessions."""
        self._roster, self._are_wrappers, self._loop, self._spared = roster, are_wrappers, loop, spared
        self._has_asked = False

    def after_exit_of(self, rank: Rank) -> None:
        """End what a rank that has finished leaves behind, while the others go on."""
        if not self._has_asked and any(each.is_alive for each in self._roster.started):
            sweep = tree.Sweep()
            sweep.kill([process for process, session in tree.sessions().items() if session == rank.pid])
            sweep.tidy()

    def ask(self, rank: Rank, number: int) -> None:
        self._has_asked = True
        if not (self._are_wrappers and tree.send_to_group(rank.pid, number)) and rank.is_alive:
            tree.send(rank.pid, number)

    def hold(self, is_held: bool) -> None:
        """Stop all the attempt's processes where they are, or let them go on."""
        for process, session in tree.sessions().items():
            if session not in self._spared():
                with contextlib.suppress(psutil.Error):
                    process.send_signal(signal.SIGSTOP if is_held else signal.SIGCONT)

    def wait(self, deadline: float, is_cut_short: Callable[[], object], *, is_broken: bool = False) -> None:
        """Wait for the ranks to exit. `is_broken` says that one of them is known to be dead or hung."""
        self._has_asked = True
        self._loop.until(lambda: not self._can_go_on(is_broken) or is_cut_short(), deadline - time.monotonic())

    def kill(self, patience: float) -> list[int]:
        """Kill the ranks and all their descendants. Return the pids of those that are still there after `patience`."""
        self._has_asked = True
        self._roster.notice_exits()
        for rank in self._roster.living:
            tree.send(rank.pid, signal.SIGKILL)
        sweep, deadline = tree.Sweep(), time.monotonic() + patience
        while awaited := sweep.kill(
            [each for each, session in tree.sessions().items() if session not in self._spared()]
        ):
            if time.monotonic() > deadline:
                break
            self._loop.until(lambda before=self._loop.reaped: self._loop.reaped > before, 0.05)  # type: ignore[misc]
        sweep.tidy([rank.pid for rank in self._roster.everyone])
        self._roster.close()
        return awaited

    def _can_go_on(self, is_broken: bool) -> bool:
        # Ranks that stop together wait for each other, so once one has died the others will never save.
        ranks = self._roster.everyone
        is_broken |= any(rank.status not in _CLEAN and not rank.is_host for rank in ranks) and not self._are_wrappers
        for rank in ranks:
            is_alive = rank.is_alive or (self._are_wrappers and tree.send_to_group(rank.pid, 0))
            if is_alive and not (is_broken and any(each.is_in_run for each in (rank, *rank.children))):
                return True
        return False
