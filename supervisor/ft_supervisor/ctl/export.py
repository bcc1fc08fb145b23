"""`ftctl export`. It only reads checkpoints, so it is safe beside a live job."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ft_supervisor.config import values
from ft_supervisor.ctl import checkpoint_folders
from ft_worker.errors import CheckpointError

_FILES = (".pt", ".pth", ".safetensors")


def export(
    path: Path, target: Path, only: str | None, best: Literal["min", "max"] | None, rank: int | None = None
) -> int:
    """Write a checkpoint as one plain file, or as a folder for `from_pretrained`.

    Unless all of it can be written, raise CheckpointError and leave `target` as it is.
    """
    if not target.absolute().parent.is_dir():
        raise CheckpointError(f"there is no folder {target.parent}")
    import torch
    from safetensors.torch import save_file

    from ft_worker.adapters.transformers import export as for_transformers
    from ft_worker.checkpoint.reader import open_checkpoint

    reader = open_checkpoint(checkpoint_folders.newest(path), best)
    if target.suffix not in _FILES:
        try:
            recipe = for_transformers.read_recipe(reader.path)
        except CheckpointError as error:
            raise CheckpointError(f"{target} must end in .pt or .safetensors. It cannot be a folder: {error}") from None
        if only not in (None, "model"):
            raise CheckpointError(f"a folder holds only the model. For {only!r}, name a .pt or .safetensors file")
        with _replacing(target.resolve()) as partial:
            if target.exists() and not (target.is_dir() and not os.listdir(target)):
                raise CheckpointError(f"{target} is there already, and is not an empty folder")
            partial.mkdir()
            for_transformers.write_folder(reader, rank, recipe, partial)
        return 0
    whole = reader.read_state(rank)
    if only is not None and only not in whole:
        hint = f"; did you mean {values.nearest(only, whole)}?" if whole else ""
        raise CheckpointError(f"the checkpoint has no state {only!r}{hint}")
    state = whole if only is None else whole[only]
    with _replacing(target) as partial:
        if target.suffix == ".safetensors":
            tensors = {key: each for key, each in _leaves(state) if isinstance(each, torch.Tensor)}
            save_file(for_transformers.unshared(tensors), partial, metadata={"format": "pt"})
        else:
            torch.save(state, partial)
    return 0


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yield where to write a file or a folder, which then takes the place of `target`."""
    partial = target.parent / f".{target.name}.{os.getpid()}.partial"
    os.umask(umask := os.umask(0o077))
    try:
        yield partial
        for each in filter(Path.is_file, [partial, *partial.rglob("*")]):
            with open(each, "rb") as written:
                os.fsync(written.fileno())
            with contextlib.suppress(PermissionError):  # some mounts have one mode for all files
                each.chmod(0o666 & ~umask)  # safetensors makes its files private
        partial.replace(target)
    except CheckpointError:
        raise
    except Exception as error:  # safetensors and torch each have their own exception for a full disk
        raise CheckpointError(f"cannot write {target}: {' '.join(str(error).split())}") from error
    finally:
        if partial.is_dir():
            shutil.rmtree(partial)
        partial.unlink(missing_ok=True)


def _leaves(value: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), value
