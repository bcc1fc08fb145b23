"""A DDP job that reports each step, and how many samples its finished epochs have missed or repeated.

The count of each sample is part of its state, so a step that a fault undoes is not counted.
"""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import ft_worker as ft

SAMPLES, BATCH = 800, 4  # so that the rest of an epoch needs no padding, on one rank or two

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64)))
optimizer = torch.optim.AdamW(model.parameters())
inputs = torch.randn(SAMPLES, 64)
loader = DataLoader(range(SAMPLES), BATCH, sampler=ft.ResumableDistributedSampler(range(SAMPLES)))
books = {"epoch": 0, "seen": torch.zeros(SAMPLES), "wrong": 0}
report = os.open("report", os.O_WRONLY | os.O_APPEND)

with ft.Run("checkpoints", {"model": model, "optimizer": optimizer, "books": books}) as run:
    for epoch in run.epochs(1000):
        for indices in run.batches(loader):
            time.sleep(0.02)  # in place of a GPU's time
            optimizer.zero_grad()
            model(inputs[indices]).square().mean().backward()
            dist.all_reduce(counts := torch.bincount(indices, minlength=SAMPLES))
            optimizer.step()
            if epoch != books["epoch"]:
                wrong = books["wrong"] + int((books["seen"] != 1).sum())
                books.update(epoch=epoch, seen=torch.zeros(SAMPLES), wrong=wrong)
            books["seen"] = books["seen"] + counts
            words = time.monotonic(), os.getpid(), dist.get_rank(), run.step, dist.get_world_size(), epoch
            os.write(report, f"{' '.join(map(str, words))} {books['wrong']}\n".encode())
