"""Hangs and errors that only NCCL has, acted out on gloo with real spins. `test_nccl_hangs.py` has them on a GPU."""

import os
import shutil
import subprocess
import time

import pytest

from support.harness import FTCTL, JOBS, LAUNCHER

LIKE_NCCL = JOBS / "like_nccl.py"
COLLECTIVE = 0.5
SETUP = 3 * COLLECTIVE
QUICK = ("--max-restarts", 1, "--ft-collective-timeout", COLLECTIVE, "--ft-gap-factor", 1, "--monitor-interval", 0.2)
WARNS = ("--ft-stall-warning", 1)
ON = ("--ft-time-nccl-waits", "on")
CUDA = """
#include <time.h>
void cuStreamSynchronize(int ms) { for (clock_t end = clock() + ms * 1000; ms < 0 || clock() < end;); }
"""


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def verdict(job):
    (fault,) = job.finish().events("fault")
    return fault["rank"], fault["diagnosis"], fault["is_certain"], fault["timeout"] and fault["timeout"]["kind"]


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ("one_spins_in_init", (1, "hang", True, "collective")),
        ("one_spins_in_its_first_collective", (1, "hang", True, "collective")),
        long("one_holds_the_gil_in_init", (1, "hang", True, "collective")),
        long("all_spin_in_init", (0, "hang", False, "collective")),
        long("one_spins_in_new_group", (1, "hang", True, "collective")),
        long("one_spins_in_a_mesh", (1, "hang", True, "collective")),
        long("one_spins_in_ddp", (1, "hang", True, "collective")),
        long("one_spins_in_init_for_an_idle_peer", (1, "hang", True, "setup")),
    ],
)
def test_a_rank_that_spins_in_a_groups_setup_is_restarted(job, what, expected):
    assert verdict(job.start(*QUICK, LIKE_NCCL, what)) == expected


@pytest.mark.long
def test_it_is_restarted_with_default_limits(job):
    job.start("--max-restarts", 1, LIKE_NCCL, "one_spins_in_init").wait_for_event("stall")
    assert verdict(job) == (1, "hang", True, "collective")


@pytest.mark.long
def test_it_is_restarted_on_several_nodes(nodes):
    nodes.will_run("--nnodes", 2, *QUICK, LIKE_NCCL, "one_spins_in_init")
    assert [verdict(each) for each in nodes.begin("a", "b")] == [(1, "hang", True, "collective")] * 2


def test_a_rank_that_spins_in_a_setup_for_a_busy_peer_is_left_alone(job):
    job.start(*QUICK, *WARNS, LIKE_NCCL, "one_spins_in_init_for_a_busy_peer").wait_for_event("stall")
    time.sleep(SETUP)  # in which a hang would be restarted
    assert job.go_on().finish().events("fault") == []


@pytest.mark.long
@pytest.mark.parametrize("where", ["init", "its_first_collective"])
def test_it_is_left_alone_for_an_idle_peer_if_the_script_has_set_a_long_timeout(job, where):
    job.start(*QUICK, *WARNS, LIKE_NCCL, f"one_spins_in_{where}_for_an_idle_peer", "patient").wait_for_event("stall")
    time.sleep(15 * SETUP)  # in which it would be restarted under torch's default timeout
    assert job.events("fault") == []


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_cuda_graph_that_never_ends_is_told_from_a_loop_of_replays(job):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", "libcuda.so.1", job.write("cuda.c", CUDA)], cwd=job.folder, check=True
    )
    job.start(*QUICK, *WARNS, LIKE_NCCL, "all_wait_for_a_graph").wait_for_event("stall")
    time.sleep(2 * SETUP)  # in which a hang would be restarted
    assert job.events("fault") == []
    assert verdict(job.go_on()) == (0, "hang", False, "collective")
    assert [each["waits_in"] for each in job.events("fault")[0]["ranks"]] == ["CUDA"] * 2


def test_an_error_of_the_network_is_no_hang_and_is_not_waited_out(job):
    job.start("--max-restarts", 1, "--ft-stall-warning", 10, LIKE_NCCL, "the_network_fails")
    assert verdict(job) == (1, "nccl_error", False, None)
    assert "NCCL reports an error on rank 1 (" in job.stderr and "It may be a victim" in job.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "value"), [("TORCH_NCCL_BLOCKING_WAIT", "1"), ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")]
)
def test_an_error_that_no_watchdog_will_act_on_is_left_to_the_script(job, name, value):
    job.env[name] = value
    job.start("--max-restarts", 1, "--ft-idle-timeout", 3, LIKE_NCCL, "the_network_fails")
    assert verdict(job)[1::2] == ("hang", "idle")


@pytest.mark.parametrize("what", ["the_watchdog_meets_a_cuda_error", "the_watchdog_of_nccl2_meets_a_cuda_error"])
def test_the_watchdogs_last_words_are_read_from_a_ranks_log(job, what):
    job.start("--max-restarts", 1, "--redirects", 2, LIKE_NCCL, what)
    assert verdict(job) == (1, "cuda_error", True, None)


def test_a_mismatch_in_one_group_of_a_mesh_is_not_blamed_on_the_ranks_that_wait_behind_it(job):
    assert verdict(job.start(*QUICK, LIKE_NCCL, "two_disagree_in_a_mesh", ranks=4)) == (
        3,
        "mismatch",
        False,
        "collective",
    )


def test_a_hangs_report_has_native_frames_below_the_scripts_own_line(job):
    script = "import ctypes, os\nclass Data:\n    def load(): ctypes.CDLL(None).pause()\n"
    script += "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': Data.load()"
    (fault,) = (
        job.start("--max-restarts", 1, "--ft-idle-timeout", 1, job.write("waits.py", script), ranks=1)
        .finish()
        .events("fault")
    )
    assert fault["place"].endswith("waits.py:3 in load")
    library, function = fault["ranks"][0]["threads"][0]["native"][-1]
    assert library.startswith("libc") and "pause" in function
    assert f"rank 0 is in native code: {function} ({library}), from" in job.stderr
    assert f"In {library}: {function}" in (job.folder / "logs" / "stacks.txt").read_text()
    assert f"In {library}: {function}" in job.execute(*FTCTL, "report", "logs").finish().stdout


def test_py_spys_refusal_is_reported_once(job):
    """No other process may trace one that is not dumpable, unless it has the capability to trace all."""
    script = "import ctypes, os\nif os.environ['TORCHELASTIC_RESTART_COUNT'] < '2':\n    libc = ctypes.CDLL(None)\n"
    script += "    libc.prctl(4, 0, 0, 0, 0), libc.pause()"
    without = ["setpriv", "--bounding-set=-sys_ptrace"] * (os.geteuid() == 0)
    flags = "--max-restarts", 2, "--ft-idle-timeout", 1, "--ft-warm-start", "off"
    job.start(*flags, job.write("waits.py", script), launcher=[*without, *LAUNCHER]).finish()
    (warning,) = job.events("warning")
    assert "py-spy cannot read the ranks (" in warning["text"] and len(job.events("fault")) == 2


@pytest.mark.parametrize(
    ("backend", "flags", "is_timed"), [("gloo", (), True), ("nccl", (), False), ("nccl", ON, True)]
)
def test_torchs_waits_are_patched_under_nccl_only_on_request(job, backend, flags, is_timed):
    script = f"""
        import torch, torch.distributed as dist
        dist.Backend.register_backend("like_nccl", dist.ProcessGroupGloo, devices=["cpu"])
        dist.init_process_group("{backend}".replace("nccl", "like_nccl"))
        ddp = torch.nn.parallel.DistributedDataParallel
        print([hasattr(each, "__wrapped__") for each in (dist.Work.wait, ddp._lazy_init, ddp._sync_buffers)])
    """
    assert job.start(*flags, job.write("waits.py", script), ranks=1).finish().stdout == f"{[is_timed] * 3}\n"


@pytest.mark.long
def test_a_flight_recorder_that_stays_empty_is_warned_of(job):
    script = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier(), dist.barrier()
        while not os.path.exists("go"): time.sleep(0.01)
    """
    job.env["TORCH_FR_BUFFER_SIZE"] = "0"
    warning = job.start(*WARNS, job.write("blind.py", script), ranks=1).wait_for_event("warning")
    assert "flight recorder cannot be read (it has no record of gloo's collectives)" in warning["text"]
    job.go_on().finish()
