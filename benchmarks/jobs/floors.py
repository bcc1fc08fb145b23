"""Reports what the least work of each stage of a restart costs on this machine, for a rank with so many MB of state.

All ranks do it at the same time, as they do in a restart. A third of the state is weights. New memory comes in huge
pages, except for the `plain-copy`, which has the pages that a program gets without asking.
"""

import contextlib
import mmap
import os
import signal
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from marks import append

ROUNDS, TENSORS = 3, 24


@contextlib.contextmanager
def timed(stage: str) -> Iterator[None]:
    dist.barrier()
    began = time.perf_counter()
    yield
    dist.barrier()
    if dist.get_rank() == 0:
        append("report", stage, time.perf_counter() - began)


def copy_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.clone() for each in tensors]


def plain_copy_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    memory = [mmap.mmap(-1, each.nbytes, mmap.MAP_PRIVATE) for each in tensors]
    return [torch.frombuffer(new, dtype=each.dtype).copy_(each) for new, each in zip(memory, tensors, strict=True)]


def sleeping_fork(tensors: list[torch.Tensor]) -> int:
    """Return once the fork has made its own copy of the tensors."""
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        tensors = copy_of(tensors)
        os.write(writer, b".")
        signal.pause()
    os.read(reader, 1)
    return pid


def end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)


def rescue(tensors: list[torch.Tensor]) -> int:
    """Each rank copies its share, on a core of its own."""
    file = os.memfd_create("floor")
    for each in tensors[dist.get_rank() :: dist.get_world_size()]:
        os.write(file, each.numpy())
    return file


dist.init_process_group("gloo")
state = [torch.ones(int(sys.argv[1]) * 10**6 // (4 * TENSORS)) for _ in range(TENSORS)]
weights = state[::3]
for _ in range(ROUNDS):
    victim = sleeping_fork(state)
    with timed("notice"):
        end(victim)
    with timed("teardown"):
        file = rescue(state)
    os.close(file)
    with timed("script"):
        fork = sleeping_fork([])
    end(fork)
    with timed("group"):
        dist.barrier(dist.new_group())
    with timed("model"):
        kept = copy_of(weights)
    with timed("wrap"):
        for each in kept:
            dist.broadcast(each, 0)
    with timed("step"):
        kept += [torch.zeros_like(each) for each in weights]
    del kept
    with timed("load"):
        kept = copy_of(state)
    del kept
    with timed("plain-copy"):
        kept = plain_copy_of(state)
    del kept
dist.destroy_process_group()
