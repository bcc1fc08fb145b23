"""Writes the small files that the launcher and the ranks keep, and makes the digests that name and compare them."""

import contextlib
import os
import stat
import zlib

# In a run folder.
AGREED = "agreed.json"  # the values that ranks have proposed, such as the time in the name of Hydra's folder
FINISHED = "finished"  # it is there once the job's script has run to its end
LAUNCH = "launch.json"  # its "run_id" is what `--ft-run-id` takes to go on with the job

# In the folder of the launcher's socket.
COMPILED = "compiled"  # it has a folder for each of the node's ranks, with what that has compiled
HUB_RESULTS = "hub"  # it has a file for each call with which a `Trainer` script has fetched a model's files


def open_private(path: str, flags: int) -> int:
    """An `opener` for a file that only its owner can read, since a digest of a short secret is as good as that."""
    fd = os.open(path, flags, 0o600)
    with contextlib.suppress(OSError):  # it may be older, and another user's
        if stat.S_ISREG(mode := os.fstat(fd).st_mode) and mode & 0o077:
            os.fchmod(fd, 0o600)
    return fd


def write_atomically(
    path: str | os.PathLike[str], content: str | bytes, *, is_private: bool = True, make_folder: bool = False
) -> None:
    """Replace a file by a rename, so that a reader sees all of the old one or all of the new one."""
    if make_folder:
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    scratch = f"{os.fspath(path)}.{os.urandom(4).hex()}"
    try:
        with open(scratch, "xb", opener=open_private if is_private else None) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        os.replace(scratch, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        raise


def digest(value: object) -> str:
    """Return the CRC-32 of bytes, or of `ascii(value)`, in eight hex digits. These are stored: do not change them."""
    return f"{zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode()):08x}"
