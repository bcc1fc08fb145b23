"""The checks that read or write a file: checkpoint folders, the user's paths, and the state of RDMA links."""

import errno
import glob
import os
import tempfile
from pathlib import Path

from ft_supervisor.health.check import HEALTHY, Answer

_LINK_STATES = "/sys/class/infiniband/*/ports/*/state"
# What a broken mount gives. A full disk or a lack of rights would be the same on any other node.
_BROKEN = {errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.ENODEV}


def try_writing(folder: Path) -> Answer:
    try:
        # No fsync, which would wait for all that others have written to the disk.
        with tempfile.NamedTemporaryFile(prefix=".ft-health-", dir=folder, buffering=0) as file:
            file.write(b".")
    except FileNotFoundError:
        return HEALTHY  # the next save makes it again
    except OSError as error:
        reason = f"the checkpoint folder {folder} cannot be written: {error.strerror}"
        return Answer("unhealthy" if error.errno in _BROKEN else "unknown", reason)
    return HEALTHY


def try_reading(path: str) -> Answer:
    try:
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                next(entries, None)
        else:
            with open(path, "rb", buffering=0) as file:
                file.read(1)
    except OSError as error:
        return Answer("unhealthy", f"{path} cannot be read: {error.strerror}")
    return HEALTHY


class Links:
    """A link that has been active must still be. Many nodes have ports with no cable."""

    def __init__(self, template: str) -> None:
        self._paths = sorted(glob.glob(glob.escape(template).replace("{nic}", "*") or _LINK_STATES))
        self._were_active: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._paths)

    def look(self) -> Answer:
        states = {path: _state_in(path) for path in self._paths}
        self._were_active |= {path for path, state in states.items() if state == "ACTIVE"}
        lost = [f"{path} is {states[path]}" for path in sorted(self._were_active) if states[path] != "ACTIVE"]
        return Answer("unhealthy", f"a link that was active is not any more: {', '.join(lost)}") if lost else HEALTHY


def _state_in(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").rpartition(":")[2].strip()  # such as "4: ACTIVE"
    except OSError:
        return "unreadable"
