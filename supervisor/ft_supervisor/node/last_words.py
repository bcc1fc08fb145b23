"""After a fault, finds the ranks that have work of their own to do before they end, as under torchrun they could."""

import signal
import time
from collections.abc import Callable

from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.node import Node
from ft_supervisor.node.rank import Rank
from ft_supervisor.policy import life
from ft_supervisor.policy.life import Usage
from ft_supervisor.processes import linux, tree, usage

_LOOK = 2.0


def has_own_handler(attempt: Attempt, node: Node) -> bool:
    """Say whether a rank catches SIGTERM outside `Run` and the adapters, which have no use for it after a fault."""
    living = attempt.roster.living
    pids = [rank.pid for rank in living if not any(each.is_managed for each in (rank, *rank.children))]
    if pids and node.spec.program.kind == "executable":  # a wrapper's child does the work
        pids += [process.pid for process, session in tree.sessions().items() if session in pids]
    return any(signal.SIGTERM in linux.caught_signals(pid) for pid in pids)


def wait_for_exit_handlers(attempt: Attempt, node: Node, is_cut_short: Callable[[], object]) -> None:
    """Return once the ranks that have raised are gone or idle. A thread that is no daemon counts as a handler."""

    def exiting() -> list[Rank]:
        return [rank for rank in attempt.roster.living if rank.is_exiting]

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
    sights = {rank.pid: rank.sight for rank in ranks if rank.sight and rank.sight.uses_nccl}
    return now.keys() != before.keys() or any(
        life.is_life(
            each.since(before[pid]), _LOOK, uses_nccl=pid in sights, spins=pid in sights and bool(sights[pid].pending)
        )
        for pid, each in now.items()
    )
