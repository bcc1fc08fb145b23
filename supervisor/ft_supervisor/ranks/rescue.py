"""The ranks of an attempt that have offered to rescue the state, and asking them to."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable

from ft_supervisor.processes import linux
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import ipc

_TIME_TO_BEGIN = 1.0  # a rank that is hung with the GIL held never does


class Rescuers:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lines: dict[int, tuple[Rank, socket.socket]] = {}  # by the pid that has offered
        self._answers: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self._lines)

    def add(self, rank: Rank, line: socket.socket) -> None:
        self._drop(pid := ipc.peer_of(line))
        self._lines[pid] = rank, line
        self._loop.watch(line, functools.partial(self._hear, pid))

    def rescue(self, culprit: int | None, timeout: float, is_cut_short: Callable[[], object] = bool) -> None:
        """Return once the newest state is whole in shared memory, or no rank can make it so, or the time is up."""
        asked, began = [], time.monotonic()
        for pid, (rank, line) in self._lines.items():
            if rank.is_alive and not linux.state_of(rank.pid).is_stopped:
                with contextlib.suppress(OSError):
                    ipc.send(line, {"kind": "rescue", "culprit": culprit})
                    self._answers[pid] = "asked"
                    asked.append((pid, rank))

        def is_over(*awaited: str) -> bool:
            is_busy = any(rank.is_alive and self._answers[pid] in awaited for pid, rank in asked)
            return not is_busy or "whole" in self._answers.values() or bool(is_cut_short())

        if asked and not self._loop.until(lambda: is_over("asked", "begun"), min(_TIME_TO_BEGIN, timeout)):
            self._loop.until(lambda: is_over("begun"), began + timeout - time.monotonic())

    def close(self) -> None:
        for pid in list(self._lines):
            self._drop(pid)

    def _hear(self, pid: int) -> None:
        try:
            self._answers[pid] = ipc.receive(self._lines[pid][1])[0]["kind"]
        except (EOFError, OSError, ValueError):
            self._drop(pid)

    def _drop(self, pid: int) -> None:
        if pid in self._lines:
            _, line = self._lines.pop(pid)
            self._loop.forget(line)
            line.close()
            self._answers[pid] = "whole" if self._answers.get(pid) == "whole" else "failed"
