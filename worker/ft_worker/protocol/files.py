"""The small files in a run folder that both the launcher and the ranks use."""

import os
import secrets
from pathlib import Path

FINISHED = "finished"  # it is there once the job's script has run to its end
LAUNCH = "launch.json"  # its "run_id" is what `--ft-run-id` takes to go on with the job


def write(path: Path, text: str) -> None:
    """Replace the file whole. Only its owner can read it, since a digest of a short secret is as good as the secret."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    with open(os.open(scratch, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
    scratch.replace(path)
