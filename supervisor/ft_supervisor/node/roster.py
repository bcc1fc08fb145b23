"""The ranks of an attempt: those that the launcher started, and those that they spawned in turn.

A descendant is a rank once `mp.spawn` has started it, or it has joined a process group. Its failure alone is no fault,
since its parent may be prepared for it, as in a sweep. It is blamed when its parent fails or its peers hang.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable

import psutil

from ft_supervisor.node import probes
from ft_supervisor.node.rank import Rank
from ft_supervisor.policy.blame import Evidence
from ft_supervisor.processes import linux
from ft_supervisor.processes.loop import Loop

_POLL = 0.1  # spawned ranks are not the launcher's children, so their exits send it no signal
_REMEMBERED = 60.0  # `mp.spawn` gives the peers of a failed child 30 s to end
# For a rank to say what it is doing. After a crash a restart waits for that, and it rarely decides the blame.
_PATIENCE, _BRIEF_PATIENCE, _SPYS_PATIENCE = 0.5, 0.025, 3.0


class Roster:
    def __init__(self, loop: Loop, node: str) -> None:
        self.started: list[Rank] = []
        self._loop, self._node = loop, node
        self._on_exit: dict[Rank, Callable[[int], None]] = {}  # of spawned ranks
        self._is_polling = self._is_closed = False

    @property
    def everyone(self) -> list[Rank]:
        return [*(child for rank in self.started for child in rank.children), *self.started]

    @property
    def living(self) -> list[Rank]:
        return [rank for rank in self.everyone if rank.is_alive]

    @property
    def trainers(self) -> list[Rank]:
        """The living ranks, less those that only wait for the ones that they spawned."""
        return [each for each in self.living if not (each.is_host and any(child.is_alive for child in each.children))]

    def with_pid(self, pid: int) -> Rank | None:
        return next((rank for rank in self.everyone if rank.pid == pid), None)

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
                rank.sight = probe.sight if has_answered else None if rank.is_alive else rank.sight
        if is_thorough:
            mute = [rank for rank in self.living if rank.sight is None or rank.sight.is_from_outside]
            spied = probes.spy_on([rank.pid for rank in mute], self._loop, _SPYS_PATIENCE, until)
            for rank in mute:
                rank.sight = spied.get(rank.pid)

    def evidence(self) -> list[Evidence]:
        self.notice_exits()
        return [rank.evidence(self._node) for rank in self.everyone]

    def notice_exits(self) -> None:
        for parent in self.started:
            for rank in filter(lambda each: each.is_alive, parent.children):
                if (state := linux.state_of(rank.pid)).has_ended or state.dying_status:
                    # Of one that has been reaped, only its parent can tell how it ended.
                    self.note_exit(rank.pid, state.dying_status or (rank.error.exit_code if rank.error else 0))

    def close(self) -> None:
        self._is_closed = True
        for rank in self.everyone:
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
