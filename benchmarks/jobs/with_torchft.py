"""The workload under torchft, with each rank as a replica group of its own. A new one gets its state from a peer."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from workload import Workload, silence

rank, most = int(os.environ["REPLICA"]), int(os.environ["ACTIVE"])
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
work = Workload(torch.device("cpu"), rank)
manager = torchft.Manager(
    torchft.ProcessGroupGloo(timeout=silence(600)),
    work.load_state_dict,
    work.state_dict,
    min_replica_size=1,
    timeout=silence(600),
    quorum_timeout=timedelta(minutes=10),
    rank=0,
    world_size=1,
    store_addr="127.0.0.1",
    store_port=store.port,
    replica_id=f"replica_{rank}",
    hostname="127.0.0.1",
)
restarts = size = 0
for batch in work.batches(most):
    manager.start_quorum()
    work.backward(work.net, batch)
    # With its DistributedDataParallel, a survivor fails an assertion if its peer dies inside gloo's all-reduce.
    gradients = [each.grad for each in work.net.parameters()]
    manager.allreduce(flat := parameters_to_vector(gradients)).wait()
    vector_to_parameters(flat, gradients)
    if manager.should_commit():
        restarts, size = restarts + (size != manager.num_participants()), manager.num_participants()
        work.update(size, restarts)
        work.save_if_due()
