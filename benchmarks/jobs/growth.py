"""Measures one cost that must grow no faster than the job, and reports it beside torch's own. It needs no launcher."""

import contextlib
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import xxhash
from marks import append

import ft_worker as ft

ROUNDS, RANKS = 5, 8
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
parts = {"model": model, "optimizer": optimizer}


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    """It takes the CPU time of all threads. `torch.save` does not wait for the disk, and a checkpoint does."""
    began = time.process_time()
    yield
    append("report", name, time.process_time() - began)


def train() -> None:
    model(torch.ones(4)).sum().backward()
    optimizer.step()


def history(entries: int) -> None:
    log = {"history": [{"step": step, "loss": 1 / (step + 1), "lr": 1e-3} for step in range(entries)]}
    with ft.Run("checkpoints", parts | {"log": log}, save_every=None) as run:
        for step in run.steps(ROUNDS):
            train()
            log["history"].append({"step": entries + step, "loss": 0.0, "lr": 1e-3})
            with timed("their-seconds"):
                torch.save(log, "plain.pt")
            with timed("our-seconds"):
                path = Path(run.save(wait=True))
    append("report", "their-bytes", os.path.getsize("plain.pt"))
    append("report", "our-bytes", sum(each.stat().st_size for each in path.rglob("*")))


def many_checkpoints(count: int) -> None:
    """The older checkpoints are links to the files of a real one, each with a valid manifest of its own."""
    with ft.Run("checkpoints", parts, save_every=None) as run:
        for _ in run.steps(count):
            train()
    (real,) = Path("checkpoints").glob("step-*")
    fields = json.loads((real / "manifest.json").read_text())
    del fields["checksum"]
    for step in range(1, count):
        copy = real.with_name(f"step-{step:08d}")
        shutil.copytree(real, copy, ignore=shutil.ignore_patterns("manifest.json"), copy_function=os.link)
        fields |= {"step": step, "is_permanent": True}
        checksum = xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
        (copy / "manifest.json").write_text(json.dumps(fields | {"checksum": checksum}))
    with ft.Run("checkpoints", parts, save_every=None, keep_every=10**9) as run:
        for _ in run.steps(run.step + 3 * ROUNDS):
            train()
            with timed("our-seconds"):
                run.save(wait=True)
    names = [each.name for each in Path("checkpoints").glob("step-*")]
    assert len(names) >= count and not any("damaged" in each for each in names), "the checkpoints were not kept"


def memory(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def sampler(samples: int) -> None:
    """Ours comes first, since the peak of a process only rises."""
    before = memory("VmRSS")
    for name, kind in (("our", ft.ResumableDistributedSampler), ("their", torch.utils.data.DistributedSampler)):
        drawn = sum(1 for _ in kind(range(samples), RANKS, 0))
        assert drawn == samples // RANKS
        append("report", f"{name}-bytes", (memory("VmHWM") - before) / samples)


{"history": history, "checkpoints": many_checkpoints, "sampler": sampler}[sys.argv[1]](int(sys.argv[2]))
