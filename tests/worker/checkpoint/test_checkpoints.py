"""A checkpoint is whole or absent, a damaged one is never used, and the right ones are kept."""

import errno
import os
import pickle
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ft_worker as ft
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import Manifest, record_of
from ft_worker.errors import DamagedCheckpoint

DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": lambda path: path.write_bytes(flip(path.read_bytes())),
    "removed": os.unlink,
}


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def save_steps(path, steps=2):
    state = {"total": torch.zeros(100)}
    with ft.Run(path, {"state": state}, save_every=1) as run:
        resumed_at = run.step
        for _ in run.steps(steps):
            state["total"] += 1
    return resumed_at, int(state["total"][0])


@pytest.mark.parametrize("file", ["manifest.json", ".metadata", "__0_0.distcp", "rank-00000.pt"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_skipped_with_a_warning_and_kept(tmp_path, capsys, file, damage):
    save_steps(tmp_path)
    DAMAGE[damage](tmp_path / "step-00000002" / file)
    with pytest.warns(UserWarning, match="is damaged"):
        assert ft.load_checkpoint(tmp_path)["state"]["total"][0] == 1
    assert save_steps(tmp_path, 3) == (1, 3)
    assert f"step-00000002: {file} " in capsys.readouterr().err
    assert len(list(tmp_path.glob("step-00000002.damaged-*"))) == 1


@pytest.mark.parametrize("file", ["__0_0.distcp", "rank-00000.pt", ".metadata", "manifest.json", "step-00000002"])
def test_a_full_disk_at_any_write_leaves_the_last_save_and_the_step_can_be_saved_again(tmp_path, monkeypatch, file):
    def refusing(function, place):
        def call(*arguments, **options):
            if threading.current_thread().name == "ft-writer" and Path(arguments[place]).name.startswith(file):
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call

    save_steps(tmp_path, 1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"step 2 was not saved.*No space left"):
        patch.setattr("builtins.open", refusing(open, 0))
        patch.setattr(Path, "open", refusing(Path.open, 0))
        patch.setattr(Path, "rename", refusing(Path.rename, 1))
        save_steps(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == [".ft-lock", "step-00000001"]
    assert save_steps(tmp_path, 2) == (1, 2)


def test_the_save_after_a_failed_one_that_was_for_good_stays_in_its_place(tmp_path, monkeypatch):
    def commit(scratch, step, serial, plain=folder.commit):
        if step == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(scratch, step, serial)

    monkeypatch.setattr(folder, "commit", commit)
    with ft.Run(tmp_path, {}, save_every=1, keep=1, keep_every=4) as run:
        list(run.steps(7))
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-00000005", "step-00000007"]


def test_an_optimizer_may_keep_more_than_dicts_in_its_state(tmp_path):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    optimizer.state["count"] = torch.tensor([3])
    with ft.Run(tmp_path, {"optimizer": optimizer}):
        pass
    assert ft.load_checkpoint(tmp_path)["optimizer"]["state"]["count"] == 3


def test_the_newest_the_best_and_every_nth_stay(tmp_path):
    metrics = {2: 0.5, 3: 0.1, 5: float("nan"), 7: 0.3, 9: 0.4}
    for until in (6, 14):  # and across a resume
        state = {"step": 0}
        with ft.Run(tmp_path, {"state": state}, save_every=1, keep=2, keep_best=2, keep_every=4) as run:
            for state["step"] in (each + 1 for each in run.steps(until)):
                if state["step"] in metrics:
                    for _ in "12":  # as a resumed job may
                        run.save(metric=torch.tensor(metrics[state["step"]]))
    assert sorted(int(path.name[5:13]) for path in tmp_path.glob("step-*")) == [3, 4, 7, 8, 12, 13, 14]
    assert [ft.load_checkpoint(tmp_path, best=best)["state"]["step"] for best in ("min", "max")] == [3, 7]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("file", [".metadata", "rank-00000.pt"])
def test_loading_runs_no_pickled_code_even_when_the_checksums_match(tmp_path, file):
    save_steps(tmp_path, 1)
    checkpoint, trap = tmp_path / "step-00000001", Trap(tmp_path / "sprung")
    if file == ".metadata":
        (checkpoint / file).write_bytes(pickle.dumps(trap))
    else:
        torch.save(trap, checkpoint / file)
    manifest = Manifest.read(checkpoint)
    manifest.files[file] = record_of(checkpoint / file)
    manifest.write(checkpoint)
    for load in (ft.load_checkpoint, save_steps):
        with pytest.raises(ft.CheckpointError):
            load(tmp_path)
    assert not trap.path.exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    save_steps(tmp_path)
    newest = tmp_path / "step-00000002"
    Manifest(**vars(Manifest.read(newest)) | {"format_version": 99}).write(newest)
    with pytest.raises(ft.CheckpointError, match=r"format_version 99.*up to 4"):
        save_steps(tmp_path)
    assert newest.exists()


@pytest.mark.parametrize("change", [{"step": "2"}, {"files": {".metadata": {"size": 1}}}, {"folder": "a"}])
def test_a_manifest_with_a_field_of_the_wrong_type_is_damaged_although_its_checksum_matches(tmp_path, change):
    Manifest(**{"step": 2, "world_size": 1, "created": 0.0, "files": {}} | change).write(tmp_path)
    with pytest.raises(DamagedCheckpoint, match="is not a manifest"):
        Manifest.read(tmp_path)


def test_a_key_may_be_a_file_name_that_is_not_utf_8(tmp_path):
    with ft.Run(tmp_path, {"state": {(name := os.fsdecode(b"\xff")): torch.ones(2), "more": {name: 1}}}):
        pass
    assert ft.load_checkpoint(tmp_path)["state"][name].tolist() == [1, 1]


def test_torchs_own_tools_read_a_checkpoint(tmp_path):
    save_steps(tmp_path)
    dcp_to_torch_save(tmp_path / "step-00000002", tmp_path / "plain.pt")
    assert torch.load(tmp_path / "plain.pt")["state"]["total"].tolist() == [2] * 100
