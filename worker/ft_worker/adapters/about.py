"""State of older releases, which has an entry "about" in the place of an identity."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ft_worker.checkpoint import tree
from ft_worker.checkpoint.manifest import CheckpointError
from ft_worker.protocol.reports import report


def without_about(saved: Mapping[str, Any], model: Callable[[], str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Check what it allows to be checked, and return the other entries."""
    if "about" in saved:
        about = tree.join(saved["about"], lambda _: None)
        if about["model"] != (ours := model()):
            raise CheckpointError(
                f"it is the state of {about['model']}, and this fit trains {ours}. "
                "To start anew, use another --ft-run-id or folder"
            )
        for name, before in about["numbers"].items():
            if type(now := settings.get(name)) in (int, float, bool) and repr(now) != repr(before):
                report("notice", text=f"{name} is {now}, but the state that resumes was made with {before}.")
    return {name: each for name, each in saved.items() if name != "about"}


def describe(module: torch.nn.Module, optimizers: str) -> str:
    parameters = dict(module.named_parameters())
    digest = zlib.crc32(repr([(key, tuple(each.shape)) for key, each in parameters.items()]).encode())
    size = sum(each.numel() for each in parameters.values())
    return f"{type(module).__name__} ({size} parameters, shapes {digest:08x}, with {optimizers})"
