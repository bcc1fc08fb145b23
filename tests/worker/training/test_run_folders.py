"""A job with progress never trains from step 0 without a word, and no Run is handed the state of the one before it."""

import shutil

import pytest
import torch
from torch import nn

import ft_worker as ft


def count(folder, steps=3):
    with ft.Run(folder, {"model": nn.Linear(1, 1)}, save_every=1) as run:
        began = run.step
        list(run.steps(steps))
    return began


@pytest.mark.parametrize("folder", ["s3://bucket/run", "gs://bucket", "https://user:FAKE@host/run?key=FAKE"])
def test_a_url_is_refused_and_no_folder_is_made_for_it(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    for spelled in (folder, type(tmp_path)(folder)):
        with pytest.raises(ft.CheckpointError, match="is a URL") as refusal:
            count(spelled)
        assert ("FAKE" in str(refusal.value), list(tmp_path.iterdir())) == (False, [])


def test_a_checkpoint_as_the_folder_is_refused_with_a_way_back_to_it_that_works(tmp_path):
    count(tmp_path / "all")
    shutil.copytree(tmp_path / "all" / "step-00000002", tmp_path / "best")
    for name in ("all/step-00000002", "all/step-2", "best"):
        with pytest.raises(ft.CheckpointError, match=r"names one checkpoint.*ftctl rollback.*start_from"):
            count(tmp_path / name)
    shutil.copytree(tmp_path / "all" / "step-00000002", tmp_path / "earlier" / "step-00000002")
    assert (count(tmp_path / "earlier"), count(tmp_path / "step-1")) == (2, 0)


def test_with_no_launcher_a_second_run_may_train_on_but_not_pass_for_trained(tmp_path):
    torch.manual_seed(0)
    count(tmp_path)
    assert count(tmp_path, 5) == 3
    with pytest.raises(ft.CheckpointError, match="Give each Run a folder of its own"):
        count(tmp_path, 5)
