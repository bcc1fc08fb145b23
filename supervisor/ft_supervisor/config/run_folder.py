"""Where the adapters keep what belongs to a run: Lightning's state, and wandb's ids.

One Slurm job may launch several commands, as a sweep does, and they all get its id for a run id. Each of those has a
folder of its own, so that none takes another's state for its own.
"""

import contextlib
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

_FINISHED = "finished"


def goes_on(own_run_id: str, environment: Mapping[str, str]) -> bool:
    """`own_run_id` is that of `--ft-run-id`. People reuse `--rdzv-id` for jobs that have nothing in common."""
    return bool(own_run_id) or environment.get("SLURM_RESTART_COUNT", "0") != "0"


def choose(
    log_dir: str | None, run_id: str, is_given: bool, command: Sequence[str], environment: Mapping[str, str]
) -> str:
    is_shared = log_dir and log_dir != os.devnull  # perhaps by many runs
    root = os.path.abspath(f"{log_dir}/state/{run_id}" if is_shared else f"ft_logs/{run_id}/state")
    own = os.path.join(root, f"command-{zlib.crc32(ascii(list(command)).encode()):08x}")
    if os.path.isdir(own):
        return own
    # A command may change with no such meaning, as when it holds the time.
    if is_given or environment.get("SLURM_RESTART_COUNT", "0") != "0":
        with contextlib.suppress(OSError):
            unfinished = [each for each in Path(root).glob("command-*") if not (each / _FINISHED).exists()]
            if len(unfinished) == 1:
                return str(unfinished[0])
    return own if not is_given and run_id == environment.get("SLURM_JOB_ID") else root


def mark_as_finished(folder: str) -> None:
    with contextlib.suppress(OSError):  # most jobs have no such folder
        Path(folder, _FINISHED).touch()
