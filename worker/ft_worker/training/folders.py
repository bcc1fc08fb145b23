"""Refuses a folder in which checkpoints would be lost or missed."""

import contextlib
import re
import shlex
from pathlib import Path

from ft_worker.checkpoint import folder as checkpoint_folder
from ft_worker.checkpoint.manifest import CheckpointError

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:+/")  # `pathlib` drops one of the two slashes
_STEP = re.compile(r"step-\d+(\.\d+)?")


def check(name: str, path: Path | None = None) -> None:
    """Raise CheckpointError unless `name`, as the script has spelled it, can be a folder of checkpoints."""
    if _URL.match(name):
        raise CheckpointError(
            f"the folder {name.partition('?')[0].rpartition('@')[2]} is a URL, and checkpoints can only be kept on a "
            'file system. Give a path, such as "checkpoints", on a disk that outlasts the job'
        )
    path = path or Path(name).absolute()
    if not has_checkpoints(path) and (
        checkpoint_folder.is_checkpoint(path) or (_STEP.fullmatch(path.name) and has_checkpoints(path.parent))
    ):
        source = shlex.quote(str(path)) if path.exists() else f"{shlex.quote(str(path.parent))}/step-NNNNNNNN"
        raise CheckpointError(
            f"{path} names one checkpoint, and not a folder of them. To resume from the newest, give the folder "
            f"{path.parent}. To go back to this one, run `mkdir earlier && cp -r {source} earlier/`, "
            'and give the folder "earlier"'
        )


def has_checkpoints(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(checkpoint_folder.entries(path))
    return False
