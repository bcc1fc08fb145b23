"""The start of a branch: its own copy of the checkpoint from which it sets out, in a subfolder of its folder.

It stands in for step 0, so it is loaded only where the branch has no state of its own. The parent may then remove the
original at any time. The files are hard links where that is possible, and nothing ever writes to them.
"""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ft_worker.checkpoint import disk, folder, rollbacks
from ft_worker.checkpoint.manifest import MANIFEST, Manifest
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.errors import CheckpointError

START, _NEW, _ORIGIN = "ft-start", ".ft-start.new", "origin.json"


class Origin(NamedTuple):
    """What a start has been made from."""

    given: str  # as `start_from`
    parts: list[str] | None  # None for all the state
    launch: str | None
    checkpoint: str = ""
    step: int = 0  # at which the branch begins
    rollbacks: Sequence[Rollback] = ()  # that it has from its parent


def origin_of(root: Path) -> Origin | None:
    """Return None unless the folder is a branch's."""
    try:
        return msgspec.json.decode(disk.retry(path := root / START / _ORIGIN, path.read_bytes), type=Origin)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise CheckpointError(f"{path} is damaged ({error}). Remove {path.parent} to have it made again") from None


def prepare(root: Path, asked: Origin, checkpoint: Path) -> tuple[Path, Origin]:
    """Copy a checkpoint to a place from which it can be tried, before `commit` makes it the start."""
    manifest, origin = Manifest.read(checkpoint), asked._replace(checkpoint=str(checkpoint))
    if asked.parts is None:
        origin = origin._replace(step=manifest.step, rollbacks=_rollbacks_ahead_of(checkpoint, manifest))
    discard(root)
    (scratch := root / _NEW).mkdir()
    for name in (*manifest.files, MANIFEST):
        try:
            os.link(checkpoint / name, scratch / name)
        except OSError:  # another file system, or another user's file
            with open(shutil.copyfile(checkpoint / name, scratch / name), "rb") as copy:
                os.fsync(copy.fileno())
    with open(scratch / _ORIGIN, "wb") as file:
        file.write(msgspec.json.encode(origin))
        file.flush()
        os.fsync(file.fileno())
    folder.sync(scratch)
    return scratch, origin


def discard(root: Path) -> None:
    shutil.rmtree(root / _NEW, ignore_errors=True)


def commit(root: Path) -> None:
    (root / START / _ORIGIN).unlink(missing_ok=True)
    shutil.rmtree(root / START, ignore_errors=True)
    (root / _NEW).rename(root / START)
    folder.sync(root)


def _rollbacks_ahead_of(checkpoint: Path, manifest: Manifest) -> list[Rollback]:
    """The parent may have skipped batches since, which the branch must skip too if it is to end on the same bits."""
    known = max(rollbacks.read(checkpoint.resolve().parent).of(manifest.lineage), manifest.rollbacks, key=len)
    number = rollbacks.abandoned_by(known, manifest.step, manifest.rollbacks)
    return known[: number - 1] if number else known
