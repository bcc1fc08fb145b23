"""Which commands belong to one job."""

import hashlib
import socket

import pytest

from ft_supervisor.config.job_spec import Program
from ft_supervisor.rendezvous.command_fingerprint import CommandFingerprint

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def difference(tmp_path, monkeypatch):
    """Node a is number 0 and node b number 1. Each has its arguments, its files, and a folder that `@` stands for."""
    scrypt = hashlib.scrypt
    monkeypatch.setattr(hashlib, "scrypt", lambda data, **options: scrypt(data, **options | {"n": 2}))  # not slow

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
        found = b.difference(a.digest("salt"))
        assert bool(found) == bool(a.difference(b.digest("salt")))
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
