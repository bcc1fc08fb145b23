"""The default process group, for code that must also run without one."""

import json
import os
from typing import Any

import torch
import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if has_group() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


def all_gather_json(value: Any) -> list[Any]:
    """Return every rank's `value`. Unlike torch's object collectives, it unpickles nothing."""
    if not has_group():
        return [value]
    payload = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    longest = torch.tensor([len(payload)], device=_device())
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    mine = torch.full((int(longest),), ord(" "), dtype=torch.uint8, device=_device())
    mine[: len(payload)] = payload
    everyone = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(everyone, mine)
    return [json.loads(theirs.cpu().numpy().tobytes()) for theirs in everyone]


def broadcast_int(value: int) -> int:
    """Return rank 0's `value`."""
    tensor = torch.tensor([value], device=_device())
    dist.broadcast(tensor, src=0)
    return int(tensor)


def _device() -> torch.device:
    types = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    return torch.device("cpu" if "cpu" in types else types[0])
