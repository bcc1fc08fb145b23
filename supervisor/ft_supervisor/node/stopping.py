"""Passes a request to stop on to the ranks, and gives them the grace period to save."""

import signal
import time

from ft_supervisor.events.phrases import name_ranks
from ft_supervisor.node import testimony
from ft_supervisor.node.attempt import Attempt
from ft_supervisor.node.cut_off import CutOff
from ft_supervisor.node.node import Node
from ft_supervisor.node.rank import Rank
from ft_supervisor.policy import stops
from ft_supervisor.processes import linux

_BROADCAST_TIME = 0.1  # for a signal that is being sent to every process, to reach the witness


def stop_ranks(attempt: Attempt, node: Node) -> None:
    """Return when they have exited, or it is time to kill them. It may be for a change of seats, with no signal."""
    stop, grace, roster, ledger = node.stop, node.spec.grace, attempt.roster, node.team.ledger
    began = stop.since if stop else time.monotonic()
    deadline, cut_off = min(began + grace, stop.deadline), CutOff(attempt, node)

    def is_cut_short() -> bool:
        return cut_off() or (attempt.uses_run and bool(ledger.lost))

    if stop:
        node.loop.until(lambda: stop.has_reached_everyone, min(_BROADCAST_TIME, grace / 2))
    # A parent that dies of the signal would take the ranks that it spawned with it, so its turn comes after theirs.
    has_wrappers = node.spec.program.kind == "executable"
    hosts = [] if has_wrappers else [each for each in roster.started if each.is_host and not _handles(each, node)]
    for rank in roster.living:
        is_passed_on = rank.parent is not None and rank.parent.is_host and rank.parent not in hosts
        if rank not in hosts and not (rank.parent and has_wrappers) and (attempt.uses_run or not is_passed_on):
            _ask(rank, attempt, node)
    if hosts:
        attempt.teardown.wait(deadline, lambda: is_cut_short() or set(roster.living) <= set(hosts))
        for rank in hosts if time.monotonic() < deadline else ():
            _ask(rank, attempt, node)
    attempt.teardown.wait(deadline, is_cut_short)
    if roster.living and (time.monotonic() >= deadline or cut_off.is_early):
        late = name_ranks([rank.number for rank in roster.trainers])
        why = f"the grace period of {grace:g} s is over"
        if cut_off.is_early:
            why = f"the rest of the grace period of {grace:g} s is needed to save the state in memory"
        text = f"killed {late}: {why}. --shutdown-timeout sets it."
        roster.look(is_brief=True)
        node.log.emit("warning", text=text, **testimony.fields(roster.evidence(), node))
    for rank in roster.everyone:
        if rank.status and not rank.is_host and not stops.is_obedient(rank.status, node.spec.stop_signals):
            error = rank.error
            how = f"raised {error.type}: {error.text[:300]}" if error else f"ended with status {rank.status}"
            node.log.emit("warning", text=f"rank {rank.number} failed while stopping: it {how}.")


def _signal_for(rank: Rank, node: Node) -> int:
    return stops.signal_for_rank(
        node.stop.signal or signal.SIGTERM, node.spec.passed_on_signals, linux.caught_signals(rank.pid)
    )


def _handles(rank: Rank, node: Node) -> bool:
    return _signal_for(rank, node) in linux.caught_signals(rank.pid)


def _ask(rank: Rank, attempt: Attempt, node: Node) -> None:
    # A second signal does no harm to `Run`, and it would to a script's own handler.
    if rank.is_alive and not rank.agrees_on_stop and (attempt.uses_run or not node.stop.has_reached_everyone):
        attempt.teardown.ask(rank, _signal_for(rank, node))
