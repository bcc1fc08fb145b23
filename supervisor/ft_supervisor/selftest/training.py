"""The self-test's job: a small model under DDP or FSDP2, with dropout, a scheduler and shuffled data.

It writes a checkpoint only when it stops or ends, so every restart must find its state in memory.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

from ft_supervisor.selftest import nccl
from ft_worker import ResumableDistributedSampler, Run
from ft_worker.protocol import env_vars

_INPUTS, _WIDTH, _BATCH, _EPOCHS = 32, 512, 8, 2
_STEP_TIME = 0.1  # the rescue is on only where its records take under 1% of a step


def train(backend: str, layout: str, steps: int) -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    gpu = nccl.take_gpu() if backend == "nccl" else None
    device = gpu or torch.device("cpu")
    dist.init_process_group(backend, device_id=gpu)

    torch.manual_seed(0)
    data = TensorDataset(torch.randn(steps // _EPOCHS * _BATCH * dist.get_world_size(), _INPUTS))
    loader = DataLoader(data, _BATCH, sampler=ResumableDistributedSampler(data))
    model = _model(layout, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    torch.manual_seed(1 + dist.get_rank())

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(Path(os.environ[env_vars.DRILL_FOLDER], "checkpoints"), state, save_every=None) as run:
        for _ in run.epochs(_EPOCHS):
            for (batch,) in run.batches(loader):
                inputs = batch.to(device)
                loss = (model(inputs) - inputs.flip(1)).square().mean()
                time.sleep(_STEP_TIME)
                loss.backward()
                loss.item()  # as in a script that logs it, this is where a rank on a GPU waits for the others
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
    dist.destroy_process_group()


def _model(layout: str, device: torch.device) -> nn.Module:
    layers = [nn.Linear(_INPUTS, _WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _INPUTS)]
    model = nn.Sequential(layers[0], nn.Tanh(), nn.Dropout(0.1), layers[1], nn.Tanh(), layers[2]).to(device)
    if layout == "ddp":
        # With several buckets, the order of the sums depends on how DDP lays them out anew after its first step.
        return DistributedDataParallel(model, bucket_cap_mb=1)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for each in (*layers, model):
        fully_shard(each, mesh=mesh)
    return model


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]))
