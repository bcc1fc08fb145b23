"""Trainings under `Run` whose state is in no `state_dict`. It prints a digest for each kind and rank.

The arguments are a name for the folders, "kill" to have a rank die twice in each training, and the kinds.
"""

import functools
import hashlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

import ft_worker as ft

STEPS, FAILS_AT = 12, (5, 9)
CALLS = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return self.body(x).square().mean()


class Remembers(Net):
    def __init__(self):
        super().__init__()
        self.calls, self._last, self.noise = 0, None, torch.Generator().manual_seed(3)
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.mean += x.mean(0) / self.calls
        self._last = x if self._last is None else self._last / 2 + x
        return super().forward(self._last - self.mean + torch.rand(8, generator=self.noise))


class Residuals:
    __slots__ = "by_bucket", "calls", "pending"

    def __init__(self):
        self.by_bucket, self.calls = {}, 0


def rounding_hook(state, bucket):
    """It keeps state in an object with slots, and in a global variable."""
    global CALLS
    CALLS, state.calls, buffer = CALLS + 1, state.calls + 1, bucket.buffer()
    buffer += state.by_bucket.get(key := (bucket.index(), len(buffer)), 0) * (1 + 1 / CALLS) + state.calls / 1000
    state.by_bucket[key] = buffer - buffer.round(decimals=1)
    buffer -= state.by_bucket[key]
    state.pending = default_hooks.allreduce_hook(None, bucket)
    return state.pending


def hook_with_closure():
    calls, sums = 0, []

    def hook(_, bucket):
        nonlocal calls
        calls += 1
        sums.append(bucket.buffer()[0].item())
        bucket.buffer().mul_(1 + 1 / calls).add_(sum(sums) / 100)
        return default_hooks.allreduce_hook(None, bucket)

    return default_hooks.fp16_compress_wrapper(hook)


class Noisy(torch.optim.RMSprop):
    """It keeps slow weights, a count and a generator outside of its `state`."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.slow, self._count, self.generator = {}, 0, torch.Generator().manual_seed(1)

    @torch.no_grad()
    def step(self):
        super().step()
        self._count += 1
        for each in self.param_groups[0]["params"]:
            each.add_(torch.randn(each.shape, generator=self.generator) / 100 / self._count)
            each.copy_(self.slow.setdefault(each, each.clone()).lerp_(each, 0.5))


def adalora():
    from peft import AdaLoraConfig, get_peft_model

    options = {"init_r": 6, "target_r": 2, "tinit": 1, "tfinal": 5, "deltaT": 2, "total_step": STEPS}
    return get_peft_model(Net(), AdaLoraConfig(target_modules=["body.0", "body.3"], **options))


def train(folder, kind, fail):
    global CALLS
    CALLS = 0
    torch.manual_seed(0)
    net = {"attributes": Remembers, "adalora": adalora}.get(kind, Net)()
    model = DistributedDataParallel(net, bucket_cap_mb=None if kind in ("compiled", "forward") else 0.002)
    optimizer = (Noisy if kind == "optimizer" else torch.optim.SGD)(model.parameters(), 0.05, momentum=0.9)
    compression = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    # With several buckets, PowerSGD's collectives come in another order on each rank under gloo.
    compress = functools.partial(model.register_comm_hook, compression, waiting_powersgd_hook)
    if kind == "powersgd":
        net.compression = compression
        compress()
    elif kind == "slots":
        model.register_comm_hook(Residuals(), rounding_hook)
    elif kind == "closure":
        model.register_comm_hook(None, hook_with_closure())
    torch.manual_seed(1 + dist.get_rank())
    with ft.Run(folder, {"model": model, "optimizer": optimizer}, save_every=2) as run:
        if kind == "late-powersgd":
            compress()
        for step in run.steps(STEPS):
            fail(step)
            if kind == "compiled" and step == 2:
                net.body = torch.compile(net.body, backend="eager")
            if kind == "forward" and step == 2:
                net.forward = torch.compile(net.forward, backend="eager")
            if kind == "pruned" and step in (2, 4, 9):
                prune.l1_unstructured(net.body[3], "weight", 0.2)
            model(torch.randn(4, 8)).backward()
            optimizer.step()
            if kind == "adalora":
                net.base_model.update_and_allocate(step)
            optimizer.zero_grad()
    weights = b"".join(each.numpy().tobytes() for each in net.state_dict().values())
    weights += bytes("forward" in vars(net))
    return hashlib.sha256(weights + f"{compression.iter} {CALLS} {list(net.state_dict())}".encode()).hexdigest()


def waiting_powersgd_hook(state, bucket):
    (future := powerSGD_hook.powerSGD_hook(state, bucket)).wait()
    return future


def fail_once(marks, how, step):
    if how == "kill" and step in FAILS_AT and not (mark := Path(f"{marks}-{step}-{dist.get_rank()}")).exists():
        mark.touch()
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), 9)


dist.init_process_group("gloo")
name, how, *kinds = sys.argv[1:]
digests = {}
for kind in kinds:
    digests[kind] = train(f"{name}-{kind}", kind, functools.partial(fail_once, f"mark-{name}-{kind}", how))
os.write(1, "".join(f"{kind} {dist.get_rank()} {each}\n" for kind, each in digests.items()).encode())
dist.destroy_process_group()
