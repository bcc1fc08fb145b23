"""The workload under `Run`."""

import process_group
import torch.distributed as dist
from marks import stage_done
from torch.utils.data import DataLoader
from workload import BATCH, Workload, options

import ft_worker as ft

stage_done("script")
device = process_group.join()
stage_done("group")
work, size = Workload(device, dist.get_rank()), dist.get_world_size()
model = work.wrapped()
loader = DataLoader(work.data, BATCH, sampler=ft.ResumableDistributedSampler(work.data))
with ft.Run("checkpoints", work.parts | {"model": model}, save_every=options.save_every) as run:
    stage_done("load")
    for _ in run.epochs(10**6):
        for batch in run.batches(loader):
            work.backward(model, batch)
            work.update(size)
