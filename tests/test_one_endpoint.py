"""Which nodes at one endpoint are one job, and what becomes of one that comes after the end."""

import json
import shutil
import signal
import socket

import pytest

from ft_supervisor.config.job_spec import Program
from ft_supervisor.rendezvous import store as c10d
from ft_supervisor.rendezvous.command_fingerprint import CommandFingerprint
from support.nodes import Etcd

SHELL = ("--no-python", "sh", "-c")
UNTIL_GO = "echo $0 $WORLD_SIZE; until [ -e go ]; do sleep 0.05; done"
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def difference(tmp_path, monkeypatch):
    """Node a is number 0 and node b number 1. Each has its arguments, its files, and a folder that `@` stands for."""

    def command(name, number, line, files=None, environment=None):
        for path, text in {"train.py": "pass", **(files or {})}.items():
            (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name / path).write_text(text)
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setattr(socket, "gethostname", lambda: f"gpu-{name}.cluster")
        arguments = line.replace("@", str(tmp_path / name)).split()
        return CommandFingerprint(Program("script", "train.py", arguments, "python"), 2, number, environment or {})

    def compare(first, second):
        a, b = (command(name, number, *each) for number, (name, each) in enumerate({"a": first, "b": second}.items()))
        found = b.difference(a.mark("salt"))
        assert bool(found) == bool(a.difference(b.mark("salt")))
        return found

    return compare


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["--epochs 1 --steps 0"], ["--epochs 1 --steps 0"]),
        (["--epochs 1 0 part-00.txt"], ["--epochs 1 1 part-01.txt"]),
        (["--node_rank=3 trainer.devices=8 --token a1"], ["--node_rank=5 trainer.devices=4 --token b2"]),
        (["--master gpu-a --name on-gpu-a.cluster"], ["--master gpu-a --name on-gpu-b.cluster"]),
        (["run-20270102-150312 1798222495"], ["run-20270102-150314 1798222497"]),
        (["@ @/x --cache-dir one --output_dir=/a/b"], ["@ @/y --cache-dir two --output_dir=/c/d"]),
        (["--data @/one.txt", {"one.txt": "text"}], ["--data @/two.txt", {"two.txt": "text"}]),
        (["--data @/shard", {"shard": "first"}], ["--data @/shard", {"shard": "second"}]),
        (["runs/7 out.json"], ["runs/7 out.json", {"runs/7/log": "since", "out.json": "[]"}]),
        (["c.yaml", {"c.yaml": "node_rank: 0\ndata: /ssd\n"}], ["c.yaml", {"c.yaml": "node_rank: 1\ndata: /nvme\n"}]),
        (['{"lr":0.1,"log_dir":"/a"}'], ['{"lr":0.1,"log_dir":"/b"}']),
        (["--seed 5", {}, STEP], ["--seed 6", {}, STEP]),
        (["--data @/ssd", {"ssd/train/x": "text"}], ["--data @/nvme", {"nvme/train/x": "text"}]),
        (["--data @/part0", {"part0/x": "first"}], ["--data @/part1", {"part1/x": "second"}]),
    ],
)
def test_nodes_of_one_job_may_differ_in_what_is_their_own(difference, first, second):
    assert difference(first, second) is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["1"], ["9"]),
        (["--lr 0.0"], ["--lr 0.1"]),
        (["--rank 8"], ["--rank 16"]),
        (["--log-every 8"], ["--log-every 9"]),
        ([""], ["--amp"]),
        (["--model_name_or_path one/model"], ["--model_name_or_path two/model"]),
        (["--output_dir one"], ["--output_dir two"]),
        (["--data @/one.txt", {"one.txt": "text"}], ["--data @/two.txt", {"two.txt": "other"}]),
        (["@/cifar", {"cifar/a": ""}], ["@/mnist", {"mnist/b": ""}]),
        (["c.yaml", {"c.yaml": "lr: 0.1"}], ["c.yaml", {"c.yaml": "lr: 0.2"}]),
        (["wiki", {"wiki/train/x.bin": "text"}], ["books", {"books/train/x.bin": "other"}]),
        (["@/wiki/train.txt", {"wiki/train.txt": "text"}], ["@/books/train.txt", {"books/train.txt": "other"}]),
        (["--data @/wiki/train", {"wiki/train/x": "text"}], ["--data @/books/train", {"books/train/x": "other"}]),
        (["--data-path /data/wiki_document"], ["--data-path /data/books_document"]),
        (["c.yaml", {"c.yaml": "data_dir: /etc"}], ["c.yaml", {"c.yaml": "data_dir: /usr"}]),
        (['{"lr":0.1}'], ['{"lr":0.2}']),
        (["", {"train.py": "lr = 1"}], ["", {"train.py": "lr = 2"}]),
        (["--seed 5", {}, STEP], ["--seed 6", {}, STEP | {"SLURM_STEP_ID": "1"}]),
    ],
)
def test_other_arguments_data_or_source_are_another_job(difference, first, second):
    assert difference(first, second)


@pytest.mark.parametrize("backend", ["c10d", "static", "etcd"])
def test_a_stranger_is_refused_before_and_after_the_job_has_begun(nodes, make_job, backend):
    if backend == "etcd":
        nodes.endpoint = Etcd(make_job).endpoints[0] if shutil.which("etcd") else pytest.skip("etcd is not installed")
    nodes.rendezvous_flags = ["--nnodes=2", f"--rdzv-backend={backend}", f"--rdzv-endpoint={nodes.endpoint}"]
    nodes.will_run(*SHELL, UNTIL_GO, "ours")
    first, second, stranger = nodes.start(nodes.new("first")), nodes.new("second"), nodes.new("stranger")

    def is_refused(*flags):
        line = stranger.start(*nodes.rendezvous_flags, *flags, *SHELL, UNTIL_GO, "theirs", ranks=1).finish(2).last_line
        return f"another job is running at {nodes.endpoint}" in line and "its own --rdzv-id" in line

    assert is_refused("--nnodes=3", "--node-rank=1")
    nodes.start(second, "--node-rank=1", ranks=2).wait_for(lambda: first.stdout)
    assert is_refused("--node-rank=1")
    assert (first.go_on().finish().stdout, second.finish().stdout) == ("ours 3\n", "ours 3\n" * 2)
    assert len(first.events("attempt_started")) == 1


def test_a_dead_job_makes_way_for_another_whose_nodes_have_other_roles_or_no_check(nodes):
    nodes.start_separate_store()
    nodes.rendezvous_flags += ["--nnodes=3", "--ft-node-timeout=2"]
    nodes.will_run(*SHELL, UNTIL_GO, "dead")
    nodes.start(nodes.new("dead")).signal_everything(signal.SIGKILL)
    for name, flag in {"a": "--role=default", "b": "--role=other", "c": "--rdzv-conf=check_command=0"}.items():
        nodes.will_run(*SHELL, "echo $0", name)
        nodes.start(nodes.new(name), flag)
    assert [each.finish().stdout for each in nodes.all[1:]] == ["a\n", "b\n", "c\n"]


def test_a_late_node_exits_0_with_the_store_gone_and_the_same_command_runs_again(nodes):
    nodes.will_run("--nnodes=2", *SHELL, "echo $RANK")
    host, other = (each.finish() for each in nodes.begin("host", "other"))
    assert "finished already" in nodes.launch(other, "--rdzv-conf=is_host=0,join_timeout=1").finish().last_line
    assert "finished already" in nodes.launch(host, "--rdzv-conf=run_once=1").finish().last_line
    assert (host.stdout, other.stdout) == ("", "")
    nodes.launch(host, "--rdzv-conf=join_timeout=1").finish(75)

    nodes.launch(other, "--rdzv-conf=is_host=0").wait_for_event("job_started")
    nodes.launch(host)
    assert (host.finish().stdout, other.finish().stdout) == ("0\n", "1\n")
    nodes.will_run("--nnodes=2", *SHELL, "echo more")
    nodes.launch(other, "--rdzv-conf=is_host=0,join_timeout=1").finish(75)


def test_a_late_node_with_a_log_folder_of_its_own_hears_of_the_end_from_a_store_that_is_apart(nodes):
    nodes.start_separate_store()
    nodes.will_run("--nnodes=2", *SHELL, "true")
    for each in nodes.begin("first", "second"):
        each.finish()
    assert "finished already" in nodes.launch(nodes.new("late"), "--rdzv-conf=join_timeout=1").finish().last_line


def test_what_an_exception_quotes_reaches_neither_the_store_nor_the_event_command(nodes):
    script = "import os, sys\nif os.environ['RANK'] == '1': raise ValueError(sys.argv, os.environ['PRIVATE'])"
    nodes.start_separate_store()
    for node in nodes.new("first"), nodes.new("second"):
        node.env["PRIVATE"] = "made-up value"
        flags = "--nnodes=2", "--max-restarts=0", "--ft-event-command=cat >>told"
        nodes.will_run(*flags, node.write("fails.py", script), "--token=FAKE_TOKEN")
        nodes.start(node)
    told = "".join((each.finish(1).folder / "told").read_text() for each in nodes.all)
    store = c10d.connect(nodes.address, 29400)
    stored = json.dumps([store.get(key).decode() for key in store.list_keys()])
    for text in told, stored:
        assert "--token=***" in text and "FAKE_TOKEN" not in text and "made-up" not in text
