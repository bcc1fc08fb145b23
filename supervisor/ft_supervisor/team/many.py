"""A team of several nodes. Each follows the job's log in the store, and proposes the entry after the last it has read.

So an order is always made from the ledger that it will be applied to, and a node that loses a race only thinks again.
A restart costs each node a fixed number of calls to the store, and the chair's calls carry all nodes' answers.
"""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from msgspec.structs import replace

from ft_supervisor.policy.ledger import LEAVING_SIGNALS, Ledger
from ft_supervisor.policy.orders import (
    PROTOCOL,
    Call,
    Card,
    End,
    Entry,
    Found,
    Leave,
    Order,
    Outcome,
    Seating,
    Stop,
    Terms,
)
from ft_supervisor.processes.loop import Loop
from ft_supervisor.team import wire
from ft_supervisor.team.contact import Contact
from ft_supervisor.team.lease import Lease
from ft_supervisor.team.line import NOTHING, Ears, Line, Reading
from ft_supervisor.team.presence import Presence, terms_in
from ft_supervisor.team.team import Answer, Decided, Dropped, Fields, Parted, Team
from ft_worker.protocol import exit_codes

_TIME_TO_SAY_GOODBYE = 1.0


@dataclass
class _Meeting:
    number: int
    kind: type[Any]
    judge: Callable[[Mapping[str, Any]], Outcome | None]
    answers: dict[str, Any] = field(default_factory=dict)
    awaited: list[str] = field(default_factory=list)
    outcome: Any = None


class Many(Team):
    is_alone = False

    def __init__(self, name: str, ranks: int, role: str, contact: Contact, loop: Loop) -> None:
        """`contact` must have been made by the time of `join`."""
        super().__init__(name, ranks, role, loop)
        self.memory_port = 0
        self._first_card = self.card
        self.contact, self._rendezvous = contact, contact.rendezvous
        self.lease = Lease(self._rendezvous, loop, self._lose_store)
        self._terms = Terms(PROTOCOL, _release(), self._rendezvous.least, self._rendezvous.most)
        self._admission, self._redactor = contact.admission, contact.redactor
        self._line: Line | None = None
        self._loss: Parted | None = None
        self._out: Parted | Dropped | None = None
        self._is_in = self._is_stopping = False
        self._orders: list[Order] = []

    @property
    def is_chair(self) -> bool:
        return self._is_in and super().is_chair

    @property
    def is_called(self) -> bool:
        return super().is_called or self._is_over()

    @property
    def is_sure(self) -> bool:
        return self._is_in and self._out is None and self.lease.is_valid

    @property
    def is_out(self) -> bool:
        return self._out is not None

    @property
    def is_needed(self) -> bool:
        return self.contact.hosts_store

    def join(self) -> None:
        while True:
            try:
                return self._join()
            except Parted as error:
                if error is not self._loss or not self._has_met_a_finished_job():
                    raise
            self.contact.store = None  # the next job's host may come, if this command is being run again
            self.contact.make(self.contact.run_id, lambda seconds: self._loop.until(self.is_abandoned, seconds))

    def _has_met_a_finished_job(self) -> bool:
        is_new_here = not (self._is_in or self._presence.is_returning or self._rendezvous.backend == "etcd")
        return is_new_here and self._admission is not None and self._admission.record.exists

    def _join(self) -> None:
        if self._is_stopping:
            raise Parted(exit_codes.STOPPED, "")
        assert self.contact.store is not None
        if self._line is not None:
            self._line.close(0.0)
        self.card = replace(
            self._first_card,
            id=secrets.token_hex(6),
            address=self.contact.address,
            memory_port=self.memory_port,
            node_rank=self._rendezvous.node_rank,
            hosts_store=self.contact.hosts_store,
        )
        self._presence = presence = Presence(
            self.card, self._terms, self._rendezvous.node_timeout, self._admission, self._is_in
        )
        self._out, self._is_in, self._orders = None, False, []
        self._meeting: _Meeting | None = None
        self._readers: list[tuple[str, Callable[[dict[str, Fields]], None]]] = []
        self._position, self._proposed = 0, 0
        ears = Ears(self._hear_order, self._hear_reading, self._lose_store)
        self._line = Line(self.contact.store, self.contact.prefix, self.card.id, presence.beating(), self._loop, ears)
        self.lease.begin()
        if not self._wait(lambda: self._is_in, self._rendezvous.join_timeout):
            waited = f"{self._rendezvous.join_timeout:g} s"
            raise Parted(
                exit_codes.STOPPED, f"the job at {self._rendezvous.name} has not let this node in in {waited}."
            )

    def meet(self, mine: Answer, judge: Callable[[Mapping[str, Answer]], Decided | None]) -> Decided:
        self._raise_if_out()
        assert self._line is not None
        self._meeting = meeting = _Meeting(self.ledger.meeting, type(mine), judge, {self.card.id: mine})
        self._line.answer(meeting.number, wire.encode(mine, self.opened_at, self._redactor))
        self._advance()
        self._wait(lambda: meeting.outcome)
        outcome: Decided = meeting.outcome
        if isinstance(outcome, End) and (late := self._lateness(outcome)):
            raise late
        return outcome

    def wait_for_muster(self) -> None:
        # With static, a spare can only be the successor of a member that is about to be missed.
        patience = self._rendezvous.twin_patience or float("inf")
        while not self._wait(lambda: not self.ledger.is_running, patience):
            if self.is_sure and (twin := self._twin()):
                raise self._turned_away_for(twin, "is")

    def finish(self) -> None:
        if self._line is not None and self._presence.finished != self.ledger.attempt:
            self._presence.finished = self.ledger.attempt
            self._advance()
            self._line.beat_now()

    def ask_to_stop(self, signal: int) -> None:
        has_finished = self._is_in and self.ledger.is_running and self._presence.finished == self.ledger.attempt
        if has_finished and signal in LEAVING_SIGNALS and not self.is_needed:
            self._stop_alone()  # it has nothing to save, and the others' last work must not be cut off
        else:
            super().ask_to_stop(signal)

    def publish(self, topic: str, fields: Fields) -> None:
        super().publish(topic, fields)
        if self._line is not None:
            self._presence.notes = wire.encode(self._notes, redactor=self._redactor)

    def read_all(self, topic: str, then: Callable[[dict[str, Fields]], None]) -> None:
        cards = list(self.ledger.nodes.values())

        def hear(values: list[bytes]) -> None:
            shown, readers, self._readers = {}, self._readers, []
            for card, value in zip(cards, values, strict=True):
                with contextlib.suppress(ValueError):
                    shown[card.name] = self._notes if card.id == self.card.id else wire.decode(value, dict[str, Fields])
            for wanted, reader in readers:
                reader({name: notes[wanted] for name, notes in shown.items() if wanted in notes})

        if self._line is None or not self._is_in or not cards:
            super().read_all(topic, then)
            return
        # One read at a time serves all who ask. Orders and answers queue behind it, so reads must not pile up.
        if not self._readers:
            self._line.read_notes([card.id for card in cards], hear)
        if (topic, then) not in self._readers:
            self._readers.append((topic, then))

    def when_sure(self, then: Callable[[], None]) -> None:
        self.lease.when_valid(lambda: then() if self._out is None else None)

    def close(self) -> None:
        if self._line is None:
            return
        if self.contact.hosts_store and self.ledger.end and self._is_in:
            self._presence.is_closing = True
            self._advance()
            self._line.beat_now()
            self._loop.until(lambda: len(self.ledger.nodes) <= 1 or self._is_over(), 2 * self._rendezvous.node_timeout)
        self._line.close(_TIME_TO_SAY_GOODBYE if self.lease.is_valid else 0.0)
        self.lease.end()

    def _lateness(self, end: End) -> Parted | None:
        """Return how this node ends, if it has waited alone for the others of a job that had finished."""
        ledger, admission = self.ledger, self._admission
        is_in_vain = end.exit_code == exit_codes.STOPPED and not ledger.stop and ledger.attempt < 0
        if admission is None or not is_in_vain or len(ledger.nodes) > 1:
            return None
        return admission.after_waiting(end.summary, self.contact.hosts_store)

    def _twin(self) -> Card | None:
        """With static, return the living member that has the place which this node has come for."""
        ledger = self.ledger
        if self._rendezvous.twin_patience is None or self.is_needed or ledger.seat_of(self.card.id) is not None:
            return None
        members = (each for each in ledger.seats if each.id in ledger.nodes)
        return next((each for each in members if each.node_rank == self.card.node_rank), None)

    def _turned_away_for(self, twin: Card, verb: str) -> Parted:
        where = f"at {self._rendezvous.name}, in which {twin.name} has --node-rank {twin.node_rank}"
        return Parted(exit_codes.BAD_INPUT, f"a job {verb} running {where}. Give another job its own --master-port.")

    def _is_over(self) -> bool:
        return self.is_out or bool(self.is_abandoned())

    def _raise_if_out(self) -> None:
        if self._is_over():
            raise self._out or Parted(exit_codes.STOPPED, "")

    def _wait(self, is_done: Callable[[], object], timeout: float = float("inf")) -> bool:
        self._loop.until(lambda: is_done() or self._is_over(), timeout)
        if not is_done():
            self._raise_if_out()
        return bool(is_done())

    def _order(self, order: Order) -> None:
        if self._is_in and not (isinstance(order, Call) and order in self._orders):
            self._orders.append(order)
            self._advance()
        elif isinstance(order, Leave | Stop):
            self._stop_alone()

    def _stop_alone(self) -> None:
        self._out, self._is_stopping = self._out or Parted(exit_codes.STOPPED, ""), True

    def _lose_store(self, reason: str) -> None:
        if not isinstance(self._out, Parted):
            self._loss = Parted(exit_codes.STOPPED, f"the store at {self._rendezvous.name} is lost: {reason}.")
            self._out = (self._admission and self._admission.late()) or self._loss

    def _hear_order(self, position: int, data: bytes, at: float) -> None:
        self._position, presence = position, self._presence
        if self._out is not None:
            return
        try:
            entry = wire.decode(data, Entry)
        except ValueError as error:
            if self._is_in:
                self._lose_store(f"it holds an entry that no launcher has written ({str(error)[:200]})")
            presence.ledger, presence.strange = None, terms_in(data, "order") or presence.strange
            return
        if self._orders and entry.by == self.card.id and type(entry.order) is type(self._orders[0]):
            del self._orders[0]
        if isinstance(entry.order, Found):
            self._begin(entry.order, position)
        elif presence.ledger is not None:
            self._follow(entry, at)
        self._advance()

    def _begin(self, found: Found, position: int) -> None:
        if self._is_in:
            self._out = Dropped()
        else:
            self.ledger = self._presence.ledger = Ledger(found, position)
            self._presence.strange = self.not_its_job = None
            self._is_in = found.card.id == self.card.id

    def _follow(self, entry: Entry, at: float) -> None:
        ledger, meeting, order = self.ledger, self._meeting, entry.order
        if isinstance(order, Outcome) and meeting and meeting.number == ledger.meeting:
            meeting.outcome, self.has_decided, self._meeting = order, entry.by == self.card.id, None
        was_leaving = self.card.id in ledger.leaving or (isinstance(order, Leave) and order.node == self.card.id)
        self._apply(entry, at)
        if isinstance(order, End) and entry.by == self.card.id and self._line is not None:
            self._line.forget_run()
        if isinstance(order, End) and not self._presence.is_returning and (twin := self._twin()):
            self.not_its_job = self._turned_away_for(twin, "was")
        if self._is_in and not self.not_its_job:
            self._keep_record(order)
        if self.card.id in ledger.nodes:
            self.card, self._is_in = ledger.nodes[self.card.id], True
        elif self._is_in:
            self._out = Parted(exit_codes.STOPPED, "") if was_leaving else Dropped()

    def _keep_record(self, order: Order) -> None:
        if self._admission is None or self._line is None:
            return
        record, token = self._admission.record, self.ledger.token
        if isinstance(order, Seating) and self.ledger.attempt == 0:
            self._line.do(record.clear)
        elif isinstance(order, End) and order.exit_code == exit_codes.FINISHED:
            self._line.do(lambda store: record.write(store, token))

    def _hear_reading(self, reading: Reading) -> None:
        assert self._line is not None
        if self._out is None:
            if reading.is_current:
                self.lease.renew(reading.sent_at)
            self._presence.note(reading)
            self._advance()

    def _advance(self) -> None:
        """Propose what is due, and tell the line what to read."""
        line, presence = self._line, self._presence
        if line is None or self._out is not None:
            return
        try:
            presence.queue_up(line)
        except Parted as error:
            self._out = self.not_its_job or error
            return
        line.beating = presence.beating()
        self._orders = [each for each in self._orders if not self.ledger.is_moot(each)]
        decided = self._decide(line)
        if self._proposed <= self._position and (order := presence.order() or next(iter(self._orders), decided)):
            self._proposed = self._position + 1
            entry = wire.encode(Entry(self.card.id, order), redactor=self._redactor)  # type: ignore[arg-type]
            line.propose(self._proposed, entry, isinstance(order, Found))

    def _decide(self, line: Line) -> Outcome | None:
        if (meeting := self._meeting) is None or not self.is_chair:
            return None
        participants = self.ledger.participants
        if meeting.awaited:
            for node in [
                each for each in meeting.awaited if each not in self.ledger.nodes and each not in meeting.answers
            ]:
                meeting.answers[node] = None
                line.excuse(meeting.number, node)
        elif missing := [node for node in participants if node not in meeting.answers]:
            meeting.awaited = missing
            line.collect(meeting.number, missing, lambda values: self._hear_answers(meeting, values))
        elif self._proposed <= self._position:
            return meeting.judge({node: meeting.answers[node] for node in participants})
        return None

    def _hear_answers(self, meeting: _Meeting, values: list[bytes]) -> None:
        try:
            for node, value in zip(meeting.awaited, values, strict=True):
                meeting.answers[node] = None if value == NOTHING else wire.decode(value, meeting.kind, self.opened_at)
        except ValueError as error:
            self._lose_store(f"it holds an answer that no launcher has written ({str(error)[:200]})")
        meeting.awaited = []
        self._advance()


def _release() -> str:
    try:
        return metadata.version("ft-supervisor")
    except metadata.PackageNotFoundError:
        return "of an unknown release"
