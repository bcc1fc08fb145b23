"""The rendezvous of several nodes. Each follows the job's log in the store, and proposes the entry after its last.

So an update is always made from the state that it will be applied to, and a node that loses a race just decides again.
A restart costs each node a fixed number of calls to the store, and the leader's calls carry all nodes' answers.
"""

import contextlib
import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, Generic, cast

from msgspec.structs import replace

from ft_supervisor.policy import updates
from ft_supervisor.policy.job_state import LEAVING_SIGNALS, JobState
from ft_supervisor.policy.updates import PROTOCOL, CreateJob, JobEnd, LogEntry, RoundResult, Update
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import codec, handler
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import Answer, Message, NodeEvicted, RendezvousClosed, Result
from ft_supervisor.rendezvous.membership import Lease, Membership
from ft_supervisor.rendezvous.store_client import NOTHING, Callbacks, PollResult, StoreClient
from ft_worker.protocol import exit_codes

_LEAVE_TIMEOUT = 1.0  # for the last keep-alive to reach the store


@dataclass
class _Round(Generic[Answer]):
    number: int
    kind: type[Answer]
    decide: Callable[[Mapping[str, Answer]], RoundResult | None]
    answers: dict[str, Answer]
    awaited: list[str] = field(default_factory=list)  # the nodes whose answers the store client is waiting for
    skipped: set[str] = field(default_factory=set)  # those that have left the job meanwhile
    result: RoundResult | None = None


class MultiNodeHandler(handler.RendezvousHandler):
    is_single_node = False

    def __init__(self, name: str, ranks: int, role: str, connector: StoreConnector, loop: Loop) -> None:
        """`connector` must have connected by the time of `join`."""
        super().__init__(name, ranks, role, loop)
        self.snapshot_port = 0
        self.connector, self._settings = connector, connector.settings
        self.lease = Lease(self._settings, loop, self._on_store_lost)
        self._name, self._admission, self._redactor = name, connector.admission, connector.redactor
        self._terms = updates.JobTerms(PROTOCOL, _release(), self._settings.min_nodes, self._settings.max_nodes)
        self._client: StoreClient | None = None
        self._exit: RendezvousClosed | NodeEvicted | None = None  # why this node is no longer in the job
        self._store_loss: RendezvousClosed | None = None
        self._has_joined = self._is_stopping = False
        self._submitted: list[Update] = []  # this node's updates that are not in the log yet

    @property
    def is_leader(self) -> bool:
        return self._has_joined and super().is_leader

    @property
    def is_analysis_due(self) -> bool:
        return super().is_analysis_due or self._is_over()

    @property
    def has_lease(self) -> bool:
        return self._has_joined and self._exit is None and self.lease.is_valid

    @property
    def is_closed(self) -> bool:
        return self._exit is not None

    @property
    def is_essential(self) -> bool:
        return self.connector.hosts_store

    def join(self) -> None:
        while True:
            try:
                return self._join()
            except RendezvousClosed as error:
                if error is not self._store_loss or not self._has_met_a_finished_job():
                    raise
            self.connector.store = None  # the next job's host may come, if this command is being run again
            self.connector.connect(self.connector.run_id, lambda seconds: self._loop.until(self.is_cancelled, seconds))

    def _has_met_a_finished_job(self) -> bool:
        is_new_here = not (self._has_joined or self._membership.is_returning or self._settings.backend == "etcd")
        return is_new_here and self._admission is not None and self._admission.record.exists

    def _join(self) -> None:
        settings, connector = self._settings, self.connector
        if self._is_stopping:
            raise _stopped()
        assert connector.store is not None
        if self._client is not None:
            self._client.close(0.0)
        self.this_node = node = replace(
            self.this_node,
            id=secrets.token_hex(6),
            name=self._name,
            address=connector.address,
            snapshot_port=self.snapshot_port,
            node_rank=settings.node_rank,
            hosts_store=connector.hosts_store,
        )
        self._membership = Membership(node, self._terms, settings.node_timeout, self._admission, self._has_joined)
        self._exit, self._has_joined, self._submitted = None, False, []
        self._round: _Round[Any] | None = None
        self._status_readers: dict[object, Callable[[Mapping[str, Mapping[str, object]]], None]] = {}
        self._position, self._proposed = 0, 0
        callbacks, plan = Callbacks(self._on_entry, self._on_poll, self._on_store_lost), self._membership.plan()
        self._client = StoreClient(connector.store, connector.prefix, node.id, plan, self._loop, callbacks)
        self.lease.begin()
        if not self._wait(lambda: self._has_joined, settings.join_timeout):
            raise _stopped(f"the job at {settings.name} has not let this node in in {settings.join_timeout:g} s.")

    def run_round(self, answer: Answer, decide: Callable[[Mapping[str, Answer]], Result | None]) -> Result:
        self._raise_if_over()
        assert self._client is not None
        self._round = current = _Round(self.job_state.round, type(answer), decide, {self.this_node.id: answer})
        self._client.send_answer(current.number, codec.encode(answer, self.round_started_at, self._redactor))
        self._advance()
        self._wait(lambda: current.result)
        if isinstance(current.result, JobEnd) and (late := self._exit_if_late(current.result)):
            raise late
        return cast(Result, current.result)  # the leader has called the same `decide`

    def wait_for_attempt_end(self) -> None:
        # With static, a spare can only be the successor of a member that is about to be missed.
        while not self._wait(lambda: not self.job_state.is_running, self._settings.duplicate_rank_timeout or math.inf):
            if self.has_lease and (refusal := self._duplicate_rank_refusal("is")):
                raise refusal

    def report_finished(self) -> None:
        if self._client is not None and self._membership.finished != self.job_state.attempt:
            self._membership.finished = self.job_state.attempt
            self._advance()
            self._client.poll_now()

    def request_stop(self, signal: int) -> None:
        state = self.job_state
        has_finished = self._has_joined and state.is_running and self._membership.finished == state.attempt
        if has_finished and signal in LEAVING_SIGNALS and not self.is_essential:
            self._stop_alone()  # it has nothing to save, and the others' last work must not be cut off
        else:
            super().request_stop(signal)

    def publish_status(self, status: object) -> None:
        super().publish_status(status)
        if self._client is not None:
            self._membership.status = codec.encode(self._status, redactor=self._redactor)

    def read_statuses(self, kind: type[Message], then: Callable[[dict[str, Message]], None]) -> None:
        nodes = list(self.job_state.nodes.values())

        def on_read(values: list[bytes]) -> None:
            found, readers, self._status_readers = {}, self._status_readers, {}
            for node, value in zip(nodes, values, strict=True):
                with contextlib.suppress(ValueError):  # the node is then missing from the answer
                    is_own = node.id == self.this_node.id
                    found[node.name] = self._status if is_own else codec.decode(value, dict[str, object])
            for reader in readers.values():
                reader(found)

        if self._client is None or not self._has_joined or not nodes:
            super().read_statuses(kind, then)
            return
        # One read at a time serves all who ask. Updates and answers queue behind it, so reads must not pile up.
        if not self._status_readers:
            self._client.read_statuses([node.id for node in nodes], on_read)
        self._status_readers[kind, then] = lambda found: then(handler.statuses_of(kind, found))

    def when_lease_valid(self, then: Callable[[], None]) -> None:
        self.lease.when_valid(lambda: then() if self._exit is None else None)

    def close(self) -> None:
        if self._client is None:
            return
        if self.connector.hosts_store and self.job_state.end and self._has_joined:
            self._membership.is_closing = True
            self._advance()
            self._client.poll_now()
            self._loop.until(lambda: len(self.job_state.nodes) <= 1 or self._is_over(), 2 * self._settings.node_timeout)
        self._client.close(_LEAVE_TIMEOUT if self.lease.is_valid else 0.0)
        self.lease.end()

    def _exit_if_late(self, end: JobEnd) -> RendezvousClosed | None:
        """Return how this node ends, if it has waited alone for the others of a job that had finished."""
        state = self.job_state
        has_timed_out = end.exit_code == exit_codes.STOPPED and not state.stop and state.attempt < 0
        if self._admission is None or not has_timed_out or len(state.nodes) > 1:
            return None
        return self._admission.exit_after_waiting(end.summary, self.connector.hosts_store)

    def _duplicate_rank_refusal(self, verb: str) -> RendezvousClosed | None:
        """With static, a spare whose --node-rank a living member has must have come for another job."""
        state, own = self.job_state, self.this_node
        is_spare = state.group_rank_of(own.id) is None and not state.drain_of(own.id)
        if self._settings.backend != "static" or self.is_essential or not is_spare:
            return None
        for member in state.members:
            if member.id in state.nodes and member.node_rank == own.node_rank:
                where = f"at {self._settings.name}, in which {member.name} has --node-rank {member.node_rank}"
                reason = f"a job {verb} running {where}. Give another job its own --master-port."
                return RendezvousClosed(exit_codes.BAD_INPUT, reason)
        return None

    def _is_over(self) -> bool:
        return self.is_closed or bool(self.is_cancelled())

    def _raise_if_over(self) -> None:
        if self._is_over():
            raise self._exit or _stopped()

    def _wait(self, is_done: Callable[[], object], timeout: float = math.inf) -> bool:
        self._loop.until(lambda: is_done() or self._is_over(), timeout)
        if not is_done():
            self._raise_if_over()
        return bool(is_done())

    def _submit(self, update: Update) -> None:
        if self._has_joined and not (isinstance(update, updates.RequestAnalysis) and update in self._submitted):
            self._submitted.append(update)
            self._advance()
        elif isinstance(update, updates.LeaveJob | updates.StopJob):
            self._stop_alone()

    def _stop_alone(self) -> None:
        self._exit, self._is_stopping = self._exit or _stopped(), True

    def _on_store_lost(self, reason: str) -> None:
        if not isinstance(self._exit, RendezvousClosed):
            self._store_loss = _stopped(f"the store at {self._settings.name} is lost: {reason}.")
            self._exit = (self._admission and self._admission.exit_if_late()) or self._store_loss

    def _on_entry(self, position: int, data: bytes, at: float) -> None:
        self._position = position
        if self._exit is not None:
            return
        try:
            entry = codec.decode(data, LogEntry)
        except ValueError as error:
            if self._has_joined:
                self._on_store_lost(f"it holds an entry that no launcher has written ({str(error)[:200]})")
            self._membership.note_unreadable_entry(data)
            return
        if self._submitted and entry.by == self.this_node.id and type(entry.update) is type(self._submitted[0]):
            del self._submitted[0]
        if isinstance(entry.update, CreateJob):
            self._on_new_job(entry.update, position)
        elif self._membership.job_state is not None:
            self._on_update(entry, at)
        self._advance()

    def _on_new_job(self, created: CreateJob, position: int) -> None:
        if self._has_joined:
            self._exit = NodeEvicted()
        else:
            self.job_state = self._membership.job_state = JobState(created, position)
            self._membership.unreadable_job = self.wrong_job = None
            self._has_joined = created.node.id == self.this_node.id

    def _on_update(self, entry: LogEntry, at: float) -> None:
        assert self._client is not None
        state, current, update, own_id = self.job_state, self._round, entry.update, self.this_node.id
        if isinstance(update, RoundResult) and current and current.number == state.round:
            current.result, self.has_decided, self._round = update, entry.by == own_id, None
        was_leaving = own_id in state.leaving or (isinstance(update, updates.LeaveJob) and update.node == own_id)
        self._apply(entry, at)
        if isinstance(update, JobEnd) and entry.by == own_id:
            self._client.forget_run()
        if isinstance(update, JobEnd) and not self._membership.is_returning:
            self.wrong_job = self._duplicate_rank_refusal("was") or self.wrong_job
        if self._has_joined and not self.wrong_job and (record := self._admission and self._admission.record):
            if isinstance(update, updates.Assignment) and state.attempt == 0:
                self._client.run(record.clear)
            elif isinstance(update, JobEnd) and update.exit_code == exit_codes.FINISHED:
                self._client.run(lambda store: record.write(store, state.job_id))
        if own_id in state.nodes:
            self.this_node, self._has_joined = state.nodes[own_id], True
        elif self._has_joined:
            self._exit = _stopped() if was_leaving else NodeEvicted()

    def _on_poll(self, poll: PollResult) -> None:
        if self._exit is None:
            if poll.is_current:
                self.lease.renew(poll.sent_at)
            self._membership.note_poll(poll)
            self._advance()

    def _advance(self) -> None:
        """Propose the update that is due, and tell the store client what to poll."""
        client, membership = self._client, self._membership
        if client is None or self._exit is not None:
            return
        try:
            membership.keep_joining(client)
        except RendezvousClosed as error:
            self._exit = self.wrong_job or error
            return
        client.plan = membership.plan()
        self._submitted = [each for each in self._submitted if not self.job_state.is_obsolete(each)]
        result = self._lead_round(client)
        if self._proposed > self._position:
            return  # the log has yet to show what became of the last proposal
        if update := membership.due_update() or next(iter(self._submitted), result):
            self._proposed = self._position + 1
            entry = codec.encode(LogEntry(self.this_node.id, update), redactor=self._redactor)
            client.propose(self._proposed, entry, isinstance(update, CreateJob))

    def _lead_round(self, client: StoreClient) -> RoundResult | None:
        """On the leader, collect the participants' answers, and return the round's result once all are there."""
        if (current := self._round) is None or not self.is_leader:
            return None
        participants = self.job_state.participants
        if current.awaited:
            for node in current.awaited:
                if node not in self.job_state.nodes and node not in current.skipped:
                    current.skipped.add(node)
                    client.skip_answer(current.number, node)
        elif missing := [node for node in participants if node not in current.answers]:
            current.awaited = missing
            client.collect_answers(current.number, missing, lambda values: self._on_answers(current, values))
        elif self._proposed <= self._position:
            return current.decide({node: current.answers[node] for node in participants})
        return None

    def _on_answers(self, current: _Round[Answer], values: list[bytes]) -> None:
        try:
            for node, value in zip(current.awaited, values, strict=True):
                if value != NOTHING:
                    current.answers[node] = codec.decode(value, current.kind, self.round_started_at)
        except ValueError as error:
            self._on_store_lost(f"it holds an answer that no launcher has written ({str(error)[:200]})")
        current.awaited = []
        self._advance()


def _stopped(reason: str = "") -> RendezvousClosed:
    return RendezvousClosed(exit_codes.STOPPED, reason)


def _release() -> str:
    try:
        return metadata.version("ft-supervisor")
    except metadata.PackageNotFoundError:
        return "of an unknown release"
