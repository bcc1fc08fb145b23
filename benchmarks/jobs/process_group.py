"""Joins the process group: on CUDA where there is a GPU, and with NCCL where each rank has its own."""

import os

import torch
import torch.distributed as dist


def join() -> torch.device:
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return torch.device("cuda" if gpus else "cpu")
