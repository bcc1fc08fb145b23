"""The folder that holds each run's log folder where no `--log-dir` is given."""

import os
import stat
import tempfile
import zlib

from ft_supervisor.config.values import BadInput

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


def make_private(folder: str) -> None:
    """Raise OSError if it cannot be made, or somebody else has made it."""
    os.makedirs(folder, 0o700, exist_ok=True)
    found = os.lstat(folder)
    if found.st_uid != os.geteuid() or not stat.S_ISDIR(found.st_mode):
        raise PermissionError(0, "it is another user's")
    os.chmod(folder, 0o700)
