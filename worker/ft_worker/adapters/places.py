"""`Place`: the folder in which an adapter keeps its fits' state, and which launch, attempt and program is asking.

A *fit* is one call of a framework's `fit` or `train`. Users' pickles of a `LightningCallback` name this module.
"""

import contextlib
import json
import multiprocessing
import os
import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ft_worker.checkpoint import disk
from ft_worker.protocol import client, env_vars, files

_process = secrets.token_hex(8)  # stands for the launch and the attempt outside `ft_launcher`
_fits_under_way: list[None] = []


@dataclass(frozen=True)
class Place:
    folder: Path  # it has the checkpoint folders `<kind>-0`, `<kind>-1` and so on
    kind: str
    launch: str
    attempt: str
    program: str
    run_folder: Path | None  # None if the script has named the folder

    @property
    def goes_on(self) -> bool:
        """Whether an earlier launch's state is asked for."""
        return self.run_folder is None or env_vars.goes_on()

    def continues(self, launch: str) -> bool:
        """Say whether the state that `launch` has made is this launch's to go on with."""
        return self.goes_on or launch == self.launch

    @property
    def is_job_unfinished(self) -> bool:
        return self.run_folder is not None and not disk.exists(self.run_folder / files.FINISHED)

    @property
    def how_to_start_anew(self) -> str:
        return "use another --ft-run-id" if self.run_folder else "use another folder"

    @property
    def flag(self) -> str:
        """The flag with which a later launch goes on with this job."""
        run_id = os.environ.get("TORCHELASTIC_RUN_ID", "")
        with contextlib.suppress(OSError, ValueError, KeyError):
            run_id = json.loads(((self.run_folder or self.folder) / files.LAUNCH).read_text())["run_id"]
        return f"--ft-run-id {run_id}"


@contextlib.contextmanager
def inside_fit() -> Iterator[None]:
    _fits_under_way.append(None)
    try:
        yield
    finally:
        _fits_under_way.pop()


def in_run_folder(framework: str, kind: str, *, even_in_fit: bool = False) -> Place | None:
    """Return None outside `ft_launcher`, and inside a fit, since a resumed one skips the hooks that it had run."""
    if (_fits_under_way and not even_in_fit) or (run_folder := env_vars.run_folder()) is None:
        return None
    folder = Path(run_folder, framework)
    if _program() and disk.exists(older := folder / _older_subfolder()):
        folder = older
    return Place(folder, kind, launch(), attempt(), _program(), Path(run_folder))


def in_own_folder(folder: Path, kind: str) -> Place:
    """Outside `ft_launcher` each call stands for a new attempt, as when a notebook's cell is run again."""
    return Place(folder, kind, launch(), attempt() if client.is_supervised() else secrets.token_hex(8), "", None)


def launch() -> str:
    return files.digest(env_vars.launch() or _process)


def attempt() -> str:
    return f"{launch()}-{os.environ.get(env_vars.ATTEMPT, '')}"


def _program() -> str:
    """A rank that is a shell script, or has a pool of processes, may run several trainings at once."""
    if os.getsid(0) == os.getpid():
        return ""
    return files.digest([os.path.basename(sys.argv[0]), multiprocessing.current_process().name])


def _older_subfolder() -> str:
    """Where earlier releases kept the fits of such a program."""
    return f"{os.path.basename(sys.argv[0])}-{files.digest([sys.argv[1:], multiprocessing.current_process().name])}"
