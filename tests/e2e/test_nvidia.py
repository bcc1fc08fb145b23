"""Scripts for nvidia-resiliency-ext under our launcher, and `Run` under theirs."""

import importlib.util
import subprocess
import sys
import venv
from importlib import metadata

import pytest

from support.environments import python_with_nvidias
from support.harness import ROOT

THEIR_LAUNCHER = [sys.executable, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"]
LOOPBACK = ("--standalone", "--local-addr", "127.0.0.1")

HANGS_THEN_GIVES_UP = """
    import os, sys, threading
    import probe
    from nvidia_resiliency_ext import fault_tolerance as ft
    from nvidia_resiliency_ext.fault_tolerance.data import WorkloadAction
    from nvidia_resiliency_ext.fault_tolerance.rank_monitor_client import RankMonitorClient

    client = RankMonitorClient()
    client.init_workload_monitoring()
    assert isinstance(client.cfg, ft.config.FaultToleranceConfig)
    print(probe.IS_INSTALLED, client.timeouts.are_valid, "torch" in sys.modules)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        client.send_heartbeat()
        threading.Event().wait()
    client.send_workload_control_request(ft.WorkloadControlRequest(WorkloadAction.ExcludeThisNode))
    sys.exit(1)
"""


@pytest.mark.parametrize("is_installed", [pytest.param(True, marks=pytest.mark.nvrx), False])
def test_a_script_gets_our_client_whether_or_not_their_package_is_installed(job, is_installed):
    if not is_installed:
        venv.create(job.folder / "bare", symlinks=True)
        job.env["PYTHON_EXEC"] = str(job.folder / "bare" / "bin" / "python")
    job.write("probe.py", "import importlib.util as u\nIS_INSTALLED = bool(u.find_spec('nvidia_resiliency_ext'))")
    flags = ("--ft-param-rank_heartbeat_timeout", 0.2, "--ft-timeout-dump-tools=gdb", "--ft-numa_bind_strict", "no")
    job.start(*flags, job.write("train.py", HANGS_THEN_GIVES_UP), ranks=1).finish(93)
    has_heartbeat_defaults = not is_installed or metadata.version("nvidia-resiliency-ext").startswith(("0.4", "0.5"))
    assert job.stdout == f"{is_installed} {has_heartbeat_defaults} False\n" * 2
    assert job.events("fault")[0]["timeout"]["kind"] == "heartbeat"
    assert [each["is_warm"] for each in job.events("attempt_started")] == [is_installed] * 2  # PYTHON_EXEC is cold
    assert job.events("not_preloaded") == []
    assert "ExcludeThisNode" in job.stderr
    assert job.stderr.count("have no effect here: timeout_dump_tools, numa_bind_strict.") == 1


@pytest.mark.nvrx
def test_the_names_that_we_do_not_replace_come_from_their_package(job):
    script = """
        import nvidia_resiliency_ext.fault_tolerance as ft
        from nvidia_resiliency_ext.fault_tolerance.data import SectionAction

        print(ft.RankMonitorClient.__module__.partition(".")[0], ft.RankMonitorServer.__name__, SectionAction(1).name)
    """
    job.start("--ft-warm-start", "off", job.write("train.py", script), ranks=1).finish()
    assert job.stdout == "ft_worker RankMonitorServer OPEN\n"


@pytest.mark.nvrx
def test_their_lightning_callbacks_and_the_rest_of_their_package_work(job):
    if not importlib.util.find_spec("nvidia_resiliency_ext.ptl_resiliency"):
        pytest.skip("release 0.7.1 has removed the callbacks and inprocess")
    script = """
        import json
        import lightning, torch
        import nvidia_resiliency_ext.checkpointing.local.base_state_dict
        import nvidia_resiliency_ext.fault_tolerance as ft
        import nvidia_resiliency_ext.inprocess
        import nvidia_resiliency_ext.shared_utils.health_check
        from nvidia_resiliency_ext.fault_tolerance.data import SectionAction, WorkloadAction
        from nvidia_resiliency_ext.ptl_resiliency import FaultToleranceCallback, FaultToleranceSectionsCallback

        print(ft.RankMonitorClient.__module__.partition(".")[0], ft.RankMonitorServer.__name__, SectionAction(1).name)

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

            def training_step(self, batch, index):
                if index == 20:
                    raise ValueError("bad data")
                return self.layer(batch).sum()

        def fit(callback, batches):
            off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
            trainer = lightning.Trainer(max_epochs=1, callbacks=callback, devices=1, **dict.fromkeys(off, False))
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(batches, 1)))

        def policy(error):
            return ft.WorkloadControlRequest(WorkloadAction.ShutdownWorkload, str(error))

        torch.distributed.init_process_group("gloo")
        fit(FaultToleranceCallback(False, False, exp_dir="."), 2)
        fit(FaultToleranceSectionsCallback(False, True, exp_dir="."), 20)
        print(json.load(open("_ft_state_.json"))["current_timeouts"]["section"]["calculated_sections"])
        fit(FaultToleranceSectionsCallback(True, False, exp_dir=".", exc_handling_policy=policy), 21)
    """
    job.env["FAULT_TOL_FINISHED_FLAG_FILE"] = "finished"
    flags = ["--ft-rank-heartbeat-timeout", 99, "--ft-initial-rank-heartbeat-timeout", 99, "--ft-warm-start", "off"]
    flags += ["--ft-rank-section-timeouts", "setup:none,step:99,checkpointing:none"]
    job.start(*flags, job.write("train.py", script), ranks=1).finish(93)
    assert job.stdout == "ft_worker RankMonitorServer OPEN\n['step']\n"
    assert "ShutdownWorkload (bad data)" in job.stderr
    assert (job.folder / "finished").exists()


@pytest.mark.nvrx
def test_under_their_launcher_run_outlasts_the_timeouts_in_a_section_and_a_save_but_not_in_a_hang(job):
    settings = {
        "initial-rank-heartbeat-timeout": 100,
        "rank-heartbeat-timeout": 2,
        "rank-section-timeouts": "step:2",
        "rank-out-of-section-timeout": 2,
        "workload-check-interval": 0.1,
        "rank-termination-signal": "SIGURG",  # which does nothing, so that one job can show each timeout
        "enable-nic-monitor": False,
    }
    at = {
        "start": "def wait_for(text):\n while text not in open('stderr').read(): time.sleep(0.02)",
        "run": "import nvidia_resiliency_ext.fault_tolerance; dist.barrier()",  # so that no rank is late
        "entered": "second = ft.RankMonitorClient(); second.init_workload_monitoring(num_warmup_iters=0)",
        "after_step": """
if step == 2 and rank == 0:
    with run.section("validate"):
        time.sleep(3)
if step == 4:
    run.save(wait=True)
if step == 6:
    note("healthy", log=open("stderr").read())
    wait_for("Section 'step' has been open")
""",
        "write": "if rank == 1 and not globals().get('was_slow'): was_slow = True; time.sleep(3)",
        "before_leaving": """
with run.section("hung", timeout=0.1):
    wait_for("Did not get subsequent heartbeat")
    wait_for("Was out of section")
run.monitor.send_workload_control_request(ft.WorkloadControlRequest(ft.WorkloadAction.ShutdownWorkload))
from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient
RankMonitorClient().init_workload_monitoring()
dist.barrier()
die()
""",
    }
    flags = (*LOOPBACK, "--max-restarts", 1, "--workers-stop-timeout", 1)
    flags += tuple(f"--ft-{key}={value}" for key, value in settings.items())
    job.train(*flags, at=at, launcher=THEIR_LAUNCHER, epochs=1, save_every=None)
    job.wait_for(lambda: job.process.poll() is not None)
    assert ["Timeout is" in note["log"] or "Did not get" in note["log"] for note in job.notes("healthy")] == [False] * 2
    assert "the script uses NVIDIA's client itself" in job.stderr
    assert job.notes("entered", attempt=1) == []


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("release", ["0.6.0", "0.7.0", "0.7.1"])
def test_the_tests_that_use_their_package_pass_with_its_later_releases(release, tmp_path):
    command = [python_with_nvidias(release), "-m", "pytest", "-q", "-m", "nvrx and not long", f"--basetemp={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-9000:]


RANK = ("--no-python", "sh", "-c", "echo $GROUP_RANK of $WORLD_SIZE")


@pytest.mark.parametrize(
    ("flags", "of_second"),
    [
        ("--rdzv-endpoint={}:29400 --rdzv-id=job", ""),
        pytest.param("--master-addr={}", "", marks=pytest.mark.long),
        pytest.param("--rdzv-backend=c10d --master-addr={} --master-port=1234", "", marks=pytest.mark.long),
        ("--master-addr={}", "--node-rank=1"),  # torchrun's, whose node 0 need not give its number
    ],
)
def test_nodes_meet_with_no_backend_or_with_no_endpoint(nodes, flags, of_second):
    nodes.rendezvous_flags = ["--nnodes=2", *flags.format(nodes.address).split()]
    nodes.will_run(*RANK)
    first, second = nodes.start(nodes.new("first")), nodes.launch(nodes.new("second"), *of_second.split())
    assert (first.finish().stdout, second.finish().stdout) == ("0 of 2\n", "1 of 2\n")


def test_with_their_barrier_further_nodes_are_spares_and_all_exit_with_the_given_code(nodes):
    flags = ["--nnodes=1:2", "--ft-rdzv-impl=barrier", "--ft-no-restart-exit-code=42"]
    nodes.rendezvous_flags = [*flags, f"--rdzv-endpoint={nodes.endpoint}"]
    nodes.will_run(*RANK[:-1], f"{RANK[-1]}; until [ -e go ]; do sleep 0.02; done; exit 93")
    first, spare = nodes.begin("first", "spare")
    first.wait_for(lambda: first.stdout)
    assert (first.go_on().finish(42).stdout, spare.finish(42).stdout) == ("0 of 1\n", "")
    assert first.events("job_ended")[0]["exit_code"] == 93
