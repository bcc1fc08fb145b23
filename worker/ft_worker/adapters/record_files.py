"""The adapters' small files. Each has a copy among the launcher's own, in case its folder is removed under the job."""

import contextlib
import fcntl
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from ft_worker.protocol import client, env_vars, files


def write(path: Path, text: str) -> None:
    files.write(path, text)
    _keep_copy(path, text)


def read(path: Path) -> str:
    text = path.read_text()
    _keep_copy(path, text)
    return text


def mend() -> None:
    """Write again what has gone."""
    for copy in copies.glob("*.json") if (copies := _copies()) else ():
        with contextlib.suppress(OSError):
            path, text = json.loads(copy.read_text())
            if not os.path.exists(path):
                files.write(Path(path), text)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep the rank's other processes out, with the files as they were left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a") as lock:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(lock, fcntl.LOCK_EX)
        mend()
        yield


def _keep_copy(path: Path, text: str) -> None:
    if (copies := _copies()) is not None:
        with contextlib.suppress(OSError):
            copies.mkdir(exist_ok=True)
            files.write(copies / f"{zlib.crc32(os.fsencode(path)):08x}.json", json.dumps([str(path), text]))


def _copies() -> Path | None:
    return Path(os.environ[env_vars.SOCKET]).with_name("notes") if client.is_supervised() else None
