"""What `ftctl` and a launcher say on the control socket: one request, and one answer.

An answer comes in a file in memory, so that however many ranks it lists, the launcher never waits for a reader.
"""

import json
import os
import secrets
import socket

import msgspec
from msgspec import Struct

from ft_supervisor.config import faults
from ft_supervisor.errors import BadInput
from ft_supervisor.events import schema
from ft_supervisor.policy.restarts import Resumability
from ft_supervisor.policy.updates import GoBack
from ft_worker.protocol import ipc
from ft_worker.protocol.messages import Injection

LAG = 3.0  # seconds by which another node's status may be out of date


class Request(Struct, tag_field="kind", kw_only=True):
    is_last_resort: bool = False  # even a launcher that is cut off from the job's other nodes is to answer


class GetStatus(Request, tag="status"):
    pass


class Save(Request, tag="save"):
    pass


class Stop(Request, tag="stop"):
    command: str = "ftctl stop"  # as the nodes name it


class Drain(Request, tag="drain"):
    node: str  # as the user has named it, or its id


class Restart(Request, tag="restart"):
    attempt: int  # that is to end, so that a request which is repeated ends no other
    is_forced: bool


class RollBack(Request, tag="roll_back"):
    attempt: int
    go_back: GoBack


class Inject(Request, tag="inject"):
    fault: str
    fields: dict[str, str]

    def read(self) -> Injection:
        """Return the fault, with a new name. Raise BadInput for a mistake in it."""
        try:
            (fault,) = faults.draw([faults.entry(faults.kind_named(self.fault), self.fields)], 0, can_freeze=True)
        except ValueError as error:
            raise BadInput(str(error)) from None
        return fault._replace(name=secrets.token_hex(4), draw=0)


class GetOutcome(Request, tag="outcome"):
    name: str


AnyRequest = GetStatus | Save | Stop | Drain | Restart | RollBack | Inject | GetOutcome


class Checkpoint(Struct):
    step: int
    path: str
    time: float | None  # when it was saved. None for one that the job has resumed from


class Resume(Struct):
    step: int
    steps_lost: int


class RankStatus(Struct, kw_only=True):
    rank: int
    node: str = ""  # filled in by `ftctl`
    pid: int
    state: str
    step: int | None
    step_time: float | None
    section: str | None
    section_age: float | None
    section_limit: float | None
    heartbeat_age: float | None
    heartbeat_limit: float | None


class NodeStatus(Struct):
    time: float
    node_timeout: float
    state: str
    attempt: int | None
    world_size: int
    restarts: int
    max_restarts: int
    uses_run: bool
    total_steps: int
    # The latest that the node knows of, each with the time at which it learned of it.
    checkpoint: tuple[float, Checkpoint | None]
    failed_save: tuple[float, str | None]
    ranks: list[RankStatus]
    resumed: Resume | None = None  # in this attempt
    resumability: Resumability = Resumability.UNKNOWN
    lacks_state: bool = False  # only known while it is stalled
    folder: str | None = None  # of the training's checkpoints. Only the node of rank 0 knows it


class Outcome(Struct):
    """Where an injected fault came, or else the problem that kept it from coming."""

    rank: int | None
    node: str = ""
    pid: int | None = None
    step: int | None = None
    problem: str = ""


class Answer(Struct, omit_defaults=True):
    refusal: str = ""
    is_cut_off: bool = False  # ask another launcher
    nodes: dict[str, NodeStatus] = {}  # for `GetStatus`, by name
    draining: list[str] = []  # for `GetStatus`: the names of nodes
    drained: list[str] = []
    name: str = ""  # for `Inject`: the new fault's. For `Drain`: the node's id
    is_waiting: bool = False  # for `GetOutcome` and `Drain`
    drain_end: schema.Drained | None = None
    outcome: Outcome | None = None


def send_answer(connection: socket.socket, answer: Answer) -> None:
    with open(ipc.file_of(json.dumps(msgspec.to_builtins(answer)).encode())) as file:
        ipc.send(connection, {"kind": "answer"}, [file.fileno()])


def receive_answer(connection: socket.socket) -> Answer:
    """Raise EOFError if the launcher hangs up, and ValidationError for an answer of another form."""
    _, (fd,) = ipc.receive(connection)
    with open(fd) as file:
        return msgspec.convert(json.load(file), Answer)


def is_own_user(connection: socket.socket) -> bool:
    return ipc.peer_credentials(connection).uid == os.geteuid()


def checkpoint_in(event: schema.Event) -> Checkpoint | None:
    if isinstance(event, schema.Saved | schema.Resumed) and event.path:
        return Checkpoint(event.step, event.path, event.time if isinstance(event, schema.Saved) else None)
    return None
