"""Who comes and who goes: founds or joins the job, lets others in, and calls the silent lost.

The chair reads every node's beat. The others read the chair's alone, and a few *deputies* read all once that is late,
so that nodes which are lost with the chair are found as soon as it is.
"""

import contextlib
import json
import random
import time
from collections.abc import Callable

import msgspec

from ft_supervisor.config.rendezvous import RendezvousSettings
from ft_supervisor.policy import node_failures
from ft_supervisor.policy.job_state import JobState, disagreement
from ft_supervisor.policy.node_failures import KEEP_ALIVES_PER_TIMEOUT, NodeFailureDetector
from ft_supervisor.policy.updates import AdmitNodes, CreateJob, JobTerms, NodeDesc, RemoveNodes, RequestAnalysis, Update
from ft_supervisor.processes.loop import Loop
from ft_supervisor.rendezvous import codec
from ft_supervisor.rendezvous.admission import Admission
from ft_supervisor.rendezvous.handler import RendezvousClosed
from ft_supervisor.rendezvous.store import Store
from ft_supervisor.rendezvous.store_client import KeepAlivePlan, PollResult, StoreClient
from ft_worker.protocol import exit_codes

_DEPUTIES = 16  # on average, drawn by lot. In a smaller job every node is one
_EAGER = 0.05  # between beats, while a start or the end waits for one


class _Application(msgspec.Struct):
    terms: JobTerms
    this_node: NodeDesc


class Membership:
    def __init__(
        self,
        this_node: NodeDesc,
        terms: JobTerms,
        timeout: float,
        admission: Admission | None,
        is_returning: bool = False,
    ) -> None:
        """`is_returning`: the job has dropped this node, which must not begin it anew once it has ended."""
        self.job_state: JobState | None = None
        self.strange: JobTerms | None = None  # of a job in the log whose orders this release cannot read
        self.finished: int | None = None
        self.notes = b"{}"
        self.is_closing = False
        self._card, self._terms, self._timeout = this_node, terms, timeout
        self.is_returning = is_returning
        self._admission = admission
        self._asked: set[str] = set()  # the tokens of jobs, and this node's id for the one that it may found
        self._refusals: dict[str, RendezvousClosed | None] = {}
        self._seen_alive: str | None = None  # the job's token
        self._vigil = NodeFailureDetector(timeout)
        self._lot = random.random()
        self._cards: dict[int, bytes] = {}
        self._now = 0.0
        self._is_current = False
        self._queued_in: str | None = None  # the job's token
        self._ticket: int | None = None
        self._stuck = -1, 0.0  # the last ticket that was dealt with, and since when

    def note(self, reading: PollResult) -> None:
        before = self._vigil.beats
        if self.job_state and any(before.get(node, beat).count < beat.count for node, beat in reading.beats.items()):
            self._seen_alive = self.job_state.job_id
        self._vigil.note(reading.beats, reading.read_at)
        self._cards, self._now = reading.cards, reading.read_at
        self._is_current |= reading.is_current

    def beating(self) -> KeepAlivePlan:
        job_state, period = self.job_state, self._timeout / KEEP_ALIVES_PER_TIMEOUT
        if job_state is None or (chair := job_state.leader) is None:
            return KeepAlivePlan(min(period, _EAGER), notes=self.notes)
        is_leader = chair == self._card.id
        # A node that is not in yet must see all silent before it may found a new job.
        is_deputy = self._lot * len(job_state.nodes) < _DEPUTIES or self._card.id not in job_state.nodes
        reads_all = is_leader or self.is_closing or (is_deputy and self._vigil.is_late(chair))
        watched = [node for node in job_state.nodes if node != self._card.id] if reads_all else [chair]
        is_eager = self.is_closing or (is_leader and (not job_state.is_running or self.finished == job_state.attempt))
        tickets = job_state.tickets if is_leader and not job_state.end else None
        return KeepAlivePlan(min(period, _EAGER) if is_eager else period, watched, tickets, self.finished, self.notes)

    def queue_up(self, line: StoreClient) -> None:
        """Keep this node's card in the queue until it is in. Raise Parted if it never will be."""
        job_state = self.job_state
        if self.strange and self._is_current:
            self._refuse(self.strange, "To start a new job on this store, give it another --rdzv-id.")
        if not self._is_current or (job_state and self._card.id in job_state.nodes):
            return
        if job_state is None:
            self._ask_to_found(line)
            return
        is_queued = self._queued_in == job_state.job_id
        if job_state.end and (is_queued or self.is_returning):
            self._refuse(job_state.terms)
            when = "while this node was away" if self.is_returning else "before this node had joined"
            raise RendezvousClosed(job_state.end.exit_code, f"the job ended {when}. {job_state.end.summary}".strip())
        if self._is_over(job_state):
            self._ask_to_found(line)
            return
        if job_state.end or not self._may_join(line, job_state):
            return
        if is_queued and self._ticket is not None and job_state.tickets >= self._ticket:
            self._refuse(job_state.terms)
            is_queued = False  # its ticket was voided
        if not is_queued:
            self._queued_in, self._ticket = job_state.job_id, None
            line.queue_up(codec.encode(_Application(self._terms, self._card)), self._take_ticket)
        elif self._stuck[0] != job_state.tickets:
            self._stuck = job_state.tickets, self._now
        elif self._ticket is not None and self._now > self._stuck[1] + self._timeout / 2:
            self._stuck = job_state.tickets, self._now
            line.void(job_state.tickets + 1)

    def update(self) -> Update | None:
        job_state, vigil = self.job_state, self._vigil
        if job_state is None or self._card.id not in job_state.nodes:
            may_found = (
                self._is_current and self._is_cleared(self._card.id) and (not job_state or self._is_over(job_state))
            )
            return CreateJob(self._terms, self._card, job_state.tickets if job_state else 0) if may_found else None
        is_leader, chair = job_state.leader == self._card.id, job_state.leader or ""
        if is_leader or self.is_closing or vigil.is_silent(chair) or vigil.is_gone(chair):
            silent, gone = list(filter(vigil.is_silent, job_state.nodes)), list(filter(vigil.is_gone, job_state.nodes))
            if silent or gone:
                return RemoveNodes(silent, gone, list(filter(self._has_finished, silent + gone)))
        if not is_leader or job_state.end:
            return None
        if cards := {ticket: each for ticket, each in self._cards.items() if ticket > job_state.tickets}:
            return self._admit(cards)
        if (
            job_state.is_running
            and job_state.pending_analysis is None
            and all(map(self._has_finished, job_state.participants))
        ):
            return RequestAnalysis("other")
        return None

    def _may_join(self, line: StoreClient, job_state: JobState) -> bool:
        """A job that is dead or ending makes way for the next, so only one that lives on turns this node away."""
        if (
            (refusal := self._ask(line, job_state.job_id))
            and self._seen_alive == job_state.job_id
            and not job_state.is_ending
        ):
            raise refusal
        return self._is_cleared(job_state.job_id)

    def _ask_to_found(self, line: StoreClient) -> None:
        if refusal := self._ask(line, self._card.id):
            raise refusal

    def _ask(self, line: StoreClient, token: str) -> RendezvousClosed | None:
        """Return why this node is not one of that job's. Until the store has answered, it is not cleared either."""
        if (admission := self._admission) and token not in self._asked:

            def ask(store: Store) -> RendezvousClosed | None:
                if token == self._card.id:
                    admission.record.fetch(store)
                return (admission.late() if token == self._card.id else None) or admission.refusal(store, token)

            def hear(refusal: RendezvousClosed | None) -> None:
                self._refusals[token] = refusal
                line.beat_now()  # whose reading moves things on

            self._asked.add(token)
            line.do(ask, hear)
        return self._refusals.get(token)

    def _is_cleared(self, token: str) -> bool:
        return self._admission is None or (token in self._refusals and self._refusals[token] is None)

    def _take_ticket(self, ticket: int) -> None:
        self._ticket = ticket

    def _refuse(self, job: JobTerms, advice: str = "") -> None:
        if problem := disagreement(job, self._terms, "this node"):
            raise RendezvousClosed(exit_codes.BAD_INPUT, f"the nodes disagree: {problem}. {advice}".strip())

    def _is_over(self, job_state: JobState) -> bool:
        """The nodes of a job that has ended may still be writing its state, and a new job would end that."""
        return all(self._vigil.is_silent(each) or self._vigil.is_gone(each) for each in job_state.nodes)

    def _has_finished(self, node: str) -> bool:
        assert self.job_state is not None
        beat = self._vigil.beats.get(node)
        return (self.finished if node == self._card.id else beat and beat.finished) == self.job_state.attempt

    def _admit(self, applications: dict[int, bytes]) -> AdmitNodes:
        cards, refusals = [], []
        for data in applications.values():
            if (terms := terms_in(data)) and (problem := disagreement(self._terms, terms, "a node that came to join")):
                refusals.append(problem)
                continue
            with contextlib.suppress(ValueError):
                cards.append(codec.decode(data, _Application).this_node)
        return AdmitNodes(cards, max(applications), refusals)


def terms_in(data: bytes, *path: str) -> JobTerms | None:
    """Read the part of an application, or of a job's first order, that is the same in all releases."""
    try:
        value = json.loads(data)
        for key in (*path, "terms"):
            value = value[key]
        return msgspec.convert(value, JobTerms)
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return None


# For how long this node can be sure that no other has taken it for lost.


class Lease:
    def __init__(self, rendezvous: RendezvousSettings, loop: Loop, give_up: Callable[[str], None]) -> None:
        self.on_change: Callable[[bool], None] = lambda _: None  # with False when it lapses, and True when it is back
        self._rendezvous, self._loop, self._give_up = rendezvous, loop, give_up
        self._length = node_failures.LEASE * rendezvous.node_timeout
        self._period = rendezvous.node_timeout / node_failures.KEEP_ALIVES_PER_TIMEOUT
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

    def renew(self, beat_sent_at: float) -> None:
        self._until = beat_sent_at + self._length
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
        elif (waited := self._lapsed_for + self._period) < self._rendezvous.store_timeout:
            self._lapsed_for = waited
        else:
            self._give_up(f"it has not answered for {self._rendezvous.store_timeout:g} s")
