"""The updates that nodes append to their job's log. The store puts them in one order, and every node reads them all.

A node of another release must be able to read the log, or it would take a running job for none and start its own. So
the tags and the field names in the store are pinned (`tag=`, `rename=`), and a new field needs a default.
"""

from typing import Literal, NamedTuple

from msgspec import Struct

from ft_supervisor.policy.attribution import Fault
from ft_supervisor.policy.restarts import GiveUp
from ft_worker.protocol.messages import Rollback

PROTOCOL = 7  # raise it whenever anything changes in what nodes tell each other
SHARE_VALUES = "settle"  # the kind of broadcast that adds to `JobState.shared_values`

AnalysisReason = Literal["failure", "overdue", "stall", "other"]


class JobTerms(Struct, frozen=True, rename={"min_nodes": "least", "max_nodes": "most"}):
    """What all nodes of a job must agree on. Every release reads this, so it must never change."""

    protocol: int
    release: str
    min_nodes: int
    max_nodes: int


class NodeDesc(Struct, frozen=True, rename={"snapshot_port": "memory_port"}):
    id: str  # new each time that a node joins
    name: str
    ranks: int
    role: str = "default"
    address: str = ""
    snapshot_port: int = 0
    node_rank: int | None = None
    hosts_store: bool = False


class CreateJob(Struct, frozen=True, tag="Found", rename={"node": "card"}):
    """Begins a job with its first node. What the log holds before it belongs to an earlier job."""

    terms: JobTerms
    node: NodeDesc
    tickets: int = 0


class AdmitNodes(Struct, frozen=True, tag="Admit", rename={"nodes": "cards"}):
    nodes: list[NodeDesc]
    tickets: int  # the join requests up to this number have been dealt with
    refusals: list[str]


class RemoveNodes(Struct, frozen=True, tag="Lose"):
    silent: list[str]  # their keep-alives have stopped
    gone: list[str]  # their last keep-alive said that they were leaving
    finished: list[str]  # those of either list whose ranks had all exited 0


class LeaveJob(Struct, frozen=True, tag="Leave"):
    node: str
    signal: int


class StopJob(Struct, frozen=True, tag="Stop"):
    node: str
    signal: int


class CordonNode(Struct, frozen=True, tag="GiveWay"):
    """Asks that a spare replace this member as soon as there is one."""

    node: str
    reason: str


class CountFault(Struct, frozen=True, tag="CountFault"):
    """Counts a fault against a member, whose ranks go on."""

    node: str


class DrainNode(Struct, frozen=True, tag="Drain"):
    """Takes a node out of the job at the next step boundary. It has no effect if the job cannot do without the node."""

    node: str
    reason: str
    is_unhealthy: bool = False


class GoBack(NamedTuple):
    """What `ftctl rollback` asks for."""

    folder: str
    to_step: int
    skip: int
    is_forced: bool  # even if the training must begin again


class RestartAttempt(Struct, frozen=True, tag="Restart"):
    """Ends an attempt with no fault: at the next step boundary, or at once if the job is stalled."""

    attempt: int
    is_forced: bool = False  # at once in any case
    rollback: Rollback | None = None  # that the ranks have noted, and now wait with
    go_back: GoBack | None = None  # one that is to be noted once the ranks are gone


class RequestAnalysis(Struct, frozen=True, tag="Call"):
    """Starts a round in which the members report on the attempt."""

    why: AnalysisReason


class Broadcast(Struct, frozen=True, tag="Tell"):
    kind: str
    fields: dict[str, object]


class RunStarted(Struct, frozen=True):
    """The fields of a broadcast. Only one rank reports the start of a Run, so its node passes the message on."""

    attempt: int
    node: str
    step: int
    message: dict[str, object]


class KeepRunning(Struct, frozen=True, tag="CarryOn", rename={"reassignment": "change"}):
    quiet_for: float | None = None  # seconds until the next deadline, if the round was about deadlines
    reassignment: Literal["wrap_up", "never"] | None = None  # when a spare may join: at a step boundary, or never
    is_stalled: bool = False
    awaited: list[tuple[int, int]] = []  # in a stall, the ranks that others wait for, as first and last ranks


class CollectEvidence(Struct, frozen=True, tag="LookAgain"):
    """Continues the analysis with another round of reports."""

    why: AnalysisReason
    is_thorough: bool = False  # sample every rank's stacks first
    has_been_thorough: bool = False
    pause: float = 0.0  # before the next report. It is cut short when a rank of the node ends or raises
    only: str | None = None  # the node that pauses, if not all do


class AttemptResult(Struct, frozen=True, tag="Verdict", rename={"is_cordoned": "is_shunned"}):
    """Ends an attempt. With "change" its nodes are assigned anew, and with "redo" one of them cannot run ranks.

    With "restart" the ranks are ended as after a fault, since a restart that was asked for cannot wait for them.
    """

    why: Literal["finished", "fault", "lost", "stop", "change", "redo", "restart"]
    fault: Fault | None = None
    node: str = ""  # the culprit's, or that of the rank that got the signal
    others: list[tuple[int, int]] = []  # the victims, as first and last ranks
    progressed: bool | None = None
    refusal: str | None = None
    give_up: GiveUp | None = None
    is_cordoned: bool = False
    stop: tuple[int, int] | None = None  # a signal, and the rank that got it
    last_step: int = 0
    seconds: float = 0.0  # since the attempt before ended
    is_outage: bool = False
    delay: float = 0.0  # until the restart


class Assignment(Struct, frozen=True, tag="Seating", rename={"members": "seats", "unhealthy": "benched"}):
    """Begins an attempt."""

    members: list[str] | None  # by group rank. None if unchanged, so that a restart's update does not grow with the job
    port: int  # of the ranks' store, on the first member
    unhealthy: list[str] = []
    uses_run: bool = False
    seed: int | None = None  # None for a new one
    is_after_setup: bool = False  # all ranks start from their set-up forks


class JobEnd(Struct, frozen=True, tag="End"):
    exit_code: int
    summary: str  # empty for a stop, since each node has its own command that resumes
    uses_run: bool = False
    saved_step: int | None = None
    unsaved: list[str] = []  # the folders of which some node may have state in memory only
    nodes: list[str] = []  # those that write it
    address: str = ""  # of a store for them
    port: int = 0


RoundResult = KeepRunning | CollectEvidence | AttemptResult | Assignment | JobEnd
_Request = LeaveJob | StopJob | CordonNode | CountFault | DrainNode | RestartAttempt | RequestAnalysis | Broadcast
Update = CreateJob | AdmitNodes | RemoveNodes | _Request | RoundResult


class LogEntry(Struct, frozen=True, rename={"update": "order"}):
    by: str
    update: Update
