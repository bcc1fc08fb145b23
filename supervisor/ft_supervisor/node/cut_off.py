"""When a stop can wait for the ranks no longer, because the state in memory must still reach the disk."""

import contextlib
import importlib
import os
import time

from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import stops
from ft_supervisor.processes.threads import in_background

_TIME_TO_IMPORT = 5.0


class CutOff:
    """Call it to learn whether that time has come. A stop may be asked for at any moment of a wait."""

    def __init__(self, attempt: Attempt, node: Node) -> None:
        self.is_early = False  # it has come, and the grace period is not over
        self._attempt, self._node = attempt, node
        self._early_at: float | None = None
        self._has_looked = False

    def __call__(self) -> bool:
        stop, now = self._node.stop, time.monotonic()
        if not stop:
            return False
        if self._early_at is None:
            self._early_at = self._plan()
        if not self._has_looked and self._early_at <= now < stop.deadline:
            self._has_looked, self.is_early = True, self._is_short_of_a_boundary()
        return self.is_early or stop.is_urgent or now >= stop.deadline

    def _plan(self) -> float:
        node, reserve = self._node, 0.0
        files = [fd for depot in node.folders.depots for each in depot.own_files() for fd in each]
        if files or self._attempt.rescuers:
            size = sum(os.fstat(fd).st_size for fd in files)
            reserve = stops.time_to_save(node.spec.grace, size, node.save_seconds)
            delay = node.stop.deadline - reserve - _TIME_TO_IMPORT - time.monotonic()  # most stops are over by then
            node.loop.after(delay, lambda: in_background("import", _import_the_writer))
        for moment in (node.stop.deadline - reserve, node.stop.deadline):
            node.loop.after(moment - time.monotonic(), bool)  # to wake the wait
        return node.stop.deadline - reserve

    def _is_short_of_a_boundary(self) -> bool:
        """Ranks that are saving, or have left `Run`, may have all the time: a flush would only begin again."""
        readings = [each for rank in self._attempt.roster.living for each in rank.readings()]
        in_run = [each for each in readings if each.attached_at and each.step is not None]
        return any(all(section.name != "checkpoint" for section in each.sections) for each in in_run)


def _import_the_writer() -> None:
    with contextlib.suppress(Exception):  # the flush will report it
        importlib.import_module("ft_worker.memory.flush")
