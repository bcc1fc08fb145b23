"""Ends an attempt: rescues what it can of the state, lets the ranks' own handlers run, and kills what is left."""

import signal
import time
from collections.abc import Callable

from ft_supervisor.agent import wandb_services
from ft_supervisor.agent.graceful_stop import StopDeadline, stop_ranks
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import stalls
from ft_supervisor.policy.stalls import Usage
from ft_supervisor.policy.updates import AttemptResult
from ft_supervisor.processes import linux, tree, usage
from ft_supervisor.ranks.rank import Rank

_KILL_TIMEOUT = 5.0  # at least, for a killed process that waits for something
_LONGEST_EXIT = 300.0  # for one that is busy giving back its memory
_KILL_TIMEOUT_IN_A_STOP = 0.25  # at least, however late it is
_USAGE_INTERVAL = 2.0  # between two measurements of a rank's exit handlers


def end_ranks(attempt: Attempt, result: AttemptResult, node: Node) -> str | None:
    """Return why this node cannot run another attempt, if it cannot."""
    if result.why in ("stop", "change"):
        stop_ranks(attempt, node)
        if not node.stop.is_out_of_time:
            _rescue(attempt, None, node)
    elif result.why in ("fault", "lost", "restart"):
        _recover(attempt, result, node)
    wandb_services.let_finish(node)
    defect = kill(attempt, node)
    if result.give_up and result.fault and result.node == node.rdzv.this_node.id:
        culprit = result.fault.culprit
        rank = attempt.group.with_pid(culprit.pid) or attempt.group.started[0]
        node.rank_logs.pass_error_up((rank.parent or rank).number, culprit.status or 1)  # a child has its parent's file
    return defect


def kill(attempt: Attempt, node: Node) -> str | None:
    """Kill the attempt's processes. Return why this node cannot run another attempt, if some are still there."""
    began, timeout, longest = time.monotonic(), _KILL_TIMEOUT, _KILL_TIMEOUT
    if not (node.rdzv.job_state.is_ending or node.rdzv.is_closed or node.stop):
        timeout, longest = max(timeout, node.spec.grace), max(_LONGEST_EXIT, node.spec.grace)

    def is_out_of_time() -> bool:
        # In a stop, the state in memory must still be written, and a killed process changes it no more.
        in_a_stop = max((node.stop.saving_deadline - began) / 3, _KILL_TIMEOUT_IN_A_STOP)
        return time.monotonic() > began + min(longest, in_a_stop)

    numbers = {rank.pid: rank.number for rank in attempt.group.all_ranks}
    pids, node.group = attempt.group.kill(timeout, is_out_of_time), None
    attempt.rescuers.close()
    if names := ", ".join(f"rank {numbers[pid]} (pid {pid})" if pid in numbers else f"pid {pid}" for pid in pids):
        node.log.warn(f"still there {time.monotonic() - began:.1f} s after SIGKILL: {names}.")
        return f"it cannot restart while {names} may hold its devices"
    return None


def wait_for_gpu_memory(attempt: Attempt, node: Node) -> None:
    settings, began = node.spec.settings, time.monotonic()
    while (held := node.gpu_memory.held(settings.health_timeout, lambda: node.stop)) and not node.stop:
        if time.monotonic() - began >= settings.gpu_memory_reclaim_timeout:
            amounts = ", ".join(f"{megabytes} MB on GPU {gpu}" for gpu, megabytes in held.items())
            waited = f"{settings.gpu_memory_reclaim_timeout:g} s"
            node.log.warn(f"not freed after {waited}: {amounts}. Restarting all the same.")
            node.gpu_memory.reset_baseline()  # or every restart would wait for it
            return
        node.loop.until(lambda: node.stop, settings.gpu_memory_poll_interval)
    if held is None and not node.stop:
        node.log.warn_once("the GPU driver does not answer. Restarting without waiting for GPU memory to be freed.")


def _recover(attempt: Attempt, result: AttemptResult, node: Node) -> None:
    settings, fault = node.spec.settings, result.fault
    if not ((restart := node.rdzv.job_state.restart) and restart.rollback):  # else the live state is abandoned
        _rescue(attempt, fault.culprit.rank if fault and fault.is_certain else None, node)
    number, stop_deadline = settings.rank_termination_signal, StopDeadline(attempt, node)
    deadline = time.monotonic() + node.spec.grace
    _wait_for_exit_handlers(attempt, node, lambda: stop_deadline.has_passed() or time.monotonic() > deadline)
    if "rank_termination_signal" not in settings.given and _has_own_handler(attempt):
        number = signal.SIGTERM
    if result.give_up and number == signal.SIGKILL:
        number = signal.SIGTERM  # no restart waits, so the ranks may as well clean up
    if number != signal.SIGKILL:
        for rank in attempt.group.all_ranks:
            is_frozen = rank.is_alive and linux.state_of(rank.pid).is_stopped
            attempt.group.ask_to_exit(rank, signal.SIGKILL if is_frozen else number)
        attempt.group.wait(time.monotonic() + node.spec.grace, stop_deadline.has_passed, is_broken=True)


def _rescue(attempt: Attempt, culprit: int | None, node: Node) -> None:
    """In a stop the rescue may take half of the time that is left, since what it saves is not on disk yet."""
    began, stop = time.monotonic(), node.stop

    def is_cancelled() -> bool:
        return stop.is_urgent or time.monotonic() > (max(began, stop.since) + stop.saving_deadline) / 2

    attempt.rescuers.rescue(culprit, node.spec.settings.rescue_timeout, is_cancelled)


def _has_own_handler(attempt: Attempt) -> bool:
    """Say whether a rank catches SIGTERM outside `Run` and the adapters, which have no use for it after a fault."""
    living = attempt.group.living
    pids = [rank.pid for rank in living if not any(each.is_managed for each in (rank, *rank.children))]
    if pids and attempt.group.are_wrappers:  # a wrapper's child does the work
        pids += [process.pid for process, session in tree.sessions().items() if session in pids]
    return any(signal.SIGTERM in linux.caught_signals(pid) for pid in pids)


def _wait_for_exit_handlers(attempt: Attempt, node: Node, is_cancelled: Callable[[], object]) -> None:
    """Return once the ranks that have raised are gone or idle. A thread that is no daemon counts as a handler."""

    def exiting() -> list[Rank]:
        return [rank for rank in attempt.group.living if rank.is_exiting]

    before: dict[int, Usage] = {}
    deadline, longest_idle = 0.0, max(node.spec.settings.freeze_timeout or 0.0, _USAGE_INTERVAL)  # an upload may stall
    while ranks := exiting():
        now = _measure(ranks)
        is_pausing = any(linux.is_in_timed_sleep(rank.pid) for rank in ranks)  # as before it tries an upload again
        if is_pausing or (before and _is_busy(ranks, before, now)):
            deadline = time.monotonic() + longest_idle
        elif before and time.monotonic() > deadline:
            return
        if node.loop.until(lambda: not exiting() or is_cancelled(), _USAGE_INTERVAL):
            return
        before = now


def _measure(ranks: list[Rank]) -> dict[int, Usage]:
    theirs = {(rank.parent or rank).pid for rank in ranks}
    threads = {rank.pid: rank.probe.thread for rank in ranks if rank.probe and rank.probe.thread}
    return usage.measure({*tree.sessions().values()} - theirs, threads)


def _is_busy(ranks: list[Rank], before: dict[int, Usage], now: dict[int, Usage]) -> bool:
    on_nccl = {rank.pid: rank.stack_sample for rank in ranks if rank.stack_sample and rank.stack_sample.uses_nccl}
    spinning = {pid for pid, sample in on_nccl.items() if sample.pending}
    return now.keys() != before.keys() or any(
        stalls.is_active(each.since(before[pid]), _USAGE_INTERVAL, uses_nccl=pid in on_nccl, spins=pid in spinning)
        for pid, each in now.items()
    )
