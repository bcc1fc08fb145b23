"""The job: attempt after attempt, until one finishes, a stop is asked for, or restarting is given up."""

import itertools
import os
import shlex
import signal
import time
from typing import NamedTuple

from ft_supervisor.config import run_folder
from ft_supervisor.node import flush, stopping, testimony
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import restarts
from ft_supervisor.policy.blame import Fault
from ft_supervisor.policy.restarts import FailedAttempt
from ft_supervisor.processes import linux
from ft_worker.protocol import exit_codes

_LEAST_PATIENCE = 5.0  # with a killed process, which may have gigabytes to give back
_OVERTIME = 3.0


class Ending(NamedTuple):
    exit_code: int
    summary: str


class Job:
    def __init__(self, node: Node, program: list[str], arguments: list[str]) -> None:
        """`program` and `arguments` are the launcher's own command line."""
        self._node, self._spec, self._program, self._arguments = node, node.spec, program, arguments
        self._history: list[FailedAttempt] = []
        self._attempt: Attempt | None = None

    def run(self) -> Ending:
        ending = self._run_attempts()
        self._flush()
        return ending or self._stopped()

    def _run_attempts(self) -> Ending | None:
        """Return with all ranks gone. None means that the job was stopped."""
        node = self._node
        for number in itertools.count():
            standbys = node.pool.take(lambda: node.stop)
            if node.stop:
                return None
            self._attempt = attempt = Attempt(node, number, len(self._history), self._attempt)
            try:
                attempt.start(standbys)
            except OSError as error:
                self._kill(attempt, _LEAST_PATIENCE)
                return Ending(exit_codes.HOPELESS, f"the job failed: its ranks cannot be started: {error}.")
            if ending := self._see_out(attempt):
                return ending
            self._wait_for_gpus(attempt)
        raise AssertionError("unreachable")

    def _see_out(self, attempt: Attempt) -> Ending | None:
        """Return with the attempt's processes gone: how the job ends, or None if it goes on or was stopped."""
        fault = attempt.watch()
        if self._node.stop:
            self._stop(attempt)
            return None
        if fault is None and not attempt.must_be_redone:
            self._kill(attempt, _LEAST_PATIENCE)
            self._node.desk.injector.warn_of_unspent()
            run_folder.mark_as_finished(self._spec.run_folder)
            count = len(self._history)
            return Ending(
                exit_codes.FINISHED, f"finished after {count} restart{'s' * (count != 1)}." if count else "finished."
            )
        if fault is not None and (ending := self._recover(attempt, fault)):
            return ending
        if survivors := self._kill(attempt, max(self._spec.grace, _LEAST_PATIENCE)):
            return Ending(
                exit_codes.HOPELESS, f"the job failed: it cannot restart while {survivors} may hold its devices."
            )
        return None

    def _recover(self, attempt: Attempt, fault: Fault) -> Ending | None:
        node, settings = self._node, self._spec.settings
        self._report(attempt, fault)
        attempt.rescuers.rescue(fault.culprit.rank if fault.is_certain else None, settings.rescue_timeout)
        self._history.append(FailedAttempt(fault, attempt.has_progressed(), attempt.refusal))
        verdict = restarts.give_up(self._history, self._spec.max_restarts, settings.max_no_progress_cycles)
        number = settings.rank_termination_signal
        if verdict is not None and number == signal.SIGKILL:
            number = signal.SIGTERM  # no restart waits, so the ranks may as well clean up
        if number != signal.SIGKILL:
            for rank in attempt.roster.everyone:
                is_frozen = rank.is_alive and linux.state_of(rank.pid).is_stopped
                attempt.teardown.ask(rank, signal.SIGKILL if is_frozen else number)
            attempt.teardown.wait(time.monotonic() + self._spec.grace, lambda: node.stop.is_urgent, is_broken=True)
        if verdict is None:
            return None
        self._kill(attempt, _LEAST_PATIENCE)
        node.rank_logs.pass_error_up(0 if fault.culprit.is_spawned else fault.culprit.rank, fault.culprit.status or 1)
        return Ending(verdict.exit_code, f"the job failed at rank {fault.culprit.rank}: {verdict.reason}.")

    def _report(self, attempt: Attempt, fault: Fault) -> None:
        evidence = attempt.roster.evidence()
        self._node.log.emit("fault", **testimony.of_fault(fault, evidence), **testimony.fields(evidence, self._node))

    def _stop(self, attempt: Attempt) -> None:
        stopping.stop_ranks(attempt, self._node)
        if not self._node.stop.is_urgent:
            attempt.rescuers.rescue(None, min(self._spec.settings.rescue_timeout, _OVERTIME))
        self._kill(attempt, _LEAST_PATIENCE)

    def _flush(self) -> None:
        """Put the newest whole state on disk. During a stop this may overrun the grace period, but only a little."""
        node, stop, began = self._node, self._node.stop, time.monotonic()

        def is_out_of_time() -> bool:
            return stop.is_urgent or (
                bool(stop) and time.monotonic() > max(stop.since + self._spec.grace, began + _OVERTIME)
            )

        for step in flush.flush(node.folders.unsaved(), node.loop, node.log, is_out_of_time):
            if self._attempt is not None:
                self._attempt.saved_step = step

    def _stopped(self) -> Ending:
        attempt, number = self._attempt, self._node.stop.signal or signal.SIGTERM
        if attempt is None or not attempt.uses_run:
            how = "To resume from the script's own checkpoints, if it has any"
        elif attempt.saved_step is None:
            how = "Nothing has been saved. To start again"
        else:
            how = f"To resume from step {attempt.saved_step}"
        code = exit_codes.INTERRUPTED if number == signal.SIGINT else exit_codes.STOPPED
        return Ending(code, f"stopped by {self._node.stop.cause}. {how}, run: {self._resume_command()}")

    def _resume_command(self) -> str:
        """What the adapters keep belongs to the run id, which may be a new one, or a Slurm job's."""
        arguments = self._arguments
        if os.path.isdir(self._spec.run_folder) and not self._spec.is_run_id_given:
            arguments = ["--ft-run-id", self._spec.run_id, *arguments]
        return shlex.join([*self._program, *arguments])

    def _kill(self, attempt: Attempt, patience: float) -> str:
        """Return the names of the processes that would not die."""
        numbers = {rank.pid: rank.number for rank in attempt.roster.everyone}
        pids = attempt.teardown.kill(patience)
        attempt.rescuers.close()
        self._node.steps.end()
        names = ", ".join(f"rank {numbers[pid]} (pid {pid})" if pid in numbers else f"pid {pid}" for pid in pids)
        if names:
            self._node.log.emit("warning", text=f"still there {patience:g} s after SIGKILL: {names}.")
        return names

    def _wait_for_gpus(self, attempt: Attempt) -> None:
        node, settings = self._node, self._spec.settings
        began, pids = time.monotonic(), {rank.pid for rank in attempt.roster.everyone}
        while (held := node.gpus.held(pids)) and not node.stop:
            if time.monotonic() - began >= settings.gpu_memory_reclaim_timeout:
                amounts = ", ".join(f"{megabytes} MB on GPU {gpu}" for gpu, megabytes in held.items())
                waited = f"{settings.gpu_memory_reclaim_timeout:g} s"
                node.log.emit("warning", text=f"not freed after {waited}: {amounts}. Restarting all the same.")
                node.gpus.accept()  # or every restart would wait for it
                return
            node.loop.until(lambda: node.stop, settings.gpu_memory_poll_interval)
