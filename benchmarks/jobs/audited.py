"""A job under `Run` with much that makes an exact resume hard: BatchNorm, dropout, and loader workers that augment.

Each rank appends all that it does to `history.jsonl`, for `benchmarks/history.py` to check. The job ends after the
epoch that the file `last-epoch` names.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset

import ft_worker as ft

parser = argparse.ArgumentParser()
parser.add_argument("--samples", type=int, required=True, help="in an epoch")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--fsdp2", action="store_true")
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--sleep", type=float, default=0, help="the seconds in each step that stand for a GPU's time")
parser.add_argument("--reduce-loss", action="store_true", help="end each step with an all-reduce, after the optimizer")
parser.add_argument("--gather-samples", action="store_true", help="record all ranks' samples, since a rank may be lost")
options = parser.parse_args()


class Augmented(Dataset):
    def __len__(self) -> int:
        return options.samples

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return index, torch.full((32,), index / len(self)) + torch.randn(32) * random.random() + np.random.rand()


def write(kind: str, **fields: object) -> None:
    row = {"kind": kind, "at": time.monotonic(), "attempt": attempt, "rank": rank, "pid": os.getpid(), **fields}
    os.write(history, f"{json.dumps(row)}\n".encode())


def last_epoch() -> float:
    with contextlib.suppress(FileNotFoundError):
        return int(Path("last-epoch").read_text())
    return float("inf")


def gathered(ids: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(counts := torch.bincount(ids, minlength=options.samples))
    return torch.repeat_interleave(counts)


# The set-up comes before the group, so a restart may skip it.
history = os.open("history.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
data, width = Augmented(), options.width
torch.manual_seed(0)
layers = [nn.Linear(32, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU()]
net = nn.Sequential(*layers, nn.Linear(width, 32))

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
dist.broadcast(began := torch.tensor(time.monotonic(), dtype=torch.float64), 0)
attempt = began.item()  # which orders the attempts of all launchers
if options.fsdp2:
    model = fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))
else:
    model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.01)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
loader = DataLoader(data, 4, sampler=ft.ResumableDistributedSampler(data), num_workers=1, persistent_workers=True)
torch.manual_seed(1 + rank)
totals = {"loss": 0.0}

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "totals": totals}
with ft.Run("checkpoints", state, save_every=options.save_every) as run:
    write("resumed", step=run.step)
    for epoch in run.epochs(10**9):
        if epoch > last_epoch():
            break
        for own_ids, x in run.batches(loader):
            since = time.monotonic()
            optimizer.zero_grad()
            time.sleep(options.sleep)
            loss = (model(x) - x).square().mean()
            loss.backward()
            ids = gathered(own_ids) if options.gather_samples else own_ids
            optimizer.step()
            write("step", step=run.step, epoch=epoch, ids=ids.tolist(), since=since, size=size)
            if options.reduce_loss:
                dist.all_reduce(loss := loss.detach() + torch.rand(1))
                totals["loss"] += loss.item()
        scheduler.step()

tensors = [*net.state_dict().values(), *(each for moments in optimizer.state.values() for each in moments.values())]
bits = b"".join((each.to_local() if isinstance(each, DTensor) else each).numpy().tobytes() for each in tensors)
write("done", digest=hashlib.sha256(bits + repr(totals).encode()).hexdigest())
dist.destroy_process_group()
