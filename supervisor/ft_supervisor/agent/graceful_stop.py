"""Passes a request to stop on to the ranks, and gives them the grace period to save."""

import functools
import importlib
import math
import signal
import time
from collections.abc import Callable

from ft_supervisor.events import schema
from ft_supervisor.monitor import evidence
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import restarts, stops
from ft_supervisor.processes import linux
from ft_supervisor.processes.loop import in_background
from ft_supervisor.ranks.rank import Rank
from ft_supervisor.text import name_ranks

_BROADCAST_TIME = 0.1  # for a signal that is being sent to every process, to reach the sentinel
_TIME_TO_IMPORT = 5.0  # seconds to import the checkpoint writer and torch


def stop_ranks(attempt: Attempt, node: Node) -> None:
    """Return when they have exited, or it is time to kill them. A change of nodes also stops them this way."""
    stop, grace, group, job_state = node.stop, node.spec.grace, attempt.group, node.rdzv.job_state
    began = stop.since if stop else time.monotonic()
    stop_deadline = StopDeadline(attempt, node)

    def time_left() -> float:
        return min(max(began, stop.renewed_at) + grace, stop.deadline) - time.monotonic()

    def is_cancelled() -> bool:
        return stop_deadline.has_passed() or (attempt.uses_run and bool(job_state.lost))

    def wait(is_done: Callable[[], object] = bool) -> None:
        while (left := time_left()) > 0:  # the grace period may have been renewed meanwhile
            group.wait(deadline := time.monotonic() + left, lambda: is_cancelled() or is_done())
            if time.monotonic() < deadline:
                return

    if stop:
        node.loop.until(lambda: stop.has_reached_everyone, min(_BROADCAST_TIME, grace / 2))
    # A parent that dies of the signal would take the ranks that it spawned with it, so its turn comes after theirs.
    hosts = [] if group.are_wrappers else [each for each in group.started if each.is_host and not _handles(each, node)]
    for rank in group.living:
        is_passed_on = rank.parent is not None and rank.parent.is_host and rank.parent not in hosts
        if rank not in hosts and not (rank.parent and group.are_wrappers) and (attempt.uses_run or not is_passed_on):
            _ask_to_exit(rank, attempt, node)
    if hosts:
        wait(lambda: set(group.living) <= set(hosts))
        for rank in hosts if time_left() > 0 else ():
            _ask_to_exit(rank, attempt, node)
    wait()
    if group.living and (time_left() <= 0 or stop_deadline.is_early):
        text = f"killed {name_ranks([rank.number for rank in group.trainers])}: {_why_killed(stop_deadline, node)}."
        if stop and attempt.uses_run:
            node.saves.renew_everywhere()  # for the launchers' own save
        group.sample_stacks(is_brief=True)
        node.log.emit(schema.Warning(text, evidence.logged_ranks(group.evidence()), evidence.stacks_path(node)))
    for rank in group.all_ranks:
        if rank.status and not rank.is_host and not restarts.has_stopped_as_asked(rank.status, node.spec.stop_signals):
            error = rank.error
            how = f"raised {error.type}: {error.text[:300]}" if error else f"ended with status {rank.status}"
            node.log.warn(f"rank {rank.number} failed while stopping: it {how}.")


def _why_killed(deadline: "StopDeadline", node: Node) -> str:
    stop, period = node.stop, f"the grace period of {node.spec.grace:g} s"
    if time.monotonic() >= stop.exit_by:
        return "Slurm is about to kill the job"
    if node.saves.has_stalled and not stop.is_grace_given:
        return "the save makes no progress"
    if deadline.is_early and stop.kill_at < stop.deadline:
        return "the time that Slurm leaves is needed to save the state in memory"
    why = f"the rest of {period} is needed to save the state in memory" if deadline.is_early else f"{period} is over"
    return f"{why}. --shutdown-timeout sets it"


def _signal_for(rank: Rank, node: Node) -> int:
    return restarts.signal_for_rank(
        node.stop.signal or signal.SIGTERM, node.spec.passed_on_signals, linux.caught_signals(rank.pid)
    )


def _handles(rank: Rank, node: Node) -> bool:
    return _signal_for(rank, node) in linux.caught_signals(rank.pid)


def _ask_to_exit(rank: Rank, attempt: Attempt, node: Node) -> None:
    # A second signal does no harm to `Run`, and it would to a script's own handler.
    if rank.is_alive and not rank.has_stop_signal and (attempt.uses_run or not node.stop.has_reached_everyone):
        attempt.group.ask_to_exit(rank, _signal_for(rank, node))


class StopDeadline:
    """When a stop can wait for the ranks no longer, because the state in memory must still reach the disk."""

    def __init__(self, attempt: Attempt, node: Node) -> None:
        self.is_early = False  # it has passed, although the grace period is not over
        self._attempt, self._node = attempt, node
        self._pace: stops.Pace | None = None  # as the stop began
        self._has_checked = False

    def has_passed(self) -> bool:
        """A stop may be asked for at any moment of a wait, so the deadline is planned by the first call after that."""
        stop, saves, now = self._node.stop, self._node.saves, time.monotonic()
        if not stop:
            return False
        if self._pace is None:
            self._pace = saves.pace
            self._plan(self._early_at(self._pace))
        if not self._has_checked and self._early_at(self._pace) <= now < stop.deadline:
            # Ranks that are saving, or have left `Run`, are not cut short. A save in the background may finish first.
            is_in_a_step = saves.is_any_rank_in_a_step()
            self.is_early = is_in_a_step and not saves.is_writing
            self._has_checked = self.is_early or not is_in_a_step
        return self.is_early or stop.is_urgent or now >= stop.deadline

    def _early_at(self, pace: stops.Pace) -> float:
        """Return the moment that leaves time for the launcher's own save."""
        stop = self._node.stop
        if not (pace.bytes_in_memory or self._attempt.rescuers):
            return math.inf
        moment = stop.deadline - stops.time_to_save(stop.grace, pace, is_final=stop.is_grace_given)
        if stop.is_kill_known:
            moment = min(moment, stop.kill_at - stops.time_to_save(stop.kill_at - stop.since, pace, is_final=True))
        return moment

    def _plan(self, early_at: float) -> None:
        loop, now = self._node.loop, time.monotonic()
        loop.after(self._node.stop.deadline - now, bool)  # to wake the wait
        if early_at < math.inf:
            loop.after(early_at - now, bool)
            import_writer = functools.partial(importlib.import_module, "ft_worker.checkpoint.from_memory")
            # Most stops are over by then. If it fails, the save imports it again and reports the error.
            loop.after(early_at - _TIME_TO_IMPORT - now, lambda: in_background("import", import_writer, (Exception,)))
