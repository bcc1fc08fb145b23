"""Samples the main thread's stack from a rank's start to the end of its first step, to tell where that time went."""

import contextlib
import sys
import threading
from collections import defaultdict
from time import monotonic
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from ft_worker import active_session
from ft_worker.probe.stacks import current_stacks, stack_from
from ft_worker.protocol.torch_calls import SETUP_CALLS, waiting_call
from ft_worker.protocol.user_code import Frame, is_user_file

# What a library does for the script. "placing" is whatever needs the process group or a GPU.
Call = Literal["group", "resume", "fit", "load", "pretrained", "step", "placing"]
_Role = Call | Literal["user"] | None  # of a frame
# A part of a file's path, and a function in it, where "" is any. The first that matches counts.
_CALLS: tuple[tuple[str, str, Call], ...] = (
    ("/ft_worker/training/session.py", "_enter", "resume"),
    ("/ft_worker/training/session.py", "_load_again", "resume"),
    ("/trainer/trainer.py", "fit", "fit"),
    ("/transformers/trainer.py", "train", "fit"),
    ("/", "from_pretrained", "pretrained"),
    ("/torch/serialization.py", "load", "load"),
    ("/torch/distributed/checkpoint/", "", "load"),
    ("/safetensors/", "load_file", "load"),
    ("/", "load_state_dict", "load"),
    ("/torch/nn/modules/module.py", "_call_impl", "step"),
    ("/torch/_tensor.py", "backward", "step"),
    ("/torch/nn/modules/module.py", "_apply", "placing"),
    *((f"/torch/{each}/", "", "placing") for each in ("distributed", "nn/parallel", "cuda", "optim")),
    ("/accelerate/accelerator.py", "", "placing"),
    ("/ft_worker/training/", "", "placing"),
)
_SHORTEST, _USUAL = 0.005, 0.025  # seconds between two samples
_GIVE_UP_AFTER = 3600.0
_MAX_DEPTH, _MAX_SAMPLES = 16, 10_000


class Sample(NamedTuple):
    lines: tuple[Frame, ...]  # the user's, outermost first
    calls: frozenset[Call]  # below the last of those
    phase: Literal["setup", "after_setup", "resume", "session"]


class StartSampler:
    """The main thread makes it, and calls `end_setup` and `end_step`. The probe's thread calls the rest."""

    def __init__(self) -> None:
        self.seconds = defaultdict[Sample, float](float)
        self.setup_end: tuple[Frame, ...] | None = None  # the user's stack where the group, CUDA or a session began
        self.step_end: tuple[Frame, ...] = ()
        self.ended_at: float | None = None
        self.has_session = False
        self._main, self._roles = threading.get_ident(), dict[CodeType, _Role]()
        self._began = self._sampled_at = monotonic()
        self._resumed_step: int | None = None
        self._last: Sample | None = None

    def pause(self) -> float | None:
        """Return the seconds until the next sample, or None for none: a script may never show a step."""
        age = self._sampled_at - self._began
        interval = max(_SHORTEST, min(age / 200, _USUAL), age / 2000)
        return max(self._sampled_at + interval - monotonic(), 0.0) if age < _GIVE_UP_AFTER else None

    def sample(self) -> None:
        """Native code that holds the GIL delays this until it returns, which is still on the same line."""
        now, stack = monotonic(), current_stacks().get(self._main, [])
        if (ended_at := self.ended_at) is None:
            lines, calls, outer_calls = self._read(stack)
            if self.setup_end is None and (outer_calls & {"group", "fit", "resume"} or active_session.session):
                self.setup_end = lines
            self.has_session |= "resume" in outer_calls or active_session.session is not None
            new = Sample(lines, frozenset(calls), "setup" if self.setup_end is None else "after_setup")
            if self.has_session:
                new = new._replace(phase="resume" if "resume" in outer_calls else "session")
            self._last = new if new in self.seconds or len(self.seconds) < _MAX_SAMPLES else new._replace(lines=())
            self._see_steps_of_session(now, lines)
        if self._last:
            self.seconds[self._last] += max((ended_at or now) - self._sampled_at, 0.0)
        self._sampled_at = now

    def end_setup(self) -> None:
        if self.setup_end is None:
            self.setup_end = self._read(stack_from(sys._getframe(1)))[0]

    def end_step(self) -> None:
        if self.ended_at is None:
            lines, _, calls = self._read(stack_from(sys._getframe(1)))
            if not calls & {"load", "resume"}:  # those step an optimizer only to have it make its state
                self.has_session |= active_session.session is not None
                self.step_end, self.ended_at = lines, monotonic()

    def _see_steps_of_session(self, now: float, lines: tuple[Frame, ...]) -> None:
        """It counts steps that the probe does not see, such as those of a compiled optimizer."""
        with contextlib.suppress(ValueError):  # a batch has ended meanwhile
            if session := active_session.session:
                self._resumed_step = session.steps.total if self._resumed_step is None else self._resumed_step
                if session.steps.total > self._resumed_step and self.ended_at is None:
                    self.step_end, self.ended_at = lines, now

    def _read(self, stack: list[FrameType]) -> tuple[tuple[Frame, ...], set[Call], set[Call]]:
        """Return the user's lines, the calls below the innermost of them, and all calls."""
        lines, inner, calls = list[Frame](), set[Call](), set[Call]()
        for frame in stack:
            if (code := frame.f_code) not in self._roles:
                self._roles[code] = _role_of(code.co_filename, code.co_name)
            if (role := self._roles[code]) == "user":
                lines.append((code.co_filename, frame.f_lineno or 0, code.co_name))
            elif role:
                calls.add(role)
                inner.update(() if lines else [role])
        return tuple(reversed(lines))[:_MAX_DEPTH], inner, calls


def _role_of(file: str, function: str) -> _Role:
    if waiting_call(file, function) in set(SETUP_CALLS) - {"DistributedDataParallel"}:
        return "group"
    if is_user_file(file):
        return None if file.startswith("<") or "/torchinductor_" in file else "user"
    matches = (call for place, name, call in _CALLS if place in file and name in ("", function))
    return None if function == "<module>" else next(matches, None)
