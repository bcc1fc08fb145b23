"""What nodes write in their job's log. The store puts the entries in one order, and every node reads them all."""

from typing import Any, Literal

from msgspec import Struct

from ft_supervisor.policy.attribution import Fault
from ft_supervisor.policy.restarts import GiveUp

PROTOCOL = 2  # raise it when anything changes that nodes tell each other, but for `JobTerms`, which must never change

AnalysisReason = Literal["failure", "overdue", "stall", "other"]


class JobTerms(Struct, frozen=True):
    """What all nodes of a job must agree on."""

    protocol: int
    release: str
    min_nodes: int
    max_nodes: int


class NodeDesc(Struct, frozen=True):
    id: str  # new each time that a node joins
    name: str
    ranks: int
    role: str = "default"
    address: str = ""
    snapshot_port: int = 0
    node_rank: int | None = None
    hosts_store: bool = False


class Update(Struct, frozen=True, tag=True):
    pass


class CreateJob(Update, frozen=True):
    """Begins a job. What the log holds before it belongs to an earlier one."""

    terms: JobTerms
    this_node: NodeDesc
    tickets: int = 0


class AdmitNodes(Update, frozen=True):
    nodes: list[NodeDesc]
    tickets: int  # those up to this one have been dealt with
    refusals: list[str]


class RemoveNodes(Update, frozen=True):
    silent: list[str]
    gone: list[str]  # these said goodbye
    finished: list[str]  # of either kind, and their ranks had all exited 0


class LeaveJob(Update, frozen=True):
    node: str
    signal: int


class StopJob(Update, frozen=True):
    node: str
    signal: int


class CordonNode(Update, frozen=True):
    node: str
    reason: str


class RequestAnalysis(Update, frozen=True):
    """Asks the members to review the attempt."""

    why: AnalysisReason


class Broadcast(Update, frozen=True):
    kind: str
    fields: dict[str, Any]


class RoundResult(Update, frozen=True):
    """Ends a meeting."""


class KeepRunning(RoundResult, frozen=True):
    quiet_for: float | None = None  # until the next limit passes, where limits were judged
    reassignment: Literal["wrap_up", "never"] | None = None  # what becomes of a change of seats that is due
    is_stalled: bool = False


class CollectEvidence(RoundResult, frozen=True):
    why: AnalysisReason
    is_thorough: bool = False
    has_been_thorough: bool = False
    pause: float = 0.0  # cut short when a rank of the node ends or raises
    only: str | None = None  # the node that pauses


class AttemptResult(RoundResult, frozen=True):
    """Ends an attempt."""

    why: Literal["finished", "fault", "lost", "stop", "change", "redo"]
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


class Assignment(RoundResult, frozen=True):
    """Begins an attempt."""

    members: list[str] | None  # None for the same as before, so that a restart's order does not grow with the job
    port: int  # of the ranks' store, on the first seat's node
    unhealthy: list[str] = []
    uses_run: bool = False
    seed: int | None = None  # None for a new one


class JobEnd(RoundResult, frozen=True):
    exit_code: int
    summary: str  # empty for a stop, since each node has its own command that resumes
    uses_run: bool = False
    saved_step: int | None = None
    unsaved: list[str] = []  # the folders of which some node may have state in memory only
    nodes: list[str] = []  # those that write it
    address: str = ""  # of a store for them
    port: int = 0


AnyUpdate = (
    CreateJob
    | AdmitNodes
    | RemoveNodes
    | LeaveJob
    | StopJob
    | CordonNode
    | RequestAnalysis
    | Broadcast
    | KeepRunning
    | CollectEvidence
    | AttemptResult
    | Assignment
    | JobEnd
)


class LogEntry(Struct, frozen=True):
    by: str
    update: AnyUpdate
