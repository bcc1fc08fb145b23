"""A job with much that makes exact resume hard, which reports each step and a digest of each rank's final state."""

import hashlib
import os
import random
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

import ft_worker as ft

BATCH, BATCHES = 8, 20


class Augmented(Dataset):
    def __len__(self) -> int:
        return BATCH * BATCHES * dist.get_world_size()

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((32,), index / len(self)) + torch.randn(32) * random.random() + np.random.rand()


def report(*words: object) -> None:
    with open("report", "a") as file:
        file.write(f"{os.environ['TORCHELASTIC_RESTART_COUNT']} {dist.get_rank()} {' '.join(map(str, words))}\n")


kind, width, pause, epochs = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
dist.init_process_group("gloo")
torch.manual_seed(0)
layers = [nn.Linear(32, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU()]
net = nn.Sequential(*layers, nn.Linear(width, 32))
if kind == "fsdp2":
    model = fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
data = Augmented()
loader = DataLoader(data, BATCH, sampler=ft.ResumableDistributedSampler(data), num_workers=1, persistent_workers=True)
torch.manual_seed(1 + dist.get_rank())
totals = {"loss": 0.0}

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": totals}
with ft.Run("checkpoints", state, save_every=50) as run:
    report("resumed", run.step)
    for _ in run.epochs(epochs):
        for x in run.batches(loader):
            optimizer.zero_grad()
            time.sleep(pause)  # in place of a GPU's time
            loss = (model(x) - x).square().mean()
            loss.backward()
            optimizer.step()
            report("step", run.step)
            dist.all_reduce(loss := loss.detach() + torch.rand(1))
            totals["loss"] += loss.item()
            scheduler.step()

tensors = [*net.state_dict().values(), *(each for moments in optimizer.state.values() for each in moments.values())]
data = b"".join((each.to_local() if isinstance(each, DTensor) else each).numpy().tobytes() for each in tensors)
report("done", hashlib.sha256(data + repr(totals).encode()).hexdigest())
while not os.path.exists("enough"):  # so that the last fault finds its victim
    time.sleep(0.01)
dist.destroy_process_group()
