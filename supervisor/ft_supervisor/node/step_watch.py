"""Reads the ranks' steps four times a second: for the event log, for the metrics, and to find stragglers."""

import time
from typing import TYPE_CHECKING

from ft_supervisor.node.paces import Paces
from ft_supervisor.node.roster import Roster
from ft_supervisor.node.step_log import StepLog
from ft_supervisor.node.straggler_watch import StragglerWatch

if TYPE_CHECKING:
    from ft_supervisor.node.node import Node

_PERIOD = 0.25


class StepWatch:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._roster: Roster | None = None
        self._steps, self._paces, self._stragglers = StepLog(node.log), Paces(), StragglerWatch(node)
        node.loop.after(_PERIOD, self._read)

    def begin(self, roster: Roster) -> None:
        self._roster, self._steps, self._paces = roster, StepLog(self._node.log), Paces()
        self._stragglers.begin()

    def end(self) -> None:
        """Call it once the ranks are gone."""
        if self._roster is not None:
            self._steps.flush(self._roster.everyone)
        self._roster = None
        self._stragglers.end()

    def _read(self) -> None:
        node, steps = self._node, self._steps
        node.loop.after(_PERIOD, self._read)
        if self._roster is None:
            return
        steps.read(self._roster.everyone, node.team.is_chair)
        paces = self._paces.read(self._roster.trainers)
        self._stragglers.look(paces, steps.last.step if steps.last else None)
        if node.log.show_vitals and steps.last:
            at = time.time() - (time.monotonic() - steps.last.at)
            busy = {rank: each.busy for rank, each in paces.items()}
            vitals = {"step": steps.last.step, "at": at, "step_time": steps.step_time, "busy": busy}
            node.log.show_vitals({"kind": "vitals", **vitals})
