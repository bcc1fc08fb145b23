"""The flight recorder, a set-up and a CUDA graph under real NCCL, on both of torch's backends. One GPU is enough."""

import pytest
import torch

pytestmark = pytest.mark.gpu
QUICK = ("--max-restarts", 1, "--ft-collective-timeout", 5, "--ft-stall-warning", 5, "--ft-gap-factor", 1)
START = """
import os, time, torch, torch.distributed as dist
from ft_supervisor.selftest.nccl import take_gpu
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    os._exit(0)
rank, device = int(os.environ["RANK"]), take_gpu()
x = torch.ones(4, device=device)
dist.init_process_group("nccl", device_id=device)
for _ in range(3):
    dist.all_reduce(x)
torch.cuda.synchronize()
"""


@pytest.fixture(params=["nccl", "nccl2"])
def fault_of(request, job):
    """Return a function that runs the lines after `START` on two ranks, and returns their fault."""
    if request.param == "nccl2" and torch.__version__ < "2.15":
        pytest.skip("nccl2 has a flight recorder from torch 2.15")
    job.env["TORCH_DIST_USE_NCCL2"] = str(int(request.param == "nccl2"))

    def run(*lines, flags=()):
        (fault,) = job.start(*QUICK, *flags, job.write("nccl.py", START + "\n".join(lines))).finish().events("fault")
        assert job.events("warning") == []
        return fault

    run.backend = request.param
    return run


def test_the_flight_recorder_shows_who_waits_for_whom(fault_of):
    lines = "time.sleep(900 * rank)", "dist.all_reduce(x)", "x.sum().item()"
    fault = fault_of(*lines, flags=("--ft-idle-timeout", 10))
    assert (fault["rank"], fault["diagnosis"], fault["is_certain"]) == (1, "hang", True)
    assert [each["name"] for each in fault["ranks"][0]["pending"]] == [f"{fault_of.backend}:all_reduce"]
    assert any("libcuda" in library for library, _ in fault["ranks"][0]["threads"][0]["native"])


def test_a_group_that_one_rank_never_joins_is_restarted(fault_of):
    fault = fault_of("dist.all_reduce(x, group=None if rank else dist.new_group())", "x.sum().item()")
    assert (fault["cause"], fault["timeout"]["kind"]) == ("hang", "collective")


def test_a_collective_in_a_graph_that_one_rank_leaves_out_is_restarted(fault_of):
    capture = "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): dist.all_reduce(x)"
    fault = fault_of(capture, "for _ in range(3 + rank): graph.replay()", "x.sum().item()", "dist.barrier()")
    assert fault["cause"] == "hang" and fault["ranks"][1]["waits_in"] == "CUDA"


def test_a_lost_connection_is_no_hang(fault_of):
    lines = [
        "import psutil, socket",
        "for each in psutil.Process().net_connections('tcp') * rank:",
        "    if each.raddr and each.raddr.port != int(os.environ['MASTER_PORT']):",
        "        socket.socket(fileno=os.dup(each.fd)).shutdown(socket.SHUT_RDWR)",
        "dist.all_reduce(x)",
        "x.sum().item()",
    ]
    fault = fault_of(*lines, flags=("--redirects", 2, "--ft-collective-timeout", 50))
    assert fault["diagnosis"] in ("nccl_error", "exception") and not fault["is_certain"]
