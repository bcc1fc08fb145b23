"""The launcher's part in a Slurm job: it stops before the time limit, and requeues the job after a warning."""

import math
import os
import random
import re
import shutil
import signal
import time
from collections.abc import Callable, Mapping

import msgspec

from ft_supervisor.agent.shutdown import ExitStatus
from ft_supervisor.events import schema
from ft_supervisor.node.node import Node
from ft_supervisor.policy import requeues, stops
from ft_supervisor.policy.requeues import Decision, SlurmJobState
from ft_supervisor.processes import spawn
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.group import RankGroup
from ft_supervisor.ranks.rank import Rank
from ft_worker.protocol import exit_codes

_FIELDS = ("State", "Reason", "TimeLeft", "TimeLimit", "PreemptTime", "RestartCnt", "BatchFlag", "Requeue", "EndTime")
_COMMAND_TIMEOUT = 30.0
_MIN_INTERVAL, _MAX_INTERVAL, _QUERIES_A_JOB = 5.0, 300.0, 50
_HEAD_START = 30.0  # seconds before the launchers other than the leader first ask Slurm
_CHECK_INTERVAL = 1.0
_TIME_A_SAVE_AT = 0.1  # the part of the limit after which a job that has not saved yet does so
_SAME_SIGNAL = 0.1  # seconds in which copies of one signal arrive
_TIME_TO_REQUEUE, _SHARE_TO_REQUEUE = 3.0, 0.1  # of KillWait
_TRIES, _BETWEEN_TRIES = 3, 2.0
_CANNOT_RESUME = (
    "it may train from the start again and overwrite what it has saved. "
    "If the script resumes by itself, add --ft-requeue on"
)


class Controller:
    """Asks Slurm's controller through `squeue` and `scontrol`, without blocking the event loop."""

    def __init__(self, environment: Mapping[str, str], loop: Loop) -> None:
        array, task = environment.get("SLURM_ARRAY_JOB_ID"), environment.get("SLURM_ARRAY_TASK_ID")
        # One task of an array has the array's own id, which would stand for all of them.
        self.job = f"{array}_{task}" if array and task else environment["SLURM_JOB_ID"]
        self._loop = loop
        # A user's defaults for squeue could hide the job, and SLURM_CLUSTERS could name another cluster's.
        self._environment = {
            key: value for key, value in environment.items() if not key.startswith(("SQUEUE_", "SLURM_CLUSTERS"))
        } | {"SLURM_TIME_FORMAT": "%s"}

    @property
    def can_requeue(self) -> bool:
        return shutil.which("scontrol", path=self._environment.get("PATH")) is not None

    def ask(self, on_answer: Callable[[SlurmJobState | str], None]) -> None:
        """Call back with the job's state, or with why there is none."""

        def on_output(lines: list[str], problem: str | None) -> None:
            states = filter(None, map(_parse, lines))
            on_answer(problem or next(states, f"squeue does not list job {self.job}"))

        fields = ",".join(f"{field}:|" for field in _FIELDS)
        self._run(["squeue", "--noheader", "--states=all", f"--jobs={self.job}", f"--Format={fields}"], on_output)

    def ask_for_kill_wait(self, on_answer: Callable[[float], None]) -> None:
        """Call back with the seconds between Slurm's last SIGTERM and its SIGKILL, unless it does not say."""

        def on_output(lines: list[str], _problem: str | None) -> None:
            if match := re.search(r"^KillWait\s*= (\d+)", "\n".join(lines), re.MULTILINE):
                on_answer(float(match[1]))

        self._run(["scontrol", "show", "config"], on_output)

    def requeue(self, on_answer: Callable[[str | None], None]) -> None:
        """Call back with the problem, if any. Slurm then sends SIGTERM to every process of the job."""
        self._run(["scontrol", "requeue", self.job], lambda _, problem: on_answer(problem))

    def _run(self, command: list[str], on_output: Callable[[list[str], str | None], None]) -> None:
        def finish(run: spawn.HelperProcess) -> None:
            said = f'says "{run.last_line}"' if run.last_line else "gave no answer"
            on_output(run.lines, f"{command[0]} {said}" if run.status else None)

        try:
            run = spawn.HelperProcess(
                command, self._loop, environment=self._environment, blocked=spawn.STOP_SIGNALS, on_exit=finish
            )
        except FileNotFoundError:
            on_output([], f"there is no {command[0]} on PATH")
        except OSError as error:
            on_output([], f"{command[0]} cannot be run: {error.strerror}")
        else:
            self._loop.after(_COMMAND_TIMEOUT, run.kill)


def _parse(line: str) -> SlurmJobState | None:
    try:
        state, reason, left, limit, preempted_at, restarts, batch, requeue, end, _ = map(str.strip, line.split("|"))
        return SlurmJobState(
            state=state,
            reason=reason,
            time_left=0.0 if left == "INVALID" else _seconds(left),  # as it says of a job that is over its limit
            time_limit=_seconds(limit),
            is_preempted=preempted_at not in ("N/A", "None", "Unknown", ""),
            restarts=int(restarts),
            is_batch=int(batch) > 0,
            allows_requeue=int(requeue) > 0,
            ends_at=int(end) if end.isdecimal() else math.inf,
        )
    except ValueError:
        return None


def _seconds(text: str) -> float:
    """Read `[[days-]hours:]minutes:seconds`. A word such as UNLIMITED gives infinity."""
    if not re.fullmatch(r"((\d+-)?\d+:)?\d+:\d+", text):
        return math.inf
    parts = reversed(re.split("[-:]", text))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


class TimeLimit:
    """Stops the job near its time limit. The limit can change, and a suspension moves it, so it keeps asking."""

    def __init__(self, node: Node, controller: Controller, end_time: str, is_leader: bool) -> None:
        """The controller serves a whole cluster, so only the leader keeps asking. The others are its fallback."""
        self.margin = 0.0  # as of the last look
        self.ends_at = int(end_time) if end_time.isdecimal() else math.inf
        self.has_stopped_the_job = False
        self._node, self._controller, self._is_leader = node, controller, is_leader
        self._limit = self._first_limit = math.inf
        self._is_asking = False
        self._asked_to_save: RankGroup | None = None
        rendezvous = node.spec.rendezvous
        spread = random.uniform(0, rendezvous.max_nodes / 5 if rendezvous else 0)
        self._ask_at = time.monotonic() + (0 if is_leader else _HEAD_START + spread)
        if given := node.spec.settings.time_limit_margin:
            node.saves.warn_of_saves_over(given, "--ft-time-limit-margin is", "Raise it, or leave it out")
        if given != 0:
            self._check()

    def _is_over(self) -> bool:
        return bool(self._node.stop or self._node.rdzv.job_state.is_ending or self._node.rdzv.job_state.end)

    def _check(self) -> None:
        """The margin grows with what the node learns of its saves and steps, so it is worked out again and again."""
        if self._is_over():
            return
        self._node.loop.after(_CHECK_INTERVAL, self._check)
        self.margin, left = self._margin(), self.ends_at - time.time()
        is_near = self._limit < math.inf and left <= self.margin - _MIN_INTERVAL * (not self._is_leader)
        if not self._is_asking and (is_near or time.monotonic() >= self._ask_at):
            self._is_asking = True
            self._controller.ask(self._on_state)
        elif self._limit < math.inf and self._limit - left >= _TIME_A_SAVE_AT * self._limit:
            self._time_a_save()

    def _margin(self) -> float:
        node, given = self._node, self._node.spec.settings.time_limit_margin
        if given is None and node.stop.is_grace_given:  # a stop could not use more
            given = stops.least_margin(node.spec.grace)
        if given is None:
            has_trained = node.rdzv.job_state.history.has_progressed or any(map(_is_training, node.living_ranks()))
            return stops.margin(node.spec.grace, self._first_limit, node.saves.pace, has_trained)
        return min(given, self._first_limit / 2)  # or a short job would be requeued again and again without a step

    def _time_a_save(self) -> None:
        """Only a save shows how long one takes. Its size says little of a disk that other jobs share."""
        node = self._node
        if node.spec.settings.time_limit_margin or node.stop.is_grace_given or node.saves.has_seen_a_save:
            return
        for rank in node.living_ranks() if node.group is not self._asked_to_save else ():
            if rank.number == 0 and rank.probe and _is_training(rank):
                self._asked_to_save = node.group
                rank.probe.send({"kind": "save"})

    def _on_state(self, job: SlurmJobState | str) -> None:
        node, self._is_asking = self._node, False
        if self._is_over():
            return
        if isinstance(job, str):
            left = self.ends_at - time.time()
            self._limit = max(left, 0) if self._limit == math.inf else self._limit
            if left == math.inf and self._is_leader:
                node.log.warn_once(f"the Slurm job's time limit is not known: {job}. A warning signal still works.")
        else:
            left, self._limit, self.ends_at = job.time_left, job.time_limit, time.time() + job.time_left
        self._first_limit = self._limit if self._first_limit == math.inf else self._first_limit
        interval = min(max(self._limit / _QUERIES_A_JOB, _MIN_INTERVAL), _MAX_INTERVAL)
        self.margin, self._ask_at = self._margin(), time.monotonic() + (interval if self._is_leader else math.inf)
        if left <= self.margin:
            self.has_stopped_the_job = True
            node.log.emit(schema.TimeLimit(self._controller.job, max(left, 0)))
            node.stop.request(signal.SIGUSR1)


def _is_training(rank: Rank) -> bool:
    return rank.is_in_run and bool(rank.has_progressed())


class _TimeUntilKill(msgspec.Struct):
    seconds: float
    is_counting_down: bool  # Slurm has sent its last SIGTERM. Before that, the job may well get more time


class KillTime:
    """In a stop, finds out how long Slurm leaves the job. The leader asks, and tells the other nodes."""

    def __init__(self, node: Node, controller: Controller, limit: TimeLimit, is_leader: bool) -> None:
        self._node, self._controller, self._limit = node, controller, limit
        self._kill_wait: float | None = None
        self._signalled_at: float | None = None  # of a signal that the controller has yet to be asked about
        node.rdzv.subscribe(_TimeUntilKill, self._note)
        if is_leader:
            controller.ask_for_kill_wait(self._on_kill_wait)
            node.stop.listeners.append(self._on_signal)

    def _on_kill_wait(self, seconds: float) -> None:
        self._kill_wait = seconds
        advice = "A preemption has its GraceTime besides, and the time limit and `ftctl stop` leave enough"
        self._node.saves.warn_of_saves_over(seconds, "after scancel, Slurm's KillWait leaves", advice)

    def _on_signal(self) -> None:
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            self._node.loop.after(_SAME_SIGNAL, self._ask)

    def _ask(self) -> None:
        signalled_at, self._signalled_at = self._signalled_at or 0.0, None
        self._controller.ask(lambda job: self._on_state(job, signalled_at))

    def _on_state(self, job: SlurmJobState | str, signalled_at: float) -> None:
        is_counting_down = not isinstance(job, str) and job.state == "COMPLETING"
        if isinstance(job, str):
            left = self._limit.ends_at - time.time() if self._limit.has_stopped_the_job else math.inf
        elif is_counting_down:
            left = signalled_at - time.monotonic() if self._kill_wait is not None else math.inf
        else:  # a preemption moves the job's end to that of its GraceTime
            left = job.ends_at - time.time() if job.is_preempted else job.time_left
        if left < math.inf:
            self._note(message := _TimeUntilKill(left + (self._kill_wait or 0.0), is_counting_down))
            if not self._node.rdzv.is_single_node:
                self._node.rdzv.broadcast(message)

    def _note(self, message: _TimeUntilKill) -> None:
        if (stop := self._node.stop) and stop.exit_by == math.inf:
            stop.kill_at = time.monotonic() + message.seconds
            if message.is_counting_down:  # a launcher that is killed cannot requeue the job
                stop.exit_by = stop.kill_at - min(_TIME_TO_REQUEUE, _SHARE_TO_REQUEUE * message.seconds)


class Allocation:
    def __init__(self, node: Node, environment: Mapping[str, str]) -> None:
        self._node, self._controller = node, Controller(environment, node.loop)
        restarts = environment.get("SLURM_RESTART_COUNT", "")
        self._restarts = int(restarts) if restarts.isdecimal() else 0
        self._is_leader = node.rdzv.is_single_node or environment.get("SLURM_PROCID", "0") == "0"
        # Slurm sets the variable from 23.02 on.
        self._limit = TimeLimit(node, self._controller, environment.get("SLURM_JOB_END_TIME", ""), self._is_leader)
        KillTime(node, self._controller, self._limit, self._is_leader)

    def requeue_if_due(self, status: ExitStatus) -> ExitStatus:
        """Requeue the job, if that is due and this launcher's to do. Call it once the state is on disk."""
        node, number = self._node, self._node.stop.signal
        if status.exit_code != exit_codes.STOPPED or number is None or number in requeues.FROM_A_PERSON:
            return status
        # At a terminal, the batch job is somebody's notebook or shell server.
        if not node.spec.settings.requeue or os.isatty(0) or not (status.closes_job or self._acts_for_the_job(number)):
            return status
        for remaining in reversed(range(_TRIES)):  # a busy controller times requests out
            decision, is_final = self._try(number)
            if is_final or not remaining:
                break
            node.loop.until(lambda: False, _BETWEEN_TRIES)
        node.log.emit(schema.Requeue(self._controller.job, decision.is_requeued, decision.reason))
        if not decision.is_requeued:
            return status
        return status._replace(summary=f"stopped, and requeued Slurm job {self._controller.job}: {decision.reason}.")

    def _acts_for_the_job(self, number: int) -> bool:
        """Say whether this launcher must requeue a job that is stopped before its nodes have met."""
        job_state = self._node.rdzv.job_state
        if job_state.attempt >= 0 or job_state.end:
            return False
        return self._is_leader or (number != signal.SIGTERM and not self._node.stop.has_reached_everyone)

    def _may_start_again(self) -> bool:
        """Say whether to requeue after the time limit or preemption, which the user has not asked for."""
        spec = self._node.spec
        is_asked_for = "requeue" in spec.settings.given or (spec.is_max_restarts_given and spec.max_restarts > 0)
        return is_asked_for or self._node.could_resume or self._node.rdzv.job_state.attempt < 0

    def _try(self, number: int) -> tuple[Decision, bool]:
        """Return what has become of the job, and whether another try would give the same."""
        if not self._controller.can_requeue:
            return Decision(False, "there is no scontrol on PATH. Submit it again, or requeue it from outside"), True
        states: list[SlurmJobState | str] = []
        self._controller.ask(states.append)
        self._node.loop.until(lambda: states)
        if isinstance(job := states[0], str):
            return Decision(False, f"{job}, so it may have been cancelled"), False
        most = self._node.spec.settings.max_requeues
        if not (decision := requeues.decide(number, job, self._restarts, most, self._limit.margin)).is_requeued:
            return decision, True
        if (job.is_preempted or job.time_left <= self._limit.margin) and not self._may_start_again():
            return Decision(False, _CANNOT_RESUME), True
        problems: list[str | None] = []
        self._controller.requeue(problems.append)
        self._node.loop.until(lambda: problems)
        return (decision, True) if problems[0] is None else (Decision(False, problems[0]), False)
