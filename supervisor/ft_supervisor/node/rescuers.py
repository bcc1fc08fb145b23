"""The ranks of an attempt that have offered to rescue the state, and asking them to."""

import contextlib
import functools
import socket
import time

from ft_supervisor.node.rank import Rank
from ft_supervisor.processes import linux
from ft_supervisor.processes.loop import Loop
from ft_worker.protocol import messages

_TIME_TO_BEGIN = 1.0  # a rank that is hung with the GIL held never does


class Rescuers:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lines: dict[int, tuple[Rank, socket.socket]] = {}
        self._answers: dict[int, str] = {}

    def add(self, rank: Rank, line: socket.socket) -> None:
        self._drop(rank.number)
        self._lines[rank.number] = rank, line
        self._loop.watch(line, functools.partial(self._hear, rank.number))

    def rescue(self, culprit: int | None, timeout: float) -> None:
        """Return once the newest state is whole in shared memory, or no rank can make it so, or the time is up."""
        asked, began = [], time.monotonic()
        for number, (rank, line) in self._lines.items():
            if rank.is_alive and not linux.state_of(rank.pid).is_stopped:
                with contextlib.suppress(OSError):
                    messages.send(line, {"kind": "rescue", "culprit": culprit})
                    self._answers[number] = "asked"
                    asked.append(rank)

        def is_over(*awaited: str) -> bool:
            is_busy = any(rank.is_alive and self._answers[rank.number] in awaited for rank in asked)
            return not is_busy or "whole" in self._answers.values()

        if asked and not self._loop.until(lambda: is_over("asked", "begun"), min(_TIME_TO_BEGIN, timeout)):
            self._loop.until(lambda: is_over("begun"), began + timeout - time.monotonic())

    def close(self) -> None:
        for number in list(self._lines):
            self._drop(number)

    def _hear(self, number: int) -> None:
        try:
            self._answers[number] = messages.receive(self._lines[number][1])[0]["kind"]
        except (EOFError, OSError, ValueError):
            self._drop(number)

    def _drop(self, number: int) -> None:
        if number in self._lines:
            _, line = self._lines.pop(number)
            self._loop.forget(line)
            line.close()
            self._answers[number] = "whole" if self._answers.get(number) == "whole" else "failed"
