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

from ft_supervisor.policy.job_state import LEAVING_SIGNALS, JobState
from ft_supervisor.policy.updates import (
    PROTOCOL,
    Assignment,
    CreateJob,
    JobEnd,
    JobTerms,
    LeaveJob,
    LogEntry,
    NodeDesc,
    RequestAnalysis,
    RoundResult,
    StopJob,
    Update,
)
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.connect import StoreConnector
from ft_supervisor.rendezvous.handler import Answer, Decided, Fields, NodeEvicted, RendezvousClosed, RendezvousHandler
from ft_supervisor.rendezvous.membership import Lease, Membership, terms_in
from ft_supervisor.rendezvous.store_client import NOTHING, Callbacks, PollResult, StoreClient
from ft_worker.protocol import exit_codes

_TIME_TO_SAY_GOODBYE = 1.0


@dataclass
class _Meeting:
    number: int
    kind: type[Any]
    judge: Callable[[Mapping[str, Any]], RoundResult | None]
    answers: dict[str, Any] = field(default_factory=dict)
    awaited: list[str] = field(default_factory=list)
    outcome: Any = None


class MultiNodeHandler(RendezvousHandler):
    is_single_node = False

    def __init__(self, name: str, ranks: int, role: str, connector: StoreConnector, loop: Loop) -> None:
        """`contact` must have been made by the time of `join`."""
        super().__init__(name, ranks, role, loop)
        self.snapshot_port = 0
        self._first_card = self.this_node
        self.connector, self._rendezvous = connector, connector.rendezvous
        self.lease = Lease(self._rendezvous, loop, self._lose_store)
        self._terms = JobTerms(PROTOCOL, _release(), self._rendezvous.min_nodes, self._rendezvous.max_nodes)
        self._admission, self._redactor = connector.admission, connector.redactor
        self._line: StoreClient | None = None
        self._loss: RendezvousClosed | None = None
        self._out: RendezvousClosed | NodeEvicted | None = None
        self._is_in = self._is_stopping = False
        self._orders: list[Update] = []

    @property
    def is_leader(self) -> bool:
        return self._is_in and super().is_leader

    @property
    def is_analysis_due(self) -> bool:
        return super().is_analysis_due or self._is_over()

    @property
    def has_lease(self) -> bool:
        return self._is_in and self._out is None and self.lease.is_valid

    @property
    def is_closed(self) -> bool:
        return self._out is not None

    @property
    def is_essential(self) -> bool:
        return self.connector.hosts_store

    def join(self) -> None:
        while True:
            try:
                return self._join()
            except RendezvousClosed as error:
                if error is not self._loss or not self._has_met_a_finished_job():
                    raise
            self.connector.store = None  # the next job's host may come, if this command is being run again
            self.connector.make(self.connector.run_id, lambda seconds: self._loop.until(self.is_cancelled, seconds))

    def _has_met_a_finished_job(self) -> bool:
        is_new_here = not (self._is_in or self._presence.is_returning or self._rendezvous.backend == "etcd")
        return is_new_here and self._admission is not None and self._admission.record.exists

    def _join(self) -> None:
        if self._is_stopping:
            raise RendezvousClosed(exit_codes.STOPPED, "")
        assert self.connector.store is not None
        if self._line is not None:
            self._line.close(0.0)
        self.this_node = replace(
            self._first_card,
            id=secrets.token_hex(6),
            address=self.connector.address,
            snapshot_port=self.snapshot_port,
            node_rank=self._rendezvous.node_rank,
            hosts_store=self.connector.hosts_store,
        )
        self._presence = presence = Membership(
            self.this_node, self._terms, self._rendezvous.node_timeout, self._admission, self._is_in
        )
        self._out, self._is_in, self._orders = None, False, []
        self._meeting: _Meeting | None = None
        self._readers: list[tuple[str, Callable[[dict[str, Fields]], None]]] = []
        self._position, self._proposed = 0, 0
        ears = Callbacks(self._hear_order, self._hear_reading, self._lose_store)
        self._line = StoreClient(
            self.connector.store, self.connector.prefix, self.this_node.id, presence.beating(), self._loop, ears
        )
        self.lease.begin()
        if not self._wait(lambda: self._is_in, self._rendezvous.join_timeout):
            waited = f"{self._rendezvous.join_timeout:g} s"
            raise RendezvousClosed(
                exit_codes.STOPPED, f"the job at {self._rendezvous.name} has not let this node in in {waited}."
            )

    def run_round(self, mine: Answer, judge: Callable[[Mapping[str, Answer]], Decided | None]) -> Decided:
        self._raise_if_out()
        assert self._line is not None
        self._meeting = meeting = _Meeting(self.job_state.meeting, type(mine), judge, {self.this_node.id: mine})
        self._line.answer(meeting.number, codec.encode(mine, self.round_started_at, self._redactor))
        self._advance()
        self._wait(lambda: meeting.outcome)
        outcome: Decided = meeting.outcome
        if isinstance(outcome, JobEnd) and (late := self._lateness(outcome)):
            raise late
        return outcome

    def wait_for_attempt_end(self) -> None:
        # With static, a spare can only be the successor of a member that is about to be missed.
        patience = self._rendezvous.duplicate_rank_timeout or float("inf")
        while not self._wait(lambda: not self.job_state.is_running, patience):
            if self.has_lease and (twin := self._twin()):
                raise self._turned_away_for(twin, "is")

    def report_finished(self) -> None:
        if self._line is not None and self._presence.finished != self.job_state.attempt:
            self._presence.finished = self.job_state.attempt
            self._advance()
            self._line.beat_now()

    def request_stop(self, signal: int) -> None:
        has_finished = self._is_in and self.job_state.is_running and self._presence.finished == self.job_state.attempt
        if has_finished and signal in LEAVING_SIGNALS and not self.is_essential:
            self._stop_alone()  # it has nothing to save, and the others' last work must not be cut off
        else:
            super().request_stop(signal)

    def publish_status(self, topic: str, fields: Fields) -> None:
        super().publish_status(topic, fields)
        if self._line is not None:
            self._presence.notes = codec.encode(self._notes, redactor=self._redactor)

    def read_statuses(self, topic: str, then: Callable[[dict[str, Fields]], None]) -> None:
        cards = list(self.job_state.nodes.values())

        def hear(values: list[bytes]) -> None:
            shown, readers, self._readers = {}, self._readers, []
            for card, value in zip(cards, values, strict=True):
                with contextlib.suppress(ValueError):
                    shown[card.name] = (
                        self._notes if card.id == self.this_node.id else codec.decode(value, dict[str, Fields])
                    )
            for wanted, reader in readers:
                reader({name: notes[wanted] for name, notes in shown.items() if wanted in notes})

        if self._line is None or not self._is_in or not cards:
            super().read_statuses(topic, then)
            return
        # One read at a time serves all who ask. Orders and answers queue behind it, so reads must not pile up.
        if not self._readers:
            self._line.read_notes([card.id for card in cards], hear)
        if (topic, then) not in self._readers:
            self._readers.append((topic, then))

    def when_lease_valid(self, then: Callable[[], None]) -> None:
        self.lease.when_valid(lambda: then() if self._out is None else None)

    def close(self) -> None:
        if self._line is None:
            return
        if self.connector.hosts_store and self.job_state.end and self._is_in:
            self._presence.is_closing = True
            self._advance()
            self._line.beat_now()
            self._loop.until(
                lambda: len(self.job_state.nodes) <= 1 or self._is_over(), 2 * self._rendezvous.node_timeout
            )
        self._line.close(_TIME_TO_SAY_GOODBYE if self.lease.is_valid else 0.0)
        self.lease.end()

    def _lateness(self, end: JobEnd) -> RendezvousClosed | None:
        """Return how this node ends, if it has waited alone for the others of a job that had finished."""
        job_state, admission = self.job_state, self._admission
        is_in_vain = end.exit_code == exit_codes.STOPPED and not job_state.stop and job_state.attempt < 0
        if admission is None or not is_in_vain or len(job_state.nodes) > 1:
            return None
        return admission.after_waiting(end.summary, self.connector.hosts_store)

    def _twin(self) -> NodeDesc | None:
        """With static, return the living member that has the place which this node has come for."""
        job_state = self.job_state
        if (
            self._rendezvous.duplicate_rank_timeout is None
            or self.is_essential
            or job_state.group_rank_of(self.this_node.id) is not None
        ):
            return None
        members = (each for each in job_state.members if each.id in job_state.nodes)
        return next((each for each in members if each.node_rank == self.this_node.node_rank), None)

    def _turned_away_for(self, twin: NodeDesc, verb: str) -> RendezvousClosed:
        where = f"at {self._rendezvous.name}, in which {twin.name} has --node-rank {twin.node_rank}"
        return RendezvousClosed(
            exit_codes.BAD_INPUT, f"a job {verb} running {where}. Give another job its own --master-port."
        )

    def _is_over(self) -> bool:
        return self.is_closed or bool(self.is_cancelled())

    def _raise_if_out(self) -> None:
        if self._is_over():
            raise self._out or RendezvousClosed(exit_codes.STOPPED, "")

    def _wait(self, is_done: Callable[[], object], timeout: float = float("inf")) -> bool:
        self._loop.until(lambda: is_done() or self._is_over(), timeout)
        if not is_done():
            self._raise_if_out()
        return bool(is_done())

    def _order(self, order: Update) -> None:
        if self._is_in and not (isinstance(order, RequestAnalysis) and order in self._orders):
            self._orders.append(order)
            self._advance()
        elif isinstance(order, LeaveJob | StopJob):
            self._stop_alone()

    def _stop_alone(self) -> None:
        self._out, self._is_stopping = self._out or RendezvousClosed(exit_codes.STOPPED, ""), True

    def _lose_store(self, reason: str) -> None:
        if not isinstance(self._out, RendezvousClosed):
            self._loss = RendezvousClosed(
                exit_codes.STOPPED, f"the store at {self._rendezvous.name} is lost: {reason}."
            )
            self._out = (self._admission and self._admission.late()) or self._loss

    def _hear_order(self, position: int, data: bytes, at: float) -> None:
        self._position, presence = position, self._presence
        if self._out is not None:
            return
        try:
            entry = codec.decode(data, LogEntry)
        except ValueError as error:
            if self._is_in:
                self._lose_store(f"it holds an entry that no launcher has written ({str(error)[:200]})")
            presence.job_state, presence.strange = None, terms_in(data, "order") or presence.strange
            return
        if self._orders and entry.by == self.this_node.id and type(entry.update) is type(self._orders[0]):
            del self._orders[0]
        if isinstance(entry.update, CreateJob):
            self._begin(entry.update, position)
        elif presence.job_state is not None:
            self._follow(entry, at)
        self._advance()

    def _begin(self, found: CreateJob, position: int) -> None:
        if self._is_in:
            self._out = NodeEvicted()
        else:
            self.job_state = self._presence.job_state = JobState(found, position)
            self._presence.strange = self.wrong_job = None
            self._is_in = found.this_node.id == self.this_node.id

    def _follow(self, entry: LogEntry, at: float) -> None:
        job_state, meeting, order = self.job_state, self._meeting, entry.update
        if isinstance(order, RoundResult) and meeting and meeting.number == job_state.meeting:
            meeting.outcome, self.has_decided, self._meeting = order, entry.by == self.this_node.id, None
        was_leaving = self.this_node.id in job_state.leaving or (
            isinstance(order, LeaveJob) and order.node == self.this_node.id
        )
        self._apply(entry, at)
        if isinstance(order, JobEnd) and entry.by == self.this_node.id and self._line is not None:
            self._line.forget_run()
        if isinstance(order, JobEnd) and not self._presence.is_returning and (twin := self._twin()):
            self.wrong_job = self._turned_away_for(twin, "was")
        if self._is_in and not self.wrong_job:
            self._keep_record(order)
        if self.this_node.id in job_state.nodes:
            self.this_node, self._is_in = job_state.nodes[self.this_node.id], True
        elif self._is_in:
            self._out = RendezvousClosed(exit_codes.STOPPED, "") if was_leaving else NodeEvicted()

    def _keep_record(self, order: Update) -> None:
        if self._admission is None or self._line is None:
            return
        record, token = self._admission.record, self.job_state.job_id
        if isinstance(order, Assignment) and self.job_state.attempt == 0:
            self._line.do(record.clear)
        elif isinstance(order, JobEnd) and order.exit_code == exit_codes.FINISHED:
            self._line.do(lambda store: record.write(store, token))

    def _hear_reading(self, reading: PollResult) -> None:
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
        except RendezvousClosed as error:
            self._out = self.wrong_job or error
            return
        line.beating = presence.beating()
        self._orders = [each for each in self._orders if not self.job_state.is_obsolete(each)]
        decided = self._decide(line)
        if self._proposed <= self._position and (order := presence.update() or next(iter(self._orders), decided)):
            self._proposed = self._position + 1
            entry = codec.encode(LogEntry(self.this_node.id, order), redactor=self._redactor)  # type: ignore[arg-type]
            line.propose(self._proposed, entry, isinstance(order, CreateJob))

    def _decide(self, line: StoreClient) -> RoundResult | None:
        if (meeting := self._meeting) is None or not self.is_leader:
            return None
        participants = self.job_state.participants
        if meeting.awaited:
            for node in [
                each for each in meeting.awaited if each not in self.job_state.nodes and each not in meeting.answers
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
                meeting.answers[node] = (
                    None if value == NOTHING else codec.decode(value, meeting.kind, self.round_started_at)
                )
        except ValueError as error:
            self._lose_store(f"it holds an answer that no launcher has written ({str(error)[:200]})")
        meeting.awaited = []
        self._advance()


def _release() -> str:
    try:
        return metadata.version("ft-supervisor")
    except metadata.PackageNotFoundError:
        return "of an unknown release"
