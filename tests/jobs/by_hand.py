"""An unchanged script that saves and resumes by hand, and forgets the parts that `--forget` names."""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, default=".")
parser.add_argument("--forget", nargs="*", default=[])
parser.add_argument("--leave-after", type=int)
args = parser.parse_args()

torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 8), torch.randn(48, 1))
if "init-seed" in args.forget:
    torch.seed()
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7)
if "dropout-seed" in args.forget:
    torch.seed()

parts, path, step = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, args.out / "saved.pt", 0
if path.exists():
    saved = torch.load(path)
    for name in parts.keys() - args.forget:
        parts[name].load_state_dict(saved[name])
    if "rng" not in args.forget:
        torch.set_rng_state(saved["rng"])
    if "precision" in args.forget:
        model.half().float()
    step = saved["step"]

first = 0 if "position" in args.forget else step
for x, y in DataLoader(data, 4, sampler=range(4 * first, 4 * (first + 12 - step)), generator=torch.Generator()):
    optimizer.zero_grad()
    (model(x) - y).square().mean().backward()
    optimizer.step()
    scheduler.step()
    step += 1
    if step % 4 == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save(state | {"step": step, "rng": torch.get_rng_state()}, f"{path}.tmp")
        os.replace(f"{path}.tmp", path)
    if step == args.leave_after:
        break
os._exit(0)  # shutting torch down takes a second
