"""Where the time of each start and restart went, and what the user could do about it."""

import os
from dataclasses import dataclass

from ft_supervisor.events import schema
from ft_supervisor.report.history import Attempt

STAGES = {
    "launcher": "launcher",
    "setup": "set-up",
    "group": "group",
    "model": "model",
    "load": "load",
    "first_step": "first step",
}
_LEAST_SAVING, _LEAST_SHARE = 0.1, 0.05  # that are worth advice: in seconds, and of the whole


@dataclass(frozen=True)
class Line:
    file: str
    line: int
    code: str

    @classmethod
    def of(cls, line: schema.ScriptLine) -> "Line":
        return cls(line.file, line.number, line.text)

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


@dataclass(frozen=True)
class SlowLine(Line):
    stage: str
    seconds: float
    can_move: bool  # above the end of the set-up


@dataclass(frozen=True)
class StartEntry:
    time: float  # when its first step ended
    launch: int
    attempt: int
    rank: int
    node: str
    is_restart: bool
    total: float
    seconds: dict[str, float]  # by stage
    lines: list[SlowLine]
    setup_end: Line | None
    is_managed: bool
    is_after_setup: bool
    setup_repeated: str | None  # why
    saving: float  # of each restart, if the lines were moved, and the set-up were done once


def start_entry(attempt: Attempt, launch: int, restart_began: float | None) -> StartEntry | None:
    """`restart_began` is None for a launch's first attempt."""
    if (start := attempt.start) is None:
        return None
    ended, is_restart = start.time - start.ago, attempt.number > 0
    seconds = {stage: getattr(start, stage, 0.0) for stage in STAGES}
    if restart_began is not None:
        seconds["launcher"] = max(ended - restart_began - sum(seconds.values()), 0.0)
    total = sum(seconds.values())
    lines = [
        SlowLine(
            each.line.file,
            each.line.number,
            each.line.text,
            each.stage,
            each.seconds,
            each.can_move and bool(start.setup_end),
        )
        for each in start.lines
    ]
    # What no line accounts for, such as the start of a process, would remain.
    in_setup = sum(each.seconds for each in lines if each.stage == "setup")
    is_partly_repeated = attempt.why_setup_repeated is not None and in_setup >= _LEAST_SAVING
    is_repeated = is_restart and (not attempt.is_after_setup or is_partly_repeated)
    saving = sum(each.seconds for each in lines if each.can_move) + in_setup * (is_repeated or not start.is_managed)
    return StartEntry(
        time=ended,
        launch=launch,
        attempt=attempt.number,
        rank=start.rank,
        node=start.node,
        is_restart=is_restart,
        total=total,
        seconds=seconds,
        lines=lines,
        setup_end=Line.of(start.setup_end) if start.setup_end else None,
        is_managed=start.is_managed,
        is_after_setup=attempt.is_after_setup,
        setup_repeated=attempt.why_setup_repeated if is_repeated else None,
        saving=saving if saving >= max(_LEAST_SAVING, _LEAST_SHARE * total) else 0.0,
    )
