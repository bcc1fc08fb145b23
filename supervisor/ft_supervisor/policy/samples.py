"""What a sample of a rank's stacks and collectives says: whether the rank waits for other ranks, and in what."""

from dataclasses import dataclass, field

from ft_worker.protocol.messages import NcclError
from ft_worker.protocol.torch_calls import SETUP_CALLS, waiting_call
from ft_worker.protocol.user_code import Frame, place_in

_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py", "/debugpy/server/", "/IPython/terminal/")
_PICKLING = ("_object_to_tensor", "_tensor_to_object")  # inside a collective of objects, and no wait
_BETWEEN_TWO = ("send", "recv", "isend", "irecv", "batch_isend_irecv", "monitored_barrier")
_FILES_OF_RUN = ("/ft_worker/training/run.py", "/ft_worker/training/run_loops.py")
_CALLS_OF_RUN = {"__enter__": "the start of Run", "__exit__": "the end of Run"}
_CALLS_OF_RUN |= {each: f"run.{each}()" for each in ("save", "epochs", "batches", "steps")}
_NCCLS_TIMEOUT = 600.0  # torch's default


@dataclass(frozen=True)
class ThreadStack:
    name: str
    frames: tuple[Frame, ...]  # outermost first
    native: tuple[tuple[str, str], ...] = ()  # library and function: what the innermost of those has called


@dataclass(frozen=True)
class Collective:
    name: str  # such as "gloo:all_reduce", or only "gloo:" where there was no time to look it up
    group: str
    number: int
    shapes: str
    peer: int | None = None  # of a send or a receive
    timeout: float | None = None

    @property
    def operation(self) -> str:
        return self.name.partition(":")[2] or "a collective"

    @property
    def communicator(self) -> str:
        """Each backend of a group numbers its collectives by itself."""
        return f"{self.name.partition(':')[0]}:{self.group}"

    @property
    def is_on_nccl(self) -> bool:
        return "nccl" in self.name.partition(":")[0]


@dataclass(frozen=True)
class StackSample:
    """What a rank was doing when it was last sampled."""

    threads: tuple[ThreadStack, ...] = ()  # the main one first
    pending: tuple[Collective, ...] = ()  # the oldest first
    collectives: int = 0  # rises when one is finished
    forwards: int = 0  # rises when the rank is found in another forward pass
    group_size: int = 0
    group_timeout: float = 0.0  # the longest of its process groups'
    has_torch: bool = False
    uses_nccl: bool = False
    is_from_outside: bool = False  # the rank did not answer, so only its stacks are known
    is_in_store_wait: bool = False  # its innermost frame is in the worker's own code that waits for other ranks
    calls: int = 0  # rises when the rank is found in another call of torch that may wait
    is_blocked: bool = False  # its main thread has run no Python since the sample before
    is_blind: bool = False  # the flight recorder does not show its collectives
    uses_cuda_graphs: bool = False  # whose collectives the flight recorder never shows
    nccl_error: NcclError | None = None
    # The last finished collective of each of its communicators. Empty where they are unknown.
    groups: dict[str, int] = field(default_factory=dict)

    @property
    def main(self) -> tuple[Frame, ...]:
        return self.threads[0].frames if self.threads else ()

    @property
    def native(self) -> tuple[tuple[str, str], ...]:
        return self.threads[0].native if self.threads else ()

    @property
    def place(self) -> str:
        return place_in(self.main)

    @property
    def waits_in(self) -> str | None:
        """The operation in which it waits for other ranks."""
        if self.pending:
            return self.pending[0].operation
        if self.main and self.is_in_store_wait:
            return self.main[-1][2]
        return next(iter(self._calls), None) or self._native_wait

    @property
    def waits_in_for_user(self) -> str | None:
        """As `waits_in`, but a wait inside our own code has the name of the call that the script has made."""
        if self.pending or not self.is_in_store_wait or not any("/ft_worker/" in file for file, _, _ in self.main):
            return self.waits_in
        calls = (function for file, _, function in self.main if file.endswith(_FILES_OF_RUN))
        return next((_CALLS_OF_RUN[each] for each in calls if each in _CALLS_OF_RUN), "ft_worker")

    @property
    def is_between_two(self) -> bool:
        """It waits for single ranks, and not for a group."""
        return (self.waits_in or "").partition(" ")[0].removesuffix("_object_list") in _BETWEEN_TWO

    @property
    def is_in_setup(self) -> bool:
        """It may be waiting for a group to connect, which can take minutes, and which no timeout of torch's ends.

        NCCL also connects in the first collective that needs it. Any wait that the recorder does not show may be that.
        """
        if any(each in SETUP_CALLS for each in self._calls):
            return True
        if self.pending:
            return self.pending[0].is_on_nccl and self.pending[0].number <= 1
        is_unrecorded = self.waits_in is not None and not self.is_in_store_wait
        return is_unrecorded and (self.uses_nccl or not (self.is_blind or self.is_between_two))

    @property
    def is_held_up(self) -> bool:
        """Inside such a call it runs code that is not torch's, so it has not come as far as waiting."""
        return bool(self._calls) and not self.pending and "/torch/" not in self.main[-1][0]

    @property
    def may_wait_unseen(self) -> bool:
        """Only its native frames can tell whether it waits for a collective that the recorder does not show."""
        return self.is_blocked and (self.uses_cuda_graphs or self.is_blind) and not (self.waits_in or self.native)

    @property
    def is_in_debugger(self) -> bool:
        return any(debugger in file for file, _, _ in self.main for debugger in _DEBUGGERS)

    def spins_since(self, before: "StackSample") -> bool:
        """Say whether its CPU use is no sign of work: to wait for NCCL or for the GPU takes a whole core."""
        if any(each.is_on_nccl for each in self.pending) and self.main == before.main:
            return True
        return self.is_in_setup and before.is_in_setup and self.calls == before.calls

    def may_have_timed_out(self, waited: float) -> bool:
        """Only half of a timeout need have passed, since the launcher learns late of the last progress."""
        is_late = any(waited >= (each.timeout or _NCCLS_TIMEOUT) / 2 for each in self.pending)
        return is_late or self.nccl_error == "TIMEOUT"

    @property
    def _calls(self) -> list[str]:
        names = [name for file, _, function in self.main if (name := waiting_call(file, function))]
        return [] if any(each in _PICKLING for each in names) else names

    @property
    def _native_wait(self) -> str | None:
        """A wait for the GPU is taken for a long kernel, unless there may be a collective on it that cannot be seen."""
        if not (self.is_blocked and self.uses_nccl and self.main):
            return None
        file, _, function = self.main[-1]
        if any("libnccl" in library for library, _ in self.native):
            return "NCCL"
        is_in_cuda = any("libcuda" in library for library, _ in self.native)
        is_synchronizing = "/torch/cuda/" in file and function == "synchronize"
        return "CUDA" if (is_in_cuda or is_synchronizing) and (self.uses_cuda_graphs or self.is_blind) else None
