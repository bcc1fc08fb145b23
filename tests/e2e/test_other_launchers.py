"""`accelerate launch` and `deepspeed` after `ft_launcher`: the ranks get what those tools give them, and resume."""

import json
import shlex
import signal
import socket
import sys
from pathlib import Path

import pytest

from support.environments import launcher_with, python_with
from support.harness import FTCTL, LAUNCHER, TOY, loopback_addresses

long = pytest.mark.long
ACCELERATE = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
MACHINE = {"compute_environment": "LOCAL_MACHINE", "num_machines": 1, "num_processes": 2, "use_cpu": False}
DDP = MACHINE | {"distributed_type": "MULTI_GPU", "mixed_precision": "bf16", "main_process_port": 0}
FSDP = DDP | {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2, "fsdp_reshard_after_forward": False}}
ZERO = DDP | {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2, "gradient_clipping": 0.5}}
ONE = MACHINE | {"distributed_type": "NO", "mixed_precision": "fp16", "num_processes": 1, "use_cpu": True}
SHOWS = """
import json, os, sys
theirs = ("ACCELERATE_", "FSDP_", "CROSS_", "LOCAL_SIZE", "CUDA_VISIBLE")
found = {name: value for name, value in os.environ.items() if name.startswith(theirs)}
found |= {name: os.environ.get(name, alone) for name, alone in zip(("RANK", "LOCAL_RANK", "WORLD_SIZE"), "001")}
import torch
os.write(1, f"shown {json.dumps([found['RANK'], sys.argv[1:], torch.get_num_threads(), found])}\\n".encode())
"""
FAULTS = {
    "after_step": "if (rank, attempt, step) == (1, 0, 7): die()\n"
    "if (rank, attempt, step) == (1, 1, 15):\n note('paused')\n while not stopping(): time.sleep(0.005)"
}


def shown(*jobs):
    lines = [line for job in jobs for line in job.stdout.splitlines()]
    return sorted(json.loads(line.removeprefix("shown ")) for line in lines if line.startswith("shown "))


def with_file(job, settings):
    return "accelerate", "launch", "--config_file", job.write("accelerate.yaml", json.dumps(settings))


def free_port():
    """Accelerate refuses one that is in use on localhost, whatever the address."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def deepspeed():
    return str(Path(python_with("deepspeed")).with_name("deepspeed"))


def survives_a_kill_and_a_stop(job, launcher, *command):
    job.execute(*launcher, "--log-dir", "logs", *command, json.dumps({"at": FAULTS})).wait_for_pause()
    job.process.send_signal(signal.SIGTERM)
    again = shlex.split(job.finish(75).last_line.partition(", run: ")[2])
    assert again[-len(command) - 1 : -1] == list(map(str, command))
    job.execute(*again).finish()
    assert [each["rank"] for each in job.events("fault")] == [1]
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
    assert [each["step"] for each in job.events("resumed")][1:] == [15]
    return job.outcome


def test_a_job_of_accelerate_launch_survives_a_kill_and_a_stop(job, clean_outcome):
    assert survives_a_kill_and_a_stop(job, LAUNCHER, *with_file(job, DDP), TOY) == clean_outcome()


@long
@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        (FSDP, ["--mixed_precision=fp16", "--num_cpu_threads_per_process=2"]),
        (ONE, ["--dynamo_backend=eager"]),
        (ZERO, []),
    ],
    ids=["fsdp", "one", "zero"],
)
def test_ranks_get_what_accelerate_gives_them(job, settings, flags):
    python = python_with("deepspeed") if settings is ZERO else sys.executable
    job.write("shows.py", SHOWS)
    command = *with_file(job, settings), *flags, "-m", "shows", "--lr", "a b"
    theirs = shown(job.execute(python, *ACCELERATE[1:], *command[2:]).finish())
    assert len(theirs) == settings["num_processes"]
    assert shown(job.execute(python, *LAUNCHER[1:], *command).finish()) == theirs


@long
def test_two_machines_of_an_accelerate_file_form_one_job(nodes, clean_outcome):
    settings = DDP | {"num_machines": 2, "main_process_ip": nodes.address, "main_process_port": free_port()}
    toy = TOY, json.dumps({"at": {"after_step": "if (rank, attempt, step) == (1, 0, 7): die()"}})
    for number, node in enumerate(map(nodes.new, "ab")):
        node.execute(*LAUNCHER, "--log-dir", "logs", *with_file(node, settings), "--machine_rank", number, *toy)
    assert [each.finish().events("attempt_started")[-1]["first_rank"] for each in nodes.all] == [0, 1]
    assert nodes.all[0].outcome == clean_outcome()


@long
def test_the_launchers_own_flags_win_and_accelerates_restarts_count(job):
    script = job.write("fails.py", "exit(3)")
    job.start(*with_file(job, DDP), "--max_restarts", 1, script, ranks=3).finish(1)
    assert [len(each["pids"]) for each in job.events("attempt_started")] == [3, 3]


@long
def test_a_drill_takes_accelerate_launch(job):
    toy = TOY, json.dumps({"at": {}, "folder": "{dir}"})
    job.execute(*FTCTL, "drill", "--faults", 1, "--", *with_file(job, DDP), *toy).finish()


@long
@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        (DDP, ["missing.py"], "the script missing.py does not exist"),
        (DDP, ["--config_file", "missing.yaml", TOY], "missing.yaml"),
        (DDP, ["--num_processes", "many", TOY], "invalid int value: 'many'"),
        (DDP | {"typo": 1}, [TOY], "typo"),
        (DDP, ["--tpu", TOY], "on TPUs"),
        (ONE, ["--mpirun_hostfile", "hosts", TOY], "remove mpirun_hostfile"),
    ],
)
def test_a_mistake_for_accelerate_is_refused_with_its_cause(job, settings, arguments, cause):
    assert cause in job.execute(*LAUNCHER, *with_file(job, settings), *arguments).finish(2).stderr
    assert not (job.folder / "ft_logs").exists()


@long
def test_a_job_of_deepspeeds_launcher_survives_a_kill_and_a_stop(job, clean_outcome):
    job.use_one_thread()
    text = TOY.read_text().replace("sys.argv[1]", "sys.argv[2]")
    job.write(
        "train.py", f"import deepspeed\n{text}".replace('at("start")', 'assert sys.argv[1] == f"--local_rank={rank}"')
    )
    command = "deepspeed", "--num_gpus", 2, "train.py"
    assert survives_a_kill_and_a_stop(job, launcher_with("deepspeed"), *command) == clean_outcome()


@long
@pytest.mark.parametrize("flags", [["--num_gpus=3"], ["--include=localhost:1,3", "--no_local_rank"]], ids=str)
def test_ranks_get_what_deepspeed_gives_them(job, flags):
    (address,) = loopback_addresses(1)
    hosts = "--hostfile", job.write("hosts", "localhost slots=4"), "--no_ssh_check", "--master_addr", address
    command = *hosts, *flags, job.write("shows.py", SHOWS), "--lr", "a b"
    theirs = shown(job.execute(deepspeed(), *command).finish())
    assert len(theirs) > 1
    assert shown(job.execute(*launcher_with("deepspeed"), "deepspeed", *command).finish()) == theirs


@long
def test_the_hosts_of_a_hostfile_form_one_job_if_each_runs_the_command(nodes):
    launcher, hosts = launcher_with("deepspeed"), "127.0.0.1 slots=2\n127.0.0.2 slots=1"
    for number, node in enumerate(map(nodes.new, "ab")):
        command = "deepspeed", "--hostfile", node.write("hosts", hosts), "--master_addr", nodes.address
        script = node.write("shows.py", SHOWS)
        if number == 0:
            assert "--no_ssh --node_rank N" in node.execute(*launcher, *command, script).finish(2).last_line
        node.execute(*launcher, *command, "--no_ssh", "--node_rank", number, script)
    found = [
        (arguments, each["CROSS_RANK"], each["WORLD_SIZE"])
        for _, arguments, _, each in shown(*(each.finish() for each in nodes.all))
    ]
    assert found == [(["--local_rank=0"], "0", "3"), (["--local_rank=1"], "0", "3"), (["--local_rank=0"], "1", "3")]


@long
def test_accelerate_may_hand_its_machines_to_deepspeeds_launcher(nodes):
    zero = {"zero_stage": 2, "deepspeed_hostfile": "hosts", "deepspeed_multinode_launcher": "nossh"}
    settings = ZERO | {"num_machines": 2, "deepspeed_config": zero}
    settings |= {"main_process_ip": nodes.address, "main_process_port": free_port()}
    for number, node in enumerate(map(nodes.new, "ab")):
        node.write("hosts", "127.0.0.1 slots=1\n127.0.0.2 slots=1")
        command = *with_file(node, settings), "--machine_rank", number, node.write("shows.py", SHOWS)
        node.execute(*launcher_with("deepspeed"), "--log-dir", "logs", *command)
    found = [each[3] for each in shown(*(each.finish() for each in nodes.all))]
    assert [(each["CROSS_RANK"], each["ACCELERATE_DEEPSPEED_ZERO_STAGE"]) for each in found] == [("0", "2"), ("1", "2")]
    assert all(each.events("attempt_started") for each in nodes.all)


ENGINE = """
import argparse, os, signal, time
import deepspeed, torch

parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--faults", action="store_true")
options = parser.parse_args()
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled, which takes minutes
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
engine, *_ = deepspeed.initialize(options, net, model_parameters=net.parameters())
engine.load_checkpoint("checkpoints")
while (step := engine.global_steps) < 8:
    if options.faults and (options.local_rank, step) == (1, 3) and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if options.faults and (options.local_rank, step) == (1, 5) and not os.path.exists("paused"):
        open("paused", "w").close()
        time.sleep(900)
    engine.backward(engine(torch.arange(8.0).add(step * 2 + options.local_rank).sin().view(2, 4)).square().mean())
    engine.step()
    engine.save_checkpoint("checkpoints")
os.write(1, f"shown {[each.flatten().tolist() for each in net.parameters()]}\\n".encode())
"""


@long
def test_deepspeeds_engine_resumes_from_its_own_checkpoints_to_the_bits_that_deepspeed_gives(job, make_job):
    config = {"train_batch_size": 4, "zero_optimization": {"stage": 1}}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
    command = "--num_gpus", 2, "--master_port", free_port(), "train.py", "--deepspeed_config", "zero.json"
    for each in (job, clean := make_job("clean")):
        each.write("train.py", ENGINE)
        each.write("zero.json", json.dumps(config))
    clean.execute(deepspeed(), *command).finish()
    launcher = *launcher_with("deepspeed"), "--log-dir", "logs", "--max-restarts", 1, "deepspeed"
    job.execute(*launcher, *command, "--faults").wait_for((job.folder / "paused").exists)
    job.process.send_signal(signal.SIGTERM)
    job.finish(75).execute(*launcher, *command, "--faults").finish()
    assert shown(job) == shown(clean) != []
    assert [each["is_warm"] for each in job.events("attempt_started")] == [True] * 3
