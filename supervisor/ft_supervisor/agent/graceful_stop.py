"""Passes a request to stop on to the ranks, and gives them the grace period to save."""

import functools
import importlib
import os
import signal
import time

from ft_supervisor.events import schema
from ft_supervisor.monitor import evidence
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import restarts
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
    deadline, stop_deadline = min(began + grace, stop.deadline), StopDeadline(attempt, node)

    def is_cancelled() -> bool:
        return stop_deadline.has_passed() or (attempt.uses_run and bool(job_state.lost))

    if stop:
        node.loop.until(lambda: stop.has_reached_everyone, min(_BROADCAST_TIME, grace / 2))
    # A parent that dies of the signal would take the ranks that it spawned with it, so its turn comes after theirs.
    hosts = [] if group.are_wrappers else [each for each in group.started if each.is_host and not _handles(each, node)]
    for rank in group.living:
        is_passed_on = rank.parent is not None and rank.parent.is_host and rank.parent not in hosts
        if rank not in hosts and not (rank.parent and group.are_wrappers) and (attempt.uses_run or not is_passed_on):
            _ask_to_exit(rank, attempt, node)
    if hosts:
        group.wait(deadline, lambda: is_cancelled() or set(group.living) <= set(hosts))
        for rank in hosts if time.monotonic() < deadline else ():
            _ask_to_exit(rank, attempt, node)
    group.wait(deadline, is_cancelled)
    if group.living and (time.monotonic() >= deadline or stop_deadline.is_early):
        late = name_ranks([rank.number for rank in group.trainers])
        why = f"the grace period of {grace:g} s is over"
        if stop_deadline.is_early:
            why = f"the rest of the grace period of {grace:g} s is needed to save the state in memory"
        text = f"killed {late}: {why}. --shutdown-timeout sets it."
        group.sample_stacks(is_brief=True)
        node.log.emit(schema.Warning(text, evidence.logged_ranks(group.evidence()), evidence.stacks_path(node)))
    for rank in group.all_ranks:
        if rank.status and not rank.is_host and not restarts.has_stopped_as_asked(rank.status, node.spec.stop_signals):
            error = rank.error
            how = f"raised {error.type}: {error.text[:300]}" if error else f"ended with status {rank.status}"
            node.log.warn(f"rank {rank.number} failed while stopping: it {how}.")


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
        self._early_at: float | None = None
        self._has_checked = False

    def has_passed(self) -> bool:
        """A stop may be asked for at any moment of a wait, so the deadline is set by the first call after that."""
        stop, now = self._node.stop, time.monotonic()
        if not stop:
            return False
        if self._early_at is None:
            self._early_at = self._plan()
        if not self._has_checked and self._early_at <= now < stop.deadline:
            self._has_checked, self.is_early = True, self._is_any_rank_in_a_step()
        return self.is_early or stop.is_urgent or now >= stop.deadline

    def _plan(self) -> float:
        """Return the moment that leaves time for the launcher's own save."""
        node, reserve = self._node, 0.0
        files = [fd for cache in node.snapshot_service.caches for each in cache.own_files() for fd in each]
        if files or self._attempt.rescuers:
            size = sum(os.fstat(fd).st_size for fd in files)
            reserve = restarts.time_to_save(node.spec.grace, size, node.save_seconds)
            delay = node.stop.deadline - reserve - _TIME_TO_IMPORT - time.monotonic()  # most stops are over by then
            import_writer = functools.partial(importlib.import_module, "ft_worker.checkpoint.from_memory")
            # If that fails, the save imports it again and reports the error.
            node.loop.after(delay, lambda: in_background("import", import_writer, catches=(Exception,)))
        for moment in (node.stop.deadline - reserve, node.stop.deadline):
            node.loop.after(moment - time.monotonic(), bool)  # to wake the wait
        return node.stop.deadline - reserve

    def _is_any_rank_in_a_step(self) -> bool:
        """Say whether a rank is still in a step. Ranks that are saving, or have left `Run`, are not cut short."""
        readings = [each for rank in self._attempt.group.living for each in rank.readings()]
        in_run = [each for each in readings if each.attached_at and each.step is not None]
        return any(all(section.name != "checkpoint" for section in each.sections) for each in in_run)
