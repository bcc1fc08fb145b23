"""Tells from the stack who is iterating a DataLoader."""

import dis
import enum
import functools
import inspect
import itertools
import re
import sys
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from ft_worker.protocol import user_code

_HOOKS = re.compile(r"ft_worker\.(torch_private|faults|training\.second_loaders)")
_WRAPPERS = re.compile(r"(torch|accelerate|tqdm)\b|.*\.combined_loader$")
_FRAMEWORKS = re.compile(r"(lightning|pytorch_lightning|transformers|ft_worker\.adapters)\b")
_TRAINING = re.compile(r"ft_worker\.(data\.|adapters\.\w+\.dataloader)")


class Role(enum.Enum):
    TRAINING = enum.auto()  # the loop's own loader, which a resume begins at its position
    WRAPPED = enum.auto()  # inside the loop's own loader, which a resume reads again from its start
    TRAINER = enum.auto()  # Trainer's loader, which keeps its workers' states itself
    EVALUATION = enum.auto()  # any other that a framework reads
    SCRIPT = enum.auto()


class Caller(NamedTuple):
    role: Role
    frame: FrameType  # that has called the loader
    generator: FrameType | None  # the outermost of the generators that have

    @property
    def is_accelerate(self) -> bool:
        return _module_of(self.frame) == "accelerate.data_loader"


def find() -> Caller:
    frames = _frames()
    generators = list(itertools.takewhile(_is_scripts_generator, frames))
    return Caller(_role_in(frames), frames[0], generators[-1] if generators else None)


def scripts_generators() -> list[FrameType]:
    """Return the script's own among the generators that have called the loader."""
    generators = itertools.takewhile(_is_scripts_generator, _frames())
    return [each for each in generators if user_code.is_user_file(each.f_code.co_filename)]


def name_of(generator: FrameType) -> str:
    return f"{_module_of(generator)}.{generator.f_code.co_name}"


def numbers_in(generator: FrameType) -> dict[str, int]:
    """Return the variables with which one of the script's generators may count its passes."""
    is_scripts = user_code.is_user_file(generator.f_code.co_filename)
    return {name: value for name, value in generator.f_locals.items() if type(value) is int} if is_scripts else {}


def prefetcher(caller: Caller, *, has_fetched_before: bool) -> str:
    """Return the class of an object that takes a batch as it is made, and so keeps one ahead, or ""."""
    frames = [each for each in (caller.frame, caller.frame.f_back) if each and each.f_code.co_varnames[:1] == ("self",)]
    if frames[:1] != [caller.frame] or not (
        has_fetched_before or any(each.f_code.co_name == "__init__" for each in frames)
    ):
        return ""
    kind = type(caller.frame.f_locals.get("self"))
    return kind.__name__ if hasattr(kind, "__next__") or hasattr(kind, "next") else ""


def takes_empty_pass(caller: Caller) -> bool:
    """Whether a generator loops over the loader, and would go on to its next pass if that had no batch."""
    frames = (caller.frame, caller.generator) if caller.generator else ()
    return bool(frames) and not may_raise(caller) and all("next" not in each.f_code.co_names for each in frames)


def may_raise(caller: Caller) -> bool:
    """Whether it is a generator that may object to a pass with no batch."""
    return caller.generator is not None and _has_raise(caller.generator.f_code)


@functools.cache
def _has_raise(code: CodeType) -> bool:
    return any(each.opname == "RAISE_VARARGS" for each in dis.get_instructions(code))


def _frames() -> list[FrameType]:
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return [each for each in stack if not _HOOKS.match(_module_of(each))]


def _is_scripts_generator(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) and not _module_of(frame).startswith("ft_worker.")


def _role_in(frames: list[FrameType]) -> Role:
    modules = list(map(_module_of, frames))
    if (at := next((at for at, each in enumerate(modules) if _TRAINING.match(each)), None)) is not None:
        if ".transformers." in modules[at]:
            return Role.TRAINER
        return Role.WRAPPED if at else Role.TRAINING
    caller = next((each for each in modules if not _WRAPPERS.match(each)), "")
    return Role.EVALUATION if _FRAMEWORKS.match(caller) else Role.SCRIPT


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
