"""What each kind of fault does to the rank, or to a file that it saves."""

import contextlib
import ctypes
import errno
import functools
import io
import math
import os
import resource
import signal
import statistics
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import rank_file
from ft_worker.protocol.messages import Injection

_DAY = 86400.0

SaveTarget = str | os.PathLike[str] | BinaryIO  # a path, or an open file
Write = Callable[[], None]


class InjectedFault(RuntimeError):
    """The exception that the fault `exception` raises."""


def why_impossible(kind: str) -> str:
    """Return why this rank cannot have such a fault, if it cannot."""
    import torch

    from ft_worker import distributed

    if kind == "cuda-error" and not torch.cuda.is_initialized():
        return "it does not use CUDA"
    if kind == "skip-collective" and not (distributed.has_group() and distributed.world_size() > 1):
        return "it is in no process group with other ranks"
    return ""


def perform(fault: Injection) -> None:
    """The launcher causes a lost node. `Slowdown`, `damage` and `spoil_gradients` cause the other kinds not here."""
    import torch

    end = time.monotonic() + (fault.seconds or math.inf)
    match fault.kind:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze":
            signal.raise_signal(signal.SIGSTOP)  # to this thread, which could otherwise run on for a moment
        case "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        case "exception":
            raise InjectedFault("this fault was injected")
        case "exit":
            os._exit(fault.code)
        case "segfault":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        case "sleep":
            while (left := end - time.monotonic()) > 0:
                time.sleep(min(left, _DAY))
        case "busy-loop" | "setup-hang":
            while time.monotonic() < end:
                pass
        case "hold-gil":
            while (left := end - time.monotonic()) > 0:
                ctypes.PyDLL(None).poll(None, 0, math.ceil(1000 * min(left, _DAY)))
        case "skip-collective":
            torch.distributed.barrier()
        case "failed-write":
            raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} (injected)")
        case "cuda-error":
            torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.long, device="cuda")]
            torch.cuda.synchronize()


def file_to_damage(checkpoints: Path, rank: int) -> Path | None:
    with contextlib.suppress(OSError):
        for newest in folder.entries(checkpoints)[:1]:
            return next(filter(Path.exists, (newest.path / rank_file(each) for each in (rank, 0))), None)
    return None


def damage(path: Path) -> None:
    """Flip one byte, which only a checksum shows."""
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:  # it may have just been pruned
        middle = os.fstat(file.fileno()).st_size // 2
        os.pwrite(file.fileno(), bytes(each ^ 0xFF for each in os.pread(file.fileno(), 1, middle)), middle)


class Slowdown:
    def __init__(self, fault: Injection) -> None:
        self._share, self._end = fault.percent / 100, time.monotonic() + (fault.seconds or math.inf)
        self._own_times: deque[float] = deque(maxlen=9)
        self._left_at = 0.0

    def delay_step(self) -> None:
        """Call it once a step."""
        now = time.monotonic()
        if self._left_at and now < self._end:
            self._own_times.append(now - self._left_at)
            time.sleep(self._share * statistics.median(self._own_times))
        self._left_at = time.monotonic()


def intercept_saves(around: Callable[[SaveTarget, Write], None]) -> None:
    """Have each `torch.save` to a file go through `around`. `Run`, DCP and most scripts all write with it."""
    import torch

    original = torch.save

    @functools.wraps(original)
    def save(obj: object, f: Any, *arguments: Any, **options: Any) -> None:
        write = functools.partial(original, obj, f, *arguments, **options)
        if isinstance(f, str | os.PathLike | io.BufferedWriter | io.BufferedRandom | io.FileIO):
            around(f, write)
        else:  # pickling a tensor saves it to memory
            write()

    torch.save = save


def intercept_setup(before: Callable[[], None]) -> None:
    """Call `before` inside each `init_process_group`, before the rank has reached out to the others."""
    import torch

    c10d: Any = torch.distributed.distributed_c10d
    original = c10d.rendezvous

    @functools.wraps(original)
    def rendezvous(*arguments: Any, **options: Any) -> Any:
        before()
        return original(*arguments, **options)

    c10d.rendezvous = rendezvous


def spoil_gradients(is_due: Callable[[], bool]) -> None:
    """Make the gradients NaN in each backward pass before which `is_due` says so. The loss stays as it is."""
    import torch

    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *arguments: Any, **options: Any) -> None:
        with contextlib.ExitStack() as hooks:
            if not torch.compiler.is_compiling() and is_due():
                for each in [tensors] if isinstance(tensors, torch.Tensor) else tensors:
                    hooks.enter_context(each.register_hook(lambda gradient: gradient * math.nan))
            original(tensors, *arguments, **options)

    torch.autograd.backward = backward


def start_of(target: SaveTarget) -> int:
    return 0 if isinstance(target, str | os.PathLike) else target.tell()


def truncate_save(target: SaveTarget, start: int) -> None:
    """Leave the first half of what has been written since `start`, as a save that is cut off does."""
    if isinstance(target, str | os.PathLike):
        os.truncate(target, os.path.getsize(target) // 2)
    else:
        target.truncate((start + target.tell()) // 2)
        target.seek(start)


def path_of(target: SaveTarget) -> str:
    """Return "" for a file that was opened by its descriptor."""
    name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", 0)
    return "" if isinstance(name, int) else os.path.abspath(os.fsdecode(name))
