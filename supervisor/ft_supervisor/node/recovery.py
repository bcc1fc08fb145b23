"""Carries out the verdict on an attempt: saves what can be saved of its state, and ends its processes."""

import signal
import time

from ft_supervisor.node import stopping
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.policy.orders import Verdict
from ft_supervisor.processes import linux

OVERTIME = 3.0  # by which a rescue, and then a flush, may overrun the grace period
_LEAST_PATIENCE = 5.0  # with a killed process, which may have gigabytes to give back


def end_ranks(attempt: Attempt, verdict: Verdict, node: Node) -> str | None:
    """Return why this node cannot run another attempt, if it cannot."""
    if verdict.why in ("stop", "change"):
        stopping.stop_ranks(attempt, node)
        if not node.stop.is_urgent:
            attempt.rescuers.rescue(None, min(node.spec.settings.rescue_timeout, OVERTIME))
    elif verdict.why in ("fault", "lost"):
        _recover(attempt, verdict, node)
    defect = kill(attempt, node, 0.0 if node.team.ledger.is_ending or node.stop else node.spec.grace)
    if verdict.give_up and verdict.fault and verdict.node == node.team.card.id:
        culprit = verdict.fault.culprit
        rank = attempt.roster.with_pid(culprit.pid) or attempt.ranks[0]
        node.rank_logs.pass_error_up((rank.parent or rank).number, culprit.status or 1)  # a child has its parent's file
    return defect


def kill(attempt: Attempt, node: Node, patience: float = 0.0) -> str | None:
    patience = max(patience, _LEAST_PATIENCE)
    numbers = {rank.pid: rank.number for rank in attempt.roster.everyone}
    pids, node.teardown = attempt.teardown.kill(patience), None
    attempt.rescuers.close()
    node.steps.end()
    if names := ", ".join(f"rank {numbers[pid]} (pid {pid})" if pid in numbers else f"pid {pid}" for pid in pids):
        node.log.emit("warning", text=f"still there {patience:g} s after SIGKILL: {names}.")
        return f"it cannot restart while {names} may hold its devices"
    return None


def wait_for_gpus(attempt: Attempt, node: Node) -> None:
    settings = node.spec.settings
    began, pids = time.monotonic(), {rank.pid for rank in attempt.roster.everyone}
    while (held := node.gpus.held(pids)) and not node.stop:
        if time.monotonic() - began >= settings.gpu_memory_reclaim_timeout:
            amounts = ", ".join(f"{megabytes} MB on GPU {gpu}" for gpu, megabytes in held.items())
            waited = f"{settings.gpu_memory_reclaim_timeout:g} s"
            node.log.emit("warning", text=f"not freed after {waited}: {amounts}. Restarting all the same.")
            node.gpus.accept()  # or every restart would wait for it
            return
        node.loop.until(lambda: node.stop, settings.gpu_memory_poll_interval)


def _recover(attempt: Attempt, verdict: Verdict, node: Node) -> None:
    settings, fault = node.spec.settings, verdict.fault
    attempt.rescuers.rescue(fault.culprit.rank if fault and fault.is_certain else None, settings.rescue_timeout)
    number = settings.rank_termination_signal
    if verdict.give_up and number == signal.SIGKILL:
        number = signal.SIGTERM  # no restart waits, so the ranks may as well clean up
    if number != signal.SIGKILL:
        for rank in attempt.roster.everyone:
            is_frozen = rank.is_alive and linux.state_of(rank.pid).is_stopped
            attempt.teardown.ask(rank, signal.SIGKILL if is_frozen else number)
        attempt.teardown.wait(time.monotonic() + node.spec.grace, lambda: node.stop.is_urgent, is_broken=True)
