"""The folder that holds each run's log folder where no `--log-dir` is given."""

import os
import tempfile

from ft_supervisor.errors import BadInput
from ft_supervisor.processes.listener import make_private
from ft_worker.protocol import files

DEFAULT = "ft_logs"


def choose() -> str:
    """Return the folder in which to write logs. It is a temporary one if the working directory cannot be written."""
    if os.access(DEFAULT if os.path.isdir(DEFAULT) else ".", os.W_OK | os.X_OK):
        return DEFAULT
    return os.path.join(tempfile.gettempdir(), f"{DEFAULT}-{os.geteuid()}-{files.digest(os.fsencode(os.getcwd()))}")


def make(root: str) -> None:
    """Raise BadInput unless a temporary one is this user's alone, since anybody can work its name out."""
    try:
        make_private(root)
    except OSError as error:
        raise BadInput(f"cannot use {root} for the logs: {error.strerror}. Choose a folder with --log-dir") from None
