"""A job's state, as its log of orders has it. Nodes that have read the same orders have the same ledger.

A job goes round two phases, and each ends in a *meeting*, in which every participant answers and the *chair* turns the
answers into the next order. All nodes *muster*, and the seating begins an attempt. Its members then *review* it
whenever one calls, until a verdict ends it. The chair is the first participant, so a lost one needs no election.
"""

import dataclasses
import signal
from collections import Counter
from typing import Any

from msgspec.structs import replace

from ft_supervisor.policy.orders import (
    Admit,
    Call,
    Card,
    CarryOn,
    End,
    Found,
    GiveWay,
    Leave,
    LookAgain,
    Lose,
    Order,
    Outcome,
    Seating,
    Stop,
    Tell,
    Terms,
    Verdict,
    Why,
)
from ft_supervisor.policy.restarts import FailedAttempt, History

LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Ledger:
    def __init__(self, found: Found, position: int) -> None:
        self.terms: Terms = found.terms
        self.token = found.card.id  # tells this job from any other
        self.position = self.opened = position  # of the last order, and of the one that opened the meeting
        self.tickets = found.tickets
        self.nodes = {found.card.id: found.card}  # spares in the order in which they get a seat
        self.seats: list[Card] = []  # of the last attempt, with members that have gone since
        self.retired: list[Card] = []  # members of the attempt before, which may still hold state
        self.lost: list[Card] = []  # members whose ranks the last attempt has lost
        self.leaving: dict[str, int] = {}  # members that stay until their ranks have saved, with their signals
        self.shunned: set[str] = set()
        self.benched: list[str] = []
        self.strikes = Counter[str]()
        self.history = History()
        self.settled: dict[str, Any] = {}  # what must hold for the whole job, such as its seed. The first word counts
        self.refusal: str | None = None
        self.attempt = self.generation = -1  # the latter leaves out attempts that were redone before they began
        self.last_step = 0  # that the attempt before has reached
        self.meeting = 0
        self.is_running = False
        self.call: Why | None = None
        self.change: str | None = None
        self.verdict: Verdict | None = None
        self.stop: Stop | None = None
        self.end: End | None = None

    @property
    def participants(self) -> list[str]:
        members = [each.id for each in self.seats if each.id in self.nodes]
        return members if self.is_running else list(dict.fromkeys([*members, *self.nodes]))

    @property
    def chair(self) -> str | None:
        return next((each.id for each in self.seats if each.id in self.nodes), next(iter(self.nodes), None))

    @property
    def spares(self) -> list[str]:
        taken = {*(each.id for each in self.seats), *self.benched}
        return [each for each in self.nodes if each not in taken]

    @property
    def is_ending(self) -> bool:
        return bool(self.stop or (self.verdict and (self.verdict.give_up or self.verdict.why == "finished")))

    @property
    def is_change_due(self) -> bool:
        """Say whether a spare should get a seat now."""
        return self.change is None and (len(self.seats) < self.terms.most or bool(self.shunned)) and bool(self.spares)

    def seat_of(self, node: str) -> int | None:
        return next((seat for seat, each in enumerate(self.seats) if each.id == node), None)

    def name_of(self, node: str) -> str:
        return next((each.name for each in (*self.nodes.values(), *self.seats) if each.id == node), node)

    def is_moot(self, order: Order) -> bool:
        match order:
            case Call():
                return self.call is not None or not self.is_running
            case Leave() | Stop():
                return bool(self.stop or self.end) or order.node not in self.nodes
        return False

    def apply(self, order: Order) -> None:
        self.position += 1
        match order:
            case Admit():
                self._admit(order)
            case Lose():
                self._lose(order)
            case Leave() if not self.is_moot(order):
                self._leave(order)
            case Stop() if not self.is_moot(order):
                self.stop = order
            case GiveWay() if self.seat_of(order.node) is not None:
                self.shunned.add(order.node)
            case Tell("settle", fields):
                self.settled = fields | self.settled
            case Call():
                self._open(order.why)
            case Outcome():
                self.meeting, self.call, self.opened = self.meeting + 1, None, self.position
                self._conclude(order)
        if self.is_running and (self.stop or self.leaving or self.lost or self.is_change_due):
            self._open("other")

    def _open(self, why: Why) -> None:
        if self.call is None and self.is_running:
            self.call, self.opened = why, self.position

    def _admit(self, order: Admit) -> None:
        self.tickets = order.tickets
        if order.refusals and self.attempt < 0:
            self.refusal = order.refusals[0]
        names = {each.name for each in self.nodes.values()}
        for card in order.cards:
            name, count = card.name, 1
            while name in names:
                name = f"{card.name}#{(count := count + 1)}"
            names.add(name)
            self.nodes.setdefault(card.id, replace(card, name=name))

    def _lose(self, order: Lose) -> None:
        for node in (*order.silent, *order.gone):
            if node in self.nodes and self.seat_of(node) is not None and node not in order.finished:
                self.lost.append(self.nodes[node])
            self._remove(node)
        if self.leaving and not (self.stop or self.end) and self._is_too_small_without():
            self.stop = Stop(*next(iter(self.leaving.items())))
        if not self.participants:
            self.is_running, self.call = False, None

    def _leave(self, order: Leave) -> None:
        if self._is_too_small_without(order.node) or self.nodes[order.node].hosts_store:
            self.stop = Stop(order.node, order.signal)
        elif self.is_running and order.node in self.participants:
            self.leaving[order.node] = order.signal
        else:
            self._remove(order.node)

    def _is_too_small_without(self, *nodes: str) -> bool:
        return len(self.nodes.keys() - {*nodes, *self.leaving, *self.benched}) < self.terms.least

    def _remove(self, node: str) -> None:
        self.nodes.pop(node, None)
        self.leaving.pop(node, None)
        self.strikes.pop(node, None)
        self.shunned.discard(node)

    def _conclude(self, outcome: Outcome) -> None:
        match outcome:
            case CarryOn():
                self.change = outcome.change or self.change
            case LookAgain():
                self.call = outcome.why
            case Verdict():
                self._judge(outcome)
            case Seating():
                self._seat(outcome)
            case End():
                self.end = outcome

    def _judge(self, verdict: Verdict) -> None:
        self.is_running, self.verdict, self.last_step = False, verdict, verdict.last_step
        if verdict.stop and not self.stop:
            self.stop = Stop(verdict.node, verdict.stop[0])
        if verdict.progressed and not self.history.has_progressed:
            self.history = dataclasses.replace(self.history, has_progressed=True)
        if verdict.why == "fault" and verdict.fault:
            failed = FailedAttempt(verdict.fault, verdict.progressed, verdict.refusal, seconds=verdict.seconds)
            self.history = self.history.after(failed, verdict.is_outage)
            self.strikes[verdict.node] += verdict.fault.is_certain
            self.shunned.update([verdict.node] if verdict.is_shunned else [])

    def _seat(self, seating: Seating) -> None:
        for node in list(self.leaving):
            self._remove(node)
        if seating.seats is not None:
            before, self.seats = self.seats, [self.nodes[each] for each in seating.seats]
            self.retired = [each for each in before if each.id in self.nodes and each not in self.seats]
            for each in self.retired:  # to the back of the queue, with a clean record
                self.nodes[each.id] = self.nodes.pop(each.id)
                self.strikes[each.id] = 0
                self.shunned.discard(each.id)
        self.generation += not (self.verdict and self.verdict.why == "redo")
        self.attempt, self.is_running, self.benched = self.attempt + 1, True, seating.benched
        self.lost, self.change, self.verdict = [], None, None


def disagreement(job: Terms, node: Terms, name: str) -> str | None:
    """Return why a node cannot join a job."""
    if job.protocol != node.protocol:
        return f"{name} runs ft-supervisor {node.release}, which cannot work with the job's {job.release}"
    if (job.least, job.most) != (node.least, node.most):
        return f"{name} has --nnodes {node.least}:{node.most}, and the job has {job.least}:{job.most}"
    return None
