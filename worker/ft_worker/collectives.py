"""The default process group, for code that must also run without one."""

import os

import torch.distributed as dist


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if has_group() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if has_group() else int(os.environ.get("WORLD_SIZE", 1))


def uses_nccl() -> bool:
    return has_group() and "nccl" in dist.get_backend_config() and dist.is_nccl_available()
