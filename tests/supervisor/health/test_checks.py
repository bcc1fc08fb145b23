"""Only a clear "unhealthy" keeps a node from training, and no check can hold the launcher up."""

import json
import os
import subprocess
import sys

import pytest

from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.errors import BadInput

# Each line of the input is Python, which calls `check`. A loop takes over its process's signals, so it gets its own.
DRIVER = """
    import json, os, pathlib, subprocess, sys, time, psutil
    from ft_supervisor.config.job_spec import job_spec
    from ft_supervisor.events.log import EventLog
    from ft_supervisor.health.runner import HealthChecker
    from ft_supervisor.processes import spawn
    from ft_supervisor.processes.loop import Loop

    def check(*folders, is_cancelled=lambda: False):
        print(json.dumps(health.check([pathlib.Path(each) for each in folders], is_cancelled)), flush=True)

    def write(path, text):
        pathlib.Path(path + "~").write_text(text)
        os.rename(path + "~", path)

    loop = Loop()
    health = HealthChecker(job_spec([*sys.argv[2:], __file__], {}), loop, EventLog("logs", "run"))
    exec(sys.argv[1])
"""
FAKE_NVML = """
    import os, time, types
    class NVMLError(Exception): pass
    class NVMLError_LibraryNotFound(NVMLError): pass
    class NVMLError_DriverNotLoaded(NVMLError): pass
    NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, NVML_GPU_RECOVERY_ACTION_NONE, NVML_GPU_RECOVERY_ACTION_GPU_RESET = 230, 0, 1
    nvmlInit = nvmlShutdown = lambda: None
    nvmlSystemGetDriverVersion = lambda: os.environ.get("DRIVER", "580.1")
    nvmlDeviceGetCount = lambda: 2
    nvmlDeviceGetHandleByIndex = lambda index: index
    nvmlDeviceGetUUID = lambda device: f"GPU-{device}abc"
    nvmlDeviceGetPciInfo = lambda device: types.SimpleNamespace(busId=f"00000000:0{device}:00.0")
    def nvmlDeviceGetFieldValues(device, fields):
        with open("askers", "a") as file:
            print(os.getpid(), file=file)
        state = open("gpu1").read() if device == 1 and os.path.exists("gpu1") else "0"
        if state == "hung":
            time.sleep(900)
        if state == "crash":
            os.abort()
        if not state.isdigit():
            raise NVMLError(state)
        return [types.SimpleNamespace(value=types.SimpleNamespace(uiVal=int(state)))]
"""
OWN_MOUNTS = ("unshare", "--mount", "sh", "-ec")
needs_mounts = pytest.mark.skipif(
    subprocess.run(" ".join([*OWN_MOUNTS, "true"]), shell=True, capture_output=True).returncode != 0,
    reason="this user may not make a mount namespace",
)


def drive(job, steps, *flags, mounts=None):
    """Return what each `check` has returned."""
    command = [sys.executable, job.write("driver.py", DRIVER), steps, *flags]
    job.execute(*([*OWN_MOUNTS, f'{mounts}; exec "$@"', "sh"] if mounts else []), *command).finish()
    return [json.loads(line) for line in job.stdout.splitlines()]


def verdicts(job):
    return [event["verdict"] for event in job.events("health")]


def warnings(job):
    return " ".join(event["text"] for event in job.events("warning"))


def test_with_nothing_to_check_no_process_starts_and_nothing_is_said(job):
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    assert drive(job, "check(); assert not psutil.Process().children()", "--ft-enable-nic-healthcheck=off") == [None]
    assert verdicts(job) == []


def test_a_check_that_raises_is_unknown_and_says_so(job):
    assert drive(job, "check('a\\0b')") == [None]
    assert verdicts(job) == ["unknown"] and "it raised ValueError" in warnings(job)


def test_the_commands_exit_code_is_the_answer(job):
    scripts = ["true", "echo first; echo too hot >&2; exit 1", "echo no sensor; exit 3", "no-such-tool", "kill -9 $$"]
    steps = f"for script in {scripts}: write('script', script); check()"
    answers = drive(job, steps, "--ft-health-command", ". ./script")
    assert answers == [None, "--ft-health-command exited with 1: too hot", None, None, None]
    assert verdicts(job) == ["healthy", "unhealthy", "unknown", "unknown", "unknown"]
    assert all(cause in warnings(job) for cause in ("no sensor", "no-such-tool: not found", "signal 9"))


def test_checks_that_hang_share_one_deadline_and_are_unknown(job):
    os.mkfifo(job.folder / "hung")
    flags = ("--ft-health-timeout=0.3", "--ft-storage-healthcheck-path=hung", "--ft-health-command=sleep 900 & yes")
    assert drive(job, "check(); check(); loop.until(lambda: not spawn.helper_sessions)", *flags) == [None, None]
    assert verdicts(job) == ["unknown"] * 2
    assert warnings(job).count("no answer in 0.3 s") == 2
    job.wait_for(lambda: not job.processes())


def test_a_stop_or_a_clear_answer_does_not_wait_for_a_check_that_hangs(job):
    os.mkfifo(job.folder / "hung")
    flags = ("--ft-health-timeout=1h", "--ft-storage-healthcheck-path=hung", "--ft-health-command=false")
    assert drive(job, "check(is_cancelled=lambda: True); check()", *flags) == [
        None,
        "--ft-health-command exited with 1",
    ]


@needs_mounts
def test_a_folder_that_went_read_only_is_unhealthy_and_one_that_is_full_or_removed_is_not(job):
    mounts = "mkdir ro full; mount -t tmpfs -o ro none ro; mount -t tmpfs -o nr_inodes=1 none full"
    steps = "os.mkdir('ok'); check('ok', 'removed'); assert not os.listdir('ok'); check('full'); check('ok', 'ro')"
    answers = drive(job, steps, "--ft-health-timeout=3", mounts=mounts)
    assert answers == [None, None, "the checkpoint folder ro cannot be written: Read-only file system"]
    assert "No space left" in warnings(job)


def test_a_link_must_stay_down_to_count_and_one_that_never_was_up_does_not(job):
    job.write("ib0.state", "4: ACTIVE\n")
    job.write("ib1.state", "1: DOWN\n")
    flap = "write('ib0.state', '1: DOWN'); loop.after(0.2, lambda: write('ib0.state', '4: ACTIVE')); check()"
    flag = "--ft-link-state-path-template={nic}.state"
    assert drive(job, f"check(); {flap}", flag, "--ft-health-timeout=1h") == [None, None]
    answers = drive(job, "check(); write('ib0.state', '1: DOWN'); check()", flag, "--ft-health-timeout=3")
    assert answers == [None, "a link that was active is not any more: ib0.state is DOWN"]


@pytest.mark.nvrx
def test_nvidias_gpu_check_runs_in_one_process_for_all_restarts_and_its_own_errors_are_unknown(job):
    job.install("pynvml", FAKE_NVML)
    states = ["0", "1", "GPU is lost", "Not Supported", "crash", "0"]
    answers = drive(job, f"for state in {states}: write('gpu1', state); check()")
    assert verdicts(job) == ["healthy", "unhealthy", "unhealthy", "unknown", "unknown", "healthy"]
    assert answers[1].startswith("GPU 1: Requires a reset")
    assert len(set((job.folder / "askers").read_text().split())) == 2  # the second came after the crash


@pytest.mark.nvrx
@pytest.mark.parametrize(("error", "expected"), [("NVMLError", ["unknown"]), ("NVMLError_LibraryNotFound", [])])
def test_a_driver_that_fails_to_start_is_unknown_and_a_missing_one_is_not_checked(job, error, expected):
    job.install("pynvml", f"{FAKE_NVML}\n    def nvmlInit(): raise {error}('version mismatch')")
    assert drive(job, "check()") == [None]
    assert verdicts(job) == expected
    assert ("version mismatch" in warnings(job)) == bool(expected)


@pytest.mark.nvrx
def test_a_driver_that_hangs_is_unknown(job):
    job.install("pynvml", FAKE_NVML)
    job.write("gpu1", "hung")
    assert drive(job, "check(); loop.until(lambda: not spawn.helper_sessions)", "--ft-health-timeout=1") == [None]
    assert "the GPUs is inconclusive: no answer in 1 s" in warnings(job)


@pytest.mark.parametrize(
    ("variables", "verdict"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, "unknown"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-1a"}, "unhealthy"),
        ({"DRIVER": "535.1"}, "unknown"),
    ],
)
@pytest.mark.nvrx
def test_another_jobs_gpu_or_an_old_driver_does_not_fail_the_node(job, variables, verdict):
    job.install("pynvml", FAKE_NVML)
    job.write("gpu1", "1")
    job.env |= variables
    drive(job, "check()")
    assert verdicts(job) == [verdict]


@needs_mounts
@pytest.mark.nvrx
def test_nvidias_nic_check_forgives_one_flap_but_not_two_in_a_row(job):
    job.install("pynvml", FAKE_NVML)
    job.write("pci/0000:09:00.0/infiniband/ib0/downs", "7")
    job.write("topo.xml", '<a><pci busid="x"><pci busid="0000:00:00.0"/><pci busid="0000:09:00.0"/></pci></a>')
    mounts = "mount -t tmpfs none /sys/class; ln -s $PWD/pci/*/infiniband /sys/class/infiniband"
    template = "--ft-link-down-path-template=/sys/class/infiniband/{nic}/downs"
    steps = "for count in (7, 8, 8, 9, 10): write('/sys/class/infiniband/ib0/downs', str(count)); check()"
    answers = drive(job, steps, "--ft-enable-nic-monitor=on", "--ft-pci-topo-file=topo.xml", template, mounts=mounts)
    assert verdicts(job) == ["healthy", "unknown", "healthy", "unknown", "unhealthy"]
    assert answers[-1] == "the link of ib0 went down before 2 faults in a row"


def test_a_path_template_with_an_unknown_placeholder_is_refused():
    with pytest.raises(BadInput, match="has a placeholder other than"):
        job_spec(["--ft-link-down-path-template", "/sys/{device}", __file__], {})
