"""A whole self-test on one GPU, with stand-ins for NVML, CUDA and NCCL."""

import os

import pytest
import torch

from support.ftctl import ftctl
from support.selftests import table_in

# The ranks train on gloo. The assert leaves its memory behind.
POSES_AS_CUDA = """
    import os

    def use_gloo(dist):
        plain = dist.init_process_group
        dist.init_process_group = lambda backend, device_id: plain({"nccl": "gloo"}[backend])

    def assert_on_the_cpu(actions):
        plain, actions.why_impossible = actions.perform, lambda kind: ""
        def perform(fault):
            if fault.kind == "cuda-error":
                open("held", "w").close()
                raise RuntimeError("CUDA error: device-side assert triggered")
            plain(fault)
        actions.perform = perform

    if "FT_SUPERVISOR_SOCKET" in os.environ:
        from ft_worker.startup.import_callbacks import when_imported
        when_imported("torch.distributed", use_gloo)
        when_imported("ft_supervisor.selftest.nccl", lambda nccl: setattr(nccl, "take_gpu", lambda: None))
        when_imported("ft_worker.faults.actions", assert_on_the_cpu)
"""


class Gpu:
    mode = 0
    unowned = property(lambda _: 2**32 * os.path.exists("held"))
    by_pid = property(lambda _: {1: 2**33} if os.path.exists("stdout") else {})  # a neighbour


@pytest.mark.long
def test_memory_that_an_assert_leaves_on_the_gpu_fails_its_row(job, forked_launches, nvml, monkeypatch):
    nvml[:] = [Gpu()]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    job.customize_ranks(POSES_AS_CUDA)
    output = ftctl("selftest", "--only", "ddp", "--ft-freeze-timeout", 1, exit_code=1).stdout
    assert "3 ranks on 1 GPU of 1 node" in output
    assert "Ranks share a GPU" in output
    left = {fault: row["GPU memory left"] for (_, fault), row in table_in(output).items()}
    assert {fault: each for fault, each in left.items() if each != "0 MB"} == {"device-side assert": "4096 MB"}
    assert output.splitlines()[-2] == "DDP, device-side assert: it left 4096 MB in use on the GPUs."
