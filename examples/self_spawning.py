"""A trainer that starts its own ranks with `mp.spawn`, and resumes from its own checkpoint.

ft_launcher --nproc-per-node 1 --max-restarts 10 examples/self_spawning.py --processes 2
"""

import argparse
import contextlib
import os
import random
import socket
import sys
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class Tee:
    def __init__(self, console: TextIO, path: Path) -> None:
        self._streams = console, path.open("a", buffering=1)

    def write(self, text: str) -> None:
        for stream in self._streams:
            stream.write(text)

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()


def train(local_rank: int, args: argparse.Namespace) -> None:
    rank, size = args.node * args.processes + local_rank, args.nodes * args.processes
    sys.stdout = Tee(sys.stdout, args.output / f"rank-{rank}.log")
    on_gpu = torch.cuda.device_count() >= args.processes
    device = torch.device(f"cuda:{local_rank}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpu else "gloo", init_method=args.url, rank=rank, world_size=size)

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    checkpoint, done = args.output / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu")
        net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
        print(f"rank {rank} goes on after step {done}")
    model = DistributedDataParallel(net)

    for step in range(done + 1, args.steps + 1):
        # Each batch has a seed of its own, so that a resume needs no random state.
        x = torch.randn(64, 16, generator=torch.Generator().manual_seed(step * size + rank)).to(device)
        loss = (model(x) - x.mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            state = {"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, checkpoint.with_suffix(".tmp"))
            os.replace(checkpoint.with_suffix(".tmp"), checkpoint)
            print(f"step {step}: loss {loss.item():.4f}")
    del model  # if DDP outlives the group, it can deadlock with gloo's thread when it is freed
    dist.destroy_process_group()


def free_url() -> str:
    """Not by way of port 0: the kernel could give that port to another socket in the seconds before rank 0 listens."""
    for port in random.sample(range(10000, 20000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"tcp://127.0.0.1:{port}"
    raise SystemExit("Found no free port on 127.0.0.1.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2, help="on each node")
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--url", default=free_url(), help="where rank 0 listens")
    parser.add_argument("--steps", type=int, default=90)
    parser.add_argument("--save-every", type=int, default=6)
    parser.add_argument("--output", type=Path, default=Path("self_spawning_output"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    mp.spawn(train, args=(args,), nprocs=args.processes)


if __name__ == "__main__":
    main()
