"""The soak's job. It writes its history, and trains until the epoch that the file `last-epoch` names."""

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
from torch.utils.data import DataLoader, Dataset

import ft_worker as ft

BATCH, SAMPLES = 4, 240


class Augmented(Dataset):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return index, torch.full((32,), index / SAMPLES) + torch.randn(32) * random.random() + np.random.rand()


def write(kind: str, **fields: object) -> None:
    row = {"kind": kind, "at": time.monotonic(), "attempt": attempt, "rank": rank, "pid": os.getpid(), **fields}
    os.write(history, f"{json.dumps(row)}\n".encode())


def last_epoch() -> float:
    with contextlib.suppress(FileNotFoundError):
        return int(Path("last-epoch").read_text())
    return float("inf")


dist.init_process_group("gloo")
history = os.open("history.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
rank, pause = dist.get_rank(), float(os.environ.get("SOAK_PAUSE", "0"))
dist.broadcast(began := torch.tensor(time.monotonic(), dtype=torch.float64), 0)
attempt = began.item()  # which orders the attempts of all launchers
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 32))
model = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=0.005)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
data = Augmented()
loader = DataLoader(data, BATCH, sampler=ft.ResumableDistributedSampler(data), num_workers=1, persistent_workers=True)
torch.manual_seed(1 + rank)

with ft.Run("checkpoints", {"model": model, "optimizer": optimizer, "scheduler": scheduler}, save_every=7) as run:
    write("resumed", step=run.step)
    for epoch in run.epochs(10**9):
        if epoch > last_epoch():
            break
        for ids, x in run.batches(loader):
            since = time.monotonic()
            optimizer.zero_grad()
            time.sleep(pause)  # in place of a GPU's time
            (model(x) - x).square().mean().backward()
            optimizer.step()
            write("step", step=run.step, epoch=epoch, ids=ids.tolist(), since=since)
        scheduler.step()

tensors = [*net.state_dict().values(), *(each for moments in optimizer.state.values() for each in moments.values())]
write("done", digest=hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
dist.destroy_process_group()
