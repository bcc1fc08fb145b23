"""Trains each kind of model that is named, on a fixed global batch, until a step or to the end."""

import json
import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import ft_worker as ft

name, until, kills, *kinds = sys.argv[1:]
dist.init_process_group("gloo")
rank, size, attempt = dist.get_rank(), dist.get_world_size(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for number, kind in enumerate(kinds):
    torch.manual_seed(0)
    data = TensorDataset(torch.arange(60), torch.randn(60, 5))
    model = nn.Sequential(nn.Linear(5, 37), nn.Tanh(), nn.Linear(37, 1))  # some ranks have an empty shard
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=kind == "fsdp1-orig")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = (DistributedSampler if kind == "fsdp2" else ft.ResumableDistributedSampler)(data)
    loader = DataLoader(data, int(os.environ.get("BATCH", 6 // size)), sampler=sampler)
    try:
        with ft.Run(f"{name}-{kind}", {"model": model, "optimizer": optimizer}, save_every=None) as run:
            for epoch in run.epochs(2):
                for ids, x in run.batches(loader):
                    if kills == "kill" and (attempt, run.step) == (number, 13):
                        os.kill(os.getpid(), signal.SIGKILL)
                    optimizer.zero_grad()
                    (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
                    optimizer.step()
                    with open("notes.jsonl", "a") as file:
                        file.write(json.dumps({"kind": f"{name}-{kind}", "epoch": epoch, "ids": ids.tolist()}) + "\n")
                    if run.step == int(until):
                        run.save(wait=True)
                        raise InterruptedError
    except InterruptedError:
        dist.barrier()
os._exit(0)
