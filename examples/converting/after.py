"""A training loop in nanoGPT's manner. docs/converting.md turns before.py into after.py."""

import argparse
import math
import os

import torch
import torch.distributed as dist
from model import CONTEXT, GPT, SPLITS
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="out")
parser.add_argument("--iterations", type=int, default=200)
parser.add_argument("--eval-interval", type=int, default=20)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
BATCH, MICRO_STEPS, WARM_UP, PEAK_RATE = 4, 2, 5, 0.02

on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank()
os.makedirs(args.out, exist_ok=True)
torch.manual_seed(1 + rank)

raw_model = GPT().to(device)
optimizer = torch.optim.AdamW(raw_model.parameters(), lr=PEAK_RATE)
scaler = torch.amp.GradScaler(device.type, init_scale=2.0**18, growth_interval=10)
model = DistributedDataParallel(torch.compile(raw_model) if args.compile else raw_model)
autocast = torch.autocast(device.type, torch.float16)


def get_batch(split):
    text = SPLITS[split]
    starts = torch.randint(len(text) - CONTEXT, (BATCH,))  # from the global generator
    rows = torch.stack([text[start : start + CONTEXT + 1] for start in starts]).to(device)
    return rows[:, :-1], rows[:, 1:]


def get_rate(iteration):
    return PEAK_RATE * min((iteration + 1) / WARM_UP, (1 + math.cos(math.pi * iteration / args.iterations)) / 2)


@torch.no_grad()
def evaluate():
    raw_model.eval()
    with autocast:
        losses = [raw_model(*get_batch("val")).item() for _ in range(2)]
    raw_model.train()
    return sum(losses) / len(losses)


kept = {"best_loss": math.inf, "batch": get_batch("train")}
state = {"model": model, "optimizer": optimizer, "scaler": scaler, "kept": kept}
with ft.Run(f"{args.out}/checkpoints", state) as run:
    for iteration in run.steps(args.iterations):
        for group in optimizer.param_groups:
            group["lr"] = get_rate(iteration)

        if iteration % args.eval_interval == 0 and rank == 0:
            val_loss = evaluate()
            print(f"iteration {iteration}: validation loss {val_loss:.4f}")
            if val_loss < kept["best_loss"]:
                kept["best_loss"] = val_loss
                torch.save(raw_model.state_dict(), f"{args.out}/best.pt")

        for micro_step in range(MICRO_STEPS):
            model.require_backward_grad_sync = micro_step == MICRO_STEPS - 1
            with autocast:
                loss = model(*kept["batch"]) / MICRO_STEPS
            kept["batch"] = get_batch("train")  # fetched while the GPU is busy
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

if rank == 0:
    torch.save(raw_model.state_dict(), f"{args.out}/last.pt")
dist.destroy_process_group()
