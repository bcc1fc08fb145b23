"""Enters `Run` with one layout after another, on four ranks, and checks that each is kept whole or refused."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.nn.parallel import DistributedDataParallel

import ft_worker as ft
from ft_supervisor.ctl.export import export

dist.init_process_group("gloo")
rank, cpu = dist.get_rank(), torch.device("cpu")
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))


def masked():
    """FSDP1 holds the infinity on another rank than the one that saves it."""
    (model := net()).mask = nn.Parameter(torch.tensor([0, 0, 0, -torch.inf]))
    return model


def train(name, model, steps, is_cut_off=False):
    """Return this rank's weights. A run that is cut off leaves its state in memory only."""
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with ft.Run(name, {"model": model, "optimizer": optimizer}, save_every=None) as run:
        for step in run.steps(steps + is_cut_off):
            if step == steps:
                dist.barrier()
                raise InterruptedError
            optimizer.zero_grad()
            model(torch.full([2, 4], 1.0 + step + rank)).square().sum().backward()
            optimizer.step()
    return [(each.to_local() if isinstance(each, DTensor) else each).tolist() for each in model.parameters()]


class Drifting(nn.Module):
    """It claims to be replicated, and is not."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(DTensor.from_local(torch.ones(4), mesh, [Replicate(), Replicate()]))

    def forward(self, x):
        return x * self.weight.to_local() - 3


groups = mesh["inner"].get_group(), mesh["outer"].get_group()
WHOLE = {
    "hsdp": lambda: fully_shard(net(), mesh=mesh),
    "hybrid": lambda: FullyShardedDataParallel(net(), groups, ShardingStrategy.HYBRID_SHARD, device_id=cpu),
    "masked": lambda: FullyShardedDataParallel(masked(), device_id=cpu),
    "hybrid-on-mesh": lambda: FullyShardedDataParallel(
        net(), sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_mesh=mesh, device_id=cpu, use_orig_params=True
    ),
    "drifting": Drifting,
}
for name, make in WHOLE.items():
    clean = train(f"{name}-clean", make(), 4)
    train(f"{name}-begun", make(), 2)
    if rank == 0:  # a script may not enter a folder again that it has finished
        shutil.copytree(f"{name}-begun", name)
    dist.barrier()
    assert train(name, make(), 4) == clean, name
with pytest.raises(InterruptedError):
    train("in-memory", Drifting(), 1, is_cut_off=True)
assert train("in-memory", Drifting(), 4) == clean

for part in fully_shard(net(), mesh=mesh["inner"]), FullyShardedDataParallel(net(), groups[0], device_id=cpu):
    with pytest.raises(ft.CheckpointError, match="sub-mesh, with 2 of the job's 4 ranks"):
        train("refused", part, 1)

for name, stage in ("named", nn.ModuleDict({str(rank): net()})), ("alike", nn.ModuleDict({"stage": net()})):
    stage.forward = next(iter(stage.values())).forward
    stage.tied = next(iter(stage.values()))
    train(name, stage, 1)
    with pytest.raises(ft.CheckpointError, match=re.escape("ftctl export --rank N")):
        ft.load_checkpoint(name)
    torch.testing.assert_close(ft.load_checkpoint(name, rank=rank)["model"], stage.state_dict(), rtol=0, atol=0)
    export(Path(name), Path(f"{rank}.safetensors"), "model", None, rank)

average = net()
average[0].bias.data += rank == 0
with ft.Run("averaged", {"model": DistributedDataParallel(net()), "average": average}):
    pass
if rank == 0:
    torch.testing.assert_close(ft.load_checkpoint("averaged")["average"], average.state_dict(), rtol=0, atol=0)
dist.barrier()
os._exit(0)
