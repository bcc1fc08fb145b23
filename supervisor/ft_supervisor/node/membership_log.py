"""Logs the nodes that join, leave or are drained and a restart on request, and passes a job's stop on to this node."""

from collections.abc import Mapping

from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.policy import updates
from ft_supervisor.policy.drains import Drain
from ft_supervisor.rendezvous.handler import RendezvousHandler


class MembershipLog:
    def __init__(self, rdzv: RendezvousHandler, stop: StopRequest, log: EventLog, node_timeout: float) -> None:
        self._rdzv, self._stop, self._log, self._node_timeout = rdzv, stop, log, node_timeout
        self._is_restarting = False

    def on_update(self, entry: updates.LogEntry, before: Mapping[str, updates.NodeDesc]) -> None:
        """`before` has the job's nodes as they were before the update."""
        state, update, me, log = self._rdzv.job_state, entry.update, self._rdzv.this_node.id, self._log
        is_echo = entry.by != me
        if me in state.nodes:
            log.node = state.nodes[me].name
        if stop := state.stop:
            rank = update.stop[1] if isinstance(update, updates.AttemptResult) and update.stop else None
            self._stop.follow(stop.signal, rank, source="" if stop.node == me else state.name_of(stop.node))
        was_restarting, self._is_restarting = self._is_restarting, state.restart is not None
        if isinstance(update, updates.RestartAttempt) and update.rollback:
            if is_echo:
                log.emit(schema.RolledBack(*update.rollback, is_echo=True))
        elif state.restart is update and not (was_restarting or update.go_back):  # once, even if it is forced later
            log.emit(schema.RestartRequested(is_echo=is_echo))
        if state.end or self._rdzv.is_single_node:
            return
        match update:
            case updates.AdmitNodes():
                if names := [state.name_of(each.id) for each in update.nodes]:
                    log.emit(schema.Joined(names, is_echo=is_echo))
                for refusal in update.refusals:
                    log.warn(f"{refusal}. It was turned away.", is_echo)
            case updates.RemoveNodes():
                if names := [before[each].name for each in update.silent if each in before]:
                    log.emit(schema.NodeLost(names, self._node_timeout, is_echo=is_echo))
                if names := [before[each].name for each in update.gone if each in before]:
                    log.emit(schema.NodeLeft(names, is_echo=is_echo))
            case updates.LeaveJob() if update.node in before and not stop:
                log.emit(schema.NodeLeft([before[update.node].name], is_echo=is_echo))
            case updates.LeaveJob() if update.node == me:
                if before[me].hosts_store and len(before) > state.terms.min_nodes:
                    log.warn_once("this node hosts the job's store, so all stop with it. `ftctl store` runs one apart.")
            case updates.CordonNode():
                log.warn(f"node {state.name_of(update.node)} gives way to the next spare: {update.reason}.", is_echo)
            case updates.Assignment():
                log.attempt = state.attempt
                if update.members is not None:
                    members, spares = [each.name for each in state.members], list(map(state.name_of, state.spares))
                    ranks = sum(each.ranks for each in state.members)
                    log.emit(schema.Membership(members, spares, ranks, is_echo=is_echo))
        for drain in state.drains.values():
            if drain.position == state.position:
                self._log_drain(drain, isinstance(update, updates.DrainNode), is_echo)

    def _log_drain(self, drain: Drain, is_new: bool, is_echo: bool) -> None:
        """That of a spare is new and over at once."""
        if is_new:
            self._log.emit(schema.Draining(drain.node.name, drain.reason, is_echo=is_echo))
        if drain.stage == "called_off":
            self._log.warn(f"node {drain.node.name} is not drained after all: no other is left to replace it.", is_echo)
        elif drain.stage != "draining":
            self._log.emit(drain_event(drain, is_echo))


def drain_event(drain: Drain, is_echo: bool = False) -> schema.Drained:
    node, outcome = drain.node, (drain.had_ranks, drain.successor, drain.step)
    return schema.Drained(node.name, node.id, drain.stage == "drained", *outcome, node.hosts_store, is_echo=is_echo)
