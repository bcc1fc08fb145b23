"""The small training that every system does. The scripts beside this file add each one's way of surviving a fault."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from marks import append, stage_done, step_done
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

SAMPLES, BATCH, WIDTH = 1920, 16, 64

parser = argparse.ArgumentParser()
parser.add_argument("--model", choices=["small", "gpt", "100M"], default="small")
parser.add_argument("--save-every", type=int, default=25)
parser.add_argument("--silence", type=float, help="the seconds after which a rank counts as hung")
parser.add_argument("--turn", type=int, help="time this many steps, and then wait for the next turn")
parser.add_argument("--heartbeats", action="store_true", help="send them through NVIDIA's client")
options = parser.parse_args()


def silence(default: float) -> timedelta:
    return timedelta(seconds=options.silence or default)


def _net() -> nn.Module:
    if options.model == "small":
        layers = [nn.Linear(WIDTH, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)]
        return nn.Sequential(*layers)
    if options.model == "gpt":
        sys.path.append(str(Path(__file__).parents[2] / "examples"))
        import char_gpt

        return char_gpt.GPT(100)
    return nn.Sequential(nn.Linear(WIDTH, 2048), *(nn.Linear(2048, 2048) for _ in range(24)))


class Workload:
    def __init__(self, device: torch.device, rank: int) -> None:
        torch.manual_seed(0)
        self.net, self.rank, self._device = _net().to(device), rank, device
        self.optimizer = torch.optim.AdamW(self.net.parameters(), lr=1e-4)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9999)
        self.parts = {"model": self.net, "optimizer": self.optimizer, "scheduler": self.scheduler}
        shape = (SAMPLES, WIDTH)
        self.data = TensorDataset(torch.randint(100, shape) if options.model == "gpt" else torch.randn(shape))
        torch.manual_seed(1 + rank)
        self._turn_pipe, self._turn_began = None, time.perf_counter()

    @property
    def step(self) -> int:
        return self.scheduler.last_epoch

    def wrapped(self, group: dist.ProcessGroup | None = None) -> nn.Module:
        model = nn.parallel.DistributedDataParallel(self.net, process_group=group)
        stage_done("model")
        return model

    def backward(self, model: nn.Module, batch: list[torch.Tensor]) -> None:
        self.optimizer.zero_grad()
        if options.model == "small":
            time.sleep(0.02)  # in place of a GPU's time
        model(batch[0].to(self._device)).square().mean().backward()

    def update(self, size: int, restarts: int = 0) -> None:
        self.optimizer.step()
        self.scheduler.step()
        step_done(self.rank, size, self.step, restarts)
        if options.turn and self.step % options.turn == 0:
            self._wait_for_turn()

    def batches(self, size: int) -> Iterator[list[torch.Tensor]]:
        """Go on from the current step, for ever."""
        sampler = DistributedSampler(self.data, size, self.rank)
        while True:
            epoch, done = divmod(self.step, -(-len(sampler) // BATCH))
            sampler.set_epoch(epoch)
            yield from DataLoader(self.data, BATCH, sampler=list(sampler)[done * BATCH :])

    def state_dict(self) -> dict:
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state: dict) -> None:
        for name, part in self.parts.items():
            part.load_state_dict(state[name])

    def load(self) -> None:
        if os.path.exists("saved.pt"):
            self.load_state_dict(torch.load("saved.pt"))
        stage_done("load")

    def save_if_due(self) -> None:
        if self.rank == 0 and self.step % options.save_every == 0:
            torch.save(self.state_dict(), "saved.tmp")
            os.replace("saved.tmp", "saved.pt")

    def _wait_for_turn(self) -> None:
        append(f"times-{self.rank}", (time.perf_counter() - self._turn_began) / options.turn)
        self._turn_pipe = self._turn_pipe or os.open(f"turn-{self.rank}", os.O_RDONLY)
        os.read(self._turn_pipe, 1)
        self._turn_began = time.perf_counter()
