"""What a health check is, and what it answers."""

import errno
import glob
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ft_supervisor.processes.loop import Loop
from ft_supervisor.processes.spawn import HelperProcess


class CheckResult(NamedTuple):
    verdict: Literal["healthy", "unhealthy", "unknown"]
    reason: str = ""


HEALTHY = CheckResult("healthy")


class Check(Protocol):
    name: str

    def start(self) -> None:
        """Never blocks."""

    def answer(self) -> CheckResult | None:
        """Return None until there is one. Its arrival wakes the event loop."""

    def abandon(self) -> None:
        """Nobody waits for the answer any more."""


# A check that makes system calls, which a file system or a driver may never return from.


_BETWEEN_LOOKS = 0.1


class ThreadedCheck:
    def __init__(self, name: str, look: Callable[[], CheckResult], patience: float, loop: Loop) -> None:
        """Links flap and file servers fail over, so "unhealthy" counts only once it has lasted for `patience`."""
        self.name, self._look, self._patience = name, look, patience
        self._answer: CheckResult | None = None
        self._is_running = False
        self._bell = os.eventfd(0, os.EFD_CLOEXEC)
        loop.watch(self._bell, self._hear)

    def start(self) -> None:
        if not self._is_running:  # a thread that still hangs answers for this time too
            self._answer, self._is_running = None, True
            threading.Thread(target=self._run, name="ft-health", daemon=True).start()

    def answer(self) -> CheckResult | None:
        return None if self._is_running else self._answer

    def abandon(self) -> None:
        """A thread cannot be killed."""

    def _run(self) -> None:
        deadline = time.monotonic() + self._patience
        while (answer := self._look()).verdict == "unhealthy" and time.monotonic() < deadline:
            time.sleep(_BETWEEN_LOOKS)
        self._answer = answer
        os.eventfd_write(self._bell, 1)

    def _hear(self) -> None:
        os.eventfd_read(self._bell)
        self._is_running = False


# The user's own check: a shell command, whose exit code is the answer.


_CANNOT_TELL = 3  # as with Nagios plug-ins
_SHELLS_OWN = 126  # and above: not runnable, not found, or ended by a signal


class CommandCheck:
    name = "the command"

    def __init__(self, command: str, loop: Loop) -> None:
        self._command, self._loop = command, loop
        self._run: HelperProcess | OSError | None = None

    def start(self) -> None:
        try:
            self._run = HelperProcess(["/bin/sh", "-c", f"exec </dev/null; {self._command}"], self._loop)
        except OSError as error:
            self._run = error

    def answer(self) -> CheckResult | None:
        if isinstance(self._run, OSError):
            return CheckResult("unknown", f"it cannot be started: {self._run.strerror}")
        if self._run is None or (status := self._run.status) is None:
            return None
        if status == 0:
            return HEALTHY
        how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
        said = f": {line.removesuffix('.')}" if (line := self._run.last_line) else ""
        is_clear = 0 < status < _SHELLS_OWN and status != _CANNOT_TELL
        return CheckResult("unhealthy" if is_clear else "unknown", f"--ft-health-command {how}{said}")

    def abandon(self) -> None:
        if isinstance(self._run, HelperProcess):
            self._run.kill()


# The checks that read or write a file: checkpoint folders, the user's paths, and the state of RDMA links.


_LINK_STATES = "/sys/class/infiniband/*/ports/*/state"
# What a broken mount gives. A full disk or a lack of rights would be the same on any other node.
_BROKEN = {errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.ENODEV}


def try_writing(folder: Path) -> CheckResult:
    try:
        # No fsync, which would wait for all that others have written to the disk.
        with tempfile.NamedTemporaryFile(prefix=".ft-health-", dir=folder, buffering=0) as file:
            file.write(b".")
    except FileNotFoundError:
        return HEALTHY  # the next save makes it again
    except OSError as error:
        reason = f"the checkpoint folder {folder} cannot be written: {error.strerror}"
        return CheckResult("unhealthy" if error.errno in _BROKEN else "unknown", reason)
    return HEALTHY


def try_reading(path: str) -> CheckResult:
    try:
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                next(entries, None)
        else:
            with open(path, "rb", buffering=0) as file:
                file.read(1)
    except OSError as error:
        return CheckResult("unhealthy", f"{path} cannot be read: {error.strerror}")
    return HEALTHY


class Links:
    """A link that has been active must still be. Many nodes have ports with no cable."""

    def __init__(self, template: str) -> None:
        self._paths = sorted(glob.glob(glob.escape(template).replace("{nic}", "*") or _LINK_STATES))
        self._were_active: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._paths)

    def look(self) -> CheckResult:
        states = {path: _state_in(path) for path in self._paths}
        self._were_active |= {path for path, state in states.items() if state == "ACTIVE"}
        lost = [f"{path} is {states[path]}" for path in sorted(self._were_active) if states[path] != "ACTIVE"]
        return (
            CheckResult("unhealthy", f"a link that was active is not any more: {', '.join(lost)}") if lost else HEALTHY
        )


def _state_in(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").rpartition(":")[2].strip()  # such as "4: ACTIVE"
    except OSError:
        return "unreadable"
