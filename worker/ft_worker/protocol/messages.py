"""What a rank may ask its launcher about a checkpoint folder, with each message's fields."""

from typing import NamedTuple

ABOUT_FOLDERS: dict[str, dict[str, type]] = {
    "lock": {"folder": str},
    "memory_settings": {"size": int},
    "buffers": {"folder": str, "owner": int, "size": int},
    "release": {"folder": str},
    "may_write": {"folder": str},
    "diverged": {"folder": str, "during": int},
    # With several nodes.
    "place": {"folder": str, "world": int, "ranks": list},
    "holdings": {"folder": str, "with_retired": bool},
    "borrow": {"folder": str, "address": str, "port": int, "stamp": int, "owner": int},
    "settled": {"folder": str, "stamp": int},
}


# A fault that is to be caused on purpose.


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
    "slowdown": "Makes each step longer by `percent`",
    "sigterm": "SIGTERM, as a preemption sends",
    "failed-write": "The disk is full in the next save",
    "damaged-checkpoint": "Damages the newest checkpoint, or without Run the next file of torch.save",
    "lost-node": "SIGKILL for the rank's launcher and all that it runs",
    "cuda-error": "A device-side assert",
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
