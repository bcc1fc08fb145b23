"""An unchanged job on gloo that does what only NCCL would. In its first attempt it runs the function that is named."""

import ctypes
import datetime
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

rank = int(os.environ["RANK"])


def spin(*_, **__):
    while True: pass  # in spin  # noqa: E701  # fmt: skip


def spin_with_the_gil(*_, **__):
    sum(range(10**15))


def replace_on(ranks, owner, name, replacement=spin):
    if rank in ranks:
        setattr(owner, name, replacement)


def join():
    dist.init_process_group("gloo", timeout=datetime.timedelta(hours=2) if "patient" in sys.argv else None)


def join_as_nccl():
    """The backend gets NCCL's name, and its records come from NCCL's recorder."""
    join()
    c10d, dump = torch._C._distributed_c10d, torch._C._distributed_c10d._dump_fr_trace_json
    c10d._dump_nccl_trace_json = lambda **options: dump(**options).replace(b"gloo:", b"nccl:")
    c10d._dump_fr_trace_json = lambda **_: '{"pg_status": {}}'
    dist.ProcessGroupGloo.name = lambda _: "nccl"
    dist.barrier()


def one_spins_in_init(how=spin):
    replace_on([1], distributed_c10d, "_new_process_group_helper", how)
    join()


def one_holds_the_gil_in_init():
    one_spins_in_init(spin_with_the_gil)


def all_spin_in_init():
    replace_on([0, 1], distributed_c10d, "_new_process_group_helper")
    join()


def one_spins_in_new_group():
    join()
    replace_on([1], distributed_c10d, "_new_process_group_helper")
    dist.new_group()


def one_spins_in_a_mesh():
    join()
    replace_on([1], distributed_c10d, "_new_process_group_helper")
    init_device_mesh("cpu", (1, 2))


def one_spins_in_ddp():
    join()
    replace_on([1], dist, "_verify_params_across_processes")
    torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))


def one_spins_in_its_first_collective():
    join()
    replace_on([1], dist.ProcessGroup, "allreduce")
    dist.all_reduce(torch.ones(1))


def one_spins_in_init_for_an_idle_peer():
    if rank == 1:
        time.sleep(900)
    all_spin_in_init()


def one_spins_in_its_first_collective_for_an_idle_peer():
    join()
    if rank == 1:
        time.sleep(900)
    replace_on([0], dist.ProcessGroup, "barrier")
    dist.barrier()


def one_spins_in_init_for_a_busy_peer():
    helper = distributed_c10d._new_process_group_helper

    def connect(*arguments, **options):
        while not os.path.exists("go"):
            pass
        return helper(*arguments, **options)

    while rank == 1 and not os.path.exists("go"):
        pass
    replace_on([0], distributed_c10d, "_new_process_group_helper", connect)
    join()


def all_wait_for_a_graph():
    """They run healthy replays until the test says so. Then one never ends."""
    join_as_nccl()
    torch.cuda.graph.default_capture_stream = object()
    synchronize = ctypes.CDLL(os.path.abspath("libcuda.so.1")).cuStreamSynchronize
    while True:
        synchronize(-1 if os.path.exists("go") else 20)


def the_network_fails():
    join_as_nccl()
    replace_on([1], dist.ProcessGroupGloo, "get_error", lambda _: torch._C._distributed_c10d.ErrorType.COMM_ERROR)
    time.sleep(900) if rank == 0 else dist.barrier()


def the_watchdog_meets_a_cuda_error():
    if rank == 1:
        start = "[PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with exception"
        print(f"  what():  {start}: CUDA error: device-side assert triggered\nframe #0", file=sys.stderr, flush=True)
        os.abort()
    time.sleep(900)


def the_watchdog_of_nccl2_meets_a_cuda_error():
    if rank == 1:
        lines = [
            "CUDA error during end event query: CUDA error: device-side assert triggered",
            "Aborting process on rank 1 due to error - timeout watchdog detected operation error",
        ]
        print(*(f"[TC][rank=1][name=0] {each}" for each in lines), sep="\n", file=sys.stderr, flush=True)
        os.abort()
    time.sleep(900)


def two_disagree_in_a_mesh():
    join()
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.barrier(mesh["tp"].get_group()) if rank == 3 else dist.all_reduce(torch.ones(1), group=mesh["tp"].get_group())
    dist.all_reduce(torch.ones(1), group=mesh["dp"].get_group())


if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    globals()[sys.argv[1]]()
os._exit(0)
