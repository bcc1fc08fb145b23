"""Level 2: the script sends heartbeats, so that a hang is found too. It calculates its own timeout, and saves it.

ft_launcher --nproc-per-node 2 --ft-rank-heartbeat-timeout 1m examples/level2_heartbeats.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(32, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
monitor = ft.RankMonitorClient()
monitor.init_workload_monitoring()
parts = {"model": model, "optimizer": optimizer, "monitor": monitor}

first = 0
if os.path.exists("level2.pt"):
    saved = torch.load("level2.pt", map_location=device)
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    first = saved["step"]

for step in range(first + 1, 1001):
    x = torch.randn(16, 32, device=device) + dist.get_rank()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    monitor.send_heartbeat()
    if step == 150:  # the longest gap so far includes a save
        monitor.calculate_and_set_hb_timeouts()
    if step % 100 == 0 and dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, "level2.tmp")
        os.replace("level2.tmp", "level2.pt")
        print(f"step {step}: loss {loss.item():.4f}")

monitor.shutdown_workload_monitoring()
dist.destroy_process_group()
