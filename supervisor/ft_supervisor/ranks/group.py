"""The ranks of an attempt: those that the launcher started, and those that they spawned in turn.

A descendant is a rank once `mp.spawn` has started it, or it has joined a process group. Its failure alone is no fault,
since its parent may be prepared for it, as in a sweep. It is blamed when its parent fails or its peers hang.
"""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Collection

import psutil

from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.processes import linux, tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks import probe_client
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import exit_codes

_POLL = 0.1  # spawned ranks are not the launcher's children, so their exits send it no signal
_REMEMBERED = 60.0  # `mp.spawn` gives the peers of a failed child 30 s to end
# For a rank to say what it is doing. After a crash a restart waits for that, and it rarely decides the blame.
_PATIENCE, _BRIEF_PATIENCE, _SPYS_PATIENCE = 0.5, 0.025, 3.0


class RankGroup:
    def __init__(self, loop: Loop, node: str) -> None:
        self.started: list[Rank] = []
        self._loop, self._node = loop, node
        self._on_exit: dict[Rank, Callable[[int], None]] = {}  # of spawned ranks
        self._is_polling = self._is_closed = False

    @property
    def all_ranks(self) -> list[Rank]:
        return [*(child for rank in self.started for child in rank.children), *self.started]

    @property
    def living(self) -> list[Rank]:
        return [rank for rank in self.all_ranks if rank.is_alive]

    @property
    def trainers(self) -> list[Rank]:
        """The living ranks, less those that only wait for the ones that they spawned."""
        return [each for each in self.living if not (each.is_host and any(child.is_alive for child in each.children))]

    def with_pid(self, pid: int) -> Rank | None:
        return next((rank for rank in self.all_ranks if rank.pid == pid), None)

    def enrol(self, started: Rank, pid: int, number: int, group: str) -> None:
        """Note that `pid`, which is `started` or comes from it, is rank `number`, of `group` if that is not empty."""
        if (rank := self.with_pid(pid)) is None:
            if not _is_descendant(pid):
                return
            self.notice_exits()
            if any(each.number == number and not each.is_alive for each in started.children):  # the next of a sweep
                self._keep(started, lambda each: each.is_alive)
            started.children.append(rank := Rank(number, pid, parent=started))
            self._on_exit[rank] = functools.partial(self.note_exit, pid)
            self._loop.on_exit(pid, self._on_exit[rank])  # should its parent exit without reaping it
        rank.group, rank.number = group or rank.group, number if rank.parent else rank.number
        started.children.sort(key=lambda each: each.number)
        # What a real rank spawns outside its group is a helper, such as an inference engine.
        self._keep(started, lambda each: started.group in ("", each.group))
        if not self._is_polling:
            self._poll()

    def note_exit(self, pid: int, status: int) -> None:
        if (rank := self.with_pid(pid)) and rank.parent:
            rank.status, rank.ended_at = status, rank.ended_at or time.monotonic()

    def look(self, *, is_brief: bool = False, is_thorough: bool = False, until: Callable[[], object] = bool) -> None:
        """Bring the sights of the living ranks up to date. `is_thorough` also reads those that do not answer."""
        ranks = self.living
        running = [each.probe for each in ranks if each.probe and not linux.state_of(each.pid).is_held]
        asked = [probe for probe in running if probe.ask(is_thorough)]
        patience = _BRIEF_PATIENCE if is_brief else _PATIENCE
        self._loop.until(lambda: not any(each.is_awaited and each.is_open for each in asked) or until(), patience)
        for rank in ranks:
            if probe := rank.probe:
                has_answered = probe in running and probe.is_open and not probe.is_awaited
                rank.stack_sample = probe.stack_sample if has_answered else None if rank.is_alive else rank.stack_sample
        if is_thorough:
            mute = [rank for rank in self.living if rank.stack_sample is None or rank.stack_sample.is_from_outside]
            spied = probe_client.spy_on([rank.pid for rank in mute], self._loop, _SPYS_PATIENCE, until)
            for rank in mute:
                rank.stack_sample = spied.get(rank.pid)

    def evidence(self) -> list[Evidence]:
        self.notice_exits()
        return [rank.evidence(self._node) for rank in self.all_ranks]

    def notice_exits(self) -> None:
        for parent in self.started:
            for rank in filter(lambda each: each.is_alive, parent.children):
                if (state := linux.state_of(rank.pid)).has_ended or state.dying_status:
                    # Of one that has been reaped, only its parent can tell how it ended.
                    self.note_exit(rank.pid, state.dying_status or (rank.error.exit_code if rank.error else 0))

    def close(self) -> None:
        self._is_closed = True
        for rank in self.all_ranks:
            self._let_go(rank)

    def _keep(self, parent: Rank, is_kept: Callable[[Rank], object]) -> None:
        for rank in [each for each in parent.children if not is_kept(each)]:
            parent.children.remove(rank)
            self._let_go(rank)

    def _let_go(self, rank: Rank) -> None:
        if rank.probe:
            rank.probe.close()
        if callback := self._on_exit.pop(rank, None):
            self._loop.forget_exit(rank.pid, callback)

    def _poll(self) -> None:
        self.notice_exits()
        long_ago = time.monotonic() - _REMEMBERED
        for parent in self.started:
            self._keep(parent, lambda each: each.ailing() or (each.ended_at or 0) > long_ago)
        self._is_polling = not self._is_closed and any(each.children for each in self.started)
        if self._is_polling:
            self._loop.after(_POLL, self._poll)


def _is_descendant(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.getpid() in (each.pid for each in psutil.Process(pid).parents())
    return False


# Ends an attempt's processes: ask, wait, kill, confirm.


_CLEAN = (None, exit_codes.FINISHED, exit_codes.STOPPED, exit_codes.INTERRUPTED)


class Teardown:
    def __init__(self, roster: RankGroup, are_wrappers: bool, loop: Loop, spared: Callable[[], Collection[object]]):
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
        sweep.tidy([rank.pid for rank in self._roster.all_ranks])
        self._roster.close()
        return awaited

    def _can_go_on(self, is_broken: bool) -> bool:
        # Ranks that stop together wait for each other, so once one has died the others will never save.
        ranks = self._roster.all_ranks
        is_broken |= any(rank.status not in _CLEAN and not rank.is_host for rank in ranks) and not self._are_wrappers
        for rank in ranks:
            is_alive = rank.is_alive or (self._are_wrappers and tree.send_to_group(rank.pid, 0))
            if is_alive and not (is_broken and any(each.is_in_run for each in (rank, *rank.children))):
                return True
        return False
