"""`ftctl export`: a checkpoint as one plain file."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from ft_supervisor.config import values
from ft_worker.checkpoint.manifest import CheckpointError


def add_command(commands: Any) -> None:
    meaning = "write a checkpoint as one file, for torch.load or, with its tensors only, for safetensors"
    parser = commands.add_parser("export", help=meaning, description=meaning)
    parser.add_argument("path", type=Path, help="a checkpoint, or a folder, of which the newest valid one is taken")
    parser.add_argument("file", type=Path, help="ends in .pt or .safetensors")
    parser.add_argument("--only", metavar="NAME", help="one entry of Run's state, such as model")
    parser.add_argument("--best", choices=["min", "max"], help="take the checkpoint with this metric instead")
    parser.add_argument("--rank", type=int, metavar="N", help="take this rank's part, such as a stage of a pipeline")
    parser.set_defaults(act=_export)


def _export(arguments: argparse.Namespace) -> int:
    export(arguments.path, arguments.file, arguments.only, arguments.best, arguments.rank)
    return 0


def export(
    source: Path, target: Path, only: str | None, best: Literal["min", "max"] | None, rank: int | None = None
) -> None:
    """Raise CheckpointError, and leave `target` as it was, unless the whole file can be written."""
    if target.suffix not in (".pt", ".pth", ".safetensors"):
        raise CheckpointError(f"{target} must end in .pt or .safetensors")
    if not target.absolute().parent.is_dir():
        raise CheckpointError(f"there is no folder {target.parent}")
    import torch

    from ft_worker import load_checkpoint

    state = load_checkpoint(source, best=best, rank=rank)
    if only is not None:
        if only not in state:
            hint = f"; did you mean {values.nearest(only, state)}?" if state else ""
            raise CheckpointError(f"the checkpoint has no state {only!r}{hint}")
        state = state[only]
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        if target.suffix == ".safetensors":
            from safetensors.torch import save_file

            tensors, seen = {}, set()
            for key, each in _leaves(state):
                if isinstance(each, torch.Tensor):
                    dense = each.to_dense().contiguous()
                    tensors[key] = dense.clone() if dense.data_ptr() in seen else dense  # it refuses tied weights
                    seen.add(dense.data_ptr())
            save_file(tensors, partial, metadata={"format": "pt"})
        else:
            torch.save(state, partial)
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except Exception as error:  # safetensors and torch each have their own for a full disk
        raise CheckpointError(f"cannot write {target}: {' '.join(str(error).split())}") from error
    finally:
        partial.unlink(missing_ok=True)


def _leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
