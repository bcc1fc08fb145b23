"""The nodes of a job, as one of them sees it. This class is a team of one, and `many.py` puts a store under it."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ft_supervisor.policy.ledger import LEAVING_SIGNALS, Ledger
from ft_supervisor.policy.orders import (
    PROTOCOL,
    Call,
    Card,
    Entry,
    Found,
    GiveWay,
    Leave,
    Order,
    Outcome,
    Stop,
    Tell,
    Terms,
    Why,
)
from ft_supervisor.processes.loop import Loop

Answer = TypeVar("Answer")
Decided = TypeVar("Decided", bound=Outcome)
Fields = dict[str, Any]


class Parted(Exception):
    """This node is no longer one of the job's."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class Dropped(Exception):
    """The others took this node for lost, and went on without it. It may join again."""


class Team:
    is_alone = True

    def __init__(self, name: str, ranks: int, role: str, loop: Loop) -> None:
        self.card = Card(secrets.token_hex(6), name, ranks, role)
        self.ledger = Ledger(Found(Terms(PROTOCOL, "", 1, 1), self.card), 1)
        self.opened_at = time.monotonic()  # when the meeting was called, which all nodes take for one moment
        self.has_decided = False  # the outcome of the last meeting was this node's
        self.not_its_job: Parted | None = None  # the job has ended, and this node had come to run another
        self.is_abandoned: Callable[[], object] = bool  # no wait for the others is wanted any more
        self.listeners: list[Callable[[Entry, Mapping[str, Card]], None]] = []  # with the nodes before the order
        self._loop = loop
        self._handlers: dict[str, Callable[[Fields], None]] = {}
        self._notes: dict[str, Fields] = {}

    @property
    def is_chair(self) -> bool:
        return self.ledger.chair == self.card.id

    @property
    def is_called(self) -> bool:
        """Say whether this member must go to a review."""
        return self.ledger.call is not None

    @property
    def is_sure(self) -> bool:
        """Say whether no other node can have taken this one for lost."""
        return True

    @property
    def is_out(self) -> bool:
        """Say whether this node has been dropped, or has given the store up. Until then it may be sure again."""
        return False

    @property
    def is_needed(self) -> bool:
        """Say whether the job would end without this node, also where it has no seat."""
        return True

    def join(self) -> None:
        """Return once this node is one of the job's. Raise Parted if it cannot be."""

    def meet(self, mine: Answer, judge: Callable[[Mapping[str, Answer]], Decided | None]) -> Decided:
        """Return what `judge`, on the chair, makes of all answers. Raise Parted or Dropped if this node is out."""
        outcome, self.has_decided = judge({self.card.id: mine}), True
        assert outcome is not None, "a team of one has nobody to wait for"
        self._order(outcome)
        return outcome

    def wait_for_muster(self) -> None:
        """For a node that has no seat."""

    def call(self, why: Why) -> None:
        self._order(Call(why))

    def finish(self) -> None:
        """Say that this node's ranks have all exited 0. A review is called once all have."""
        self.call("other")

    def ask_to_stop(self, signal: int) -> None:
        self._order((Leave if signal in LEAVING_SIGNALS else Stop)(self.card.id, signal))

    def give_way(self, reason: str) -> None:
        """Give this node's seat to a spare at a step boundary, as soon as there is one."""
        self._order(GiveWay(self.card.id, reason))

    def tell(self, kind: str, **fields: Any) -> None:
        """Have every node's handler called, this one's too. It stays in the store, so it is for rare things."""
        self._order(Tell(kind, fields))

    def on(self, kind: str, handler: Callable[[Fields], None]) -> None:
        self._handlers[kind] = handler

    def publish(self, topic: str, fields: Fields) -> None:
        """Replace what this node shows the others. It goes out with the next beat."""
        self._notes[topic] = fields

    def read_all(self, topic: str, then: Callable[[dict[str, Fields]], None]) -> None:
        """Call back with what each node has published, by name. With the store away, that may be never."""
        then({self.card.name: self._notes[topic]} if topic in self._notes else {})

    def when_sure(self, then: Callable[[], None]) -> None:
        then()

    def close(self) -> None:
        """Say goodbye. The store's host first waits for the others to."""

    def _order(self, order: Order) -> None:
        if not self.ledger.is_moot(order):
            self._apply(Entry(self.card.id, order), time.monotonic())  # type: ignore[arg-type]

    def _apply(self, entry: Entry, at: float) -> None:
        before = dict(self.ledger.nodes)
        self.ledger.apply(entry.order)
        if self.ledger.opened == self.ledger.position:
            self.opened_at = at
        if self.card.id in before or self.card.id in self.ledger.nodes:  # else it is history to this node
            for listener in self.listeners:
                listener(entry, before)
            if isinstance(entry.order, Tell) and (handler := self._handlers.get(entry.order.kind)):
                handler(entry.order.fields)
