"""Reports how long each way of saving a state of so many MiB keeps the training thread waiting."""

import os
import shutil
import sys
import time

import process_group
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import ft_worker as ft

device = process_group.join()
net = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(int(sys.argv[1]) % 16)))
net.extend(nn.Linear(2048, 2048, bias=False) for _ in range(int(sys.argv[1]) // 16)).to(device)
model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
state, twin = net.state_dict(), [torch.zeros(each.shape, pin_memory=each.is_cuda) for each in net.parameters()]
stager = DefaultStager(StagingOptions(device.type == "cuda", False, False, False))  # which keeps its buffers
stager.stage(state)


def timed(name: str, action: object) -> object:
    dist.barrier()
    began = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - began
    if dist.get_rank() == 0:
        with open("report", "a") as file:
            file.write(f"{name} {seconds}\n")
    return result


with ft.Run("checkpoints", {"model": model}, save_every=None, keep=1) as run:
    for step in run.steps(7):
        if step < 2:
            continue  # the first snapshot gets the memory ready
        timed("copy", lambda: dist.get_rank() or [a.copy_(b) for a, b in zip(twin, state.values(), strict=True)])
        timed("run.save", run.save)
        run.save(wait=True)
        timed("torch.save", lambda: dist.get_rank() or torch.save(state, "plain.pt"))
        timed("dcp.async_save", lambda: dcp.async_save(state, checkpoint_id="dcp", async_stager=stager)).result()
        if dist.get_rank() == 0:
            os.remove("plain.pt")
            shutil.rmtree("dcp")
    timed("end", int)
    time.sleep(3600)
