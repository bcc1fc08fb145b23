"""Each command in the manual's `sh` blocks is run here, or is in `NOT_RUN` with the reason.

A test quotes the command as the manual has it, so a command that is new or changed there fails until a test has it too.
"""

import ast
import gc
import json
import re
import shlex
import signal
import sys
import urllib.request
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ft_worker as ft
from ft_supervisor.config.job_spec import job_spec
from ft_supervisor.config.yaml_file import read_settings
from ft_supervisor.ctl import main as ftctl
from support.harness import ROOT, loopback_addresses
from support.manual import BLOCKS, COMMANDS, INLINE, adapted, block, events, run, start, write_program, write_toy
from support.webhook import WebhookServer

# The reason, and the test file that comes closest to running it.
NOT_RUN = {
    "pip install .": ("needs a package index", "e2e/test_wheel.py"),
    "docker build -f deploy/Dockerfile -t ft-train .": ("needs a container engine", "deploy/test_files.py"),
    "kubectl apply -f deploy/kubernetes/job.yaml": ("needs a cluster", "e2e/test_deploy.py"),
    "sbatch deploy/slurm/plain.sbatch train.py": ("needs a Slurm with GPUs", "e2e/test_slurm.py"),
    "wandb sync wandb/offline-run-*": ("is run there", "e2e/test_wandb_online.py"),
    "ftctl selftest": ("is run there", "e2e/test_selftest.py"),
    "ftctl selftest --only ddp --ft-rescue on --ft-snapshot-budget 0": ("is run there", "e2e/test_selftest.py"),
    "srun --nodes 2 --ntasks-per-node 1 --gpus-per-node 8 ftctl selftest --folder $SCRATCH": (
        "needs a Slurm with GPUs",
        "e2e/test_selftest.py",
    ),
    "ft_launcher --nproc-per-node 2 examples/hf_trainer.py": ("downloads a model", "e2e/test_transformers.py"),
    "ftctl export my-run my-model": ("needs a fine-tuning", "e2e/test_fine_tuning.py"),
    "ft_launcher --nproc-per-node 2 examples/accelerate_loop.py": ("is run there", "e2e/test_transformers.py"),
}
# These take minutes, and `make test` would run this file.
MAKE = re.compile(r"make ([a-z][\w-]*)")
BENCHMARK = re.compile(r"(?:\S*python3? )?(benchmarks/[\w/.-]*)")
ENDLESS = {"epochs": 10**6, "save_every": None}
# What the manual's loops take for granted.
SET_UP = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
if "--out" in sys.argv:
    os.chdir(sys.argv[-1])
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(inputs := torch.randn(64, 4), inputs.sum(1, keepdim=True))
loader = DataLoader(data, batch_size=16)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
loss_fn = torch.nn.functional.mse_loss
def validate(model):
    os.write(1, b"%f\\n" % loss_fn(model.module(inputs), data.tensors[1]).item())
"""


def freeze_briefly(job):
    job.env["PET_FT_CFG_PATH"] = job.write("config.yaml", "fault_tolerance: {freeze_timeout: 1}")


@pytest.fixture
def terminal(monkeypatch, capsys):
    """Give a function that runs an `ftctl` command in a job's folder and in this process, and returns its output."""

    def type_in(job, command, changes=None):
        monkeypatch.chdir(job.folder)
        monkeypatch.setattr(sys, "argv", shlex.split(adapted(command, changes)))
        with pytest.raises(SystemExit) as ending:
            ftctl.main()
        output = capsys.readouterr()
        assert ending.value.code == 0, output.out + output.err
        return output.out

    monkeypatch.setattr(gc, "disable", lambda: None)  # the report would leave it off
    return type_in


def test_each_command_is_accounted_for():
    tree = ast.parse(Path(__file__).read_text())
    quoted = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    left = [each for each in COMMANDS - quoted if not (MAKE.match(each) or BENCHMARK.match(each))]
    assert left == [], f"run these in {Path(__file__).name}, or give the reason in its NOT_RUN"


def test_no_block_escapes_by_its_language():
    command = re.compile(
        r"^ *(\$|\.venv/\S+|ft_launcher|ftctl|make|pip|python3?|torchrun|s(run|batch)|docker|kubectl) "
    )
    for each in BLOCKS:
        assert each.language in ("sh", "python", "yaml", "json", "diff", ""), each
        assert each.language or not any(map(command.match, each.text.splitlines())), f"mark it as sh: {each}"


def test_each_make_target_and_benchmark_that_is_named_exists():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for each in COMMANDS | INLINE:
        assert not (found := MAKE.match(each)) or found[1] in targets, each
        assert not (found := BENCHMARK.match(each)) or (ROOT / found[1]).exists(), each


@pytest.mark.parametrize("command", NOT_RUN)
def test_a_command_that_is_not_run_names_files_that_exist(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    program, *arguments = shlex.split(adapted(command))
    paths = [each for each in arguments if "/" in each and not each.startswith("wandb/")]  # a job makes that folder
    assert [each for each in [*paths, f"tests/{NOT_RUN[command][1]}"] if not Path(each).exists()] == []
    if program == "ft_launcher":
        assert job_spec(arguments, {}).ignored_keys == []


def test_each_ftctl_command_in_the_prose_has_the_flags_that_it_is_given(monkeypatch, capsys):
    spans = [each for each in INLINE if each.startswith("ftctl ")]
    assert spans
    for span in spans:
        monkeypatch.setattr(sys, "argv", [*re.match(r"[a-z ]+", span)[0].split(), "--help"])
        with pytest.raises(SystemExit, match=r"^0$"):
            ftctl.main()
        assert set(re.findall(r"--[a-z-]+", span)) <= set(re.findall(r"--[a-z-]+", capsys.readouterr().out)), span


def test_each_python_block_compiles_and_each_yaml_block_is_read(tmp_path):
    for each in BLOCKS:
        if each.language == "python":
            compile(each.text, each.page, "exec")
        elif each.language == "json":
            assert json.loads(each.text)
        elif each.language == "yaml" and each.page != "kubernetes.md":  # `deploy/test_files.py` checks that one
            (tmp_path / "config.yaml").write_text(each.text)
            settings = read_settings(str(tmp_path / "config.yaml"))
            assert settings
            assert None not in settings.values(), each


def test_the_loop_of_level_2_finds_its_timeout(job):
    job.write("train.py", f"{SET_UP}{block('levels.md', 'python')}print(monitor.hb_timeouts.subsequent); os._exit(0)")
    run(job, "ft_launcher --nproc-per-node 8 --ft-rank-heartbeat-timeout 1m train.py")
    assert job.stdout.count("60.0") == 2


def test_the_doctor_finds_this_machine_well(job):
    job.env["PATH"] = f"{Path(sys.executable).parent}:{job.env['PATH']}"
    assert "a trial job failed, and was restarted warm" in run(job, "ftctl doctor").stdout


def test_the_help_lists_both_kinds_of_flag(job):
    assert {"--nproc-per-node", "--ft-freeze-timeout"} <= set(run(job, "ft_launcher --help").stdout.split())


def test_settings_and_arguments_reach_the_script(job):
    script = """
        import sys, ft_worker
        monitor = ft_worker.RankMonitorClient()
        monitor.init_workload_monitoring()
        sys.stdout.write(f"{monitor.cfg.rank_heartbeat_timeout} {monitor.cfg.rank_section_timeouts} {sys.argv[1:]}\\n")
    """
    job.write("train.py", script)
    job.write("config.yaml", block("configuration.md", "yaml"))
    run(job, "ft_launcher --ft-cfg-path config.yaml train.py")
    assert job.stdout == "300.0 {'checkpoint': 1800.0, 'validate': 5400.0} []\n"
    run(job, "ft_launcher --nproc-per-node 8 --ft-param-rank_heartbeat_timeout 300 train.py")
    assert job.stdout == "300.0 {} []\n" * 2
    run(job, "ft_launcher --nproc-per-node 8 train.py --config big.yaml")
    assert job.stdout == "None {} ['--config', 'big.yaml']\n" * 2


def test_a_health_command_that_fails_keeps_the_ranks_from_starting(job):
    job.write("train.py", "print('started')")
    write_program(job, "check_node.sh", "#!/bin/sh\necho the fan has stopped; exit 1")
    start(job, "ft_launcher --nproc-per-node 8 --ft-health-command ./check_node.sh train.py").finish(93)
    assert ("the fan has stopped" in job.stderr, job.stdout) == (True, "")


def test_the_webhook_hears_of_the_end(job):
    job.write("train.py", "")
    with WebhookServer() as server:
        run(job, 'ft_launcher --ft-notify "$WEBHOOK_URL" train.py', {"$WEBHOOK_URL": server.url})
    assert [each.partition(" has ")[2] for each in server.asked] == ["ended, with exit code 0: finished."]


def test_the_event_command_mails_a_fault(job):
    # The launcher waits only a little for its last commands, so the job waits for the mail.
    script = """
        import os, sys, time
        while os.environ["TORCHELASTIC_RESTART_COUNT"] != "0" and not os.path.exists("go"):
            time.sleep(0.02)
        sys.exit(not os.path.exists("go"))
    """
    job.write("train.py", script)
    write_program(job, "notify.py", block("monitoring.md", "python"))
    write_program(job, "bin/mail", '#!/bin/sh\ncat >"$2.json"; touch go')
    job.env["PATH"] = f"{job.folder / 'bin'}:{Path(sys.executable).parent}:{job.env['PATH']}"
    job.env["PET_MAX_RESTARTS"] = "1"
    run(job, "ft_launcher --ft-event-command ./notify.py train.py")
    assert json.loads((job.folder / "fault.json").read_text())["rank"] == 0


def test_metrics_are_served_where_the_flag_says(job):
    job.write("train.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)")
    (address,) = loopback_addresses(1)
    for command, changes, host in [
        ("ft_launcher --ft-metrics-port 9464 train.py", {"9464": 0}, "127.0.0.1"),
        ("ft_launcher --ft-metrics-port 0.0.0.0:9464 train.py", {"0.0.0.0": address}, address),
    ]:
        (job.folder / "go").unlink(missing_ok=True)
        start(job, command, changes)
        (port,) = job.wait_for(lambda: [e["port"] for e in events(job, "serving_metrics") if e["address"] == host])  # noqa: B023
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        job.wait_for(lambda: b"ft_max_restarts{" in direct.open(f"http://{host}:{port}/metrics").read())  # noqa: B023
        job.go_on().finish()


def test_a_running_job_is_watched_broken_saved_stopped_and_reported_on(job, terminal, make_job):
    write_toy(job, {"after_step": "time.sleep(0.1)"}, **ENDLESS)
    freeze_briefly(job)
    start(job, "ft_launcher --nproc-per-node 8 train.py").wait_for_note("step")
    name = {"RUN": events(job, "job_started")[0]["run"]}
    assert f"run {name['RUN']}: running, attempt 0" in terminal(job, "ftctl status")
    assert json.loads(terminal(job, "ftctl status RUN --json", name))["world_size"] == 2

    assert "injected kill into rank 1" in terminal(job, "ftctl inject kill --rank 1")
    job.wait_for_note("step", attempt=1)
    assert "injected freeze into rank 1" in terminal(job, "ftctl inject freeze --rank 1")
    job.wait_for_note("step", attempt=2)
    assert "waits for a save of rank 0" in terminal(job, "ftctl inject kill --during-save")
    assert Path(terminal(job, "ftctl save").split()[-1], "manifest.json").exists()
    job.wait_for_note("step", attempt=3)

    watcher = make_job("watcher")
    (watcher.folder / "ft_logs").symlink_to(job.folder / "ft_logs")
    start(watcher, "ftctl status --watch").wait_for(lambda: re.search(r"restart 3 of 1\d", watcher.stdout))
    assert "To resume from step" in terminal(job, "ftctl stop")
    job.finish(75)
    assert "exit code 75" in watcher.finish().stdout

    faults = json.loads(terminal(job, "ftctl report --json"))["faults"]
    assert [(each["rank"], each["diagnosis"]) for each in faults] == [(1, "signal"), (1, "freeze"), (0, "signal")]
    newest = terminal(job, "ftctl report")
    assert "goodput" in newest.lower()
    assert terminal(job, "ftctl report RUN", name) == newest
    terminal(job, "ftctl report --html report.html")
    assert name["RUN"] in (job.folder / "report.html").read_text()


def test_scheduled_faults_come_and_the_best_checkpoint_is_exported(job, terminal):
    metrics = "if step in (10, 15): run.save(metric=step, wait=True)"
    write_toy(job, {"after_step": metrics}, batches=60, save_every=None, keep=9)
    freeze_briefly(job)
    run(
        job,
        "ft_launcher --nproc-per-node 2 --ft-inject kill:rank=1:step=20,random:count=2:step=30-60"
        " --ft-inject-seed 7 train.py",
    )
    first, *drawn = events(job, "injected")
    assert (first["fault"], first["rank"], first["step"]) == ("kill", 1, 20)
    assert [30 <= each["step"] <= 60 for each in drawn] == [True, True]

    assert "step-00000060" in terminal(job, "ftctl checkpoints list checkpoints")
    terminal(job, "ftctl export checkpoints model.safetensors --only model --best min")
    best = ft.load_checkpoint(job.checkpoints / "step-00000010")["model"]
    torch.testing.assert_close(load_file(job.folder / "model.safetensors"), dict(best), rtol=0, atol=0)


def test_static_nodes_train_together_and_their_logs_make_one_report(nodes, job, terminal):
    pair, changes = [nodes.new("node-a"), nodes.new("node-b")], {"--nnodes 4": "--nnodes 2", "node 8": "node 1"}
    for number, node in enumerate(pair):
        write_toy(node)
        start(
            node,
            "ft_launcher --nnodes 4 --node-rank $N --master-addr node-a --nproc-per-node 8 train.py",
            changes | {"$N": number, "node-a": nodes.address},
        )
    for node in pair:
        node.finish()
    assert sorted(each["rank"] for each in pair[0].notes("done")) == [0, 1]

    run(job, "mkdir logs")
    run(
        job,
        'for node in node-a node-b; do scp -r "$node:ft_logs/RUN" "logs/$node"; done',
        {"scp": "cp", "$node:": "../$node/", "RUN": events(pair[0], "job_ended")[0]["run"]},
    )
    assert "2 nodes" in terminal(job, "ftctl report logs")


def test_elastic_nodes_meet_and_one_is_lost(nodes, terminal):
    first, second = nodes.new("node-a"), nodes.new("node-b")
    for node in (first, second):
        write_toy(node, {"after_step": "if step == 2: pause()"}, **ENDLESS)
        node.env["PET_RDZV_CONF"] = "last_call_timeout=0"
        start(
            node,
            "ft_launcher --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint node-a --nproc-per-node 8 train.py",
            {"node-a": nodes.address, "node 8": "node 1"},
        )
        node.wait_for(lambda: events(node, "waiting") or events(node, "membership"))  # noqa: B023
    first.wait_for_pause(2)
    assert "waits for rank 1 to begin step 500" in terminal(first, "ftctl inject sleep --rank 1 --step 500")
    name = events(first, "membership")[-1]["members"][1]
    # A node can be named only once its ranks' rows have come, with one of its beats.
    (logs,) = first.folder.glob("ft_logs/*")
    first.wait_for(
        lambda: len(json.loads(terminal(first, "ftctl status RUN --json", {"RUN": logs.name}))["ranks"]) == 2
    )
    terminal(first, "ftctl inject lost-node --node node-b", {"node-b": name})
    second.finish(128 + signal.SIGKILL)
    assert first.wait_for(lambda: events(first, "node_lost"))[0]["nodes"] == [name]


def test_the_readmes_loop_learns_and_passes_a_drill(job, terminal, forked_launches):
    job.write("train.py", f"{SET_UP}{block('README.md', 'python')}os._exit(0)")
    freeze_briefly(job)
    output = terminal(job, "ftctl drill --faults 2 -- --nproc-per-node 2 train.py --out {dir}")
    assert "Clean run: 20 steps on 2 ranks" in output
    assert output.count(":step=") == 2
    assert output.splitlines()[-1].startswith("Identical")
    assert float(job.stdout.split()[-1]) < 0.01


def test_the_example_of_the_pytest_fixture_passes(job, forked_launches, ft_job):
    at = {"entered": "if attempt == 2: os._exit(0)", "after_step": "time.sleep(0.1 * (step >= 30))"}
    write_toy(job, at, **ENDLESS)
    exec(block("drills.md", "python"), names := {})
    names["test_training_survives"](ft_job)
