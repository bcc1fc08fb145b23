"""The number that decides how the ranks' global generators begin.

Each attempt has a new one, until `Run` or an adapter begins. From then on it is part of the job's state.
"""

import contextlib
import random
from pathlib import Path

from ft_worker.protocol import files


class Seed:
    def __init__(self, given: int | None, run_folder: str) -> None:
        self._file = Path(run_folder, "seed")
        self.kept = self._read() if given is None else given

    def keep(self, seed: int) -> None:
        """Use it for all later attempts, and write it down for a later launch that goes on with this one."""
        self.kept = seed
        if self._read() != seed:
            with contextlib.suppress(OSError):  # that launch is then told which --ft-seed to add, if it matters
                files.write_atomically(self._file, f"{seed}\n", make_folder=True)

    def _read(self) -> int | None:
        try:
            return int(self._file.read_text())
        except (OSError, ValueError):
            return None


def new_seed(job_id: str, attempt: int) -> int:
    """Return a seed for an attempt, which is the same on all nodes."""
    return random.Random(f"{job_id}/{attempt}").getrandbits(40)
