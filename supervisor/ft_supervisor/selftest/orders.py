"""What the leader of a self-test tells the nodes to do, and what they answer."""

from msgspec import Struct

from ft_supervisor.events import schema
from ft_supervisor.selftest.devices import Devices
from ft_supervisor.selftest.leftovers import Left

KeptEvent = schema.Injected | schema.Fault | schema.StopRequested | schema.Began | schema.Resumed | schema.JobEnded


class Prepare(Struct, tag=True):
    folder: str  # which the leader has made


class Ready(Struct, tag=True):
    host: str
    devices: Devices


class Train(Struct, tag=True):
    layout: str
    steps: int
    run: str  # the folder, inside the self-test's, that has the checkpoints and the trace
    launch: int  # counts the launches of that run, from 1
    faults: str  # for --ft-inject
    collective_timeout: float | None  # None for the launcher's default


class Report(Struct, tag=True):
    """One launch, as one node saw it. Its times are by that node's clock."""

    exit_code: int | None  # None if it ran out of time, and was killed
    events: list[KeptEvent]
    start_seconds: float  # from the start of the ranks to the end of their first step
    end_seconds: float  # from their last step to the launcher's exit
    first_steps: list[tuple[int, float]]  # each attempt that made a step, and when that ended
    left: list[Left]  # by attempt
    output: str  # the path of what the launcher and its ranks have printed
    last_lines: list[str]


class Refusal(Struct, tag=True):
    reason: str


class Exit(Struct, tag=True):
    code: int


class Message(Struct):
    body: Prepare | Ready | Train | Report | Refusal | Exit
