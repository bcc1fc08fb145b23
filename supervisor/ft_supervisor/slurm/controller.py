"""Questions and requests to Slurm's controller, through `squeue` and `scontrol`. None of them blocks the loop."""

import math
import re
import shutil
from collections.abc import Callable, Mapping

from ft_supervisor.policy.requeues import JobState
from ft_supervisor.processes import errand
from ft_supervisor.processes.loop import Loop

_FIELDS = ("State", "Reason", "TimeLeft", "TimeLimit", "PreemptTime", "RestartCnt", "BatchFlag", "Requeue")
_PATIENCE = 30.0


class Controller:
    def __init__(self, environment: Mapping[str, str], loop: Loop) -> None:
        array, task = environment.get("SLURM_ARRAY_JOB_ID"), environment.get("SLURM_ARRAY_TASK_ID")
        # One task of an array has the array's own id, which would stand for all of them.
        self.job = f"{array}_{task}" if array and task else environment["SLURM_JOB_ID"]
        self._loop = loop
        # A user's defaults for squeue could hide the job, and SLURM_CLUSTERS could name another cluster's.
        self._environment = {
            key: value for key, value in environment.items() if not key.startswith(("SQUEUE_", "SLURM_CLUSTERS"))
        }

    @property
    def can_requeue(self) -> bool:
        return shutil.which("scontrol", path=self._environment.get("PATH")) is not None

    def ask(self, on_answer: Callable[[JobState | str], None]) -> None:
        """Call back with the job's state, or with why there is none."""

        def hear(lines: list[str], problem: str | None) -> None:
            states = filter(None, map(_parse, lines))
            on_answer(problem or next(states, f"squeue does not list job {self.job}"))

        fields = ",".join(f"{field}:|" for field in _FIELDS)
        self._run(["squeue", "--noheader", "--states=all", f"--jobs={self.job}", f"--Format={fields}"], hear)

    def requeue(self, on_answer: Callable[[str | None], None]) -> None:
        """Call back with the problem, if any. Slurm then sends SIGTERM to every process of the job."""
        self._run(["scontrol", "requeue", self.job], lambda _, problem: on_answer(problem))

    def _run(self, command: list[str], hear: Callable[[list[str], str | None], None]) -> None:
        def finish(run: errand.Errand) -> None:
            said = f'says "{run.last_line}"' if run.last_line else "gave no answer"
            hear(run.lines, f"{command[0]} {said}" if run.status else None)

        try:
            run = errand.Errand(
                command, self._loop, environment=self._environment, blocked=errand.STOP_SIGNALS, on_exit=finish
            )
        except FileNotFoundError:
            hear([], f"there is no {command[0]} on PATH")
        except OSError as error:
            hear([], f"{command[0]} cannot be run: {error.strerror}")
        else:
            self._loop.after(_PATIENCE, run.kill)


def _parse(line: str) -> JobState | None:
    try:
        state, reason, left, limit, preempted_at, restarts, batch, requeue, _ = map(str.strip, line.split("|"))
        return JobState(
            state=state,
            reason=reason,
            time_left=0.0 if left == "INVALID" else _seconds(left),  # as it says of a job that is over its limit
            time_limit=_seconds(limit),
            is_preempted=preempted_at not in ("N/A", "None", "Unknown", ""),
            restarts=int(restarts),
            is_batch=int(batch) > 0,
            allows_requeue=int(requeue) > 0,
        )
    except ValueError:
        return None


def _seconds(text: str) -> float:
    """Of `[[days-]hours:]minutes:seconds`, or a word such as UNLIMITED."""
    if not re.fullmatch(r"((\d+-)?\d+:)?\d+:\d+", text):
        return math.inf
    parts = reversed(re.split("[-:]", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
