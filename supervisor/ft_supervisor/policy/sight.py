"""What a rank was doing when it was last looked at."""

from dataclasses import dataclass

from ft_worker.protocol.places import Frame, place_in

# A rank whose innermost frame is in one of these waits for others, also where the flight recorder has no entry.
_WAITS = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py", "/ft_worker/peers.py")
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/debugpy/server/", "/IPython/terminal/")


@dataclass(frozen=True)
class Thread:
    name: str
    frames: tuple[Frame, ...]  # outermost first


@dataclass(frozen=True)
class Collective:
    name: str  # such as "gloo:all_reduce", or only "gloo:" where there was no time to look it up
    group: str
    number: int
    shapes: str

    @property
    def operation(self) -> str:
        return self.name.partition(":")[2] or "a collective"


@dataclass(frozen=True)
class Sight:
    threads: tuple[Thread, ...] = ()  # the main one first
    pending: tuple[Collective, ...] = ()
    collectives: int = 0  # rises when one is finished
    forwards: int = 0  # rises when the rank is found in another forward pass
    group_size: int = 0
    has_torch: bool = False
    uses_nccl: bool = False
    is_from_outside: bool = False  # the rank did not answer, so only its stacks are known

    @property
    def main(self) -> tuple[Frame, ...]:
        return self.threads[0].frames if self.threads else ()

    @property
    def place(self) -> str:
        return place_in(self.main)

    @property
    def waits_in(self) -> str | None:
        """The operation in which it waits for other ranks."""
        if self.pending:
            return self.pending[0].operation
        if self.main and self.main[-1][0].endswith(_WAITS):
            return self.main[-1][2]
        return None

    @property
    def is_in_debugger(self) -> bool:
        return any(debugger in file for file, _, _ in self.main for debugger in _DEBUGGERS)
