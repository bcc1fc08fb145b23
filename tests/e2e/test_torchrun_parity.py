"""`ft_launcher` against the installed torchrun: the same environment, logs and error files."""

import json
import os
import re
import socket
import sys

import pytest

from ft_worker.protocol.env_vars import STARTUP_PATH
from support.harness import LAUNCHER, TORCHRUN

LOOPBACK = ("--standalone", "--local-addr", "127.0.0.1")
DUMPS = """
    import json, os, sys
    with open(f"{sys.argv[1]}{os.environ['RANK']}.json", "w") as file:
        json.dump({"argv": sys.argv[2:], "name": __name__, **os.environ}, file)
"""
TALKS = "import os\nfor fd in (1, 2): os.write(fd, f\"say {fd} from {os.environ['RANK']}\\nsay more\\n\".encode())"


def both(job, *arguments):
    """Run `DUMPS` under both launchers, and return what each rank saw, less what must differ."""
    seen = []
    for who, launcher in (("theirs", TORCHRUN), ("ours", LAUNCHER)):
        job.start(*arguments, who, "--rank=${local_rank}", "$$", "-h", launcher=launcher).finish()
        ranks = [json.loads((job.folder / f"{who}{rank}.json").read_text()) for rank in (0, 1)]
        for rank in ranks:
            rank["MASTER_PORT"] = rank["MASTER_PORT"].isdecimal()
            rank["TORCHELASTIC_ERROR_FILE"] = re.sub(r".*logs/run_\w+/", "", rank["TORCHELASTIC_ERROR_FILE"])
            if who == "ours":
                startup, rank["PYTHONPATH"] = rank["PYTHONPATH"].split(os.pathsep, 1)
                assert startup == STARTUP_PATH
        seen.append(
            [{k: v for k, v in rank.items() if not k.startswith(("FT_SUP", "TORCHINDUCTOR_CACHE"))} for rank in ranks]
        )
    return seen


RENDEZVOUS = (
    "--rdzv-backend",
    "c10d",
    "--rdzv-endpoint",
    "127.0.0.1:0",
    "--local-addr",
    "127.0.0.1",
    "--rdzv-id",
    "run",
)


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        (["dumps.py"], {}),
        (
            ["--role", "trainer", "--virtual-local-rank", "-m", "dumps"],
            {"CUDA_VISIBLE_DEVICES": "5,3", "OMP_NUM_THREADS": "2"},
        ),
        pytest.param(
            ["--signals-to-handle", "SIGTERM,SIGUSR2", "--no-python", sys.executable, "dumps.py"],
            {"PET_ROLE": "from-pet"},
            marks=pytest.mark.long,
        ),
        pytest.param(
            ["--run-path", "dumps.py"],
            {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
            marks=pytest.mark.long,
        ),
    ],
)
def test_ranks_get_torchruns_environment_and_arguments(job, arguments, variables):
    job.write("dumps.py", DUMPS)
    job.env |= variables
    theirs, ours = both(job, *RENDEZVOUS, "--max-restarts", 4, *arguments)
    assert ours == theirs


def test_output_is_redirected_teed_and_filtered_as_by_torchrun(make_job):
    flags = ["--redirects", "2:2", "--tee", "0:3,1:1", "--local-ranks-filter", "0,2", "--role", "r"]
    flags += ["--duplicate-stdout-filters", "more", "--duplicate-stderr-filters", "from"]
    seen = []
    for name, launcher in (("theirs", TORCHRUN), ("ours", LAUNCHER)):
        job = make_job(name)
        job.env["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = "[${role_name}/${rank}] "
        job.start(*LOOPBACK, *flags, job.write("talks.py", TALKS), ranks=3, launcher=launcher).finish()
        files = {str(path).partition("attempt_")[2]: path.read_text() for path in job.folder.glob("logs/**/*.log")}
        seen.append([files, *(sorted(re.findall(".*say.*", text)) for text in (job.stdout, job.stderr))])
    assert seen[0] == seen[1]
    assert seen[1][0]["0/filtered_stdout.log"] == "[r/0] say more\n"


def test_the_flags_of_a_later_torchrun_act_or_are_noted_with_any_torch(job):
    job.env["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = "the flag wins"
    flags = ("--tee", 1, "--log-line-prefix-template", "${hostname}:${rank}: ", "--exit-barrier-timeout", 600)
    job.start(*flags, "--no-python", "echo", "hello", ranks=1).finish()
    assert job.stdout == f"{socket.gethostname()}:0: hello\n"
    assert "have no effect here: --exit-barrier-timeout." in job.stderr


@pytest.mark.parametrize(
    "flags",
    [["--ft-warm-start", "on"], pytest.param(["--ft-warm-start", "off"], marks=pytest.mark.long), ["--run-path"]],
)
def test_a_recorded_exception_is_reported_and_passed_up(job, flags):
    script = "from torch.distributed.elastic.multiprocessing.errors import record\n"
    script += "def main():\n  raise KeyError('the cause')\n"
    job.env["TORCHELASTIC_ERROR_FILE"] = "launcher.json"
    job.write("fails.py", script + ("main()" if "--run-path" in flags else "record(main)()"))
    job.start("--max-restarts", 0, *flags, "fails.py", ranks=1).finish(1)
    assert re.search(r"rank 0 .* raised KeyError, at .*fails.py:3 in main: 'the cause'", job.stderr)
    for path in (job.folder / "launcher.json", *job.folder.glob("logs/*/attempt_0/0/error.json")):
        assert json.loads(path.read_text())["message"]["message"] == "KeyError: 'the cause'"


SECOND_RANK_SPAWNS = """
    import os, time, torch
    from torch.distributed.elastic.multiprocessing.errors import record

    def child(_):
        raise KeyError("the cause")

    if __name__ == "__main__":
        time.sleep(600 * (os.environ["RANK"] == "0"))
        record(torch.multiprocessing.start_processes)(child, start_method="fork")
"""


def test_the_error_file_of_a_spawned_culprit_is_its_parents(job):
    job.env["TORCHELASTIC_ERROR_FILE"] = "launcher.json"
    job.start("--max-restarts", 0, job.write("spawns.py", SECOND_RANK_SPAWNS)).finish(1)
    assert job.events("fault")[0]["pid"] not in job.events("attempt_started")[0]["pids"]
    assert "the cause" in (job.folder / "launcher.json").read_text()


@pytest.mark.parametrize("kind", ["cpu", pytest.param("auto", marks=pytest.mark.long)])
def test_the_number_of_ranks_can_come_from_the_devices(job, kind):
    from torch.distributed.run import determine_local_world_size

    job.start("--no-python", "true", ranks=kind).finish()
    assert len(job.events("attempt_started")[0]["pids"]) == determine_local_world_size(kind)


def test_ranks_form_a_group_when_rank_0_hosts_the_store(job, clean_outcome):
    job.env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    job.train(at={"after_step": "if (rank, attempt, step) == (0, 0, 7): die()"})
    assert job.finish().outcome == clean_outcome()


@pytest.mark.parametrize("warm", ["on", pytest.param("off", marks=pytest.mark.long)])
def test_numa_binding_binds_each_rank_to_the_cpus_near_its_gpu(job, warm):
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        pytest.skip("it needs two CPUs")
    two_nodes = f"""
        from torch.numa import binding
        binding._get_numa_node_index_for_gpu_index = lambda gpu_index: gpu_index
        binding._get_numa_node_index_for_device_index = lambda device_index: device_index  # its name in torch 2.16
        binding._get_allowed_logical_cpu_indices_for_numa_node = lambda numa_node_index: {{{cpus}[numa_node_index]}}
        import ft_supervisor.__main__
    """
    script = job.write(
        "bound.py", "import os; os.write(1, f\"{os.environ['RANK']} {os.sched_getaffinity(0)}\\n\".encode())"
    )
    launcher = [sys.executable, job.write("two_nodes.py", two_nodes)]
    job.start("--numa-binding", "node", "--ft-warm-start", warm, script, launcher=launcher).finish()
    assert sorted(job.stdout.splitlines()) == [f"{rank} {{{cpus[rank]}}}" for rank in (0, 1)]


def test_a_logs_plug_in_and_an_event_handler_are_used(job):
    job.write("site-packages/mine-1.dist-info/METADATA", "Name: mine\nVersion: 1\n")
    job.write("site-packages/mine-1.dist-info/entry_points.txt", "[torchrun.logs_specs]\nmine = mine:Specs\n")
    plug_in = """
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        class Specs(DefaultLogsSpecs):
            def reify(self, envs):
                files = super().reify(envs)
                files.stdouts[0] = "chosen.log"
                return files
    """
    job.install("mine", plug_in)
    job.start(
        "--logs-specs", "mine", "--event-log-handler", "console", "--no-python", "echo", "hello", ranks=1
    ).finish()
    assert (job.folder / "chosen.log").read_text() == "hello\n"
    assert '"name": "ft_launcher.attempt_started"' in job.stderr


def test_torchruns_file_timer_kills_a_rank_whose_timer_expires(job):
    script = """
        import os, time
        from torch.distributed.elastic import timer
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            with timer.expires(0.1, client=timer.FileTimerClient(os.environ["TORCHELASTIC_TIMER_FILE"])):
                time.sleep(900)
    """
    job.env["TORCHELASTIC_ENABLE_FILE_TIMER"] = "1"
    assert len(job.start("--max-restarts", 10, job.write("timed.py", script), ranks=1).finish().events("fault")) == 1


def test_logs_go_under_ft_logs_by_default_and_nowhere_with_dev_null(job):
    job.execute(*LAUNCHER, "--log-dir", os.devnull, "--tee", 3, "--no-python", "true").finish()
    assert not (job.folder / "ft_logs").exists()
    job.env["SLURM_JOB_ID"] = "77"
    job.execute(*LAUNCHER, "--no-python", "true").finish()
    assert (job.folder / "ft_logs" / "77" / "events.jsonl").exists()
