"""`ftctl checkpoints` and `ftctl export`."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ft_worker as ft
from ft_supervisor.events import schema
from ft_supervisor.events.log import EventLog
from support.ftctl import ftctl
from support.harness import DATA


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkpoint(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path / "checkpoints")
    return tmp_path / "checkpoints" / "step-00000015"


def test_list_shows_each_checkpoint(checkpoint):
    assert ftctl("checkpoints", "list", "checkpoints").stdout.splitlines()[1].split()[:3] == [
        checkpoint.name,
        "15",
        "2",
    ]
    (row,) = json.loads(ftctl("checkpoints", "list", checkpoint, "--json").stdout)
    assert (row["step"], row["problem"]) == (15, None)


def test_verify_names_the_damaged_file(checkpoint):
    assert "valid" in ftctl("checkpoints", "verify", "checkpoints").stdout
    os.truncate(checkpoint / "rank-00001.pt", 10)
    assert "rank-00001.pt has 10 bytes" in ftctl("checkpoints", "verify", "checkpoints", exit_code=1).stdout


def test_verify_does_not_pass_an_empty_or_missing_folder():
    assert "holds no checkpoint" in ftctl("checkpoints", "verify", ".", exit_code=1).stdout
    assert ftctl("checkpoints", "verify", "typo", exit_code=2).stderr.count("\n") == 1


@pytest.mark.slow
def test_export_writes_one_plain_file(tmp_path, checkpoint):
    expected = ft.load_checkpoint(checkpoint)
    ftctl("export", "checkpoints", "all.pt")
    torch.testing.assert_close(torch.load(tmp_path / "all.pt")["optimizer"]["state"], expected["optimizer"]["state"])
    ftctl("export", checkpoint, "model.safetensors", "--only", "model")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(expected["model"]), rtol=0, atol=0)
    assert "did you mean model?" in ftctl("export", checkpoint, "x.pt", "--only", "modle", exit_code=2).stderr
    assert "must end in" in ftctl("export", checkpoint, "x.bin", exit_code=2).stderr
    assert list(tmp_path.glob("*x.*")) == []


@pytest.fixture
def runs():
    """Run 1 is a Lightning fit, and run 2, which saved later, a `Trainer`'s."""
    with tarfile.open(DATA / "adapters-08153d1.tar.xz") as archive:
        archive.extractall(filter="data")


def listed(path):
    return [os.path.relpath(row["path"]) for row in json.loads(ftctl("checkpoints", "list", path, "--json").stdout)]


def log_a_save(folder, checkpoint):
    log = EventLog(os.path.abspath(folder), "1")
    log.emit(schema.JobStarted(ranks=1, logs=os.path.abspath(folder), pid=1, job="1"))
    log.emit(schema.Saved(5, os.path.abspath(checkpoint), 0.1))


@pytest.mark.parametrize("path", ["1", "ft_logs/1", "ft_logs/1/state", "ft_logs/1/state/lightning"])
def test_an_adapters_checkpoints_are_found_from_the_run(runs, path):
    assert listed(path) == ["ft_logs/1/state/lightning/fit-0/step-00000005"]
    assert "ft_logs/1/state/lightning/fit-0/step-00000005" in ftctl("checkpoints", "verify", path).stdout


@pytest.mark.slow
def test_of_several_fits_all_are_listed_and_the_last_is_exported(runs):
    Path("logs/state").mkdir(parents=True)  # as under --log-dir
    shutil.move("ft_logs/1/state", "logs/state/b")
    shutil.move("ft_logs/2/state", "logs/state/a")
    last = "logs/state/a/transformers/train-0"
    assert listed("logs") == [f"{last}/step-00000004", "logs/state/b/lightning/fit-0/step-00000005"]
    assert f"Taking {last}" in ftctl("export", "logs", "model.pt", "--only", "model").stdout
    torch.testing.assert_close(dict(torch.load("model.pt")), dict(ft.load_checkpoint(last)["model"]), rtol=0, atol=0)


def test_the_folder_that_a_job_has_reported_is_found_from_its_log(checkpoint):
    log_a_save("logs", checkpoint.with_name("step-00000005"))  # since pruned
    assert listed("logs") == ["checkpoints/step-00000015"]
    shutil.rmtree("checkpoints")
    assert listed("logs") == []


def test_a_reported_fit_is_listed_once_and_a_copy_of_the_run_lists_its_own(runs):
    log_a_save("ft_logs/1", saved := "ft_logs/1/state/lightning/fit-0/step-00000005")
    shutil.copytree("ft_logs/1", "copy")
    assert (listed("1"), listed("copy")) == ([saved], [saved.replace("ft_logs/1", "copy")])
