"""Leaves the requeue of a stopped training to submitit, in a process that submitit has started.

submitit's handler for its warning signal requeues the job at once, and it ignores SIGTERM. Whoever saves the state
takes these signals in its place, and calls that handler once the state is on disk.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from types import FrameType

_TRIES, _TIMEOUT = 3, 30.0  # of squeue, which a signal to every process of the job ends too
_OVER_ITS_LIMIT = "TIMEOUT"


def warning_signals() -> set[signal.Signals]:
    """Return the signal with which submitit warns of a time limit or preemption, or nothing outside its jobs."""
    name = f"SIG{os.environ.get('SUBMITIT_PREEMPT_SIGNAL', 'USR2')}"
    return {signal.Signals[name]} if "SUBMITIT_FOLDER" in os.environ and name in signal.Signals.__members__ else set()


class Task:
    def __init__(self, warning: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._warning, self._handler = warning, handler
        self._asks_slurm = os.environ.get("SUBMITIT_EXECUTOR") == "slurm" and os.environ.get("SLURM_PROCID", "0") == "0"
        self._is_busy = False  # a signal's handler may interrupt either method
        self._raised: BaseException | None = None  # by submitit's handler, where that has been called early

    @classmethod
    def of_this_process(cls) -> "Task | None":
        """Call it before the handlers are replaced."""
        is_task = getattr(getattr(sys.modules["__main__"], "__spec__", None), "parent", None) == "submitit.core"
        for warning in warning_signals() if is_task else ():
            if callable(handler := signal.getsignal(warning)):
                return cls(warning, handler)
        return None

    def requeue_after(self, stop_signal: int) -> None:
        """In the job's first task, submitit requeues and raises SystemExit, or raises an error that says why not.

        It returns in the other tasks, and where the job is to stay stopped.
        """
        self._is_busy = True
        if self._raised:
            raise self._raised
        if stop_signal in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT) and stop_signal != self._warning:
            return
        # `scancel` arrives as SIGTERM too, and a requeue would bring the cancelled job back.
        state = _ask_slurm() if self._asks_slurm else "RUNNING"
        if state in ("RUNNING", "SIGNALING", _OVER_ITS_LIMIT) or (state is None and stop_signal != signal.SIGTERM):
            self._handler(self._warning, None)

    def requeue_if_out_of_time(self) -> None:
        """For a further signal in a stop. Past the time limit, SIGKILL may come before the save has ended."""
        if self._asks_slurm and not (self._is_busy or self._raised):
            self._is_busy = True
            try:
                if _ask_slurm() == _OVER_ITS_LIMIT:
                    self._handler(self._warning, None)
            except (Exception, SystemExit) as error:
                self._raised = error
            self._is_busy = False


def _ask_slurm() -> str | None:
    """Return the job's state, or None if Slurm does not answer."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array and task else os.environ["SLURM_JOB_ID"]
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T %r"]
    variables = {key: value for key, value in os.environ.items() if not key.startswith(("SQUEUE_", "SLURM_CLUSTERS"))}
    for _ in range(_TRIES):
        with contextlib.suppress(OSError, subprocess.SubprocessError, ValueError):
            state, reason = subprocess.check_output(command, env=variables, text=True, timeout=_TIMEOUT).split()[:2]
            return _OVER_ITS_LIMIT if (state, reason) == ("COMPLETING", "TimeLimit") else state
    return None
