"""A compiled model under `Run`, which notes each graph that it has had to compile."""

import hashlib
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

import ft_worker as ft

# `sizes` has each step's batch size. It validates after step 2 and at the end, on another.
settings = {"backend": "inductor", "parallel": "ddp", "sizes": [4] * 6, "kill": None, "pause": None}
settings |= json.loads(sys.argv[1])


def note(kind, **fields):
    row = {"kind": kind, "rank": dist.get_rank(), "attempt": attempt, "step": run.step, **fields}
    with open("notes.jsonl", "a") as file:
        file.write(f"{json.dumps(row)}\n")


def noting(graph, inputs):
    """A backend. The sizes that it notes are None where they are dynamic."""
    values = [node.meta["example_value"] for node in graph.graph.nodes if node.op == "placeholder"]
    (batch,) = (each for each in values if isinstance(each, torch.Tensor) and not isinstance(each, nn.Parameter))
    note("graph", is_training=torch.is_grad_enabled(), size=batch.shape[0] if type(batch.shape[0]) is int else None)
    return graph.forward


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.last(self.first(x).tanh()).square().mean()


dist.init_process_group("gloo")
attempt = int(os.environ.get("FT_SUPERVISOR_ATTEMPT", 0))
torch.manual_seed(0)
net = Net()
net.compile(backend=noting if settings["backend"] == "noting" else settings["backend"])
if settings["parallel"] == "ddp":
    model = nn.parallel.DistributedDataParallel(net)
else:
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + dist.get_rank())
with ft.Run("checkpoints", {"model": model, "optimizer": optimizer}) as run:
    for _ in run.epochs(1):
        for size in run.batches(settings["sizes"]):
            model(torch.randn(size, 8)).backward()
            step = run.step + 1
            if (attempt, step, dist.get_rank()) == (0, settings["kill"], 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if (attempt, step) == (0, settings["pause"]):
                note("paused")
                time.sleep(600)
            optimizer.step()
            optimizer.zero_grad()
            if settings["backend"] == "noting" and step in (2, len(settings["sizes"])):
                with torch.no_grad():
                    net(torch.randn(3, 8))
weights = [getattr(each, "to_local", each.clone)().detach().numpy().tobytes() for each in net.parameters()]
saved = torch.compiler.save_cache_artifacts()
note(
    "done",
    state=hashlib.sha256(b"".join(weights)).hexdigest(),
    misses=counters["inductor"]["fxgraph_cache_miss"] + counters["aot_autograd"]["autograd_cache_miss"],
    hits=counters["inductor"]["fxgraph_cache_hit"],
    own_artifacts=len(torch.compiler.load_cache_artifacts(saved[0]).inductor_artifacts) if saved else 0,
)
os._exit(0)
