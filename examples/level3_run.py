"""Level 3: `Run` does the heartbeats, checkpoints, data position and graceful stop.

ft_launcher --nproc-per-node 2 --ft-rank-heartbeat-timeout 1m examples/level3_run.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import ft_worker as ft

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(0)
inputs = torch.randn(3200, 32)
data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
model = DistributedDataParallel(torch.nn.Linear(32, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

loader = DataLoader(data, batch_size=16, sampler=ft.ResumableDistributedSampler(data))
with ft.Run("checkpoints/level3", {"model": model, "optimizer": optimizer}, save_every=100) as run:
    for _ in run.epochs(10):
        for x, y in run.batches(loader):
            loss = (model(x.to(device)) - y.to(device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if run.step % 100 == 0 and dist.get_rank() == 0:
                print(f"step {run.step}: loss {loss.item():.4f}")

dist.destroy_process_group()
