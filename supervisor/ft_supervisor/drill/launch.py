"""Runs `ft_launcher` in a folder of its own, for a drill or a test."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from ft_supervisor.config import command_line
from ft_supervisor.processes import linux
from ft_worker.protocol.files import open_private

PLACEHOLDER = "{dir}"
_KILL_TIMEOUT = 15.0


def split(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the launcher's flags, and the script with its arguments. Raise BadInput for a mistake."""
    at = len(arguments) - len(command_line.parse(list(arguments), os.environ).script_args) - 1
    return [each for each in arguments[:at] if each != "--"], list(arguments[at:])


class Launch:
    def __init__(
        self,
        folder: Path,
        arguments: Sequence[str],
        flags: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> None:
        """`flags` win over those in `arguments`."""
        self.folder, self.files, self.logs = folder, folder / "files", folder / "logs"
        self.output, self.started_at = folder / "output.txt", time.time()
        self.files.mkdir(parents=True, exist_ok=True)
        own, script = split([each.replace(PLACEHOLDER, str(self.files)) for each in arguments])
        with open(self.output, "ab", opener=open_private) as output:  # it may quote the arguments
            self.process = subprocess.Popen(
                [sys.executable, "-m", "ft_supervisor", *own, *flags, "--log-dir", self.logs, "--", *script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                env={**os.environ, **(variables or {})},
                start_new_session=True,
                preexec_fn=lambda: linux.signal_on_parent_death(signal.SIGKILL),
            )

    def last_lines(self, count: int) -> list[str]:
        with open(self.output, "rb") as file:
            file.seek(max(self.output.stat().st_size - 1000 * count, 0))
            return file.read().decode(errors="replace").splitlines()[-count:]

    def kill(self) -> None:
        """Return with the job's processes gone."""
        if self.process.poll() is None:
            descendants = []
            with contextlib.suppress(psutil.Error):
                descendants = psutil.Process(self.process.pid).children(recursive=True)
            self.process.kill()  # the guard, after which the launcher ends all the rest
            self.process.wait()
            psutil.wait_procs(descendants, _KILL_TIMEOUT)
