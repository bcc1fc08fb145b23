"""What a health check is, and the built-in ones: the user's command, folders and paths, and RDMA links."""

import errno
import glob
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from ft_supervisor.processes.loop import Loop, in_background
from ft_supervisor.processes.spawn import HelperProcess

_RETRY_PAUSE = 0.1
_CANNOT_TELL = 3  # the command's exit code, as with Nagios plug-ins
_SHELLS_OWN = 126  # and above: not runnable, not found, or ended by a signal
_PHASE = "FT_HEALTH_PHASE"  # tells the command whether the job's ranks may be using the GPUs
_LINK_STATES = "/sys/class/infiniband/*/ports/*/state"
# What a broken mount gives. A full disk or a lack of rights would be the same on any other node.
_BROKEN = {errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN, errno.EHOSTDOWN, errno.ENODEV}


class CheckResult(NamedTuple):
    verdict: Literal["healthy", "unhealthy", "unknown"]
    reason: str = ""


HEALTHY = CheckResult("healthy")


def no_answer(timeout: float) -> CheckResult:
    return CheckResult("unknown", f"no answer in {timeout:g} s (--ft-health-timeout)")


def inconclusive(name: str, reason: str) -> str:
    return f"the health check of {name} is inconclusive: {reason}. The job goes on."


class Check(Protocol):
    name: str

    def start(self) -> None:
        """It must not block."""

    def result(self) -> CheckResult | None:
        """Return None until there is one. Its arrival wakes the event loop."""

    def cancel(self) -> None:
        """Nobody waits for the result any more."""


class ThreadedCheck:
    """Calls a function on a thread, since a file system or a driver may never return from a system call."""

    def __init__(self, name: str, probe: Callable[[], CheckResult], retry_for: float) -> None:
        """Links flap and file servers fail over, so "unhealthy" counts only once it has lasted for `retry_for`."""
        self.name, self._probe, self._retry_for = name, probe, retry_for
        self._outcome: Future[CheckResult] | None = None

    def start(self) -> None:
        if self._outcome is None or self._outcome.done():  # a thread that still hangs gives the result this time too
            self._outcome = in_background("health", self._run)

    def result(self) -> CheckResult | None:
        return self._outcome.result() if self._outcome and self._outcome.done() else None

    def cancel(self) -> None:
        """A thread cannot be killed."""

    def _run(self) -> CheckResult:
        deadline = time.monotonic() + self._retry_for
        try:
            while (result := self._probe()).verdict == "unhealthy" and time.monotonic() < deadline:
                time.sleep(_RETRY_PAUSE)
        except Exception as error:  # a broken check says nothing about the node, and must not end the job
            return CheckResult("unknown", f"it raised {error!r}")
        return result


class CommandCheck:
    """The user's own check: a shell command, whose exit code is the result."""

    name = "the command"

    def __init__(
        self,
        command: str,
        loop: Loop,
        phase: Literal["idle", "training"] = "idle",
        on_exit: Callable[[CheckResult], None] = lambda _: None,
    ) -> None:
        self._command, self._loop, self._on_exit = command, loop, on_exit
        self._environment = os.environ | {_PHASE: phase}
        self._process: HelperProcess | OSError | None = None

    def start(self) -> None:
        command = ["/bin/sh", "-c", f"exec </dev/null; {self._command}"]
        try:
            self._process = HelperProcess(command, self._loop, environment=self._environment, on_exit=self._finish)
        except OSError as error:
            self._process = error
            self._finish(error)

    def result(self) -> CheckResult | None:
        if isinstance(self._process, OSError):
            return CheckResult("unknown", f"it cannot be started: {self._process.strerror}")
        if self._process is None or (status := self._process.status) is None:
            return None
        if status == 0:
            return HEALTHY
        how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
        said = f": {line.removesuffix('.')}" if (line := self._process.last_line) else ""
        is_clear = 0 < status < _SHELLS_OWN and status != _CANNOT_TELL
        return CheckResult("unhealthy" if is_clear else "unknown", f"--ft-health-command {how}{said}")

    def cancel(self) -> None:
        if isinstance(self._process, HelperProcess):
            self._process.kill()

    def _finish(self, _: object) -> None:
        if result := self.result():
            self._on_exit(result)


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

    def probe(self) -> CheckResult:
        states = {path: _state_in(path) for path in self._paths}
        self._were_active |= {path for path, state in states.items() if state == "ACTIVE"}
        lost = [f"{path} is {states[path]}" for path in sorted(self._were_active) if states[path] != "ACTIVE"]
        reason = f"a link that was active is not any more: {', '.join(lost)}"
        return CheckResult("unhealthy", reason) if lost else HEALTHY


def _state_in(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").rpartition(":")[2].strip()  # such as "4: ACTIVE"
    except OSError:
        return "unreadable"
