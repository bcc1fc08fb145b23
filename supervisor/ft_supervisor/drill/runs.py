"""Starts a drill's runs, each in a new folder, and shows how far they are."""

import contextlib
import json
import os
import secrets
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ft_supervisor.config import command_line, faults, other_launchers
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.drill import launch
from ft_supervisor.drill.launch import Launch
from ft_supervisor.errors import BadInput
from ft_supervisor.terminal import console_for
from ft_worker.protocol import env_vars, traces
from ft_worker.protocol.messages import Injection

_TAIL_BYTES = 8192  # the end of a trace, which holds at least one whole row


class Runs:
    def __init__(self, arguments: Sequence[str], root: Path, changes_folder: bool) -> None:
        """Raise BadInput, with nothing written, unless the job can be drilled."""
        arguments, variables = other_launchers.expand(list(arguments), os.environ)
        line = command_line.parse(arguments, os.environ)
        if line.torchrun["nnodes"][0] > 1:
            raise BadInput("a drill runs on one node. Give it --nnodes 1")
        self.spec = job_spec(arguments, variables)
        if not (changes_folder or any(launch.PLACEHOLDER in each for each in arguments)):
            raise BadInput(
                "each run needs its own checkpoint folder: put {dir} in the script's arguments, "
                "or add --chdir if it writes to its working directory"
            )
        self._arguments, self._changes_folder = list(arguments), changes_folder
        # A drill's runs are no experiments, and must leave nothing beside the script.
        self._variables = variables | {"WANDB_MODE": "offline", "PYTHONDONTWRITEBYTECODE": "1"}
        if changes_folder:
            self._make_paths_absolute(line)
        self.folder = root.absolute() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        try:
            self.folder.mkdir(parents=True)
        except OSError as error:
            raise BadInput(f"cannot make a folder in {root}: {error.strerror}. Choose another with --folder") from None

    def run(self, name: str, planned: Sequence[Injection] = (), steps: int | None = None) -> Launch:
        """Return when it has ended."""
        folder = self.folder / name
        traces.path(folder, 0).parent.mkdir(parents=True)
        flags = ["--ft-inject", ",".join(map(faults.format_fault, planned)) or "none"]
        flags += ["--max-restarts", str(len(planned) + self.spec.max_restarts if planned else 0)]
        own = self._variables | {env_vars.DRILL_FOLDER: str(folder), "WANDB_DIR": str(folder)}
        job = Launch(folder, self._arguments, flags, own, folder / "files" if self._changes_folder else None)
        console = console_for(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        try:
            with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
                task = bar.add_task(name.replace("-", " "), total=steps)
                while job.process.poll() is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        job.process.wait(0.2)
                    bar.update(task, completed=_last_step(traces.path(folder, 0)))
        finally:
            job.kill()
        return job

    def _make_paths_absolute(self, line: command_line.CommandLine) -> None:
        """Keep the launcher's own paths right in another working directory."""
        flags, script = launch.split(self._arguments)
        if path := line.ft.get("cfg_path"):
            flags += ["--ft-cfg-path", os.path.abspath(path)]
        if self.spec.program.kind == "module":
            self._variables["PYTHONPATH"] = os.pathsep.join(
                filter(None, [os.getcwd(), self._variables.get("PYTHONPATH")])
            )
        elif self.spec.program.kind != "executable" or os.sep in script[0]:
            script[0] = os.path.abspath(script[0])
        self._arguments = flags + script


def _last_step(trace: Path) -> int | None:
    with contextlib.suppress(OSError, ValueError), open(trace, "rb") as file:
        file.seek(max(trace.stat().st_size - _TAIL_BYTES, 0))
        return int(json.loads(file.read().rpartition(b"\n")[2])["step"])
    return None
