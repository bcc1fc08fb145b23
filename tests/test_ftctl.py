import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ft_worker as ft
from support.harness import FTCTL, ROOT


@pytest.fixture
def checkpoint(job):
    shutil.copytree(ROOT / "tests" / "data" / "format-1", job.checkpoints)
    return job.checkpoints / "step-00000015"


def test_list_shows_each_checkpoint(job, checkpoint):
    assert job.execute(*FTCTL, "checkpoints", "list", "checkpoints").finish().stdout.splitlines()[1].split()[:3] == [
        checkpoint.name,
        "15",
        "2",
    ]
    (row,) = json.loads(job.execute(*FTCTL, "checkpoints", "list", checkpoint, "--json").finish().stdout)
    assert (row["step"], row["problem"]) == (15, None)


def test_verify_names_the_damaged_file(job, checkpoint):
    assert "valid" in job.execute(*FTCTL, "checkpoints", "verify", "checkpoints").finish().stdout
    os.truncate(checkpoint / "rank-00001.pt", 10)
    assert "rank-00001.pt has 10 bytes" in job.execute(*FTCTL, "checkpoints", "verify", "checkpoints").finish(1).stdout


def test_verify_does_not_pass_an_empty_or_missing_folder(job):
    assert "holds no checkpoint" in job.execute(*FTCTL, "checkpoints", "verify", ".").finish(1).stdout
    assert job.execute(*FTCTL, "checkpoints", "verify", "typo").finish(2).stderr.count("\n") == 1


def test_export_writes_one_plain_file(job, checkpoint):
    expected = ft.load_checkpoint(checkpoint)
    job.execute(*FTCTL, "export", "checkpoints", "all.pt").finish()
    torch.testing.assert_close(torch.load(job.folder / "all.pt")["optimizer"]["state"], expected["optimizer"]["state"])
    job.execute(*FTCTL, "export", checkpoint, "model.safetensors", "--only", "model").finish()
    torch.testing.assert_close(load_file(job.folder / "model.safetensors"), dict(expected["model"]), rtol=0, atol=0)
    assert (
        "did you mean model?" in job.execute(*FTCTL, "export", checkpoint, "x.pt", "--only", "modle").finish(2).stderr
    )
    assert "must end in" in job.execute(*FTCTL, "export", checkpoint, "x.bin").finish(2).stderr
    assert list(job.folder.glob("*x.*")) == []


def test_doctor_says_whose_launcher_is_on_the_path(job):
    job.write("bin/ft_launcher", "#!/bin/python\nfrom nvidia_resiliency_ext.fault_tolerance.launcher import main")
    (job.folder / "bin" / "ft_launcher").chmod(0o755)
    job.env["PATH"] = f"{job.folder / 'bin'}:{job.env['PATH']}"
    report = job.execute(*FTCTL, "doctor").finish(1).stdout
    assert "ft_launcher is nvidia-resiliency-ext's" in report
    assert "was restarted warm" in report
