"""The workload under NVIDIA's in-process restart."""

import inprocess_restart
import torch
import torch.distributed as dist
from nvidia_resiliency_ext import inprocess
from workload import Workload, silence


def train(call: inprocess.CallWrapper = None) -> None:
    # NVIDIA's abort cannot interrupt gloo, so a timeout must free the rank that waits for a frozen one.
    inprocess_restart.join(call, silence(600))
    work, size = Workload(torch.device("cpu"), dist.get_rank()), dist.get_world_size()
    model = work.wrapped()
    work.load()
    for batch in work.batches(size):
        work.backward(model, batch)
        work.update(size, call.iteration)
        call.ping()
        work.save_if_due()


inprocess_restart.run(train, silence(600))
