"""A DDP job under `Run`, with dropout, BatchNorm and three random streams, that runs a test's code at named points."""

import hashlib
import json
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ft_worker as ft

DEFAULTS = {"epochs": 2, "batches": 12, "accumulate": 1, "workers": 0, "save_every": 5, "keep": 3, "device": "cpu"}
settings = DEFAULTS | json.loads(sys.argv[1])
rank, attempt = int(os.environ.get("RANK", 0)), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
step = 0  # the one under way


def note(kind, **fields):
    row = {"kind": kind, "rank": rank, "attempt": attempt, "pid": os.getpid(), "step": step, **fields}
    fd = os.open("notes.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, f"{json.dumps(row)}\n".encode())
    os.close(fd)


def pause():
    note("paused")
    while not os.path.exists("go"):
        time.sleep(0.005)


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def at(point, **names):
    globals().update(names)
    exec(settings["at"].get(point, ""), globals())


def on_file_event(event, arguments):
    is_write = event == "open" and "w" in str(arguments[1]) and "notes" not in str(arguments[0])
    if (is_write or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and is_writer():
        at("write", path=str(arguments[0]))


def is_writer():
    return threading.current_thread().name == "ft-writer"


def stopping():
    return run._session.signals.received


def digest(*values):
    tensors = [value.detach().cpu().contiguous().numpy().tobytes() for value in values]
    return hashlib.sha256(b"".join(tensors)).hexdigest()


at("start")
device = torch.device(settings["device"])
is_distributed = "RANK" in os.environ
if settings.get("backend") == "nccl":
    from ft_supervisor.selftest.nccl import take_gpu

    dist.init_process_group("nccl", device_id=(device := take_gpu()))
elif is_distributed:
    dist.init_process_group("gloo")
torch.manual_seed(0)
size = settings.get("samples") or settings["batches"] * 4 * int(os.environ.get("WORLD_SIZE", 1))
data = TensorDataset(torch.arange(size), torch.randn(size, 8), torch.randn(size, 1))
loader = DataLoader(data, 4, sampler=ft.ResumableDistributedSampler(data), num_workers=settings["workers"])
net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1)).to(device)
at("net")
model = DistributedDataParallel(net, **settings.get("ddp", {})) if is_distributed else net
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
at("optimizer")
for seed in (torch.manual_seed, random.seed, np.random.seed):
    seed(1 + rank)

state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
at("run")
run = ft.Run(settings.get("folder", "checkpoints"), state, save_every=settings["save_every"], keep=settings["keep"])
with run:
    note("entered", step=run.step)
    at("entered")
    if "write" in settings["at"]:
        sys.addaudithook(on_file_event)
    ids = []
    for epoch in run.epochs(settings["epochs"]):  # noqa: B007
        for some_ids, x, y in run.batches(loader):
            step, ids = run.step + 1, ids + some_ids.tolist()
            loss = (model(x.to(device) + random.random() + np.random.rand()) - y.to(device)).square().mean()
            at("before_backward")
            loss.backward()
            at("after_backward")
            if len(ids) > 4 * (settings["accumulate"] - 1):  # an epoch that is dealt out anew may end short
                optimizer.step()
                optimizer.zero_grad()
                note("step", ids=ids)
                ids = []
                at("after_step")
        scheduler.step()
        at("after_batches")
    at("before_leaving")
at("end")
moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
note("done", state=digest(*net.state_dict().values(), *moments, torch.tensor(scheduler.get_last_lr())))
if is_distributed:
    dist.destroy_process_group()
if device.type == "cpu":
    os._exit(0)  # shutting torch down takes a second, and there are many of these jobs
