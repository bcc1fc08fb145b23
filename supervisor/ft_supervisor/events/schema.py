"""The events of the event log: a class for each kind, with its fields.

A field that has a default is left out of the log while it has that value. Every other field is always written, as
null if it is None. `tools/events_table.py` makes the tables in `docs/events.md` from the docstrings and comments here.
"""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType, to_builtins

VERSION = 1

Record = dict[str, object]  # an event as a line of the log holds it
# A report computes with these, so the reader refuses NaN, negative numbers and numbers too large for a float.
Count = Annotated[int, Meta(ge=0, lt=2**53)]
Seconds = Annotated[float, Meta(ge=0, lt=2**53)]


class Event(Struct, tag_field="kind", kw_only=True, omit_defaults=True):
    """The fields that every event has. `EventLog.emit` fills in the first four."""

    time: float = 0.0
    run: str = ""
    node: str = ""
    attempt: int = 0
    is_echo: bool = False  # a copy of an event of the whole job, whose original another node has logged
    file: str = ""  # added by the reader, since launchers on one host have the same `node` until they have joined


def to_record(event: Event) -> Record:
    header: Record = {"v": VERSION, "time": event.time, "run": event.run, "node": event.node, "attempt": event.attempt}
    return {**header, **to_builtins(event)}


class RankError(Struct):
    type: str
    text: str
    place: str
    stack: str
    exit_code: int


class Timeout(Struct):
    kind: str
    limit: Seconds
    section: str | None


class Collective(Struct):
    name: str  # such as `gloo:all_reduce`
    group: str
    number: int
    shapes: str


class Thread(Struct):
    name: str
    frames: list[tuple[str, int, str]]  # file, line and function, the outermost first
    native: list[tuple[str, str]] = []  # library and function of what the innermost frame has called, in that order


class RankEvidence(Struct):
    rank: int
    pid: int
    is_host: bool  # it only spawns ranks
    status: int | None  # an exit code, minus a signal, or null while it lives
    is_stopped: bool
    optimizer_steps: int | None  # in this attempt
    place: str
    error: RankError | None
    waits_in: str | None  # the collective in which it waits for other ranks
    pending: list[Collective]
    threads: list[Thread]  # the main one first


class ScriptLine(Struct):
    file: str
    number: int
    text: str  # without its strings


class TimedLine(Struct):
    line: ScriptLine
    stage: str
    seconds: Seconds
    can_move: bool


class HealthCheck(Struct):
    name: str
    verdict: str
    reason: str


class JobStarted(Event, tag="job_started"):
    """A launcher has started."""

    ranks: int  # on this node
    logs: str  # the log folder
    pid: Count
    job: str  # the run id, or `7.job2` for the second job of the id `7`
    command: list[str] = []  # only in the logs of earlier releases


class AttemptProgress(Event, kw_only=True):
    """The fields of the events that show how far a restart has come."""

    after_fault: Seconds | None  # seconds since the fault was noticed
    restart: int
    max_restarts: int  # grows as the default budget refills


class AttemptStarted(AttemptProgress, tag="attempt_started"):
    """This node has started its ranks."""

    pids: list[int]  # by rank, from `first_rank` on
    first_rank: Count
    is_warm: bool
    expects_resume: bool  # a `began` or `resumed` event is expected to follow
    is_after_setup: bool = False  # the ranks come from their set-up forks, and do not run the top of the script again


class Began(AttemptProgress, tag="began"):
    """The ranks found no saved state, and start from step 0."""

    folder: str
    steps_lost: int
    exact_fit: str = ""  # the framework's call that trains, if its resume is exact


class Resumed(AttemptProgress, tag="resumed"):
    """The ranks have restored their state."""

    step: Count
    origin: str
    path: str  # empty for state that came from memory
    steps_lost: int


class Retuned(Event, tag="retuned"):
    """The script's optimizer or schedule has [new hyperparameters](run.md#change-a-hyperparameter)."""

    step: Count  # the resumed step, from which they hold
    text: str  # says what has changed


class Saved(Event, tag="saved"):
    """A checkpoint is complete."""

    step: int
    path: str
    seconds: Seconds
    is_from_launcher: bool = False  # the launcher wrote it as it exited


class SaveFailed(Event, tag="save_failed"):
    """A checkpoint could not be written."""

    step: int | None  # null for the launcher's own save as it exits
    text: str  # says why


class Fault(Event, tag="fault"):
    """A fault has ended the attempt. `rank` to `error` describe [the culprit](hangs.md#the-culprit)."""

    cause: str  # `signal`, `exception`, `exit`, `hang`, `nccl_error` or `node_lost`
    diagnosis: str  # the cause, or a more exact one such as `out_of_memory`
    rank: int | None
    culprit_node: str
    pid: int | None
    status: int | None
    step: int | None  # finished steps
    place: str
    is_stopped: bool
    is_certain: bool
    error: RankError | None
    timeout: Timeout | None
    others: list[int]  # the ranks that were victims
    ranks: list[RankEvidence]
    stacks: str | None  # the path of the file that has the ranks' stacks
    lost_nodes: list[str] = []  # with the cause `node_lost`
    lost_ranks: list[int] = []  # the ranks of those nodes


class BackingOff(Event, tag="backing_off"):
    """The fault may be an outage, so the restart is delayed."""

    seconds: Seconds  # until the restart
    waited: Seconds  # for this outage so far
    limit: Seconds  # for `waited`


class Stall(Event, tag="stall"):
    """The job makes no progress. This is a warning, and ends no attempt."""

    seconds: Seconds
    is_idle: bool
    rank: int | None  # the one that the others wait for
    ranks: list[RankEvidence]
    stacks: str | None


class StopRequested(Event, tag="stop_requested"):
    """The job, or this node, has been asked to stop."""

    signal: str
    rank: int | None  # that got the signal, or null for a launcher
    grace: Seconds
    command: str | None  # `ftctl stop`, the health command or wandb's Stop button, if one of them asked
    source: str = ""  # the node that got the request, if it is another one


class RestartRequested(Event, tag="restart_requested"):
    """[`ftctl restart`](ftctl.md#restart) is about to end the attempt. That is no fault."""


class RolledBack(Event, tag="rolled_back"):
    """The training [goes back](divergence.md) to an earlier step, by a restart. That is no fault."""

    cause: str  # `non_finite`, `replicas`, `spike` or `manual`
    from_step: Count
    to_step: Count
    skip: Count  # batches that are passed over after `to_step`
    detail: str  # what was found
    rank: int | None  # that has caused it, if that is known


class PassingFault(Event, tag="passing_fault"):
    """After a rollback, [the replay](divergence.md#nan-and-infinity) has not shown the fault again."""

    step: Count
    rank: int | None  # that had it before the all-reduce, if that is known. The fault counts against its node


class BadStep(Event, tag="bad_step"):
    """A step has made the state non-finite in [the replay](divergence.md#nan-and-infinity) too."""

    step: Count
    rank: int | None  # the first that had a bad tensor before the all-reduce
    tensor: str  # in words. Empty if no rank had one
    samples: list[int]  # indices in the dataset: of that rank's samples that hold NaN, or else of all in its step


class Injected(Event, tag="injected"):
    """A fault is about to be caused on purpose."""

    fault: str  # its [kind](drills.md#inject-a-fault)
    rank: int | None
    pid: int | None
    step: int | None  # the step under way, or in a save the last finished step
    during_save: bool
    path: str | None  # of the file that it affects
    name: str  # unique in the run


class Listening(Event, tag="listening"):
    """[`ftctl`](ftctl.md) can reach this launcher."""

    socket: str
    host: str


class Waiting(Event, tag="waiting"):
    """The job waits for more nodes."""

    endpoint: str  # of the store
    have: int
    least: int
    most: int


class Joined(Event, tag="joined"):
    """Nodes have joined the job."""

    nodes: list[str]


class NodeLeft(Event, tag="node_left"):
    """Nodes have left the job, and said so."""

    nodes: list[str]


class NodeLost(Event, tag="node_lost"):
    """Nodes have been silent for too long."""

    nodes: list[str]
    limit: Seconds


class Draining(Event, tag="draining"):
    """A node is about to be [drained](ftctl.md#drain)."""

    target: str  # the node
    reason: str


class Drained(Event, tag="drained"):
    """A drain is over, and the job goes on without the node."""

    target: str
    target_id: str  # unlike its name, no later node has the same
    is_complete: bool  # false if the node left, or was lost, before the end
    had_ranks: bool
    successor: str  # the node that has its ranks. It is empty if the job has shrunk
    step: int | None  # from which the job has resumed, or null where the script resumes by itself
    hosts_store: bool  # if so, its launcher stays


class Membership(Event, tag="membership"):
    """From this attempt on, these nodes run the ranks."""

    members: list[str]
    spares: list[str]
    ranks: Count  # the world size


class Steps(Event, tag="steps"):
    """The ranks have finished a stretch of steps."""

    step: Count  # the last of them
    counted_by: str  # `run`, `optimizer`, or `attempt` where `step` starts again with each attempt
    ago: Seconds  # from the end of the stretch to this event
    count: Count
    seconds: Seconds | None  # of the whole stretch
    median: Seconds | None  # of one step
    longest: Seconds | None  # of one step
    paused: Seconds  # the [time in pauses](report.md#where-the-time-went)


class Losses(Event, tag="losses"):
    """Rank 0's [loss](divergence.md#spikes) in up to 50 stretches of steps. It comes every 2 to 60 s."""

    first_step: Count  # of the first stretch
    steps: list[Count]  # the last step of each stretch
    means: list[float | None]  # for each stretch. Null stands for NaN or an infinity
    highest: list[float | None]  # likewise


class Skipped(Event, tag="skipped"):
    """A rank has [passed over batches](divergence.md#skip-a-bad-batch). A restart from before them logs it again."""

    step: Count  # after which it did
    count: Count
    epoch: Count  # from 0
    batch: Count  # the first one's index in its epoch, from 0
    samples: list[int]  # the first 1,024 of their indices in the dataset, where those are known
    rank: int


class StartTimed(Event, tag="start_timed"):
    """[Where the time went](report.md#where-a-restarts-time-goes) until the end of the attempt's first step."""

    rank: int  # of this node's, the one that the others have waited for
    ago: Seconds  # from the end of that step to this event
    setup: Seconds
    group: Seconds
    model: Seconds
    load: Seconds
    first_step: Seconds
    lines: list[TimedLine]  # the slowest of each stage, and whether they may be moved into the set-up
    setup_end: ScriptLine | None  # the line that ends the set-up
    is_managed: bool  # `Run` or an adapter resumes the state

    @property
    def time_alone(self) -> float:
        """In the rest, a rank may only have waited for others."""
        return self.setup + sum(each.seconds for each in self.lines if each.can_move)


class Straggler(Event, tag="straggler"):
    """A rank holds the others up."""

    rank: int
    busy: Seconds  # its time outside collectives in a step
    others_busy: Seconds  # the same for the other ranks
    step_time: Seconds
    culprit_node: str
    step: int | None


class StragglerRecovered(Event, tag="straggler_recovered"):
    """A straggler keeps up again."""

    rank: int
    culprit_node: str


class ServingMetrics(Event, tag="serving_metrics"):
    """Prometheus can scrape this launcher."""

    address: str
    port: int


class Health(Event, tag="health"):
    """This node has run its [health checks](health.md)."""

    verdict: str  # `healthy`, `unhealthy` or `unknown`
    seconds: Seconds
    checks: list[HealthCheck]


class TimeLimit(Event, tag="time_limit"):
    """[Slurm's](slurm.md#time-limits-and-requeues) time limit is near, so the job stops."""

    job: str
    seconds_left: Seconds


class Requeue(Event, tag="requeue"):
    """The launcher has decided whether to put the Slurm job back in the queue."""

    job: str
    is_requeued: bool
    reason: str


class StandbysReady(Event, tag="standbys_ready"):
    """The standbys for the next attempt have been forked."""

    template: int | None  # its pid, or null if they come from the set-up forks
    pids: list[int]


class NotPreloaded(Event, tag="not_preloaded"):
    """The template cannot preload a module."""

    module: str
    reason: str
    is_cold: bool  # always false. In earlier releases, true if the next ranks started cold because of it


class ColdStart(Event, tag="cold_start"):
    """The ranks start without the template."""

    reason: str


class SetupForked(Event, tag="setup_forked"):
    """Each rank has left a fork of itself at the end of its set-up, from which later attempts may start."""

    pids: list[int]


class SetupRepeated(Event, tag="setup_repeated"):
    """A restart repeats all or a part of the set-up, although it could skip it. Each reason is logged once."""

    reason: str


class Warning(Event, tag="warning"):
    """Something has gone wrong that is no fault."""

    text: str
    ranks: list[RankEvidence] = []  # where ranks are killed after the grace period
    stacks: str | UnsetType | None = UNSET  # comes with `ranks`


class JobEnded(Event, tag="job_ended"):
    """This launcher exits. If it [was killed](monitoring.md#a-killed-launcher), only the event command gets this."""

    exit_code: int | None  # never null, unless the log is damaged
    summary: str  # the console's last line
    closes_job: bool  # true on one node, and only when the whole job has ended


class StepSample(Event, tag="step_sample"):
    """The latest step, for the metrics. It comes four times a second, so it is never logged."""

    step: int
    at: float  # when that step ended, in Unix seconds
    step_time: float | None
    busy: dict[int, float]  # each rank's time outside collectives in a step


KINDS: dict[str, type[Event]] = {
    str(each.__struct_config__.tag): each
    for each in list(globals().values())
    if isinstance(each, type) and issubclass(each, Event) and each not in (Event, AttemptProgress, StepSample)
}
