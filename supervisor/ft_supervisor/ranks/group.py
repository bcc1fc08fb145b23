"""The ranks of an attempt on this node: starting them, tracking those that they spawn, and ending them all.

A descendant is a rank once `mp.spawn` has started it, or it has joined a process group. Its failure alone is no fault,
since its parent may be prepared for it, as in a sweep. It is the culprit when its parent fails or its peers hang.
Ending the ranks is: ask, wait, kill, confirm.
"""

import contextlib
import functools
import os
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import psutil

from ft_supervisor.policy.attribution import Evidence
from ft_supervisor.processes import linux, tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.nccl_segments import NcclSegments
from ft_supervisor.processes.spawn import spawn
from ft_supervisor.ranks import py_spy
from ft_supervisor.ranks.environment import Environment, NodeAssignment
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import exit_codes

if TYPE_CHECKING:
    from ft_supervisor.ranks.logs import RankLogs  # it imports torch

_POLL_INTERVAL = 0.1  # spawned ranks are not the launcher's children, so their exits send it no signal
_KEPT_AFTER_EXIT = 60.0  # `mp.spawn` gives the peers of a failed child 30 s to end
_PROBE_TIMEOUT = 0.5
_BRIEF_PROBE_TIMEOUT = 0.025  # after a crash the restart waits for the stacks, which rarely decide on the culprit
_NOT_FAILED = (None, exit_codes.FINISHED, exit_codes.STOPPED, exit_codes.INTERRUPTED)


class RankStarter(Protocol):
    """Makes a rank's process. `ColdStarter` runs a new program, and `warm.pool.ForkedStarter` uses a standby."""

    def start(
        self, index: int, command: Sequence[str], variables: Mapping[str, str], streams: dict[int, int], cpus: set[int]
    ) -> int:
        """Return the pid of a child that leads its own session. Raise OSError if there can be none.

        `variables` come on top of `Environment.common`. `streams` has what replaces the descriptors 1 and 2.
        """


@dataclass(frozen=True)
class ColdStarter:
    common_variables: Mapping[str, str]
    other_command: Sequence[str] = ()  # to run in the place of the script

    def start(
        self, index: int, command: Sequence[str], variables: Mapping[str, str], streams: dict[int, int], cpus: set[int]
    ) -> int:
        command, environment = self.other_command or command, {**self.common_variables, **variables}
        return spawn(command, environment, stdout=streams.get(1), stderr=streams.get(2), cpus=cpus)


class RankGroup:
    def __init__(
        self, node_id: str, are_wrappers: bool, loop: Loop, logs: "RankLogs", spared: Callable[[], Collection[object]]
    ) -> None:
        """`are_wrappers`: a rank may be a shell, whose children do the work. `spared`: sessions never to kill."""
        self.started: list[Rank] = []  # by the launcher
        self.are_wrappers = are_wrappers
        self._node_id, self._loop, self._logs, self._spared = node_id, loop, logs, spared
        self._exit_callbacks: dict[Rank, Callable[[int], None]] = {}  # of spawned ranks
        self._segments = NcclSegments()
        self._is_polling = self._is_ending = self._is_killed = False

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

    def start(
        self, assignment: NodeAssignment, environment: Environment, starter: RankStarter, refused: Collection[Rank]
    ) -> None:
        """Raise OSError if a rank cannot be started. A rank that is in `refused` when it exits has failed."""
        variables = environment.of_each_rank(assignment)
        self._loop.after(_POLL_INTERVAL, self._watch_processes)
        for index, streams in enumerate(self._logs.begin_attempt(variables)):
            pid = starter.start(index, environment.command(index), variables[index], streams, environment.cpus[index])
            self.started.append(rank := Rank(assignment.first_rank + index, pid))
            self._loop.on_exit(pid, functools.partial(self._on_exit, rank, refused))
            for fd in streams.values():
                os.close(fd)

    def _watch_processes(self) -> None:
        if not self._is_killed:
            self._segments.note(self._processes)
            self._notice_kills()
            self._loop.after(_POLL_INTERVAL, self._watch_processes)

    def _notice_kills(self) -> None:
        """SIGCHLD comes only once a rank's memory is freed. The rescue and the others' teardown can run meanwhile."""
        for rank in self.started:
            if rank.is_alive and linux.state_of(rank.pid).dying_status == -signal.SIGKILL:
                rank.status, rank.ended_at = -signal.SIGKILL, time.monotonic()

    def _processes(self) -> list[psutil.Process]:
        return tree.descendants(self._spared())

    def _on_exit(self, rank: Rank, refused: Collection[Rank], status: int) -> None:
        status = status or int(rank in refused)  # a wrapper may hide the failure
        rank.status, rank.ended_at = status, rank.ended_at or time.monotonic()
        if status > 0 and rank.error is None:
            rank.error = self._logs.recorded_error(rank.number, status)
        if status == -signal.SIGABRT and rank.error is None:
            rank.error = self._logs.watchdogs_error(rank.number)
        if status == 0 and not self._is_ending and any(each.is_alive for each in self.started):
            killer = tree.Killer()  # of what this rank leaves behind, while the others go on
            killer.kill([process for process, session in tree.sessions().items() if session == rank.pid])
            killer.remove_leftovers()

    def register(self, started: Rank, pid: int, number: int, process_group: str) -> None:
        """Note that `pid`, which is `started` or a descendant, is rank `number`, of `process_group` if it names one."""
        if (rank := self.with_pid(pid)) is None:
            if not _is_descendant(pid):
                return
            self.notice_exits()
            if any(each.number == number and not each.is_alive for each in started.children):  # a sweep's next trial
                self._keep_children(started, lambda each: each.is_alive)
            started.children.append(rank := Rank(number, pid, parent=started))
            self._exit_callbacks[rank] = functools.partial(self.note_exit, pid)
            self._loop.on_exit(pid, self._exit_callbacks[rank])  # should its parent exit without reaping it
        rank.process_group, rank.number = process_group or rank.process_group, number if rank.parent else rank.number
        started.children.sort(key=lambda each: each.number)
        # What a real rank spawns outside its group is a helper, such as an inference engine.
        self._keep_children(started, lambda each: started.process_group in ("", each.process_group))
        if not self._is_polling:
            self._poll()

    def note_exit(self, pid: int, status: int) -> None:
        if (rank := self.with_pid(pid)) and rank.parent:
            rank.status, rank.ended_at = status, rank.ended_at or time.monotonic()

    def notice_exits(self) -> None:
        for parent in self.started:
            for rank in filter(lambda each: each.is_alive, parent.children):
                if (state := linux.state_of(rank.pid)).has_ended or state.dying_status:
                    # Of one that has been reaped, only its parent can tell how it ended.
                    self.note_exit(rank.pid, state.dying_status or (rank.error.exit_code if rank.error else 0))

    def _poll(self) -> None:
        self.notice_exits()
        long_ago = time.monotonic() - _KEPT_AFTER_EXIT
        for parent in self.started:
            self._keep_children(parent, lambda each: each.symptoms() or (each.ended_at or 0) > long_ago)
        self._is_polling = not self._is_killed and any(each.children for each in self.started)
        if self._is_polling:
            self._loop.after(_POLL_INTERVAL, self._poll)

    def _keep_children(self, parent: Rank, is_kept: Callable[[Rank], object]) -> None:
        for rank in [each for each in parent.children if not is_kept(each)]:
            parent.children.remove(rank)
            self._release(rank)

    def _release(self, rank: Rank) -> None:
        if rank.probe:
            rank.probe.close()
        if callback := self._exit_callbacks.pop(rank, None):
            self._loop.forget_exit(rank.pid, callback)

    def sample_stacks(
        self, *, is_brief: bool = False, is_thorough: bool = False, is_cancelled: Callable[[], object] = bool
    ) -> None:
        """Renew `stack_sample` of the living ranks. `is_thorough` adds what py-spy can read."""
        ranks = self.living
        running = [each.probe for each in ranks if each.probe and not linux.state_of(each.pid).is_stopped_or_traced]
        asked = [probe for probe in running if probe.request_sample(is_thorough)]
        timeout = _BRIEF_PROBE_TIMEOUT if is_brief else _PROBE_TIMEOUT
        self._loop.until(lambda: not any(each.is_awaited and each.is_open for each in asked) or is_cancelled(), timeout)
        for rank in ranks:
            if not (probe := rank.probe):
                continue
            # A rank that has held the GIL since the last request is still where py-spy found it.
            is_unchanged = probe in running and probe not in asked and probe.is_awaited
            if probe in running and probe.is_open and not probe.is_awaited:
                rank.stack_sample = probe.stack_sample
            elif rank.is_alive and not is_unchanged:
                rank.stack_sample = None
        if is_thorough:
            py_spy.complete_samples(self.living, self._loop, is_cancelled)

    def evidence(self) -> list[Evidence]:
        self.notice_exits()
        return [rank.evidence(self._node_id) for rank in self.all_ranks]

    def ask_to_exit(self, rank: Rank, number: int) -> None:
        self._is_ending = True
        if not (self.are_wrappers and tree.send_to_group(rank.pid, number)) and rank.is_alive:
            tree.send(rank.pid, number)

    def wait(self, deadline: float, is_cancelled: Callable[[], object], *, is_broken: bool = False) -> None:
        """Wait for the ranks to exit. `is_broken` says that one of them is known to be dead or hung."""
        self._is_ending = True
        self._loop.until(lambda: not self._is_worth_waiting(is_broken) or is_cancelled(), deadline - time.monotonic())

    def kill(self, timeout: float, is_cancelled: Callable[[], object]) -> list[int]:
        """Kill the ranks and all their descendants. Return the pids of those that are stuck for `timeout` seconds.

        One that the kernel is still working on, as when it unpins tens of gigabytes, is not stuck.
        """
        self._is_ending = True
        self.notice_exits()
        self._segments.note(self._processes)
        for rank in self.living:
            tree.send(rank.pid, signal.SIGKILL)
        killer, deadline = tree.Killer(), time.monotonic() + timeout
        while (remaining := killer.kill(self._processes())) and time.monotonic() <= deadline and not is_cancelled():
            if not self._wait_for_next_exit() and any(map(linux.is_runnable, remaining)):
                deadline = time.monotonic() + timeout
        killer.remove_leftovers([rank.pid for rank in self.all_ranks])
        self._segments.remove()
        self._is_killed = True
        for rank in self.all_ranks:
            self._release(rank)
        return remaining

    def set_suspended(self, is_suspended: bool) -> None:
        """Stop all the attempt's processes where they are, or let them go on."""
        tree.send_to_each(self._processes(), signal.SIGSTOP if is_suspended else signal.SIGCONT)

    def _wait_for_next_exit(self) -> bool:
        before = self._loop.reaped
        return self._loop.until(lambda: self._loop.reaped > before, 0.05)

    def _is_worth_waiting(self, is_broken: bool) -> bool:
        # Ranks that stop together wait for each other, so once one has died the others will never save.
        ranks = self.all_ranks
        is_broken |= not self.are_wrappers and any(r.status not in _NOT_FAILED and not r.is_host for r in ranks)
        for rank in ranks:
            is_alive = rank.is_alive or (self.are_wrappers and tree.send_to_group(rank.pid, 0))
            if is_alive and not (is_broken and any(each.is_in_run for each in (rank, *rank.children))):
                return True
        return False


def _is_descendant(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.getpid() in (each.pid for each in psutil.Process(pid).parents())
    return False
