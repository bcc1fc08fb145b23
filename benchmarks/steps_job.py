"""Trains one of three models, with or without `Run`, in blocks for which it waits its turn, and times them."""

import os
import sys
import time
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
from torch import nn

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import char_gpt

import ft_worker as ft

kind, api, block = sys.argv[1], sys.argv[2], int(sys.argv[3])
device = ranks.join()
torch.manual_seed(0)
if kind == "gpt":
    net, x = char_gpt.GPT(100), torch.randint(100, (char_gpt.BATCH, char_gpt.CONTEXT))
elif kind == "100M":
    net, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24))), torch.randn(64, 2048)
else:
    layers = [nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)]
    net, x = nn.Sequential(*layers), torch.randn(16, 64)
model, x = nn.parallel.DistributedDataParallel(net.to(device)), x.to(device)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)


def train(steps: object) -> None:
    began = time.perf_counter()
    with open(f"turn{dist.get_rank()}", "rb", buffering=0) as turns:
        for step in steps:
            if step % block == 0:
                x.flatten()[0].item()  # waits for the device
                if dist.get_rank() == 0:
                    with open("report", "a") as file:
                        file.write(f"{(time.perf_counter() - began) / block}\n")
                turns.read(1)
                dist.barrier()
                began = time.perf_counter()
            optimizer.zero_grad()
            if kind == "small":
                time.sleep(0.02)  # in place of a GPU's time
            model(x).square().mean().backward()
            optimizer.step()
            scheduler.step()


os.mkfifo(f"turn{dist.get_rank()}")
if api == "run":
    with ft.Run("checkpoints", {"model": model, "optimizer": optimizer, "scheduler": scheduler}) as run:
        train(run.steps(10**9))
else:
    train(range(10**9))
