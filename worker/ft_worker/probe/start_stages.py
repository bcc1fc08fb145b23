"""Splits the samples of a rank's start into stages, and into the script's lines."""

import ast
import linecache
import re
from collections import defaultdict
from collections.abc import Callable

from ft_worker.probe.start_sampler import Sample, StartSampler
from ft_worker.protocol.messages import ScriptLine, Stage, StartTimed, TimedLine
from ft_worker.protocol.user_code import Frame

_Stack = tuple[Frame, ...]
_LINES_IN_A_STAGE, _WIDTH = 5, 72
_LEAST_SHARE, _LEAST_SECONDS = 0.01, 0.02  # of a line that is listed
_STRING_OR_COMMENT = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1?|\s*#.*""")


def split(start: StartSampler) -> StartTimed:
    """Call it once the first step has ended."""
    assert start.ended_at is not None
    is_in_step = (lambda _: False) if start.has_session else _find_loop(start.step_end, start.setup_end or ())
    stages = defaultdict[Stage, float](float)
    lines, placing = (defaultdict[tuple[Stage, Frame], float](float) for _ in range(2))
    for sample, seconds in start.seconds.items():
        stage = "first_step" if is_in_step(sample) else _stage_of(sample, start.has_session)
        stages[stage] += seconds
        if sample.lines:
            depth = max(_shared(sample.lines, each) for each in (start.step_end, start.setup_end or ()))
            key = stage, sample.lines[min(depth, len(sample.lines) - 1)]
            lines[key] += seconds
            placing[key] += seconds * bool(sample.calls & {"placing", "fit"})
    listed, least = list[TimedLine](), max(_LEAST_SHARE * sum(stages.values()), _LEAST_SECONDS)
    for (stage, frame), seconds in sorted(lines.items(), key=lambda each: -each[1]):
        if seconds >= least and sum(each["stage"] == stage for each in listed) < _LINES_IN_A_STAGE:
            can_move = stage == "model" and placing[stage, frame] < seconds / 2
            listed.append({"line": _line(frame), "stage": stage, "seconds": round(seconds, 3), "can_move": can_move})
    return {
        "kind": "start_timed",
        "ended_at": start.ended_at,
        "seconds": dict(stages),
        "lines": listed,
        "setup_end": _line(start.setup_end[-1]) if start.setup_end else None,
        "has_session": start.has_session,
    }


def _stage_of(sample: Sample, has_session: bool) -> Stage:
    if sample.phase in ("resume", "session"):
        return "load" if sample.phase == "resume" else "first_step"
    if "group" in sample.calls:
        return "group"
    if "load" in sample.calls and "pretrained" not in sample.calls and not has_session:
        return "load"
    return "setup" if sample.phase == "setup" else "model"


def _find_loop(step_end: _Stack, setup_end: _Stack) -> Callable[[Sample], bool]:
    """Return what tells the samples in the training loop: the outermost one around the step, but not the set-up."""

    def is_inside(stack: _Stack, depth: int, loop: range) -> bool:
        if len(stack) <= depth or stack[:depth] != step_end[:depth]:
            return False
        return stack[depth][0] == step_end[depth][0] and stack[depth][1] in loop

    for depth, (file, line, _) in enumerate(step_end):
        for loop in _loops_in(file):
            if line in loop and not is_inside(setup_end, depth, loop):
                return lambda sample: is_inside(sample.lines, depth, loop)
    return lambda sample: "step" in sample.calls  # a library has the loop


def _loops_in(file: str) -> list[range]:
    """Return their lines, with a loop before those inside it."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except (SyntaxError, ValueError, RecursionError):  # it has been edited since
        return []
    return [range(each.lineno, (each.end_lineno or 0) + 1) for each in nodes if isinstance(each, ast.For | ast.While)]


def _shared(stack: _Stack, other: _Stack) -> int:
    """A line is named at the level at which it parts from the set-up's end and the step. There it can be moved."""
    return next((depth for depth, each in enumerate(stack) if (each,) != other[depth : depth + 1]), len(stack))


def _line(frame: Frame) -> ScriptLine:
    """A report is shared, and a slow line may well be a login. So its strings and its comment are left out."""
    file, number, _ = frame
    text = _STRING_OR_COMMENT.sub(lambda found: '"..."' * bool(found[1]), linecache.getline(file, number).strip())
    return {"file": file[-300:], "number": number, "text": text[:_WIDTH] + "..." * (len(text) > _WIDTH)}
