"""A DDP job under `Run` whose set-up runs a test's code, and whose last rank is killed in its first attempts."""

import hashlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft

settings = {"kills": 0, "steps": 8, "setup": "", "joined": "", "step": "", "end": ""} | json.loads(sys.argv[1])
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def note(kind, **fields):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, "rank": rank, "pid": os.getpid(), **fields}) + "\n")


def pause():
    note("paused")
    while not os.path.exists("go"):
        time.sleep(0.005)


with open(f"setups-{rank}", "ab") as counter:
    earlier_setups = counter.tell()
    counter.write(b".")
note("setup")
torch.manual_seed(0)
net, data = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2)), torch.randn(settings["steps"], size, 4, 8)
exec(settings["setup"])

dist.init_process_group("gloo")
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
note("joined", attempt=attempt, draws=[random.random(), np.random.rand(), torch.rand(1).item()])
exec(settings["joined"])
model = DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters())
with ft.Run("checkpoints", {"model": model, "optimizer": optimizer}) as run:
    first_step = run.step
    for step in run.steps(settings["steps"]):
        done = step - first_step
        exec(settings["step"])
        if done == 2 and attempt < settings["kills"] and rank == size - 1:
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(data[step, rank]).square().mean().backward()
        optimizer.step()
exec(settings["end"])
note("done", state=hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in net.parameters())).hexdigest())
dist.destroy_process_group()
