"""Trains a large state, and notes how much memory each rank takes while it resumes and in each step.

It counts private memory, and so neither the snapshots nor the page cache.
"""

import ctypes
import json
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

import ft_worker as ft

kind, megabytes, steps, killed_in = sys.argv[1], *map(int, sys.argv[2:])
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
LAYERS, M_MMAP_THRESHOLD = 16, -3
width = int((megabytes * 2**20 / 12 / LAYERS) ** 0.5)  # for the weights and Adam's two moments
data = [{"x": torch.ones(width)}] * 1000


class Memory:
    def __init__(self):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # what is freed then shows as free
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        self._baseline = self._peak = self._read()
        threading.Thread(target=self._watch, daemon=True).start()

    def take(self):
        """Return the peak since the last call and the present use, in MB above what the libraries take."""
        now = self._read()
        peak, self._peak = max(self._peak, now), now
        return {"peak": (peak - self._baseline) >> 10, "now": (now - self._baseline) >> 10}

    def _read(self):
        return int(os.pread(self._status, 4096, 0).partition(b"RssAnon:")[2].split()[0])

    def _watch(self):
        while True:
            now = self._read()
            self._peak = max(self._peak, now)
            time.sleep(0.002)


def note(what, **fields):
    row = {"kind": what, "rank": rank, "ranks": dist.get_world_size(), **fields}
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps(row) + "\n")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(LAYERS)))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        return {"loss": (self.layers(x) - rank).square().mean()}


def before_step(net):
    global has_stepped
    used, step = memory.take(), int(net.steps)
    if step and not has_stepped:
        note("resumed", step=step, **used)
    has_stepped = True
    if (attempt, step + 1) == (0, killed_in):
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    net.steps += 1


def after_step(optimizer, *_):
    if optimizer.state:  # ZeRO's own has none
        note("stepped", **memory.take())
        if net.steps >= steps:
            os.kill(os.getpid(), signal.SIGTERM)


def with_run():
    if kind == "fsdp2":
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        *_, model = [fully_shard(each, mesh=mesh) for each in (*net.layers, net)]
    elif kind.startswith("fsdp1"):
        policy = None if kind == "fsdp1-whole" else ModuleWrapPolicy([nn.Linear])
        options = {"device_id": torch.device("cpu"), "use_orig_params": kind == "fsdp1-orig"}
        model = FullyShardedDataParallel(net, auto_wrap_policy=policy, **options)
    else:
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=True)
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    else:
        optimizer = torch.optim.Adam(model.parameters())
    memory.take()
    with ft.Run("checkpoints", {"model": model, "optimizer": optimizer}, save_every=None) as run:
        for _ in run.steps(100):
            before_step(net)
            optimizer.zero_grad()
            model(torch.ones(1, width))["loss"].backward()
            optimizer.step()


def with_lightning():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            before_step(net)
            return self.net(batch["x"])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    strategy = lightning.pytorch.strategies.DDPStrategy(gradient_as_bucket_view=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, max_steps=100, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(data))


def with_trainer():
    class Steps(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            before_step(net)

    options = {"per_device_train_batch_size": 1, "save_strategy": "no", "ddp_find_unused_parameters": False}
    arguments = transformers.TrainingArguments("out", max_steps=100, use_cpu=True, disable_tqdm=True, **options)
    transformers.Trainer(net, arguments, train_dataset=data, callbacks=[Steps()]).train()


if kind == "lightning":
    import lightning
if kind == "trainer":
    import transformers

    transformers.Trainer  # noqa: B018 (it is imported on first use)
dist.init_process_group("gloo")
torch.manual_seed(0)
memory, net, has_stepped = Memory(), Net(), False
register_optimizer_step_post_hook(after_step)
{"lightning": with_lightning, "trainer": with_trainer}.get(kind, with_run)()
