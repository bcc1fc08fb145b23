"""The type of every message between a rank and its launcher.

They are `TypedDict`s, because this module loads in every Python process of a job, even one with no packages installed.
`client` sends them, and the launcher's message server checks them against these types.
"""

from typing import Literal, NamedTuple, TypedDict

BUFFERS_PER_RANK = 9  # the descriptors in the reply to `OpenBuffers`


class Sender(TypedDict):  # `client` adds these fields to each message
    attempt: int
    rank: int


class Attach(TypedDict):
    kind: Literal["attach"]


class MonitorSettings(TypedDict):  # the reply, which comes with the descriptor of a new slot
    initial_rank_heartbeat_timeout: float | None
    rank_heartbeat_timeout: float | None
    rank_section_timeouts: dict[str, float | None]
    rank_out_of_section_timeout: float | None
    safety_factor: float
    num_warmup_iterations: int
    given: dict[str, object]  # all settings that the user has given


class OpenConnection(TypedDict):  # the connection stays open, for the probe's or the rescue's messages below
    kind: Literal["attach_probe", "offer_rescue"]


class ExceptionInfo(TypedDict):
    type: str
    text: str
    place: str
    stack: str
    at: float  # CLOCK_MONOTONIC
    exit_code: int
    is_outage: bool


class Raised(TypedDict):
    kind: Literal["error", "uncaught"]  # an "error" has left `Run`, and the script may still catch it
    error: ExceptionInfo


class RankStarted(TypedDict):  # the process is a rank, although the script may have spawned it
    kind: Literal["rank_started"]
    number: int
    group: str  # names its process group, if it has joined one


class SetupForked(TypedDict):  # from the fork itself. The connection stays open, as a template's channel does
    kind: Literal["setup_forked"]
    bytes: int  # of memory that the set-up has filled
    at: float  # by the wall clock, as files have it


class SetupRepeated(TypedDict):
    kind: Literal["setup_repeated"]
    reason: str  # follows the words "rank 3"
    is_whole: bool  # the rank's fork cannot be used. Otherwise it has come early


class ChildExited(TypedDict):
    kind: Literal["child_exited"]
    pid: int
    status: int


class StopSignal(TypedDict):
    kind: Literal["stop"]
    signal: int


class StopJob(TypedDict):  # a person wants the whole job stopped, as with Ctrl-C
    kind: Literal["stop_job"]
    cause: str


class GiveUp(TypedDict):
    # The job must not be restarted, this node must leave it at once, or it must be drained.
    kind: Literal["no_restart", "node_unhealthy", "exclude_node"]
    reason: str


class _OfFit(TypedDict, total=False):
    exact_fit: str  # the framework's call that trains, such as "trainer.fit", if its resume is exact


class Began(_OfFit):
    kind: Literal["began"]
    folder: str


class Resumed(TypedDict):
    kind: Literal["resumed"]
    step: int
    origin: str
    path: str


class Retuned(TypedDict):
    kind: Literal["retuned"]
    step: int
    text: str


class Saved(TypedDict):
    kind: Literal["saved"]
    step: int
    path: str
    seconds: float


class SaveFailed(TypedDict):
    kind: Literal["save_failed"]
    step: int
    text: str


class Rollback(NamedTuple):
    """A training goes back to the state after `to_step`. It is stored, so a new field comes last, with a default."""

    cause: Literal["non_finite", "replicas", "spike", "manual"]
    from_step: int  # the last that had been finished
    to_step: int
    skip: int = 0  # batches that all ranks pass over after `to_step`
    detail: str = ""  # what was found, as a clause with no full stop
    rank: int | None = None  # that has caused it, if that is known

    def __str__(self) -> str:
        return describe_rollback(self.from_step, self.to_step, self.skip, self.detail)


def describe_rollback(from_step: int, to_step: int, skip: int, detail: str) -> str:
    batches = f", to skip {skip} batch{'es' * (skip > 1)} there" * bool(skip)
    return f"going back from step {from_step} to step {to_step}{batches}{': ' * bool(detail)}{detail}"


class RolledBack(TypedDict):  # it is in the folder's file, and the ranks wait to be restarted
    kind: Literal["rolled_back"]
    rollback: Rollback  # it arrives as a list of its fields


class PassingFault(TypedDict):  # from the culprit, if there is one: a replay has not shown the fault again
    kind: Literal["passing_fault"]
    step: int
    culprit: int | None


class BadStep(TypedDict):  # a replay has made the state non-finite again
    kind: Literal["bad_step"]
    step: int
    culprit: int | None
    tensor: str
    samples: list[int]


class Training(TypedDict):  # from rank 0, once it has its state
    kind: Literal["training"]
    folder: str
    lineage: str
    rollbacks: list[Rollback]  # that were made while the job was stopped


class Saving(TypedDict):  # from each rank, as its part of a checkpoint begins, makes progress and ends
    kind: Literal["saving"]
    state: Literal["writing", "saved", "ended"]
    step: int
    seconds: float  # so far
    done: float  # from 0 to 1


class Duration(TypedDict):
    kind: Literal["longest_step", "earlier_save"]  # the second is what the resumed state remembers
    seconds: float


class Losses(TypedDict):  # the fields of the event
    kind: Literal["losses"]
    first_step: int
    steps: list[int]
    means: list[float | None]
    highest: list[float | None]


class Skipped(TypedDict):  # the fields of the event, from each rank
    kind: Literal["skipped"]
    step: int
    count: int
    epoch: int
    batch: int
    samples: list[int]


def describe_skip(step: int, count: int, epoch: int, batch: int) -> str:
    which = f"batches {batch} to {batch + count - 1}" if count > 1 else f"batch {batch}"
    return f"skipped {which} of epoch {epoch}, after step {step}."


class AdviseOnSave(TypedDict):  # a stop has found a save of an earlier step under way
    kind: Literal["advise_on_save"]


class SaveAdvice(TypedDict):
    done: float  # on the node's slowest rank
    should_abandon: bool


class Text(TypedDict):
    kind: Literal["warning", "notice"]  # a notice is a warning that is given once in a job
    text: str


class FaultDue(TypedDict):  # the moment of an injected fault has come
    kind: Literal["fault_due"]
    name: str
    step: int
    path: str
    problem: str  # why the rank cannot have this fault, if it cannot


class FaultDueReply(TypedDict):
    is_due: bool


# From the start-up code. The replies to "list_source" and "check_source" carry content in a descriptor.


class SourceList(TypedDict):
    kind: Literal["list_source", "source_unseen"]  # the second says that the rank runs without our start-up code


class CheckSource(TypedDict):
    kind: Literal["check_source"]
    path: str
    digest: str
    changed_at: float
    is_code: bool
    is_own: bool


class CheckSourceReply(TypedDict):
    refusal: str | None


class NameProcess(TypedDict):
    kind: Literal["name_process"]
    program: str


class NameProcessReply(TypedDict):
    name: str | None


class Propose(TypedDict):
    """Asks for the value that a name has in the whole run. The first that is proposed for it stands."""

    kind: Literal["propose"]
    name: str
    value: str


class ProposeReply(TypedDict):
    value: str


# About a checkpoint folder, and the snapshots that the launcher holds for it.


class _AboutFolder(TypedDict):
    folder: str


class LockFolder(_AboutFolder):
    kind: Literal["lock_folder", "confirm_lock"]  # the second comes before each save


class LockReply(TypedDict, total=False):
    refusal: str | None  # with a refusal, the other fields are left out
    errno: int | None  # but this one, if the refusal is the text of an OSError
    was_held: bool  # in an earlier attempt
    name: str
    node: str
    is_renewed: bool  # for "confirm_lock", in the place of those three


class GetSnapshotSettings(TypedDict):
    kind: Literal["snapshot_settings"]
    world_size: int


class SnapshotSettings(TypedDict):
    snapshot_budget: float
    rescue: str
    problem: str | None  # why the node cannot keep snapshots
    node: str | None  # None in a job that can have only one


class OpenBuffers(_AboutFolder):
    kind: Literal["open_buffers"]
    index: int  # of the buffers' owner, among the `count` ranks of this node
    count: int


class ReleaseBuffers(_AboutFolder):
    kind: Literal["release_buffers"]


class RegisterRanks(_AboutFolder):  # the reply has an eventfd, which wakes the mirror to the next node
    kind: Literal["register_ranks"]
    world_size: int
    ranks: list[int]  # of this node


class ListSnapshots(_AboutFolder):
    kind: Literal["list_snapshots"]
    with_retired: bool  # also ask the nodes that no longer run ranks


class ListSnapshotsReply(TypedDict):
    nodes: list[object]  # what each holds, as the snapshot index reads it


class FetchSnapshot(_AboutFolder):
    kind: Literal["fetch_snapshot"]
    address: str
    port: int
    sequence: int
    owner: int
    with_replicas: bool


class FetchSnapshotReply(TypedDict, total=False):
    problem: str  # in the place of the buffer's descriptor


class PruneSnapshots(_AboutFolder):  # of the snapshots from earlier attempts, only this one is still needed
    kind: Literal["prune_snapshots"]
    sequence: int


class AwaitCompiled(TypedDict):  # the reply comes once a new node has what a peer has compiled, or has given up
    kind: Literal["await_compiled"]


# On the connection that "offer_rescue" has opened.


class StartRescue(TypedDict):
    kind: Literal["rescue"]
    culprit: int | None


class RescueStatus(TypedDict):
    kind: Literal["started", "succeeded", "failed"]


# On the connection that "attach_probe" has opened.

FAULT_KINDS = {
    "kill": "SIGKILL",
    "freeze": "SIGSTOP",
    "exception": "Raises InjectedFault",
    "exit": "Exits at once, with `code`",
    "segfault": "SIGSEGV, with no core dump",
    "sleep": "Sleeps",
    "busy-loop": "Spins in Python",
    "hold-gil": "Blocks in native code that holds the GIL",
    "skip-collective": "Leaves out the step's collectives, and waits in a barrier",
    "setup-hang": "Spins in its next init_process_group",
    "slowdown": "Makes each step longer by `percent`",
    "sigterm": "SIGTERM, as a preemption sends",
    "failed-write": "The disk is full in the next save",
    "damaged-checkpoint": "Damages the newest checkpoint, or without Run the next file of torch.save",
    "lost-node": "SIGKILL for the rank's launcher and all that it runs",
    "cuda-error": "A device-side assert",
    "nan": "The gradients of one backward pass are NaN, before they are all-reduced",
}


class Injection(NamedTuple):
    kind: str
    rank: int | None = None
    node: str | None = None  # all of its ranks
    step: int | None = None  # counted from 1. None is now
    during_save: bool = False  # the first save from that step on
    seconds: float | None = None  # None is for the rest of the attempt
    code: int = 1
    percent: float = 50.0
    name: str = ""  # unique in the run
    draw: int = 0  # chooses the rank where neither that nor a node is given


class Inject(TypedDict):
    kind: Literal["inject"]
    faults: list[Injection]  # each arrives as a list of its fields
    steps_before: int  # in earlier attempts
    is_from_start: bool


class ProbeCommand(TypedDict):
    kind: Literal["slot", "save"]  # "slot" comes first, with the descriptor of a slot for the probe's step count


class TakeSample(TypedDict):
    kind: Literal["take_sample"]
    is_thorough: bool


class ThreadStack(TypedDict):
    name: str
    frames: list[tuple[str, int, str]]  # file, line and function, outermost first


class PendingCollective(TypedDict):
    name: str
    group: str
    number: int
    shapes: list[list[int]]
    peer: int | None  # the other rank of a send or a receive
    timeout: float | None


NcclError = Literal["COMM_ERROR", "TIMEOUT", "REMOTE_ERROR"]  # torch's names


class ProbeSample(TypedDict):
    kind: Literal["sample"]
    thread: int  # the native id of the probe's own
    threads: list[ThreadStack]
    forwards: int
    calls: int
    is_blocked: bool
    has_torch: bool
    group_size: int
    group_timeout: float  # the longest of its process groups', in seconds
    uses_nccl: bool
    uses_cuda_graphs: bool
    nccl_error: NcclError | None
    collectives: int
    pending: list[PendingCollective]
    groups: dict[str, int]
    recorder_error: str  # why the last three may be incomplete


Stage = Literal["setup", "group", "model", "load", "first_step"]


class ScriptLine(TypedDict):
    file: str
    number: int
    text: str


class TimedLine(TypedDict):
    line: ScriptLine
    stage: Stage
    seconds: float
    can_move: bool  # to the set-up


class StartTimed(TypedDict):  # it comes unasked, after the rank's first step
    kind: Literal["start_timed"]
    ended_at: float  # CLOCK_MONOTONIC
    seconds: dict[Stage, float]
    lines: list[TimedLine]
    setup_end: ScriptLine | None
    has_session: bool


class ProbeFailed(TypedDict):  # the probe's last message
    kind: Literal["probe_failed"]
    reason: str


Report = Began | Resumed | Retuned | Saved | SaveFailed | PassingFault | Text  # what the user is told
SaveMessage = Saving | Duration | AdviseOnSave
StartupMessage = SourceList | CheckSource | NameProcess | Propose
BufferMessage = OpenBuffers | ReleaseBuffers | RegisterRanks | ListSnapshots | FetchSnapshot | PruneSnapshots
FolderMessage = LockFolder | GetSnapshotSettings | AwaitCompiled | BufferMessage
ProcessMessage = Attach | OpenConnection | Raised | RankStarted | ChildExited | StopSignal | StopJob | GiveUp | FaultDue
SetupMessage = SetupForked | SetupRepeated
TrainingMessage = Losses | RolledBack | Training | BadStep | Skipped
# All that the launcher receives.
RankMessage = ProcessMessage | Report | SaveMessage | StartupMessage | SetupMessage | FolderMessage | TrainingMessage
FolderReply = LockReply | SnapshotSettings | ListSnapshotsReply | FetchSnapshotReply
Reply = MonitorSettings | FaultDueReply | SaveAdvice | CheckSourceReply | NameProcessReply | ProposeReply | FolderReply
ToProbe = ProbeCommand | TakeSample | Inject
FromProbe = ProbeSample | StartTimed | ProbeFailed
