"""The workload under `Run`."""

import ranks
import torch.distributed as dist
from torch.utils.data import DataLoader
from workload import BATCH, Workload, options, reach

import ft_worker as ft

reach("script")
device = ranks.join()
reach("group")
work, size = Workload(device, dist.get_rank()), dist.get_world_size()
model = work.wrapped()
loader = DataLoader(work.data, BATCH, sampler=ft.ResumableDistributedSampler(work.data))
with ft.Run("checkpoints", work.parts | {"model": model}, save_every=options.save_every) as run:
    reach("load")
    for _ in run.epochs(10**6):
        for batch in run.batches(loader):
            work.learn(model, batch)
            work.update(size)
