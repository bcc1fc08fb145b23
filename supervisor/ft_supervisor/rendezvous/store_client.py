"""A node's threads on the job's store. They only read and write, and hand what they read to the event loop.

Nodes of other releases use the same keys, so their names are pinned.

| Key | Holds |
|---|---|
| `order/N` | The log of updates. An entry is written only where there is none, so of two that race, one stands |
| `run` | The run id, until the job has ended |
| `start` | Where in the log the latest job begins |
| `answer/ROUND/NODE` | A node's answer, until its next |
| `beat/NODE`, `notes/NODE` | A node's keep-alive, and its status |
| `command/ROLE/JOB`, `command/ROLE/host` | The `CommandDigest` of a role's nodes: in that job, or on the store's host |
| `finished/ROLE` | The `FinishRecord` |
| `tickets`, `card/N` | The last ticket, and the join request of each |
"""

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
from ft_supervisor.rendezvous.store import Store, StoreLost

NOTHING = b"null"
_LOG, _KEEP_ALIVE, _STATUS, _JOIN_REQUEST = "order", "beat", "notes", "card"
_OF_ONE_JOB = (_LOG, _KEEP_ALIVE, _JOIN_REQUEST, "answer", "command")
_TIME_FOR_REQUESTS = 0.25  # in one poll. A leader that read a long queue to its end would be taken for lost
_PAUSE = 0.5
_T = TypeVar("_T")
_Task = Callable[[Store], object]


@dataclass(frozen=True)
class PollPlan:
    """A poll writes this node's keep-alive, and then reads those of the `watched` nodes and any join requests."""

    period: float
    watched: Sequence[str] = ()
    tickets: int | None = None  # read the join requests after this one
    finished: int | None = None
    status: bytes = b"{}"


@dataclass(frozen=True)
class PollResult:
    sent_at: float
    read_at: float
    is_current: bool  # the log had no entry that this node has not been given
    keep_alives: dict[str, KeepAlive]
    join_requests: dict[int, bytes]


@dataclass(frozen=True)
class Callbacks:
    on_entry: Callable[[int, bytes, float], None]  # with its position in the log, and when it came
    on_poll: Callable[[PollResult], None]
    on_store_lost: Callable[[str], None]


class StoreClient:
    def __init__(self, store: Store, prefix: str, node: str, plan: PollPlan, loop: Loop, callbacks: Callbacks) -> None:
        self.plan = plan
        self._store, self._prefix, self._node, self._loop, self._callbacks = store, prefix, node, loop, callbacks
        self._next: int | None = None  # the first entry that the loop has not been sent
        self._last_entry: str | None = None
        self._last_answer: str | None = None
        self._tasks, self._waits, self._status_reads = (queue.SimpleQueue[_Task | None]() for _ in range(3))
        self._is_poll_due, self._has_polled, self._has_left = threading.Event(), threading.Event(), threading.Event()
        self._is_open, self._is_leaving = True, False
        self._start("follow", self._follow_log)
        self._start("keep-alive", self._keep_polling)
        for name, tasks in {"send": self._tasks, "collect": self._waits, "statuses": self._status_reads}.items():
            self._start(name, functools.partial(self._work, tasks))

    def run(self, work: Callable[[Store], _T], then: Callable[[_T], None] | None = None) -> None:
        """Queue `work` for the sending thread. `then` gets its result in the event loop."""
        self._tasks.put(work if then is None else lambda store: self._hand_over(then, work(store)))

    def propose(self, position: int, entry: bytes, is_start: bool) -> None:
        def write(store: Store) -> None:
            if store.put_if_absent(self._key(_LOG, position), entry) == entry and is_start:
                (before,) = store.wait([self._key("start")])
                store.put(self._key("start"), b"%d" % position)
                if int(before) < position:  # the job before stays, since nodes that start now may be reading its log
                    store.delete_older(self._key(_LOG, int(before)), self._may_be_of_an_old_job)

        self.run(write)

    def send_answer(self, round_number: int, value: bytes) -> None:
        key, before = self._key("answer", round_number, self._node), self._last_answer
        self._last_answer = key
        self.run(lambda store: store.put(key, value))
        if before:
            self.run(lambda store: store.delete(before))

    def collect_answers(self, round_number: int, nodes: Sequence[str], then: Callable[[list[bytes]], None]) -> None:
        keys = [self._key("answer", round_number, node) for node in nodes]
        self._waits.put(lambda store: self._hand_over(then, store.wait(keys)))

    def skip_answer(self, round_number: int, node: str) -> None:
        """End the wait for the answer of a node that has gone."""
        self.run(lambda store: store.put_if_absent(self._key("answer", round_number, node), NOTHING))

    def request_to_join(self, request: bytes, on_ticket: Callable[[int], None]) -> None:
        def write(store: Store) -> int:
            ticket = store.count(self._key("tickets"))
            store.put_if_absent(self._key(_JOIN_REQUEST, ticket), request)
            return ticket

        self.run(write, on_ticket)

    def skip_ticket(self, ticket: int) -> None:
        """Let the queue move past a node that died between taking a ticket and writing its request."""
        self.run(lambda store: store.put_if_absent(self._key(_JOIN_REQUEST, ticket), NOTHING))

    def read_statuses(self, nodes: Sequence[str], then: Callable[[list[bytes]], None]) -> None:
        keys = [self._key(_STATUS, node) for node in nodes]
        self._status_reads.put(lambda store: self._hand_over(then, store.read_statuses(keys)))

    def forget_run(self) -> None:
        """Delete the run id, so that the next job without an id does not resume from this one's run folder."""
        self.run(lambda store: store.delete(self._key("run")))

    def poll_now(self) -> None:
        self._is_poll_due.set()

    def close(self, timeout: float) -> None:
        """Send what is queued, and then a last keep-alive, which says that this node has left."""

        def leave(_: Store) -> None:
            self._is_leaving = True
            self.poll_now()

        if self._is_open:
            self._is_open = False
            self._tasks.put(leave)
            for tasks in (self._tasks, self._waits, self._status_reads):
                tasks.put(None)
            self._has_left.wait(timeout)

    def _key(self, *parts: object) -> str:
        return self._prefix + "/".join(map(str, parts))

    def _may_be_of_an_old_job(self, key: str) -> bool:
        kind, *_, last = key.removeprefix(self._prefix).partition("/")
        return kind in _OF_ONE_JOB and not last.endswith(self._node)

    def _hand_over(self, callback: Callable[..., None], *arguments: object) -> None:
        self._loop.call_soon(lambda: callback(*arguments) if self._is_open else None)

    def _start(self, name: str, work: Callable[[], None]) -> None:
        """Start a thread, which makes its own connection. An exception that is not about the store ends the job."""

        def run() -> None:
            try:
                work()
            except (StoreLost, OSError, ValueError) as error:
                self._has_left.set()
                self._hand_over(self._callbacks.on_store_lost, getattr(error, "strerror", None) or str(error))

        in_background(name, run)

    def _connect(self) -> Store:
        """A store that many reach at once may be slow to answer. The lease says for how long that may last."""
        while True:
            try:
                return self._store.new_connection()
            except OSError as error:
                if isinstance(error, ConnectionRefusedError) or not self._is_open:
                    raise
                time.sleep(random.uniform(0, _PAUSE))

    def _work(self, tasks: "queue.SimpleQueue[_Task | None]") -> None:
        self._has_polled.wait()  # other nodes wait for the keep-alive of any node that they learn of
        store = None  # until it is needed, since most nodes never collect answers or read statuses
        while task := tasks.get():
            task(store := store or self._connect())

    def _follow_log(self) -> None:
        store = self._connect()
        self._next = position = int(store.put_if_absent(self._key("start"), b"1"))
        while self._is_open:
            (entry,) = store.wait([key := self._key(_LOG, position)])
            self._last_entry = key
            self._hand_over(self._callbacks.on_entry, position, entry, time.monotonic())
            self._next = position = position + 1

    def _keep_polling(self) -> None:
        store, count, status = self._connect(), 0, None
        entry: str | None = None
        while True:
            self._is_poll_due.clear()
            plan, sent_at, is_last = self.plan, time.monotonic(), self._is_leaving
            if status != plan.status:
                store.publish_status(self._key(_STATUS, self._node), status := plan.status)
            count += not self._loop.is_stuck()  # a launcher that waits for a hung disk must be left behind
            # In a log that has been deleted a node would find no news, and would believe that it is still a member.
            read_before, entry = entry, self._last_entry
            was_away = store.keep_alive(self._key(_KEEP_ALIVE, self._node), KeepAlive(count, plan.finished, is_last))
            if was_away and read_before and not store.has(read_before):
                raise StoreLost("later jobs have replaced this one while this node was away")
            self._has_polled.set()
            if is_last:
                self._has_left.set()
                return
            self._hand_over(self._callbacks.on_poll, self._read(store, plan, sent_at))
            self._is_poll_due.wait(sent_at + plan.period - time.monotonic())

    def _read(self, store: Store, plan: PollPlan, sent_at: float) -> PollResult:
        is_current = self._next is not None and not store.has(self._key(_LOG, self._next))
        found = store.read_keep_alives([self._key(_KEEP_ALIVE, node) for node in plan.watched]) if plan.watched else []
        keep_alives, requests, ticket = dict(zip(plan.watched, found, strict=True)), {}, plan.tickets
        until = time.monotonic() + _TIME_FOR_REQUESTS
        while ticket is not None and store.has(self._key(_JOIN_REQUEST, ticket := ticket + 1)):
            (requests[ticket],) = store.wait([self._key(_JOIN_REQUEST, ticket)])
            if time.monotonic() > until:
                break
        return PollResult(sent_at, time.monotonic(), is_current, keep_alives, requests)
