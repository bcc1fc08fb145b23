"""The adapters' small files. Each has a copy among the launcher's own, in case its folder is removed under the job."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ft_worker.checkpoint import disk
from ft_worker.protocol import client, env_vars, files


def write(path: Path, text: str) -> None:
    disk.retry(path, lambda: _write_if_changed(path, text))
    _keep_copy(path, text)


def read(path: Path) -> str:
    text = disk.retry(path, path.read_text)
    _keep_copy(path, text)
    return text


def restore_missing() -> None:
    """Write again, from their copies, the files that have been removed."""
    for copy in copies.glob("*.json") if (copies := _copies()) else ():
        with contextlib.suppress(OSError):
            path, text = json.loads(copy.read_text())
            if not disk.exists(path):
                files.write_atomically(path, text, make_folder=True)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep the rank's other processes out, and restore any file that has been removed."""
    disk.retry(path.parent, lambda: path.parent.mkdir(parents=True, exist_ok=True))
    with disk.retry(path, lambda: open(path, "a")) as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(lock, fcntl.LOCK_EX)
        restore_missing()
        yield


def _keep_copy(path: Path, text: str) -> None:
    if (copies := _copies()) is not None:
        with contextlib.suppress(OSError):
            copies.mkdir(exist_ok=True)
            _write_if_changed(copies / f"{files.digest(os.fsencode(path))}.json", json.dumps([str(path), text]))


def _write_if_changed(path: Path, text: str) -> None:
    """A restart would write most files as they are, and on ext4 a rename over a file waits for the disk."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == text.encode():
            return
    files.write_atomically(path, text, make_folder=True)


def _copies() -> Path | None:
    return Path(os.environ[env_vars.SOCKET]).with_name("notes") if client.is_supervised() else None
