"""The number that decides how the ranks' global generators begin.

Each attempt has a new one, until `Run` or an adapter begins. From then on it is part of the job's state.
"""

import contextlib
import random
from pathlib import Path

from ft_worker.checkpoint import disk
from ft_worker.protocol import files


class Seed:
    def __init__(self, given: int | None, run_folder: str) -> None:
        self._file = Path(run_folder, "seed")
        self.kept = given
        if given is None:
            with contextlib.suppress(OSError):
                self.kept = disk.retry(self._file, self._read)

    def keep(self, seed: int) -> None:
        """Use it for all later attempts, and write it down for a later launch that goes on with this one."""
        self.kept = seed
        with contextlib.suppress(OSError):  # that launch is then told which --ft-seed to add, if it matters
            if self._read() != seed:
                files.write_atomically(self._file, f"{seed}\n", make_folder=True)

    def _read(self) -> int | None:
        with disk.suppress_answers(ValueError):
            return int(self._file.read_text())
        return None


def new_seed(job_id: str, attempt: int) -> int:
    """Return a seed for an attempt, which is the same on all nodes."""
    return random.Random(f"{job_id}/{attempt}").getrandbits(40)
