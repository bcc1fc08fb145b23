"""A training with a slow set-up and a large state. The scripts `large_*.py` add each system's way of surviving a fault.

Sleep stands for reading the data, and in each step for the time in which the CPU waits for a GPU.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from marks import append, digest_if_wanted, stage_done, step_done
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, BATCH, DEPTH, STEPS = 2, 2, 8, 100

parser = argparse.ArgumentParser()
parser.add_argument("--save-at", type=int, help="the step after which a script that saves by itself does so")
parser.add_argument("--megabytes", type=int, required=True, help="of the weights and AdamW's two moments")
parser.add_argument("--setup-seconds", type=float, default=0)
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--setup-first", action="store_true", help="read the data and build the model before the group")
parser.add_argument("--fsdp2", action="store_true")
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()


class Layer(nn.Linear):
    """Inside DDP, `torch.compile` would skip a model that has only torch's own modules."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.dropout(super().forward(inputs).tanh(), 0.1)


def set_up() -> tuple[TensorDataset, nn.Sequential]:
    time.sleep(options.setup_seconds)
    torch.manual_seed(0)
    width = round((options.megabytes * 10**6 / (3 * 4 * DEPTH)) ** 0.5)
    data = TensorDataset(*torch.randn(2, STEPS * RANKS * BATCH, width))
    stage_done("setup")
    net = nn.Sequential(*(Layer(width, width) for _ in range(DEPTH)))
    stage_done("model")
    return data, net


def wait_for_the_gpu() -> None:
    """It sleeps in short pieces, since an in-process restart can interrupt the script only between two calls."""
    until = time.monotonic() + options.step_seconds
    while (left := until - time.monotonic()) > 0:
        time.sleep(min(left, 0.02))


def note_compiler_runs(event: str, arguments: tuple) -> None:
    """torch also starts the compiler to ask for its version, and to preprocess a header for its hash."""
    if event == "subprocess.Popen" and "-o" in (command := list(map(str, arguments[1]))) and "-E" not in command:
        append("compiled", time.monotonic(), "file")


class Training:
    def __init__(self, join: Callable[[], torch.device], early: tuple[TensorDataset, nn.Sequential] | None) -> None:
        """`early` is the result of a set-up that has come before the group."""
        self._device = join()
        dist.barrier()
        stage_done("group")
        self._data, self._net = early or set_up()
        self._net.to(self._device)
        self.rank = dist.get_rank()
        self.model = self._sharded() if options.fsdp2 else self._replicated()
        self._forward = torch.compile(self.model) if options.compile else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=not options.fsdp2)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        self._random = torch.cuda if self._device.type == "cuda" else torch
        self._graphs_compiled = 0
        torch.manual_seed(1 + self.rank)
        if options.compile:
            sys.addaudithook(note_compiler_runs)
        stage_done("wrap")

    def _replicated(self) -> nn.Module:
        return nn.parallel.DistributedDataParallel(self._net, gradient_as_bucket_view=True)

    def _sharded(self) -> nn.Module:
        mesh = dist.device_mesh.init_device_mesh(self._device.type, (RANKS,))
        for each in (*self._net, self._net):
            fully_shard(each, mesh=mesh)
        return self._net

    def loader(self, steps_done: int = 0) -> DataLoader:
        """It has a generator of its own, or a resumed script would draw once more from the global one."""
        data = TensorDataset(*self._data[steps_done * RANKS * BATCH :])
        return DataLoader(data, BATCH, sampler=DistributedSampler(data, shuffle=False), generator=torch.Generator())

    def step(self, batch: list[torch.Tensor], restarts: int = 0) -> None:
        inputs, targets = (each.to(self._device) for each in batch)
        self.optimizer.zero_grad()
        wait_for_the_gpu()
        loss = nn.functional.mse_loss(self._forward(inputs), targets)
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        dist.all_reduce(loss.detach())
        if options.compile:
            self._note_compiled_graphs()
        step_done(self.rank, RANKS, self.scheduler.last_epoch, restarts)
        digest_if_wanted(self.rank, self.scheduler.last_epoch, self._net)

    def _note_compiled_graphs(self) -> None:
        counts = torch._dynamo.utils.counters["inductor"]
        while self._graphs_compiled < counts["fxgraph_cache_miss"] + counts["fxgraph_cache_bypass"]:
            append("compiled", time.monotonic(), "graph")
            self._graphs_compiled += 1

    def resume_and_train(self, restarts: int = 0, after_step: Callable[[], object] = int) -> None:
        """This is the loop of a script that saves and resumes by itself. Each rank saves what no other has."""
        if os.path.exists("saved-0.pt"):
            state = torch.load("saved-0.pt", mmap=True) | torch.load(f"saved-{self.rank}.pt", mmap=True)
            for name, part in self.parts.items():
                part.load_state_dict(state[name])
            self._random.set_rng_state(state["random"])
        stage_done("load")
        for batch in self.loader(self.scheduler.last_epoch):
            self.step(batch, restarts)
            after_step()
            if self.scheduler.last_epoch == options.save_at:
                self._save()

    def _save(self) -> None:
        own = self.parts if options.fsdp2 or self.rank == 0 else {}
        state = {name: part.state_dict() for name, part in own.items()} | {"random": self._random.get_rng_state()}
        torch.save(state, f"saving-{self.rank}.pt")
        os.replace(f"saving-{self.rank}.pt", f"saved-{self.rank}.pt")
