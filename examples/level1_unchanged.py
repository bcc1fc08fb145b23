"""Level 1: an ordinary torchrun script. It gets warm restarts and a graceful stop, and resumes from its own file.

ft_launcher --nproc-per-node 2 --max-restarts 10 examples/level1_unchanged.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(0)
model = DistributedDataParallel(torch.nn.Linear(32, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

first = 0
if os.path.exists("level1.pt"):
    saved = torch.load("level1.pt", map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]

for step in range(first + 1, 1001):
    x = torch.randn(16, 32, device=device) + dist.get_rank()
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0 and dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "level1.tmp")
        os.replace("level1.tmp", "level1.pt")
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
