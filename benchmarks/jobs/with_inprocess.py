"""The workload under NVIDIA's in-process restart. Processes beyond `ACTIVE` wait as spares."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from nvidia_resiliency_ext.inprocess import rank_assignment
from workload import Workload, silence

PATIENT = timedelta(minutes=10)
POLL = timedelta(seconds=float(os.environ["POLL"]))


def train(call: inprocess.CallWrapper = None) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # NVIDIA's abort cannot interrupt gloo, so a timeout must free the rank that waits for a frozen one.
    store = dist.PrefixStore(f"group-{call.iteration}", call.base_store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=silence(600))
    work = Workload(torch.device("cpu"), rank)
    model = work.wrapped()
    work.load()
    for batch in work.batches(size):
        work.backward(model, batch)
        work.update(size, call.iteration)
        call.ping()
        work.save_if_due()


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
    heartbeat_timeout=silence(600),  # a rank's monitor process reports a kill without it
    soft_timeout=silence(600),
    hard_timeout=silence(600) + timedelta(seconds=0.3),
    barrier_timeout=2 * PATIENT,
)(train)()
