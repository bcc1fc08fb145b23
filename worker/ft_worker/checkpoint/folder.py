"""A folder of checkpoints: their names, and the renames by which they appear and disappear whole."""

import os
import re
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ft_worker.checkpoint.manifest import MANIFEST, CheckpointError

# A step is saved again when the state changed without an optimizer step. The serial number keeps both until the
# second is whole, since a directory cannot be replaced in one rename.
_NAME = re.compile(r"step-(\d+)(?:\.(\d+))?")
_SCRATCH = ".ft-partial-"
_SET_ASIDE = ".damaged-"


class Entry(NamedTuple):
    step: int
    serial: int
    path: Path


def entries(folder: Path) -> list[Entry]:
    """Return the folder's checkpoints, the newest first."""
    matches = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
    return sorted((Entry(int(match[1]), int(match[2] or 0), folder / match[0]) for match in matches), reverse=True)


def locate(path: Path) -> list[Path]:
    """Return the checkpoint at `path`, or those in the folder at `path`, the newest first."""
    if (path / MANIFEST).exists() or (_NAME.match(path.name) and path.is_dir() and not entries(path)):
        return [path]
    try:
        return [entry.path for entry in entries(path)]
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def create(folder: Path) -> None:
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        _sync(each.parent)


def scratch_path(folder: Path) -> Path:
    return folder / f"{_SCRATCH}{secrets.token_hex(6)}"


def commit(scratch: Path, step: int) -> Path:
    """Make a finished scratch directory the newest checkpoint of `step`."""
    folder = scratch.parent
    serial = max((entry.serial + 1 for entry in entries(folder) if entry.step == step), default=0)
    path = folder / (f"step-{step:08d}.{serial}" if serial else f"step-{step:08d}")
    _sync(scratch)
    scratch.rename(path)
    _sync(folder)
    return path


def prune(folder: Path, kept: Collection[Entry]) -> None:
    for entry in entries(folder):
        if entry not in kept:
            entry.path.rename(scratch_path(folder))  # a half-deleted checkpoint must not have a checkpoint's name
    clear_scratch(folder)


def clear_scratch(folder: Path) -> None:
    for path in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


def set_aside(checkpoint: Path) -> Path:
    """Rename a damaged checkpoint, so that it is kept for a person to look at but no longer counts."""
    return checkpoint.rename(checkpoint.with_name(f"{checkpoint.name}{_SET_ASIDE}{secrets.token_hex(3)}"))


def set_aside_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"step-*{_SET_ASIDE}*"))


def _sync(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
