"""Trains an adapter on a frozen base with a tied weight, under DDP or FSDP2. One frozen weight changes in step 7."""

import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import ft_worker as ft
from ft_worker.checkpoint import writer

kind, folder, cuts = sys.argv[1:]
# By attempt, the step whose checkpoint is waiting to be written when all ranks die. Or when "rank 1" dies alone.
cut = json.loads(cuts).get(os.environ.get("TORCHELASTIC_RESTART_COUNT"))
plain_write = writer.write
writer.write = lambda peers, snapshot, *rest, **options: (
    time.sleep(900) if snapshot.step == cut else plain_write(peers, snapshot, *rest, **options)
)
dist.init_process_group("gloo")
torch.manual_seed(0)
base = nn.Sequential(*(nn.Linear(768, 768, bias=False) for _ in range(3))).requires_grad_(False)
base[2].weight = base[0].weight
model = nn.Sequential(base, nn.Linear(768, 2))
if kind == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
with ft.Run(folder, {"model": model, "optimizer": optimizer}, save_every=2, keep=99) as run:
    for step in run.steps(12):
        optimizer.zero_grad()
        if step == cut or (step == json.loads(cuts).get("rank 1") and dist.get_rank() == 1):
            dist.barrier() if step == cut else run._session._saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.full((768,), step + dist.get_rank() / 2)).square().sum().backward()
        optimizer.step()
        if step + 1 == 7:
            base[1].weight.data.add_(torch.ones_like(base[1].weight) / 64)
os._exit(0)
