"""An unchanged DDP script. From the step SLOW on, its last rank takes a fifth of a step longer.

straggler.py small|gpt STEPS SLOW
"""

import statistics
import sys
import time
from pathlib import Path

import process_group
import torch
import torch.distributed as dist
from torch import nn

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import char_gpt

kind, steps, slow = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
device = process_group.join()
if kind == "gpt":
    net, x = char_gpt.GPT(100), torch.randint(100, (char_gpt.BATCH, char_gpt.CONTEXT))
else:
    net, x = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 1)), torch.randn(16, 64)
model, x = nn.parallel.DistributedDataParallel(net.to(device)), x.to(device)
optimizer = torch.optim.AdamW(model.parameters())
times = []
for step in range(1, steps + 1):
    began = time.perf_counter()
    if kind == "small":
        time.sleep(0.02)  # in place of a GPU's time
    if step >= slow and dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(0.2 * statistics.median(times[: slow - 1]))
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    times.append(time.perf_counter() - began)
dist.destroy_process_group()
