"""Logs where the time of an attempt's start went, on the rank that held the node's others up."""

import time
from collections.abc import Sequence

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import spike_rule
from ft_worker.protocol.messages import ScriptLine, Stage, StartTimed

_AFTER_SETUP: tuple[Stage, ...] = ("group", "model", "load", "first_step")
_PATIENCE = 2.0  # after one rank's first step. Another may have no optimizer


class StartLog:
    """Make it as the attempt starts."""

    def __init__(self, log: EventLog, has_spike_rule: bool = False) -> None:
        self._has_spike_rule = has_spike_rule
        self._log, self._began, self._is_done = log, time.monotonic(), False

    def read(self, ranks: Sequence[Rank], is_last_chance: bool = False) -> None:
        if self._is_done:
            return
        starts = {rank.number: rank.probe.start for rank in ranks if rank.probe and rank.probe.start}
        is_overdue = any(time.monotonic() - each["ended_at"] > _PATIENCE for each in starts.values())
        if starts and (is_last_chance or is_overdue or len(starts) >= sum(not each.is_host for each in ranks)):
            self._is_done = True
            self._log.emit(max((self._event(*each) for each in starts.items()), key=lambda each: each.time_alone))
            if self._has_spike_rule and not any(each["has_session"] for each in starts.values()):
                self._log.warn_once(spike_rule.NO_EFFECT)

    def _event(self, rank: int, start: StartTimed) -> schema.StartTimed:
        """The set-up includes what the rank could not sample: the start of its interpreter, or its fork."""
        stages = {stage: round(start["seconds"].get(stage, 0.0), 3) for stage in _AFTER_SETUP}
        return schema.StartTimed(
            rank=rank,
            ago=round(max(time.monotonic() - start["ended_at"], 0.0), 6),
            setup=round(max(start["ended_at"] - self._began - sum(stages.values()), 0.0), 3),
            group=stages["group"],
            model=stages["model"],
            load=stages["load"],
            first_step=stages["first_step"],
            lines=[
                schema.TimedLine(_line(each["line"]), each["stage"], each["seconds"], each["can_move"])
                for each in start["lines"]
            ],
            setup_end=_line(start["setup_end"]) if start["setup_end"] else None,
            is_managed=start["has_session"],
        )


def _line(line: ScriptLine) -> schema.ScriptLine:
    return schema.ScriptLine(**line)
