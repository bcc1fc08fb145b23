"""What a rank writes down for the benchmark: a line in `steps` for each step, and one in `stages` for each stage."""

import os
import time

import torch
import xxhash


def append(name: str, *words: object) -> None:
    with open(name, "a") as file:
        file.write(f"{' '.join(map(str, words))}\n")


def stage_done(stage: str) -> None:
    append("stages", time.monotonic(), os.getpid(), stage)


def step_done(rank: int, size: int, number: int, restarts: int = 0) -> None:
    """`restarts` counts those that this process has lived through."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    append("steps", time.monotonic(), os.getpid(), restarts, rank, size, number)


def digest_if_wanted(rank: int, number: int, model: torch.nn.Module) -> None:
    """The benchmark asks for a line in `digests` at each step by making the file `wants-digests`."""
    if os.path.exists("wants-digests"):
        digest = xxhash.xxh3_128()
        for each in map(torch.Tensor.detach, model.parameters()):
            digest.update((each.to_local() if hasattr(each, "to_local") else each).cpu().numpy())
        append("digests", number, rank, digest.hexdigest())
