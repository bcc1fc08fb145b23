"""Carries out the verdict on an attempt: saves what can be saved of its state, and ends its processes."""

import signal
import time
from collections.abc import Callable

from ft_supervisor.agent import graceful_stop
from ft_supervisor.agent.graceful_stop import CutOff
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy import stalls
from ft_supervisor.policy.stalls import Usage
from ft_supervisor.policy.updates import AttemptResult
from ft_supervisor.processes import linux, tree, usage
from ft_supervisor.ranks.rank import Rank

_LEAST_PATIENCE = 5.0  # with a killed process, which may have gigabytes to give back
_MOMENT = 0.25


def end_ranks(attempt: Attempt, result: AttemptResult, node: Node) -> str | None:
    """Return why this node cannot run another attempt, if it cannot."""
    if result.why in ("stop", "change"):
        graceful_stop.stop_ranks(attempt, node)
        if not node.stop.is_out_of_time:
            _rescue(attempt, None, node)
    elif result.why in ("fault", "lost"):
        _recover(attempt, result, node)
    defect = kill(attempt, node, 0.0 if node.rdzv.job_state.is_ending or node.stop else node.spec.grace)
    if result.give_up and result.fault and result.node == node.rdzv.this_node.id:
        culprit = result.fault.culprit
        rank = attempt.group.with_pid(culprit.pid) or attempt.ranks[0]
        node.rank_logs.pass_error_up((rank.parent or rank).number, culprit.status or 1)  # a child has its parent's file
    return defect


def kill(attempt: Attempt, node: Node, patience: float = 0.0) -> str | None:
    # In a stop, the state in memory must still be written, and a killed process changes it no more.
    patience = min(max(patience, _LEAST_PATIENCE), max((node.stop.saving_deadline - time.monotonic()) / 3, _MOMENT))
    numbers = {rank.pid: rank.number for rank in attempt.group.all_ranks}
    pids, node.teardown = attempt.teardown.kill(patience), None
    attempt.rescuers.close()
    node.steps.end()
    if names := ", ".join(f"rank {numbers[pid]} (pid {pid})" if pid in numbers else f"pid {pid}" for pid in pids):
        node.log.emit("warning", text=f"still there {round(patience, 1):g} s after SIGKILL: {names}.")
        return f"it cannot restart while {names} may hold its devices"
    return None


def wait_for_gpus(attempt: Attempt, node: Node) -> None:
    settings = node.spec.settings
    began, pids = time.monotonic(), {rank.pid for rank in attempt.group.all_ranks}
    while (held := node.gpus.held(pids)) and not node.stop:
        if time.monotonic() - began >= settings.gpu_memory_reclaim_timeout:
            amounts = ", ".join(f"{megabytes} MB on GPU {gpu}" for gpu, megabytes in held.items())
            waited = f"{settings.gpu_memory_reclaim_timeout:g} s"
            node.log.emit("warning", text=f"not freed after {waited}: {amounts}. Restarting all the same.")
            node.gpus.accept()  # or every restart would wait for it
            return
        node.loop.until(lambda: node.stop, settings.gpu_memory_poll_interval)


def _recover(attempt: Attempt, result: AttemptResult, node: Node) -> None:
    settings, fault = node.spec.settings, result.fault
    _rescue(attempt, fault.culprit.rank if fault and fault.is_certain else None, node)
    number, cut_off = settings.rank_termination_signal, CutOff(attempt, node)
    deadline = time.monotonic() + node.spec.grace
    wait_for_exit_handlers(attempt, node, lambda: cut_off() or time.monotonic() > deadline)
    if "rank_termination_signal" not in settings.given and has_own_handler(attempt, node):
        number = signal.SIGTERM
    if result.give_up and number == signal.SIGKILL:
        number = signal.SIGTERM  # no restart waits, so the ranks may as well clean up
    if number != signal.SIGKILL:
        for rank in attempt.group.all_ranks:
            is_frozen = rank.is_alive and linux.state_of(rank.pid).is_stopped
            attempt.teardown.ask(rank, signal.SIGKILL if is_frozen else number)
        attempt.teardown.wait(time.monotonic() + node.spec.grace, cut_off, is_broken=True)


def _rescue(attempt: Attempt, culprit: int | None, node: Node) -> None:
    """In a stop it may have half of the time that is left, since what it saves is not on disk yet."""
    began, stop = time.monotonic(), node.stop

    def is_cut_short() -> bool:
        return stop.is_urgent or time.monotonic() > (max(began, stop.since) + stop.saving_deadline) / 2

    attempt.rescuers.rescue(culprit, node.spec.settings.rescue_timeout, is_cut_short)


# After a fault, finds the ranks that have work of their own to do before they end, as under torchrun they could.


_LOOK = 2.0


def has_own_handler(attempt: Attempt, node: Node) -> bool:
    """Say whether a rank catches SIGTERM outside `Run` and the adapters, which have no use for it after a fault."""
    living = attempt.group.living
    pids = [rank.pid for rank in living if not any(each.is_managed for each in (rank, *rank.children))]
    if pids and node.spec.program.kind == "executable":  # a wrapper's child does the work
        pids += [process.pid for process, session in tree.sessions().items() if session in pids]
    return any(signal.SIGTERM in linux.caught_signals(pid) for pid in pids)


def wait_for_exit_handlers(attempt: Attempt, node: Node, is_cut_short: Callable[[], object]) -> None:
    """Return once the ranks that have raised are gone or idle. A thread that is no daemon counts as a handler."""

    def exiting() -> list[Rank]:
        return [rank for rank in attempt.group.living if rank.is_exiting]

    before: dict[int, Usage] = {}
    deadline = 0.0
    while ranks := exiting():
        now = _measure(ranks, node)
        is_pausing = any(linux.is_in_timed_sleep(rank.pid) for rank in ranks)  # as before it tries an upload again
        if is_pausing or (before and _is_busy(ranks, before, now)):
            deadline = time.monotonic() + max(node.spec.settings.freeze_timeout or 0.0, _LOOK)  # an upload may stall
        elif before and time.monotonic() > deadline:
            return
        if node.loop.until(lambda: not exiting() or is_cut_short(), _LOOK):
            return
        before = now


def _measure(ranks: list[Rank], node: Node) -> dict[int, Usage]:
    theirs = {(rank.parent or rank).pid for rank in ranks}
    threads = {rank.pid: rank.probe.thread for rank in ranks if rank.probe and rank.probe.thread}
    return usage.measure({*tree.sessions().values()} - theirs, threads)


def _is_busy(ranks: list[Rank], before: dict[int, Usage], now: dict[int, Usage]) -> bool:
    sights = {rank.pid: rank.stack_sample for rank in ranks if rank.stack_sample and rank.stack_sample.uses_nccl}
    return now.keys() != before.keys() or any(
        stalls.is_active(
            each.since(before[pid]), _LOOK, uses_nccl=pid in sights, spins=pid in sights and bool(sights[pid].pending)
        )
        for pid, each in now.items()
    )
