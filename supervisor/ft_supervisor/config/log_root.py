"""The folder that holds each run's log folder where no `--log-dir` is given."""

import os
import tempfile
import zlib

from ft_supervisor.errors import BadInput
from ft_supervisor.processes.listener import make_private

USUAL = "ft_logs"


def find() -> str:
    """For a reader, who may be looking at logs that others have written."""
    return root if os.path.isdir(root := choose()) else USUAL


def choose() -> str:
    """Where the working directory cannot be written, it is a temporary folder that stands for that directory."""
    if os.access(USUAL if os.path.isdir(USUAL) else ".", os.W_OK | os.X_OK):
        return USUAL
    return os.path.join(tempfile.gettempdir(), f"{USUAL}-{os.geteuid()}-{zlib.crc32(os.fsencode(os.getcwd())):08x}")


def make(root: str) -> None:
    """Raise BadInput unless a temporary one is this user's alone, since anybody can work its name out."""
    try:
        make_private(root)
    except OSError as error:
        raise BadInput(f"cannot use {root} for the logs: {error.strerror}. Choose a folder with --log-dir") from None
