"""A small DDP job that reports each step. By default it is a plain torchrun script; with `run` it uses `Run`.

With `run STEPS` it ends after that many, and each rank leaves a digest of its state.
"""

import hashlib
import os
import sys
import time
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
from torch import nn

device = ranks.join()
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64))
model = nn.parallel.DistributedDataParallel(net.to(device))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(1 + dist.get_rank())
parts = {"model": model, "optimizer": optimizer}
report = os.open("report", os.O_WRONLY | os.O_APPEND)


def train(step: int) -> None:
    time.sleep(0.02)  # in place of a GPU's time
    optimizer.zero_grad()
    model(torch.randn(16, 64, device=device)).square().mean().backward()
    optimizer.step()
    net[0].bias[0].item()  # waits for the device
    os.write(report, f"{time.monotonic()} {os.getpid()} {dist.get_rank()} {step}\n".encode())


if sys.argv[1:2] == ["run"]:
    import ft_worker as ft

    with ft.Run("checkpoints", parts, save_every=25) as run:
        for step in run.steps(int(sys.argv[2]) if sys.argv[2:] else 10_000):
            train(step)
    tensors = [*net.parameters(), *(each for moments in optimizer.state.values() for each in moments.values())]
    data = b"".join(each.numpy(force=True).tobytes() for each in tensors)
    Path(f"digest-{dist.get_rank()}").write_text(hashlib.sha256(data).hexdigest())
    dist.destroy_process_group()
else:
    saved = torch.load("saved.pt") if os.path.exists("saved.pt") else {"step": 0}
    for name in parts.keys() & saved.keys():
        parts[name].load_state_dict(saved[name])
    for step in range(saved["step"], 10_000):
        train(step)
        if step % 25 == 24 and dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step + 1}, "saved.tmp")
            os.replace("saved.tmp", "saved.pt")
