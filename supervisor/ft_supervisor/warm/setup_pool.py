"""The launcher's side of the set-up forks: it keeps them, and decides whether an attempt starts from them."""

import contextlib
import functools
import socket
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import psutil

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.processes import tree
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.environment import NodeAssignment
from ft_supervisor.warm.template_client import FORK_DELAY, ForkedStarter, TemplateClient
from ft_worker import cgroup
from ft_worker.protocol import messages

_TIMEOUT = 10.0  # for which a restart waits for the forks
_POLL_INTERVAL = 0.5
_MEMORY_MARGIN = 2  # the free memory must be this many times what the forks may come to hold
_MOST_FAILURES = 2  # of attempts from the forks, in a row and before their first step


@dataclass
class _Fork:
    pid: int  # which is also its session, and its standby's
    client: TemplateClient
    bytes: int
    at: float
    is_checked: bool = False


class SetupForks:
    def __init__(self, ranks: int, loop: Loop, log: EventLog, spared: Callable[[], Collection[object]]) -> None:
        """`spared` returns the sessions that belong to no attempt."""
        self._ranks, self._loop, self._log, self._spared = ranks, loop, log, spared
        self._forks: dict[int, _Fork] = {}  # by rank
        self._assignment: NodeAssignment | None = None  # of the attempt that has left them
        self._others: set[psutil.Process] = set()  # the launcher's descendants before that attempt
        self._may_be_used: Callable[[], bool] = bool
        self._is_taking = self._is_awaited = self._is_attempt_from_forks = self._resumes_itself = False
        self._why_none, self._repeated = "", ""  # the set-up is repeated as a whole, or in part
        self._said: set[str] = set()
        self._failures = 0

    @property
    def sessions(self) -> set[int]:
        return {each.pid for each in self._forks.values()}

    @property
    def is_ready(self) -> bool:
        return self._is_complete and all(each.is_checked and each.client.is_full for each in self._forks.values())

    @property
    def _is_complete(self) -> bool:
        return len(self._forks) == self._ranks

    def starter(
        self, assignment: NodeAssignment, is_agreed: bool, source_table: Callable[[], bytes]
    ) -> ForkedStarter | None:
        """Hand the standbys over to an attempt. None means that it starts from the top.

        `is_agreed` says that the job has the same nodes as before, and that each of them has its forks ready.
        """
        if self._assignment and _without_attempt(assignment) != _without_attempt(self._assignment):
            self.drop("the ranks or the world size have changed")
        elif not (is_agreed and self.is_ready):
            self.drop("another node must do so")
        self._is_attempt_from_forks = bool(self._forks)
        if reason := self._repeated if self._forks else self._why_none:
            self._say(reason)
        if not self._forks:
            return None
        self._loop.after(FORK_DELAY, self._fill)
        return ForkedStarter([self._forks[rank].client.take()[0] for rank in sorted(self._forks)], source_table)

    def expect(self, assignment: NodeAssignment, is_known_to_resume: bool, may_be_used: Callable[[], bool]) -> bool:
        """Return whether the warm ranks of an attempt that starts from the top are to leave forks.

        `may_be_used` turns false once it is clear that the launcher does not resume their state.
        """
        self._is_taking = self._failures < _MOST_FAILURES and (is_known_to_resume or not self._resumes_itself)
        self._assignment, self._may_be_used, self._others = assignment, may_be_used, set(tree.sessions())
        self._why_none = self._repeated = ""
        return self._is_taking

    def add(self, rank: int, pid: int, channel: socket.socket, message: messages.SetupForked, ranks: list[int]) -> None:
        """`ranks` are the pids of the attempt's ranks."""
        if not self._is_taking or rank in self._forks:
            channel.close()
            return
        client = TemplateClient(channel, 1, self._loop, functools.partial(self._on_message, rank))
        self._forks[rank] = _Fork(pid, client, message["bytes"], message["at"])
        if not self._is_complete:
            return
        if self._has_daemon(ranks):
            self.drop("it has left a process running in the background, which ends with its attempt")
        self._poll(self._forks)
        if self._forks:
            self._log.emit(schema.SetupForked([self._forks[each].pid for each in sorted(self._forks)]))
            self._loop.after(FORK_DELAY, self._fill)

    def note_repeated(self, rank: int, message: messages.SetupRepeated) -> None:
        if message["is_whole"]:
            self.drop(f"rank {rank} {message['reason']}")
        else:
            self._repeated = self._repeated or f"rank {rank} {message['reason']}"

    def end_attempt(self, *, has_progressed: bool, is_resumed: bool, is_own_fault: bool) -> None:
        """`is_resumed`: the launcher resumes the state. `is_own_fault`: no fault from outside has ended the attempt."""
        if self._is_attempt_from_forks:
            self._failures = 0 if has_progressed else self._failures + is_own_fault
        if not is_resumed:
            self._resumes_itself |= has_progressed
            self.drop("")
            self._why_none = ""
        elif self._failures >= _MOST_FAILURES:
            self.drop(f"{_MOST_FAILURES} attempts in a row that skipped it have failed before their first step")
        elif not has_progressed:
            self.drop("the attempt that skipped it has ended before its first step" * self._is_attempt_from_forks)
        elif not self._is_complete:
            self.drop("the script starts its own ranks" * self._is_taking)
        self._is_taking = False

    def prepare(self, is_cancelled: Callable[[], object]) -> None:
        """Wait until the forks are ready for the next attempt, or it is clear that they cannot be used.

        Call it once the ranks are gone, since their handlers may remove files.
        """
        for fork in self._forks.values():
            fork.is_checked = False
            fork.client.send({"kind": "check", "since": max(each.at for each in self._forks.values())})
        self._is_awaited = True
        self._fill()
        if not self._loop.until(lambda: self.is_ready or not self._forks or is_cancelled(), _TIMEOUT):
            self.drop(f"a rank's fork did not answer within {_TIMEOUT:g} s")
        self._is_awaited = False

    def drop(self, reason: str) -> None:
        """Let the forks go, and take no further one from this attempt. Each exits when its channel closes."""
        if self._forks or self._is_taking:
            self._why_none = reason
        for fork in self._forks.values():
            fork.client.close()
        self._forks, self._is_taking = {}, False

    def _fill(self) -> None:
        for fork in self._forks.values():
            fork.client.fill()

    def _on_message(self, rank: int, message: Any) -> None:
        match message:
            case {"kind": "checked", "changed": None}:
                self._forks[rank].is_checked = True
            case {"kind": "checked", "changed": str(path)}:
                self.drop(f"rank {rank} has used {path} in it, which has since changed")
            case {"kind": "closed" | "fork_failed"}:
                self.drop(f"the fork that rank {rank} left after it has ended, or cannot fork")
            case {"kind": "full"} if self._is_attempt_from_forks and not self._is_awaited:
                pids = [each.pid for rank in sorted(self._forks) for each in self._forks[rank].client.standbys]
                if len(pids) == self._ranks:
                    self._log.emit(schema.StandbysReady(None, pids))

    def _poll(self, forks: dict[int, _Fork]) -> None:
        """What a rank changes or frees stays in its fork, so each may come to hold all that it began with."""
        if forks is not self._forks or not forks:
            return
        free = min(psutil.virtual_memory().available, cgroup.free_bytes())
        if free < _MEMORY_MARGIN * sum(each.bytes for each in forks.values()):
            self.drop("there is too little free memory to keep a copy of each rank as it was after it")
        elif not self._may_be_used():
            self._resumes_itself = True
            self.drop("")
        self._loop.after(_POLL_INTERVAL, functools.partial(self._poll, forks))

    def _has_daemon(self, ranks: list[int]) -> bool:
        """The launcher adopts a process whose parent has ended, so no rank can see that it has one."""
        spared, own = self._spared(), psutil.Process().pid
        for process, session in tree.sessions().items():
            if session not in spared and process not in self._others and process.pid not in ranks:
                with contextlib.suppress(psutil.Error):
                    if process.ppid() == own and process.status() != psutil.STATUS_ZOMBIE:
                        return True
        return False

    def _say(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            self._log.emit(schema.SetupRepeated(reason))


def _without_attempt(assignment: NodeAssignment) -> NodeAssignment:
    return replace(assignment, store_port=0, attempt=0, generation=0)
