"""Trains each variant that is named twice in one process: straight through, and with an exception at several steps."""

import contextlib
import hashlib
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.unused = nn.Linear(24, 3), nn.Linear(2, 2)  # not in the order in which they run
        self.body = nn.Sequential(nn.Linear(7, 24), nn.BatchNorm1d(24), nn.Dropout(0.2), nn.Linear(24, 24))
        self.body[0].bias.requires_grad_(False)

    def forward(self, x):
        return self.last(self.body(x))


def train(variant, folder, dies_at=None):
    torch.manual_seed(0)
    net = Net()
    has_unused = variant in ("static_graph", "find_unused_parameters")
    net.unused.requires_grad_(has_unused)
    options = {variant: True} if has_unused or variant == "gradient_as_bucket_view" else {}
    model = DistributedDataParallel(
        net, **options, **({} if variant in ("one bucket", "compile") else {"bucket_cap_mb": 0.001})
    )
    forward = torch.compile(model, backend="aot_eager") if variant == "compile" else model
    optimizers = [
        torch.optim.AdamW([*net.body.parameters(), *net.unused.parameters()]),
        torch.optim.SGD(net.last.parameters(), 0.1, 0.9),
    ]
    scaler = torch.amp.GradScaler("cpu", growth_interval=2, enabled=variant == "scaler")
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(1 + dist.get_rank())
    accumulate = 2 if variant == "no_sync" else 1
    state = {
        "model": net if variant == "one bucket" else forward,
        "a": optimizers[0],
        "b": optimizers[1],
        "scaler": scaler,
    }
    with ft.Run(folder, state, save_every=1) as run:
        for turn in run.steps(6 * accumulate):
            if turn == dies_at:
                run._session._saver.wait()
                raise InterruptedError
            is_last = (turn + 1) % accumulate == 0
            with contextlib.nullcontext() if is_last else model.no_sync():
                loss = forward(torch.randn(4, 7) + random.gauss(0, 1) + np.random.randn()).square().mean()
                scaler.scale(loss * (torch.inf if variant == "scaler" and turn in (0, 3) else 1)).backward()
            if is_last:
                for optimizer in optimizers:
                    scaler.step(optimizer)
                    optimizer.zero_grad()
                scaler.update()
    tensors = [*net.state_dict().values(), *(each for state in optimizers[0].state.values() for each in state.values())]
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest(), scaler.state_dict()


dist.init_process_group("gloo")
for number, variant in enumerate(sys.argv[1:]):
    for turn in (1, 2, 4, 5):
        with contextlib.suppress(InterruptedError):
            train(variant, f"broken{number}", turn)
    is_exact = train(variant, f"broken{number}") == train(variant, f"clean{number}")
    os.write(1, f"{variant}: {is_exact}\n".encode())
os._exit(0)
