"""`ftctl checkpoints` and `ftctl export`."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ft_worker as ft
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
