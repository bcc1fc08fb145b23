"""The checkpoints that a script has its framework write, which a rollback must take out of the script's way.

Left where they are, a restarted script would load them as its newest, write over them, or delete newer ones in their
favour. So each is noted in a file in the training's folder, and an abandoned one is moved into a subfolder beside it.
"""

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from ft_worker.checkpoint import disk, rollbacks
from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.protocol import files

_LIST, _ABANDONED = ".ft-script-checkpoints", "_abandoned-"  # Trainer pushes no name with an underscore to the Hub


def note(root: Path, checkpoint: str | os.PathLike[str], step: int, seen: Sequence[Rollback]) -> None:
    """Call it on one rank, before the checkpoint is written."""
    with contextlib.suppress(OSError), open(root / _LIST, "a") as file:
        file.write("\n" + json.dumps([os.path.abspath(checkpoint), step, len(seen)]))


def abandon(root: Path, known: Sequence[Rollback]) -> None:
    """Move those that the training's rollbacks abandon, and forget them and all that are gone."""
    if not (known and disk.exists(root / _LIST)):
        return
    noted: dict[str, tuple[int, int]] = {}
    for line in (root / _LIST).read_text().splitlines():
        with contextlib.suppress(ValueError):  # a kill has cut it off
            name, step, seen = json.loads(line)
            noted[name] = step, seen
    kept = ""
    for name, (step, seen) in noted.items():
        if os.path.lexists(path := Path(name)) and (number := rollbacks.abandoned_by(known, step, known[:seen])):
            while os.path.lexists(target := path.parent / f"{_ABANDONED}{number}" / path.name):
                number += 1  # another training's
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        elif os.path.lexists(path):
            kept += "\n" + json.dumps([name, step, seen])
    files.write_atomically(root / _LIST, kept, is_private=False)


def moved_from(parent: Path) -> set[str]:
    """Return the names of those that have been moved out of a folder."""
    return {each.name for place in disk.glob(parent, f"{_ABANDONED}*") for each in disk.glob(place, "*")}
