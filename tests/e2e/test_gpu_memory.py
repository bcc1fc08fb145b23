"""A restart waits for the old ranks' GPU memory, and for nothing else. NVML is a stand-in that reads files."""

import pytest

# A file `held-N` is 4 GB on GPU N. It holds the pid that NVML gives as the owner, if there is one.
FAKE_NVML = """
    import os, pathlib, time, types
    class NVMLError(Exception): pass
    def nvmlInit():
        while os.path.exists("hung-at-start"):
            time.sleep(900)
    nvmlDeviceGetCount = lambda: 3
    nvmlDeviceGetUUID = lambda device: f"GPU-{device}abc"
    def nvmlDeviceGetHandleByIndex(index):
        if index == 2:
            raise NVMLError("Insufficient Permissions")
        return index
    def nvmlDeviceGetComputeRunningProcesses(device):
        while os.path.exists("hung"):
            time.sleep(900)
        try:
            return [types.SimpleNamespace(pid=int(pathlib.Path(f"held-{device}").read_text()), usedGpuMemory=2**32)]
        except (OSError, ValueError):
            return []
    def nvmlDeviceGetMemoryInfo(device):
        with open("asked", "a") as file:
            file.write(".")
        return types.SimpleNamespace(used=2**28 + 2**32 * os.path.exists(f"held-{device}"))
"""
FAILS_TWICE = """
    import os, pathlib, sys
    if (restarts := int(os.environ["TORCHELASTIC_RESTART_COUNT"])) == 0:
        pathlib.Path(sys.argv[1]).write_text(sys.argv[2].format(own=os.getpid()))
    sys.exit(restarts < 2)
"""
HOSTS_PID = 2**22 + 1  # what a container may see of its own process. No process here can have it


def start(job, file, owner="", *flags, timeout="1h"):
    job.install("pynvml", FAKE_NVML)
    flags = (
        "--max-restarts=2",
        "--ft-enable-gpu-healthcheck=off",
        f"--ft-gpu-memory-reclaim-timeout={timeout}",
        *flags,
    )
    return job.start(*flags, job.write("fails.py", FAILS_TWICE), file, owner, ranks=1)


@pytest.mark.parametrize("owner", ["", HOSTS_PID, pytest.param("{own}", marks=pytest.mark.long)])
def test_a_restart_waits_until_the_gpu_is_freed_though_another_gpu_cannot_be_opened(job, owner):
    start(job, "held-0", owner).wait_for_event("fault")
    job.wait_for(lambda: (job.folder / "asked").stat().st_size > 20)
    assert len(job.events("attempt_started")) == 1
    (job.folder / "held-0").unlink()
    assert len(job.finish().events("attempt_started")) == 3


@pytest.mark.parametrize(("file", "owner"), [("held-1", 1), ("held-0", "")])
def test_a_restart_does_not_wait_for_another_process_or_for_a_gpu_that_is_not_the_jobs(job, file, owner):
    job.env["CUDA_VISIBLE_DEVICES"] = "GPU-1a"
    assert len(start(job, file, owner).finish().events("attempt_started")) == 3


def test_gpu_memory_that_is_never_freed_is_named_and_waited_for_once(job):
    assert start(job, "held-0", timeout=0.2).finish().stderr.count("4096 MB on GPU 0") == 1


def test_a_driver_that_hangs_after_a_fault_is_named_once_and_holds_up_no_restart(job):
    assert start(job, "hung", "", "--ft-health-timeout=0.5").finish().stderr.count("driver does not answer") == 1


@pytest.mark.long
def test_a_job_runs_though_the_driver_hangs_from_the_start(job):
    job.write("hung-at-start", "")
    start(job, "unused", "", "--ft-enable-gpu-healthcheck=on", "--ft-health-timeout=1").finish()
    assert "driver does not answer" in job.stderr
