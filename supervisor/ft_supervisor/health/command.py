"""The user's own check: a shell command, whose exit code is the answer."""

from ft_supervisor.health.check import HEALTHY, Answer
from ft_supervisor.processes.errand import Errand
from ft_supervisor.processes.loop import Loop

_CANNOT_TELL = 3  # as with Nagios plug-ins
_SHELLS_OWN = 126  # and above: not runnable, not found, or ended by a signal


class CommandCheck:
    name = "the command"

    def __init__(self, command: str, loop: Loop) -> None:
        self._command, self._loop = command, loop
        self._run: Errand | OSError | None = None

    def start(self) -> None:
        try:
            self._run = Errand(["/bin/sh", "-c", f"exec </dev/null; {self._command}"], self._loop)
        except OSError as error:
            self._run = error

    def answer(self) -> Answer | None:
        if isinstance(self._run, OSError):
            return Answer("unknown", f"it cannot be started: {self._run.strerror}")
        if self._run is None or (status := self._run.status) is None:
            return None
        if status == 0:
            return HEALTHY
        how = f"exited with {status}" if status > 0 else f"was ended by signal {-status}"
        said = f": {line.removesuffix('.')}" if (line := self._run.last_line) else ""
        is_clear = 0 < status < _SHELLS_OWN and status != _CANNOT_TELL
        return Answer("unhealthy" if is_clear else "unknown", f"--ft-health-command {how}{said}")

    def abandon(self) -> None:
        if isinstance(self._run, Errand):
            self._run.kill()
