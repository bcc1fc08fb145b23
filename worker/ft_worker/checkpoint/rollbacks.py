"""A training's rollbacks: the file that lists them, and the states that they abandon.

Each snapshot and checkpoint carries the rollbacks that it has *seen*: those from before its attempt resumed. It is
*abandoned* if a later one goes back to a step below its own. The file is the only thing that a rollback must write, so
a kill leaves the rollback either whole or not begun. Abandoned checkpoints are renamed next, or else at the resume.
"""

import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ft_worker.checkpoint import disk, folder
from ft_worker.checkpoint.folder import Entry
from ft_worker.errors import CheckpointError
from ft_worker.protocol.messages import Rollback as Rollback

if TYPE_CHECKING:  # it imports torch
    from ft_worker.snapshot.contents import Metadata

FILE = "ft-rollbacks.json"


class History(NamedTuple):
    """What the file says. It is about the last training that has gone back in this folder."""

    lineage: str = ""
    written: float = 0.0
    rollbacks: Sequence[Rollback] = ()
    unlogged: int = 0  # the last so many were made while the job was stopped, and are in no event log yet

    def of(self, lineage: str, entries: Iterable[Entry] = ()) -> list[Rollback]:
        """Return a training's rollbacks. Its checkpoints know them too, so one can be copied without the file."""
        seen = [each.manifest.rollbacks for each in entries if each.manifest and each.manifest.lineage == lineage]
        return max([list(self.rollbacks) if lineage == self.lineage else [], *seen], key=len)

    def abandons(self, step: int, snapshot: "Metadata") -> int:
        """Return as `abandoned_by` does."""
        return abandoned_by(self.of(snapshot["lineage"]), step, from_text(snapshot["rollbacks"]))


def abandoned_by(rollbacks: Sequence[Rollback], step: int, seen: Sequence[Rollback]) -> int:
    """Return the number of the rollback that has abandoned a state of `step`, counted from 1. Return 0 if none has."""
    unseen = enumerate(rollbacks[len(seen) :], len(seen) + 1)
    return next((number for number, each in unseen if step > each.to_step), 0)


def skips(rollbacks: Iterable[Rollback]) -> dict[int, int]:
    """Return how many batches are passed over after each step that has any."""
    found: dict[int, int] = {}
    for each in rollbacks:
        found = {step: count for step, count in found.items() if step <= each.to_step}
        if each.skip:
            found[each.to_step] = found.get(each.to_step, 0) + each.skip
    return found


def earliest(asked: Iterable[Rollback | None]) -> Rollback | None:
    """Return the one that goes furthest back. They may have come from other ranks, as lists.

    A tie goes to the first that was found, and then to one that names a rank, so that no race decides it.
    """
    found = (Rollback(*each) for each in asked if each)
    return min(found, key=lambda each: (each.to_step, each.from_step, each.rank is None, each.rank), default=None)


def as_text(rollbacks: Sequence[Rollback]) -> str:
    return json.dumps(rollbacks)


def from_text(text: str) -> list[Rollback]:
    return msgspec.convert(json.loads(text), list[Rollback])


def read(root: Path) -> History:
    """Raise rather than overlook the file, or the job would jump forward to an abandoned checkpoint."""
    try:
        content = json.loads(disk.retry(root / FILE, (root / FILE).read_bytes))
        listed = [Rollback(**each) for each in content["rollbacks"]]
        return msgspec.convert([content["lineage"], content["written"], listed, content["unlogged"]], History)
    except (FileNotFoundError, NotADirectoryError):
        return History()
    except (PermissionError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise CheckpointError(
            f"{root / FILE} cannot be read ({error}). Repair it, or remove it to resume from the newest checkpoint"
        ) from error


def write(root: Path, lineage: str, rollbacks: Sequence[Rollback], unlogged: int = 0) -> None:
    """Only the holder of the folder's lock may call it."""
    listed = [each._asdict() for each in rollbacks]
    content = {"lineage": lineage, "written": time.time(), "rollbacks": listed, "unlogged": unlogged}

    def replace() -> None:
        with open(scratch := root / f".{FILE}.new", "w") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(root / FILE)
        folder.sync(root)

    disk.retry(root / FILE, replace)
