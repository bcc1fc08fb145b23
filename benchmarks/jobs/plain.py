"""An ordinary torchrun script, which saves with `torch.save` and resumes by hand."""

import process_group
import torch.distributed as dist
from marks import stage_done
from workload import Workload, options, silence

stage_done("script")
device = process_group.join()
# The timeout has a group of its own, since the first one must wait for ranks that start slowly.
group = dist.new_group(timeout=silence(0)) if options.silence and not options.heartbeats else None
stage_done("group")
work, size, client = Workload(device, dist.get_rank()), dist.get_world_size(), None
if options.heartbeats:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    client = RankMonitorClient()
    client.init_workload_monitoring()
if group:
    dist.barrier()
model = work.wrapped(group)
work.load()
for batch in work.batches(size):
    work.backward(model, batch)
    work.update(size)
    if client:
        client.send_heartbeat()
    work.save_if_due()
