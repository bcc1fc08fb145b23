"""Logs what the job's orders change for this node, and passes a stop of the whole job on to it."""

from collections.abc import Mapping

from ft_supervisor.events.log import EventLog
from ft_supervisor.node.stop_request import StopRequest
from ft_supervisor.policy.orders import Admit, Card, Entry, GiveWay, Leave, Lose, Seating, Verdict
from ft_supervisor.team.team import Team


class News:
    def __init__(self, team: Team, stop: StopRequest, log: EventLog, node_timeout: float) -> None:
        self._team, self._stop, self._log, self._node_timeout = team, stop, log, node_timeout
        team.listeners.append(self._hear)

    def _hear(self, entry: Entry, before: Mapping[str, Card]) -> None:
        ledger, order, me = self._team.ledger, entry.order, self._team.card.id
        echo = {} if entry.by == me else {"is_echo": True}
        if me in ledger.nodes:
            self._log.node = ledger.nodes[me].name
        if ledger.stop:
            rank = order.stop[1] if isinstance(order, Verdict) and order.stop else None
            source = {} if ledger.stop.node == me else {"source": ledger.name_of(ledger.stop.node), "is_echo": True}
            self._stop.follow(ledger.stop.signal, rank, **source)
        if ledger.end or self._team.is_alone:
            return
        match order:
            case Admit():
                if names := [ledger.name_of(each.id) for each in order.cards]:
                    self._log.emit("joined", nodes=names, **echo)
                for refusal in order.refusals:
                    self._log.emit("warning", text=f"{refusal}. It was turned away.", **echo)
            case Lose():
                if names := [before[each].name for each in order.silent if each in before]:
                    self._log.emit("node_lost", nodes=names, limit=self._node_timeout, **echo)
                if names := [before[each].name for each in order.gone if each in before]:
                    self._log.emit("node_left", nodes=names, **echo)
            case Leave() if order.node in before and not ledger.stop:
                self._log.emit("node_left", nodes=[before[order.node].name], **echo)
            case Leave() if order.node == me and before[me].hosts_store and len(before) > ledger.terms.least:
                self._log.warn_once(
                    "this node hosts the job's store, so all stop with it. `ftctl store` runs one apart."
                )
            case GiveWay():
                name = ledger.name_of(order.node)
                self._log.emit("warning", text=f"node {name} gives way to the next spare: {order.reason}.", **echo)
            case Seating():
                self._log.attempt = ledger.attempt
                if order.seats is not None:
                    members, spares = [each.name for each in ledger.seats], list(map(ledger.name_of, ledger.spares))
                    ranks = sum(each.ranks for each in ledger.seats)
                    self._log.emit("membership", members=members, spares=spares, ranks=ranks, **echo)
