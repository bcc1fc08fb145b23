"""A node's threads on the store. They only carry: what they read is handed to the event loop, which decides.

| Key | Holds |
|---|---|
| `order/N` | The log. An entry is written only where there is none, so of two that race, one stands |
| `run` | The run id, until the job has ended |
| `start` | Where in the log the latest job begins |
| `answer/MEETING/NODE` | A node's answer, until its next |
| `beat/NODE`, `notes/NODE` | That it lives, and what it publishes |
| `command/ROLE/JOB`, `command/ROLE/host` | The `Mark` of what a role's nodes run: in that job, or on its host |
| `finished/ROLE` | The `FinishRecord` |
| `tickets`, `card/N` | The queue of nodes that want to join |
"""

import contextlib
import functools
import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ft_supervisor.policy.node_failures import KeepAlive
from ft_supervisor.processes.loop import Loop, in_background
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.store import Store, StoreLost

NOTHING = b"null"
_TIME_FOR_CARDS = 0.25  # in one beat. A chair that read a long queue to its end would be taken for lost
_PAUSE = 0.5
_T = TypeVar("_T")
_Task = Callable[[Store], object]


@dataclass(frozen=True)
class KeepAlivePlan:
    """What the next beat says and reads."""

    period: float
    watched: Sequence[str] = ()
    tickets: int | None = None  # read the cards after this one
    finished: int | None = None
    notes: bytes = b"{}"


@dataclass(frozen=True)
class PollResult:
    sent_at: float
    read_at: float
    is_current: bool  # the log had no entry that this node has not been given
    beats: dict[str, KeepAlive]
    cards: dict[int, bytes]


@dataclass(frozen=True)
class Callbacks:
    order: Callable[[int, bytes, float], None]  # its place in the log, and when it came
    reading: Callable[[PollResult], None]
    loss: Callable[[str], None]


class StoreClient:
    def __init__(
        self, store: Store, prefix: str, node: str, beating: KeepAlivePlan, loop: Loop, ears: Callbacks
    ) -> None:
        self.beating = beating
        self.is_open = True
        self._store, self._prefix, self._node, self._loop, self._ears = store, prefix, node, loop, ears
        self._next: int | None = None  # the first entry that the loop has not been sent
        self._answered: str | None = None
        self._tasks, self._waits = queue.SimpleQueue[_Task | None](), queue.SimpleQueue[_Task | None]()
        self._is_beat_due, self._has_beaten = threading.Event(), threading.Event()
        self._has_left = threading.Event()
        self._is_leaving = False
        self._start("follow", self._follow)
        self._start("beat", self._beat)
        self._start("send", functools.partial(self._work, self._tasks))
        self._start("collect", functools.partial(self._work, self._waits))

    def propose(self, position: int, entry: bytes, is_start: bool) -> None:
        def write(store: Store) -> None:
            if store.put_if_absent(self._key("order", position), entry) == entry and is_start:
                store.put(self._key("start"), b"%d" % position)

        self._tasks.put(write)

    def answer(self, meeting: int, value: bytes) -> None:
        key, before = self._key("answer", meeting, self._node), self._answered
        self._answered = key
        self._tasks.put(lambda store: store.put(key, value))
        if before:
            self._tasks.put(lambda store: store.delete(before))

    def collect(self, meeting: int, nodes: Sequence[str], then: Callable[[list[bytes]], None]) -> None:
        keys = [self._key("answer", meeting, node) for node in nodes]
        self._waits.put(lambda store: self._hand_over(then, store.wait(keys)))

    def excuse(self, meeting: int, node: str) -> None:
        """End the wait for the answer of a node that has gone."""
        self._tasks.put(lambda store: store.put_if_absent(self._key("answer", meeting, node), NOTHING))

    def queue_up(self, card: bytes, then: Callable[[int], None]) -> None:
        def write(store: Store) -> None:
            ticket = store.count(self._key("tickets"))
            store.put_if_absent(self._key("card", ticket), card)
            self._hand_over(then, ticket)

        self._tasks.put(write)

    def void(self, ticket: int) -> None:
        """Let the queue move past a node that died between taking a ticket and leaving its card."""
        self._tasks.put(lambda store: store.put_if_absent(self._key("card", ticket), NOTHING))

    def read_notes(self, nodes: Sequence[str], then: Callable[[list[bytes]], None]) -> None:
        keys = [self._key("notes", node) for node in nodes]
        self._tasks.put(lambda store: self._hand_over(then, store.wait(keys)))

    def do(self, work: Callable[[Store], _T], then: Callable[[_T], None] = lambda _: None) -> None:
        self._tasks.put(lambda store: self._hand_over(then, work(store)))

    def forget_run(self) -> None:
        """The next job with no name is a new run, and must not take up what the adapters kept for this one."""
        self._tasks.put(lambda store: store.delete(self._key("run")))

    def beat_now(self) -> None:
        self._is_beat_due.set()

    def close(self, patience: float) -> None:
        """Say goodbye, after what is still to be sent."""

        def leave(_: Store) -> None:
            self._is_leaving = True
            self.beat_now()

        if self.is_open:
            self.is_open = False
            for tasks, last in ((self._tasks, leave), (self._tasks, None), (self._waits, None)):
                tasks.put(last)
            self._has_left.wait(patience)

    def _key(self, *parts: object) -> str:
        return self._prefix + "/".join(map(str, parts))

    def _hand_over(self, callback: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon(lambda: callback(*arguments) if self.is_open else None)

    def _start(self, name: str, work: _Task) -> None:
        def run() -> None:
            try:
                work(self._connect())
            except (StoreLost, OSError, ValueError) as error:
                self._has_left.set()
                self._hand_over(self._ears.loss, getattr(error, "strerror", None) or str(error))

        in_background(name, run)

    def _connect(self) -> Store:
        """A store that many reach at once may be slow to answer. The lease says for how long that may last."""
        while True:
            try:
                return self._store.another()
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) or not self.is_open:
                    raise
                time.sleep(random.uniform(0, _PAUSE))

    def _work(self, tasks: "queue.SimpleQueue[_Task | None]", store: Store) -> None:
        self._has_beaten.wait()  # others read the beat of any node that they hear of
        while task := tasks.get():
            task(store)

    def _follow(self, store: Store) -> None:
        self._next = position = int(store.put_if_absent(self._key("start"), b"1"))
        while self.is_open:
            (entry,) = store.wait([self._key("order", position)])
            self._hand_over(self._ears.order, position, entry, time.monotonic())
            self._next = position = position + 1

    def _beat(self, store: Store) -> None:
        count, notes = 0, None
        while True:
            self._is_beat_due.clear()
            beating, sent_at, is_last = self.beating, time.monotonic(), self._is_leaving
            if notes != beating.notes:
                store.put(self._key("notes", self._node), notes := beating.notes)
            count += not self._loop.is_stuck()  # a launcher that waits for a hung disk must be left behind
            store.put(self._key("beat", self._node), codec.encode(KeepAlive(count, beating.finished, is_last)))
            self._has_beaten.set()
            if is_last:
                self._has_left.set()
                return
            self._hand_over(self._ears.reading, self._read(store, beating, sent_at))
            self._is_beat_due.wait(sent_at + beating.period - time.monotonic())

    def _read(self, store: Store, beating: KeepAlivePlan, sent_at: float) -> PollResult:
        is_current = self._next is not None and not store.has(self._key("order", self._next))
        values = store.wait([self._key("beat", node) for node in beating.watched]) if beating.watched else []
        beats, cards, ticket = {}, {}, beating.tickets
        for node, value in zip(beating.watched, values, strict=True):
            beats[node] = KeepAlive()
            with contextlib.suppress(ValueError):
                beats[node] = codec.decode(value, KeepAlive)
        until = time.monotonic() + _TIME_FOR_CARDS
        while ticket is not None and store.has(self._key("card", ticket := ticket + 1)):
            (cards[ticket],) = store.wait([self._key("card", ticket)])
            if time.monotonic() > until:
                break
        return PollResult(sent_at, time.monotonic(), is_current, beats, cards)
