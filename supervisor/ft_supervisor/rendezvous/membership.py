"""Who is in the job: this node's joining and its lease, admitting other nodes, and removing the silent ones.

The leader reads every node's keep-alive. The others read only the leader's, so the store's load grows linearly. A few
*deputies* read all once the leader's is late, so that nodes which are lost with the leader are found as soon as it is.
To join, a node takes a *ticket*, which is a number from the store, and leaves a request under it for the leader.
"""

import contextlib
import json
import random
import time
from collections.abc import Callable

import msgspec

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.policy import updates
from ft_supervisor.policy.job_state import JobState, disagreement
from ft_supervisor.policy.node_failures import KEEP_ALIVES_PER_TIMEOUT, LEASE_SHARE, NodeFailureDetector
from ft_supervisor.policy.updates import JobTerms, NodeDesc
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.admission import Admission
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import Store
from ft_supervisor.rendezvous.store_client import PollPlan, PollResult, StoreClient
from ft_worker.protocol import exit_codes

_DEPUTIES = 16  # on average, chosen at random. In a smaller job every node is one
_FAST_PERIOD = 0.05  # between polls, while the start of an attempt or the end of the job waits for one


class _JoinRequest(msgspec.Struct, rename={"node": "card"}):  # a leader of any release reads its terms
    terms: JobTerms
    node: NodeDesc


class Membership:
    def __init__(
        self, node: NodeDesc, terms: JobTerms, timeout: float, admission: Admission | None, is_returning: bool = False
    ) -> None:
        """`is_returning`: the job has evicted this node, which must not begin it anew once it has ended."""
        self.job_state: JobState | None = None
        self.unreadable_job: JobTerms | None = None  # of a job in the log whose updates this release cannot read
        self.finished: int | None = None  # the attempt in which this node's ranks have all exited 0
        self.status = b"{}"
        self.is_closing, self.is_returning = False, is_returning
        self._node, self._terms, self._timeout, self._admission = node, terms, timeout, admission
        self._detector = NodeFailureDetector(timeout)
        self._deputy_draw = random.random()
        self._poll = PollResult(0.0, 0.0, False, {}, {})
        self._has_caught_up = False  # with the log
        # These hold job ids. A job that this node creates would have the node's id.
        self._checked: set[str] = set()
        self._refusals: dict[str, RendezvousClosed | None] = {}
        self._seen_alive: str | None = None
        self._queued_in: str | None = None
        self._ticket: int | None = None
        self._queue_head = -1, 0.0  # the last ticket that was dealt with, and since when

    def note_poll(self, poll: PollResult) -> None:
        self._detector.note(poll.keep_alives, poll.read_at)
        if self.job_state and self._detector.has_seen_life:
            self._seen_alive = self.job_state.job_id
        self._poll = poll
        self._has_caught_up |= poll.is_current

    def note_unreadable_entry(self, data: bytes) -> None:
        """Another release's job may be running even if its first entries could be read, and must be left alone."""
        if self.job_state and self.job_state.terms.protocol != self._terms.protocol:
            self.unreadable_job = self.job_state.terms
        self.job_state, self.unreadable_job = None, terms_in(data, "order") or self.unreadable_job

    def plan(self) -> PollPlan:
        state, period = self.job_state, self._timeout / KEEP_ALIVES_PER_TIMEOUT
        if state is None or (leader := state.leader) is None:
            return PollPlan(min(period, _FAST_PERIOD), status=self.status)
        is_leader = leader == self._node.id
        # A node that has not joined must see all nodes silent before it may create a new job.
        is_deputy = self._deputy_draw * len(state.nodes) < _DEPUTIES or self._node.id not in state.nodes
        reads_all = is_leader or self.is_closing or (is_deputy and self._detector.is_late(leader))
        watched = [node for node in state.nodes if node != self._node.id] if reads_all else [leader]
        is_awaited = self.is_closing or (is_leader and (not state.is_running or self.finished == state.attempt))
        tickets = state.tickets if is_leader and not state.end else None
        period = min(period, _FAST_PERIOD) if is_awaited else period
        return PollPlan(period, watched, tickets, self.finished, self.status)

    def keep_joining(self, client: StoreClient) -> None:
        """Keep this node's request in the queue until it has joined. Raise RendezvousClosed if it never will."""
        state, now = self.job_state, self._poll.read_at
        if self.unreadable_job and self._has_caught_up:
            self._check_terms(self.unreadable_job, "To start a new job on this store, give it another --rdzv-id.")
        if not self._has_caught_up or (state and self._node.id in state.nodes):
            return
        is_queued = state is not None and self._queued_in == state.job_id
        if state and state.end and (is_queued or self.is_returning):
            self._check_terms(state.terms)
            when = "while this node was away" if self.is_returning else "before this node had joined"
            raise RendezvousClosed(state.end.exit_code, f"the job ended {when}. {state.end.summary}".strip())
        if state is None or self._have_all_left(state):
            if refusal := self._check_admission(client, self._node.id):
                raise refusal
            return
        if state.end or not self._may_join(client, state):
            return
        if is_queued and self._ticket is not None and state.tickets >= self._ticket:
            self._check_terms(state.terms)
            is_queued = False  # the terms agree, so another node has skipped its ticket
        if not is_queued:
            self._queued_in, self._ticket = state.job_id, None
            client.request_to_join(codec.encode(_JoinRequest(self._terms, self._node)), self._on_ticket)
        elif self._queue_head[0] != state.tickets:
            self._queue_head = state.tickets, now
        elif self._ticket is not None and now > self._queue_head[1] + self._timeout / 2:
            self._queue_head = state.tickets, now
            client.skip_ticket(state.tickets + 1)

    def due_update(self) -> updates.Update | None:
        state, detector = self.job_state, self._detector
        if state is None or self._node.id not in state.nodes:
            is_free = self._has_caught_up and (not state or self._have_all_left(state))
            tickets = state.tickets if state else 0
            may_create = is_free and self._is_admitted(self._node.id)
            return updates.CreateJob(self._terms, self._node, tickets) if may_create else None
        is_leader, leader = state.leader == self._node.id, state.leader or ""
        if is_leader or self.is_closing or detector.is_silent(leader) or detector.is_gone(leader):
            silent, gone = list(filter(detector.is_silent, state.nodes)), list(filter(detector.is_gone, state.nodes))
            if silent or gone:
                return updates.RemoveNodes(silent, gone, list(filter(self._has_finished, silent + gone)))
        if not is_leader or state.end:
            return None
        if requests := {ticket: each for ticket, each in self._poll.join_requests.items() if ticket > state.tickets}:
            return self._admit(requests)
        if state.is_running and state.pending_analysis is None and all(map(self._has_finished, state.participants)):
            return updates.RequestAnalysis("other")
        return None

    def _may_join(self, client: StoreClient, state: JobState) -> bool:
        """A job that is dead or ending makes way for the next, so only one that lives on turns this node away."""
        refusal = self._check_admission(client, state.job_id)
        if refusal and self._seen_alive == state.job_id and not state.is_ending:
            raise refusal
        return self._is_admitted(state.job_id)

    def _check_admission(self, client: StoreClient, job_id: str) -> RendezvousClosed | None:
        """Return why this node is not one of that job's. Until the store has answered, it is not admitted either."""
        if (admission := self._admission) and job_id not in self._checked:

            def check(store: Store) -> RendezvousClosed | None:
                if job_id == self._node.id:
                    admission.record.fetch(store)
                    if late := admission.exit_if_late():
                        return late
                return admission.refusal(store, job_id)

            def on_checked(refusal: RendezvousClosed | None) -> None:
                self._refusals[job_id] = refusal
                client.poll_now()  # its result makes the handler take the next step

            self._checked.add(job_id)
            client.run(check, on_checked)
        return self._refusals.get(job_id)

    def _is_admitted(self, job_id: str) -> bool:
        return self._admission is None or (job_id in self._refusals and self._refusals[job_id] is None)

    def _on_ticket(self, ticket: int) -> None:
        self._ticket = ticket

    def _check_terms(self, job: JobTerms, advice: str = "") -> None:
        if problem := disagreement(job, self._terms, "this node"):
            raise RendezvousClosed(exit_codes.BAD_INPUT, f"the nodes disagree: {problem}. {advice}".strip())

    def _have_all_left(self, state: JobState) -> bool:
        """The nodes of a job that has ended may still be writing its state, and a new job would end that."""
        return all(self._detector.is_silent(each) or self._detector.is_gone(each) for each in state.nodes)

    def _has_finished(self, node: str) -> bool:
        assert self.job_state is not None
        last = self._detector.keep_alives.get(node)
        return (self.finished if node == self._node.id else last and last.finished) == self.job_state.attempt

    def _admit(self, requests: dict[int, bytes]) -> updates.AdmitNodes:
        nodes, refusals = [], []
        for data in requests.values():
            if (terms := terms_in(data)) and (problem := disagreement(self._terms, terms, "a node that came to join")):
                refusals.append(problem)
                continue
            with contextlib.suppress(ValueError):  # a skipped ticket holds no request
                nodes.append(codec.decode(data, _JoinRequest).node)
        return updates.AdmitNodes(nodes, max(requests), refusals)


def terms_in(data: bytes, *path: str) -> JobTerms | None:
    """Read the part of a join request, or of a job's first entry, that is the same in all releases."""
    try:
        value = json.loads(data)
        for key in (*path, "terms"):
            value = value[key]
        return msgspec.convert(value, JobTerms)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None


class Lease:
    """The time for which this node can be sure that no other has taken it for lost. Each keep-alive renews it."""

    def __init__(self, settings: RendezvousSettings, loop: Loop, give_up: Callable[[str], None]) -> None:
        self.on_change: Callable[[bool], None] = lambda _: None  # with False when it lapses, and True when it is back
        self._store_timeout, self._loop, self._give_up = settings.store_timeout, loop, give_up
        self._length = LEASE_SHARE * settings.node_timeout
        self._period = settings.node_timeout / KEEP_ALIVES_PER_TIMEOUT
        self._until = 0.0
        self._lapsed_for: float | None = None  # counted in ticks, so that a suspension does not count
        self._waiting: list[Callable[[], None]] = []
        self._is_ticking = False

    @property
    def is_valid(self) -> bool:
        return time.monotonic() < self._until

    def begin(self) -> None:
        self._until, self._lapsed_for, self._waiting = time.monotonic() + self._length, None, []
        if not self._is_ticking:
            self._is_ticking = True
            self._tick()

    def end(self) -> None:
        self._is_ticking = False

    def renew(self, sent_at: float) -> None:
        self._until = sent_at + self._length
        if self.is_valid:
            if self._lapsed_for is not None:
                self._lapsed_for = None
                self.on_change(True)
            while self._waiting:
                self._waiting.pop(0)()

    def when_valid(self, then: Callable[[], None]) -> None:
        if self.is_valid:
            then()
        else:
            self._waiting.append(then)

    def _tick(self) -> None:
        if not self._is_ticking:
            return
        self._loop.after(self._period, self._tick)
        if self.is_valid:
            return
        if self._lapsed_for is None:
            self._lapsed_for = self._length
            self.on_change(False)
        elif (waited := self._lapsed_for + self._period) < self._store_timeout:
            self._lapsed_for = waited
        else:
            self._give_up(f"it has not answered for {self._store_timeout:g} s")
