"""Who comes and who goes: founds or joins the job, lets others in, and calls the silent lost.

The chair reads every node's beat. The others read the chair's alone, and a few *deputies* read all once that is late,
so that nodes which are lost with the chair are found as soon as it is.
"""

import contextlib
import json
import random

import msgspec

from ft_supervisor.policy.ledger import Ledger, disagreement
from ft_supervisor.policy.orders import Admit, Call, Card, Found, Lose, Order, Terms
from ft_supervisor.policy.vigil import BEATS_IN_A_TIMEOUT, Vigil
from ft_supervisor.team import wire
from ft_supervisor.team.admission import Admission
from ft_supervisor.team.line import Beating, Line, Reading
from ft_supervisor.team.store import Store
from ft_supervisor.team.team import Parted
from ft_worker.protocol import exit_codes

_DEPUTIES = 16  # on average, drawn by lot. In a smaller job every node is one
_EAGER = 0.05  # between beats, while a start or the end waits for one


class _Application(msgspec.Struct):
    terms: Terms
    card: Card


class Presence:
    def __init__(
        self, card: Card, terms: Terms, timeout: float, admission: Admission | None, is_returning: bool = False
    ) -> None:
        """`is_returning`: the job has dropped this node, which must not begin it anew once it has ended."""
        self.ledger: Ledger | None = None
        self.strange: Terms | None = None  # of a job in the log whose orders this release cannot read
        self.finished: int | None = None
        self.notes = b"{}"
        self.is_closing = False
        self._card, self._terms, self._timeout = card, terms, timeout
        self.is_returning = is_returning
        self._admission = admission
        self._asked: set[str] = set()  # the tokens of jobs, and this node's id for the one that it may found
        self._refusals: dict[str, Parted | None] = {}
        self._seen_alive: str | None = None  # the job's token
        self._vigil = Vigil(timeout)
        self._lot = random.random()
        self._cards: dict[int, bytes] = {}
        self._now = 0.0
        self._is_current = False
        self._queued_in: str | None = None  # the job's token
        self._ticket: int | None = None
        self._stuck = -1, 0.0  # the last ticket that was dealt with, and since when

    def note(self, reading: Reading) -> None:
        before = self._vigil.beats
        if self.ledger and any(before.get(node, beat).count < beat.count for node, beat in reading.beats.items()):
            self._seen_alive = self.ledger.token
        self._vigil.note(reading.beats, reading.read_at)
        self._cards, self._now = reading.cards, reading.read_at
        self._is_current |= reading.is_current

    def beating(self) -> Beating:
        ledger, period = self.ledger, self._timeout / BEATS_IN_A_TIMEOUT
        if ledger is None or (chair := ledger.chair) is None:
            return Beating(min(period, _EAGER), notes=self.notes)
        is_chair = chair == self._card.id
        # A node that is not in yet must see all silent before it may found a new job.
        is_deputy = self._lot * len(ledger.nodes) < _DEPUTIES or self._card.id not in ledger.nodes
        reads_all = is_chair or self.is_closing or (is_deputy and self._vigil.is_late(chair))
        watched = [node for node in ledger.nodes if node != self._card.id] if reads_all else [chair]
        is_eager = self.is_closing or (is_chair and (not ledger.is_running or self.finished == ledger.attempt))
        tickets = ledger.tickets if is_chair and not ledger.end else None
        return Beating(min(period, _EAGER) if is_eager else period, watched, tickets, self.finished, self.notes)

    def queue_up(self, line: Line) -> None:
        """Keep this node's card in the queue until it is in. Raise Parted if it never will be."""
        ledger = self.ledger
        if self.strange and self._is_current:
            self._refuse(self.strange, "To start a new job on this store, give it another --rdzv-id.")
        if not self._is_current or (ledger and self._card.id in ledger.nodes):
            return
        if ledger is None:
            self._ask_to_found(line)
            return
        is_queued = self._queued_in == ledger.token
        if ledger.end and (is_queued or self.is_returning):
            self._refuse(ledger.terms)
            when = "while this node was away" if self.is_returning else "before this node had joined"
            raise Parted(ledger.end.exit_code, f"the job ended {when}. {ledger.end.summary}".strip())
        if self._is_over(ledger):
            self._ask_to_found(line)
            return
        if ledger.end or not self._may_join(line, ledger):
            return
        if is_queued and self._ticket is not None and ledger.tickets >= self._ticket:
            self._refuse(ledger.terms)
            is_queued = False  # its ticket was voided
        if not is_queued:
            self._queued_in, self._ticket = ledger.token, None
            line.queue_up(wire.encode(_Application(self._terms, self._card)), self._take_ticket)
        elif self._stuck[0] != ledger.tickets:
            self._stuck = ledger.tickets, self._now
        elif self._ticket is not None and self._now > self._stuck[1] + self._timeout / 2:
            self._stuck = ledger.tickets, self._now
            line.void(ledger.tickets + 1)

    def order(self) -> Order | None:
        ledger, vigil = self.ledger, self._vigil
        if ledger is None or self._card.id not in ledger.nodes:
            may_found = self._is_current and self._is_cleared(self._card.id) and (not ledger or self._is_over(ledger))
            return Found(self._terms, self._card, ledger.tickets if ledger else 0) if may_found else None
        is_chair, chair = ledger.chair == self._card.id, ledger.chair or ""
        if is_chair or self.is_closing or vigil.is_silent(chair) or vigil.is_gone(chair):
            silent, gone = list(filter(vigil.is_silent, ledger.nodes)), list(filter(vigil.is_gone, ledger.nodes))
            if silent or gone:
                return Lose(silent, gone, list(filter(self._has_finished, silent + gone)))
        if not is_chair or ledger.end:
            return None
        if cards := {ticket: each for ticket, each in self._cards.items() if ticket > ledger.tickets}:
            return self._admit(cards)
        if ledger.is_running and ledger.call is None and all(map(self._has_finished, ledger.participants)):
            return Call("other")
        return None

    def _may_join(self, line: Line, ledger: Ledger) -> bool:
        """A job that is dead or ending makes way for the next, so only one that lives on turns this node away."""
        if (refusal := self._ask(line, ledger.token)) and self._seen_alive == ledger.token and not ledger.is_ending:
            raise refusal
        return self._is_cleared(ledger.token)

    def _ask_to_found(self, line: Line) -> None:
        if refusal := self._ask(line, self._card.id):
            raise refusal

    def _ask(self, line: Line, token: str) -> Parted | None:
        """Return why this node is not one of that job's. Until the store has answered, it is not cleared either."""
        if (admission := self._admission) and token not in self._asked:

            def ask(store: Store) -> Parted | None:
                if token == self._card.id:
                    admission.record.fetch(store)
                return (admission.late() if token == self._card.id else None) or admission.refusal(store, token)

            def hear(refusal: Parted | None) -> None:
                self._refusals[token] = refusal
                line.beat_now()  # whose reading moves things on

            self._asked.add(token)
            line.do(ask, hear)
        return self._refusals.get(token)

    def _is_cleared(self, token: str) -> bool:
        return self._admission is None or (token in self._refusals and self._refusals[token] is None)

    def _take_ticket(self, ticket: int) -> None:
        self._ticket = ticket

    def _refuse(self, job: Terms, advice: str = "") -> None:
        if problem := disagreement(job, self._terms, "this node"):
            raise Parted(exit_codes.BAD_INPUT, f"the nodes disagree: {problem}. {advice}".strip())

    def _is_over(self, ledger: Ledger) -> bool:
        """The nodes of a job that has ended may still be writing its state, and a new job would end that."""
        return all(self._vigil.is_silent(each) or self._vigil.is_gone(each) for each in ledger.nodes)

    def _has_finished(self, node: str) -> bool:
        assert self.ledger is not None
        beat = self._vigil.beats.get(node)
        return (self.finished if node == self._card.id else beat and beat.finished) == self.ledger.attempt

    def _admit(self, applications: dict[int, bytes]) -> Admit:
        cards, refusals = [], []
        for data in applications.values():
            if (terms := terms_in(data)) and (problem := disagreement(self._terms, terms, "a node that came to join")):
                refusals.append(problem)
                continue
            with contextlib.suppress(ValueError):
                cards.append(wire.decode(data, _Application).card)
        return Admit(cards, max(applications), refusals)


def terms_in(data: bytes, *path: str) -> Terms | None:
    """Read the part of an application, or of a job's first order, that is the same in all releases."""
    try:
        value = json.loads(data)
        for key in (*path, "terms"):
            value = value[key]
        return msgspec.convert(value, Terms)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None
