"""Carries out the verdict on an attempt: saves what can be saved of its state, and ends its processes."""

import signal
import time

from ft_supervisor.node import last_words, stopping
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.cut_off import CutOff
from ft_supervisor.node.node import Node
from ft_supervisor.policy.orders import Verdict
from ft_supervisor.processes import linux

_LEAST_PATIENCE = 5.0  # with a killed process, which may have gigabytes to give back
_MOMENT = 0.25


def end_ranks(attempt: Attempt, verdict: Verdict, node: Node) -> str | None:
    """Return why this node cannot run another attempt, if it cannot."""
    if verdict.why in ("stop", "change"):
        stopping.stop_ranks(attempt, node)
        if not node.stop.is_out_of_time:
            _rescue(attempt, None, node)
    elif verdict.why in ("fault", "lost"):
        _recover(attempt, verdict, node)
    defect = kill(attempt, node, 0.0 if node.team.ledger.is_ending or node.stop else node.spec.grace)
    if verdict.give_up and verdict.fault and verdict.node == node.team.card.id:
        culprit = verdict.fault.culprit
        rank = attempt.roster.with_pid(culprit.pid) or attempt.ranks[0]
        node.rank_logs.pass_error_up((rank.parent or rank).number, culprit.status or 1)  # a child has its parent's file
    return defect


def kill(attempt: Attempt, node: Node, patience: float = 0.0) -> str | None:
    # In a stop, the state in memory must still be written, and a killed process changes it no more.
    patience = min(max(patience, _LEAST_PATIENCE), max((node.stop.saving_deadline - time.monotonic()) / 3, _MOMENT))
    numbers = {rank.pid: rank.number for rank in attempt.roster.everyone}
    pids, node.teardown = attempt.teardown.kill(patience), None
    attempt.rescuers.close()
    node.steps.end()
    if names := ", ".join(f"rank {numbers[pid]} (pid {pid})" if pid in numbers else f"pid {pid}" for pid in pids):
        node.log.emit("warning", text=f"still there {round(patience, 1):g} s after SIGKILL: {names}.")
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
    _rescue(attempt, fault.culprit.rank if fault and fault.is_certain else None, node)
    number, cut_off = settings.rank_termination_signal, CutOff(attempt, node)
    deadline = time.monotonic() + node.spec.grace
    last_words.wait_for_exit_handlers(attempt, node, lambda: cut_off() or time.monotonic() > deadline)
    if "rank_termination_signal" not in settings.given and last_words.has_own_handler(attempt, node):
        number = signal.SIGTERM
    if verdict.give_up and number == signal.SIGKILL:
        number = signal.SIGTERM  # no restart waits, so the ranks may as well clean up
    if number != signal.SIGKILL:
        for rank in attempt.roster.everyone:
            is_frozen = rank.is_alive and linux.state_of(rank.pid).is_stopped
            attempt.teardown.ask(rank, signal.SIGKILL if is_frozen else number)
        attempt.teardown.wait(time.monotonic() + node.spec.grace, cut_off, is_broken=True)


def _rescue(attempt: Attempt, culprit: int | None, node: Node) -> None:
    """In a stop it may have half of the time that is left, since what it saves is not on disk yet."""
    began, stop = time.monotonic(), node.stop

    def is_cut_short() -> bool:
        return stop.is_urgent or time.monotonic() > (max(began, stop.since) + stop.saving_deadline) / 2

    attempt.rescuers.rescue(culprit, node.spec.settings.rescue_timeout, is_cut_short)
