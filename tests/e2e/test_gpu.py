"""CUDA and NCCL between ranks. One GPU is enough, since ranks share it as they do in `ftctl selftest`.

The tests that take `settings` also run on the CPU, so that they keep up with the code between runs on a GPU.
"""

import signal

import pytest
import torch

import ft_worker as ft
from ft_worker.snapshot.device import Cuda
from support.harness import FTCTL, RESCUE_ONLY
from support.selftests import table_in

ON_GLOO = pytest.param({"ranks": 3}, id="cpu", marks=pytest.mark.long)
ON_NCCL = pytest.param({"ranks": 3, "backend": "nccl", "device": "cuda"}, id="nccl", marks=pytest.mark.gpu)
ON_GLOO_AND_CUDA = pytest.param({"ranks": 2, "device": "cuda"}, id="gloo-on-cuda", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("settings", [ON_GLOO, ON_NCCL, ON_GLOO_AND_CUDA])


@pytest.fixture
def clean(clean_outcome, settings):
    return clean_outcome(**settings)


@everywhere
def test_a_kill_a_freeze_and_a_stop_are_blamed_rightly_and_end_exact(job, clean, settings):
    faults = "kill:rank=0:step=7,freeze:rank=1:step=11,sigterm:rank=1:step=15"
    job.train("--ft-inject", faults, "--ft-freeze-timeout", 2, **settings).finish(75)
    blamed = [(each["rank"], each["diagnosis"], each["is_certain"]) for each in job.events("fault")]
    assert blamed == [(0, "signal", True), (1, "freeze", True)]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert job.train(**settings).finish().outcome == clean


@everywhere
@pytest.mark.parametrize("fault", ["die()", "die(signal.SIGSTOP)", "raise ValueError"])
def test_a_rank_that_waits_in_a_collective_rescues_the_last_step(job, clean, settings, fault):
    # Records are written only where they take under 1% of a step.
    at = {"before_backward": f"time.sleep(0.2)\nif (rank, attempt, step) == (0, 0, 12): {fault}"}
    flags = *RESCUE_ONLY, "--ft-rescue", "on", "--ft-freeze-timeout", 2
    (resumed,) = job.train(*flags, at=at, save_every=None, **settings).finish().events("resumed")
    assert (resumed["origin"].split()[0], resumed["step"]) == ("rescued", 11)
    assert job.outcome == clean


@everywhere
def test_with_no_rescue_a_snapshot_ends_exact(job, clean, settings):
    job.train("--ft-rescue", "off", "--ft-inject", "exception:rank=1:step=9", save_every=None, **settings).finish()
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"]
    assert job.outcome == clean


@pytest.mark.parametrize("settings", [ON_GLOO, ON_NCCL])
def test_a_rank_that_hangs_in_the_set_up_is_named_and_restarted(job, clean, settings):
    limit = 10 if "backend" in settings else 2  # a healthy start of NCCL must fit
    flags = "--ft-inject", "setup-hang:rank=1", "--max-restarts", 1, "--ft-collective-timeout", limit
    (fault,) = job.train(*flags, **settings).finish().events("fault")
    assert (fault["rank"], fault["diagnosis"], fault["is_certain"]) == (1, "hang", True)
    assert job.outcome == clean


@pytest.mark.parametrize("settings", [ON_NCCL])
def test_a_device_side_assert_is_diagnosed_and_survived(job, clean, settings):
    job.train("--ft-inject", "cuda-error:rank=1:step=7", **settings).finish()
    assert [(each["rank"], each["diagnosis"]) for each in job.events("fault")] == [(1, "cuda_error")]
    assert job.outcome == clean


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("flags", [(), ("--only", "ddp", "--ft-rescue", "on", *RESCUE_ONLY)], ids=["default", "rescue"])
def test_the_self_test_passes_on_nccl(job, flags):
    job.execute("env", *FTCTL, "selftest", *flags).process.wait()  # it has deadlines of its own
    assert job.finish().stdout.splitlines()[-1].startswith("Passed on nccl")
    row = table_in(job.stdout)["DDP", "device-side assert"]
    assert (row["same bits"], row["GPU memory left"]) == ("yes", "0 MB")


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_a_library_that_asks_for_cuda_is_preloaded_and_one_that_uses_it_is_not(job):
    job.install("asks", "import torch; assert torch.cuda.is_available()")
    job.install("uses", "import torch; torch.ones(1, device='cuda')")
    script = "import os, time, asks, uses, torch\nprint(torch.ones(2, device='cuda').sum().item())\n"
    script += "time.sleep(900 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))"
    job.start("--max-restarts", 1, job.write("both.py", script), ranks=1)
    job.wait_for(lambda: job.stdout and job.events("standbys_ready"))
    job.signal_rank(0, signal.SIGKILL)
    assert job.finish().stdout.split() == ["2.0", "2.0"]
    assert [event["module"] for event in job.events("not_preloaded")] == ["uses"], job.explain()


@pytest.mark.gpu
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


@pytest.mark.gpu
def test_state_comes_back_to_its_device_and_loads_on_the_cpu(tmp_path):
    with ft.Run(tmp_path, {"state": {"there": torch.ones(2, device="cuda"), "here": torch.ones(2)}}):
        pass
    expected, state = torch.rand(3, device="cuda"), {}
    with ft.Run(tmp_path, {"state": state}):
        assert (state["there"].device.type, state["here"].device.type) == ("cuda", "cpu")
        assert torch.equal(torch.rand(3, device="cuda"), expected)
    assert ft.load_checkpoint(tmp_path)["state"]["there"].device.type == "cpu"


@pytest.mark.gpu
def test_hangs_and_errors_under_nccl_are_told_apart_and_a_long_kernel_is_left_alone(job):
    script = """
        import os, torch, torch.distributed as dist
        attempt, x = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.ones(4, device="cuda")
        dist.init_process_group("nccl")
        torch.cuda._sleep(1)
        dist.all_reduce(x)
        torch.optim.SGD([x], 0.1).step()
        if attempt == 0:
            torch.cuda._sleep(10**12)  # the collective waits behind it, and the CPU spins
            dist.all_reduce(x)
        if attempt == 1:
            os.read(os.pipe()[0], 1)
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


@pytest.mark.gpu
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
