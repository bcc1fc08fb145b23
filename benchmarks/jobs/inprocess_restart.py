"""Runs a function under NVIDIA's in-process restart. Processes beyond `ACTIVE` wait as spares."""

import os
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess import rank_assignment

PATIENT = timedelta(minutes=10)
POLL = timedelta(seconds=float(os.environ["POLL"]))


def join(call: inprocess.CallWrapper, timeout: timedelta = PATIENT) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.PrefixStore(f"group-{call.iteration}", call.base_store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def run(train: Callable[[inprocess.CallWrapper], None], silence: timedelta = PATIENT) -> None:
    torch.optim.AdamW([torch.zeros(1)])  # so that a spare has done the optimizer's imports too
    inprocess.Wrapper(
        rank_assignment=inprocess.Compose(
            rank_assignment.MaxActiveWorldSize(int(os.environ["ACTIVE"])), rank_assignment.ShiftRanks()
        ),
        monitor_thread_interval=POLL,
        monitor_process_interval=POLL,
        heartbeat_interval=POLL,
        progress_watchdog_interval=POLL,
        last_call_wait=POLL,
        termination_grace_time=POLL,
        heartbeat_timeout=silence,  # a rank's monitor process reports a kill without it
        soft_timeout=silence,
        hard_timeout=silence + timedelta(seconds=0.3),
        barrier_timeout=2 * PATIENT,
    )(train)()
