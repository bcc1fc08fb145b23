"""CUDA. One GPU is enough: NCCL has one rank, and several ranks share the GPU through gloo."""

import signal

import pytest
import torch

import ft_worker as ft
from ft_worker.snapshot.device import Cuda
from support.harness import RESCUE_ONLY

pytestmark = pytest.mark.gpu
LAYOUTS = [{"ranks": 1, "backend": "nccl", "device": "cuda"}, {"ranks": 2, "backend": "gloo", "device": "cuda"}]


@pytest.mark.parametrize("settings", LAYOUTS, ids=lambda each: each["backend"])
def test_a_warm_restart_and_a_stop_on_cuda_end_exact(job, clean_outcome, settings):
    at = {"after_step": "if (rank, attempt, step) == (0, 0, 7): die()\nif step == 14: die(signal.SIGTERM)"}
    job.train(at=at, **settings).finish(75)
    assert [event["is_warm"] for event in job.events("attempt_started")] == [True, True]
    assert job.train(**settings).finish().outcome == clean_outcome(**settings)


@pytest.mark.parametrize("settings", LAYOUTS, ids=lambda each: each["backend"])
def test_a_rescue_and_a_snapshot_on_cuda_end_exact(make_job, clean_outcome, settings):
    at = {"before_backward": "time.sleep(0.2)\nif (rank, attempt, step) == (0, 0, 9): raise ValueError"}
    for origin, flags in {"rescued": (*RESCUE_ONLY, "--ft-rescue", "on"), "snapshot": ("--ft-rescue", "off")}.items():
        job = make_job(origin).train(*flags, at=at, save_every=None, **settings).finish()
        assert job.events("resumed")[0]["origin"].startswith(origin)
        assert job.outcome == clean_outcome(**settings)


def test_the_side_stream_copies_while_the_main_one_is_stuck_and_an_event_is_not_reached():
    device, source, target = Cuda(torch.device("cuda", 0)), torch.ones(4, device="cuda"), torch.zeros(4)
    source += 0  # loading a kernel waits for the device
    torch.cuda._sleep(1)
    device.synchronize()
    torch.cuda._sleep(5 * 10**9)
    has_begun = device.record_event()
    source += 1
    with device.side_stream():
        target.copy_(source, non_blocking=True)
    assert (target.tolist(), has_begun()) == ([1] * 4, False)
    device.synchronize()
    assert has_begun()


def test_a_library_that_asks_for_cuda_is_preloaded_and_one_that_uses_it_is_not(job):
    job.install("asks", "import torch; assert torch.cuda.is_available()")
    job.install("uses", "import torch; torch.ones(1, device='cuda')")
    script = "import os, time, asks, uses, torch\nprint(torch.ones(2, device='cuda').sum().item())\n"
    job.start(
        job.write("both.py", script + "time.sleep(900 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))"), ranks=1
    )
    job.wait_for(lambda: job.stdout and job.events("standbys_ready"))
    job.signal_rank(0, signal.SIGKILL)
    assert job.finish().stdout.split() == ["2.0", "2.0"]
    assert [event["module"] for event in job.events("not_preloaded")] == ["uses"], job.explain()


def test_a_restart_finds_the_memory_of_the_old_rank_free(job):
    script = """
        import os, torch
        block = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.6), dtype=torch.uint8, device="cuda")
        print(block.numel())
        if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) < 3:
            os.kill(os.getpid(), 9)
    """
    sizes = list(
        map(int, job.start("--max-restarts", 10, job.write("fills.py", script), ranks=1).finish().stdout.split())
    )
    assert len(sizes) == 4
    assert min(sizes) > 0.9 * sizes[0]


def test_state_comes_back_to_its_device_and_loads_on_the_cpu(tmp_path):
    with ft.Run(tmp_path, {"state": {"there": torch.ones(2, device="cuda"), "here": torch.ones(2)}}):
        pass
    expected, state = torch.rand(3, device="cuda"), {}
    with ft.Run(tmp_path, {"state": state}):
        assert (state["there"].device.type, state["here"].device.type) == ("cuda", "cpu")
        assert torch.equal(torch.rand(3, device="cuda"), expected)
    assert ft.load_checkpoint(tmp_path)["state"]["there"].device.type == "cpu"


def test_hangs_and_errors_under_nccl_are_told_apart_and_a_long_kernel_is_left_alone(job):
    script = """
        import os, time, torch, torch.distributed as dist
        attempt, x = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.ones(4, device="cuda")
        dist.init_process_group("nccl")
        torch.cuda._sleep(1)
        dist.all_reduce(x)
        torch.optim.SGD([x], 0.1).step()
        if attempt == 0:
            torch.cuda._sleep(10**12)  # the collective waits behind it, and the CPU spins
            dist.all_reduce(x)
        if attempt == 1:
            time.sleep(900)
        if attempt == 2:
            x = x[torch.tensor([9], device="cuda")]
        torch.cuda._sleep(10**10)
        x.sum().item()
        dist.destroy_process_group()
    """
    limits = "--ft-collective-timeout", 2, "--ft-idle-timeout", 3
    faults = job.start("--max-restarts", 10, *limits, job.write("nccl.py", script), ranks=1).finish().events("fault")
    assert [(each["diagnosis"], each["timeout"] and each["timeout"]["kind"]) for each in faults] == [
        ("hang", "collective"),
        ("hang", "idle"),
        ("cuda_error", None),
    ]
    assert faults[0]["ranks"][0]["pending"][0]["name"] == "nccl:all_reduce"


def test_a_rank_whose_nccl_waits_block_is_not_taken_to_be_waiting(job):
    script = """
        import hashlib, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        dist.all_reduce(torch.ones(4, device="cuda"))
        hashlib.pbkdf2_hmac("sha256", b"", b"", 3 * 10**7)  # one long call, in which the stack stands still
        dist.destroy_process_group()
    """
    job.env["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    assert (
        job.start("--ft-collective-timeout", 1, job.write("blocks.py", script), ranks=1).finish().events("fault") == []
    )
