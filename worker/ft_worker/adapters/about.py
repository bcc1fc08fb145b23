"""What a saved state was made for, so that another model never loads it and a changed setting is pointed out."""

import shlex
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.checkpoint.parts import Part
from ft_worker.protocol.reports import report


class About(Part):
    """It goes into the state as "about"."""

    def __init__(self, model: str, settings: Any, *, is_first_rank: bool) -> None:
        items = settings.items() if isinstance(settings, Mapping) else ()
        numbers = {str(name): value for name, value in items if type(value) in (int, float, bool)}
        # Of rank 0 alone, since Lightning's launcher gives the others more arguments.
        super().__init__({"model": model, "numbers": numbers, "command": shlex.join(sys.argv) if is_first_rank else ""})

    def give(self) -> Any:
        return self.owner

    def take(self, state: Any) -> None:
        pass

    def check(self, saved: Mapping[str, Any]) -> None:
        if "about" not in saved:
            return
        theirs, ours = tree.join(saved["about"], lambda _: None), self.owner
        if theirs["model"] != ours["model"]:
            raise CheckpointError(
                f"it is the state of {theirs['model']}, and this fit trains {ours['model']}. "
                "To start anew, use another run id or folder"
            )
        for name, value in ours["numbers"].items():
            if repr(before := theirs["numbers"].get(name, value)) != repr(value):
                _say_changed(f"the hyperparameter {name}", value, before)
        if ours["command"] and theirs["command"] not in ("", ours["command"]):
            _say_changed("the command", f"`{ours['command']}`", f"`{theirs['command']}`")


def describe(module: torch.nn.Module, optimizers: str) -> str:
    parameters = dict(module.named_parameters())
    digest = zlib.crc32(repr([(key, tuple(each.shape)) for key, each in parameters.items()]).encode())
    size = sum(each.numel() for each in parameters.values())
    return f"{type(module).__name__} ({size} parameters, shapes {digest:08x}, with {optimizers})"


def _say_changed(what: str, now: object, before: object) -> None:
    text = f"{what} is {now}, but the state that resumes was made with {before}"
    report("notice", text=f"{text}. To start anew, use another run id or folder.")
