"""The nodes of a job, as one of them sees it. This class is a team of one, and `many.py` puts a store under it."""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ft_supervisor.policy.job_state import LEAVING_SIGNALS, JobState
from ft_supervisor.policy.updates import (
    PROTOCOL,
    AnalysisReason,
    Broadcast,
    CordonNode,
    CreateJob,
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

Answer = TypeVar("Answer")
Decided = TypeVar("Decided", bound=RoundResult)
Fields = dict[str, Any]


class RendezvousClosed(Exception):
    """This node is no longer one of the job's."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class NodeEvicted(Exception):
    """The others took this node for lost, and went on without it. It may join again."""


class RendezvousHandler:
    is_single_node = True

    def __init__(self, name: str, ranks: int, role: str, loop: Loop) -> None:
        self.this_node = NodeDesc(secrets.token_hex(6), name, ranks, role)
        self.job_state = JobState(CreateJob(JobTerms(PROTOCOL, "", 1, 1), self.this_node), 1)
        self.round_started_at = time.monotonic()  # when the meeting was called, which all nodes take for one moment
        self.has_decided = False  # the outcome of the last meeting was this node's
        self.wrong_job: RendezvousClosed | None = None  # the job has ended, and this node had come to run another
        self.is_cancelled: Callable[[], object] = bool  # no wait for the others is wanted any more
        self.listeners: list[Callable[[LogEntry, Mapping[str, NodeDesc]], None]] = []  # with the nodes before the order
        self._loop = loop
        self._handlers: dict[str, Callable[[Fields], None]] = {}
        self._notes: dict[str, Fields] = {}

    @property
    def is_leader(self) -> bool:
        return self.job_state.leader == self.this_node.id

    @property
    def is_analysis_due(self) -> bool:
        """Say whether this member must go to a review."""
        return self.job_state.pending_analysis is not None

    @property
    def has_lease(self) -> bool:
        """Say whether no other node can have taken this one for lost."""
        return True

    @property
    def is_closed(self) -> bool:
        """Say whether this node has been dropped, or has given the store up. Until then it may be sure again."""
        return False

    @property
    def is_essential(self) -> bool:
        """Say whether the job would end without this node, also where it has no seat."""
        return True

    def join(self) -> None:
        """Return once this node is one of the job's. Raise Parted if it cannot be."""

    def run_round(self, mine: Answer, judge: Callable[[Mapping[str, Answer]], Decided | None]) -> Decided:
        """Return what `judge`, on the chair, makes of all answers. Raise Parted or Dropped if this node is out."""
        outcome, self.has_decided = judge({self.this_node.id: mine}), True
        assert outcome is not None, "a team of one has nobody to wait for"
        self._order(outcome)
        return outcome

    def wait_for_attempt_end(self) -> None:
        """For a node that has no seat."""

    def pending_analysis(self, why: AnalysisReason) -> None:
        self._order(RequestAnalysis(why))

    def report_finished(self) -> None:
        """Say that this node's ranks have all exited 0. A review is called once all have."""
        self.pending_analysis("other")

    def request_stop(self, signal: int) -> None:
        self._order((LeaveJob if signal in LEAVING_SIGNALS else StopJob)(self.this_node.id, signal))

    def cordon(self, reason: str) -> None:
        """Give this node's seat to a spare at a step boundary, as soon as there is one."""
        self._order(CordonNode(self.this_node.id, reason))

    def broadcast(self, kind: str, **fields: Any) -> None:
        """Have every node's handler called, this one's too. It stays in the store, so it is for rare things."""
        self._order(Broadcast(kind, fields))

    def subscribe(self, kind: str, handler: Callable[[Fields], None]) -> None:
        self._handlers[kind] = handler

    def publish_status(self, topic: str, fields: Fields) -> None:
        """Replace what this node shows the others. It goes out with the next beat."""
        self._notes[topic] = fields

    def read_statuses(self, topic: str, then: Callable[[dict[str, Fields]], None]) -> None:
        """Call back with what each node has published, by name. With the store away, that may be never."""
        then({self.this_node.name: self._notes[topic]} if topic in self._notes else {})

    def when_lease_valid(self, then: Callable[[], None]) -> None:
        then()

    def close(self) -> None:
        """Say goodbye. The store's host first waits for the others to."""

    def _order(self, order: Update) -> None:
        if not self.job_state.is_obsolete(order):
            self._apply(LogEntry(self.this_node.id, order), time.monotonic())  # type: ignore[arg-type]

    def _apply(self, entry: LogEntry, at: float) -> None:
        before = dict(self.job_state.nodes)
        self.job_state.apply(entry.update)
        if self.job_state.opened == self.job_state.position:
            self.round_started_at = at
        if self.this_node.id in before or self.this_node.id in self.job_state.nodes:  # else it is history to this node
            for listener in self.listeners:
                listener(entry, before)
            if isinstance(entry.update, Broadcast) and (handler := self._handlers.get(entry.update.kind)):
                handler(entry.update.fields)
