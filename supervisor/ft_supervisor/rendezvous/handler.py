"""A node's interface to the other nodes of its job. This class serves a job of one node, which needs no store.

`multi_node.py` overrides it for several nodes, so the rest of the launcher runs the same code for any number.
"""

import secrets
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from ft_supervisor.policy import updates
from ft_supervisor.policy.job_state import LEAVING_SIGNALS, JobState
from ft_supervisor.policy.updates import LogEntry, NodeDesc
from ft_supervisor.processes.loop import Loop
from ft_supervisor.text import count
from ft_worker.protocol.messages import Rollback

Answer = TypeVar("Answer")
Result = TypeVar("Result", bound=updates.RoundResult)
Message = TypeVar("Message")


class RendezvousClosed(Exception):
    """This node is no longer one of the job's. The text is empty if that is because it was asked to stop."""

    def __init__(self, exit_code: int, reason: str) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class NodeEvicted(Exception):
    """The others took this node for lost, and went on without it. It may join again."""


class RendezvousHandler:
    is_single_node = True

    def __init__(self, name: str, ranks: int, role: str, loop: Loop) -> None:
        self.this_node = NodeDesc(secrets.token_hex(6), name, ranks, role)
        self.job_state = JobState(updates.CreateJob(updates.JobTerms(updates.PROTOCOL, "", 1, 1), self.this_node), 1)
        self.round_started_at = time.monotonic()  # all nodes treat this as one moment, to compare their clocks
        self.has_decided = False  # this node has decided the last round
        self.wrong_job: RendezvousClosed | None = None  # the job has ended, and this node had come to run another
        self.is_cancelled: Callable[[], object] = bool  # when true, every wait for the other nodes ends
        self.listeners: list[Callable[[LogEntry, Mapping[str, NodeDesc]], None]] = []  # given the nodes before it too
        self._loop = loop
        self._subscribers: dict[str, Callable[[object], None]] = {}
        self._status: dict[str, object] = {}  # by the name of its class

    @property
    def is_leader(self) -> bool:
        return self.job_state.leader == self.this_node.id

    @property
    def is_analysis_due(self) -> bool:
        """Say whether this member must report on the attempt, with `run_round`."""
        return self.job_state.pending_analysis is not None

    @property
    def has_lease(self) -> bool:
        """Say whether no other node can have taken this one for lost."""
        return True

    @property
    def is_closed(self) -> bool:
        """Say whether this node has been evicted, or has given the store up. Until then a lease may come back."""
        return False

    @property
    def is_essential(self) -> bool:
        """Say whether the job would end without this node, even if it is only a spare."""
        return True

    def join(self) -> None:
        """Return once this node is one of the job's. Raise RendezvousClosed if it cannot be."""

    def run_round(self, answer: Answer, decide: Callable[[Mapping[str, Answer]], Result | None]) -> Result:
        """Return what `decide` makes of all answers. It runs on the leader, and returns None to wait for more nodes.

        Raise RendezvousClosed or NodeEvicted if this node is no longer in the job.
        """
        result, self.has_decided = decide({self.this_node.id: answer}), True
        assert result is not None, "a job of one node has nobody to wait for"
        self._submit(result)
        return result

    def wait_for_attempt_end(self) -> None:
        """A spare waits here while the members run an attempt."""

    def request_analysis(self, why: updates.AnalysisReason) -> None:
        self._submit(updates.RequestAnalysis(why))

    def report_finished(self) -> None:
        """Say that this node's ranks have all exited 0. An analysis is requested once every member has."""
        self.request_analysis("other")

    def request_stop(self, signal: int) -> None:
        self._submit((updates.LeaveJob if signal in LEAVING_SIGNALS else updates.StopJob)(self.this_node.id, signal))

    def stop_job(self, signal: int) -> None:
        """Stop all nodes, also as for a signal with which one node would only leave."""
        self._submit(updates.StopJob(self.this_node.id, signal))

    def cordon(self, reason: str) -> None:
        """Have a spare replace this node at a step boundary, as soon as there is one."""
        self._submit(updates.CordonNode(self.this_node.id, reason))

    def count_fault(self, limit: int) -> None:
        """Count a fault that has ended no attempt against this node. At `limit`, if that is above 0, cordon it."""
        faults = self.job_state.fault_counts[self.this_node.id] + 1
        self._submit(updates.CountFault(self.this_node.id))
        if 0 < limit <= faults and not self.is_single_node:
            self.cordon(f"its ranks have caused {count(faults, 'fault')}")

    def drain(self, node: str, reason: str, is_unhealthy: bool = False) -> None:
        """Have the job go on without that node from the next step boundary, if it can."""
        self._submit(updates.DrainNode(node, reason, is_unhealthy))

    def request_restart(
        self, is_forced: bool, rollback: Rollback | None = None, go_back: updates.GoBack | None = None
    ) -> None:
        self._submit(updates.RestartAttempt(self.job_state.attempt, is_forced, rollback, go_back))

    def share_values(self, values: Mapping[str, object]) -> None:
        """Add to every node's `job_state.shared_values`."""
        self._submit(updates.Broadcast(updates.SHARE_VALUES, dict(values)))

    def broadcast(self, message: object) -> None:
        """Send a Struct or a dataclass to the subscriber of its class on every node, this one too.

        The message stays in the store, so this is for rare things.
        """
        self._submit(updates.Broadcast(type(message).__name__, msgspec.to_builtins(message)))

    def subscribe(self, kind: type[Message], handler: Callable[[Message], None]) -> None:
        self._subscribers[kind.__name__] = lambda fields: handler(msgspec.convert(fields, kind))

    def publish_status(self, status: object) -> None:
        """Replace this node's status of that class. It goes out with the next keep-alive."""
        self._status[type(status).__name__] = status

    def read_statuses(self, kind: type[Message], then: Callable[[dict[str, Message]], None]) -> None:
        """Call back with each node's status of that class, by the node's name. If the store is away, it may not."""
        then(statuses_of(kind, {self.this_node.name: self._status}))

    def when_lease_valid(self, then: Callable[[], None]) -> None:
        then()

    def close(self) -> None:
        """Tell the others that this node leaves. The store's host first waits until they have left."""

    def _submit(self, update: updates.Update) -> None:
        if not self.job_state.is_obsolete(update):
            self._apply(LogEntry(self.this_node.id, update), time.monotonic())

    def _apply(self, entry: LogEntry, at: float) -> None:
        state, update, before = self.job_state, entry.update, dict(self.job_state.nodes)
        state.apply(update)
        if state.round_position == state.position:
            self.round_started_at = at
        if self.this_node.id in before or self.this_node.id in state.nodes:  # else it came before this node joined
            for listener in self.listeners:
                listener(entry, before)
            if isinstance(update, updates.Broadcast) and (subscriber := self._subscribers.get(update.kind)):
                subscriber(update.fields)


def statuses_of(kind: type[Message], by_node: Mapping[str, Mapping[str, object]]) -> dict[str, Message]:
    name = kind.__name__
    return {node: msgspec.convert(each[name], kind) for node, each in by_node.items() if name in each}
