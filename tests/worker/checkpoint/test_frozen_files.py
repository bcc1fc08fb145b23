"""Frozen and tied weights are written once, no change to them is lost, and each checkpoint stands alone."""

import copy
import errno
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import ft_worker as ft
from ft_worker.checkpoint import folder, writer
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.distributed import Peers
from ft_worker.snapshot.contents import Piece
from support.disks import bytes_added
from support.simulated_ranks import Hsdp

LAYER = 256 * 256 * 4  # bytes
DAMAGE = ["flipped", "index", "truncated", "removed"]


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(5))).requires_grad_(False)
        self.base[4].weight = self.base[0].weight
        self.adapter = nn.Linear(256, 1)

    def forward(self, x):
        return self.adapter(self.base(x))


def train(root, steps, model=None, change=lambda _model, _step: None, keep=10):
    """Return the model's state after each step."""
    model, states = model or Tuned(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with ft.Run(root, {"model": model, "optimizer": optimizer}, save_every=None, keep=keep) as run:
        for step in run.steps(steps):
            optimizer.zero_grad()
            model(torch.ones(256)).backward()
            optimizer.step()
            change(model, step + 1)
            states[step + 1] = copy.deepcopy(model.state_dict())
            run.save(wait=True)
    return states


def last_of_each_step(root):
    return {each.step: each.path for each in reversed(folder.entries(root))}


def layers_added(root):
    return [each // LAYER for each in bytes_added(root).values()]


def assert_holds(root, states):
    for step, path in last_of_each_step(root).items():
        torch.testing.assert_close(ft.load_checkpoint(path)["model"], states[step], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_they_are_written_once_also_across_a_resume_and_a_copy_of_one_checkpoint_is_whole(tmp_path):
    states = train(root := tmp_path / "run", 2) | train(root, 4)
    assert layers_added(root) == [4, 0, 0, 0]
    assert_holds(root, states)
    shutil.copytree(last_of_each_step(root)[4], alone := tmp_path / "alone")
    shutil.rmtree(root)
    loaded = {"model": {key: torch.zeros_like(each) for key, each in states[4].items()}}
    dcp.load(loaded, checkpoint_id=alone, no_dist=True)
    for found in (loaded, ft.load_checkpoint(alone)):
        torch.testing.assert_close(found["model"], states[4], rtol=0, atol=0)
    assert '"step"' in torch.load(alone / "rank-00000.pt", weights_only=True)["progress"]


def test_retention_leaves_nothing_of_the_old_checkpoints_and_all_of_the_last(tmp_path):
    assert_holds(tmp_path, train(tmp_path, 3, keep=1))
    assert {each.name[:13] for each in tmp_path.iterdir()} == {".ft-lock", "step-00000003"}


def test_tied_weights_that_are_trained_are_written_once(tmp_path):
    assert_holds(tmp_path, train(tmp_path, 1, Tuned().requires_grad_(True)))
    assert sum(each.stat().st_size for each in last_of_each_step(tmp_path)[1].iterdir()) // LAYER == 4


CHANGES = {
    "one element": lambda base: base[1].weight.data[200, 100].add_(1),
    "transposed": lambda base: setattr(base[1].weight, "data", base[1].weight.data.t()),
    "swapped": lambda base: base.insert(1, base.pop(2)),
    "untied": lambda base: setattr(base[4], "weight", nn.Parameter(base[0].weight * 2, False)),
    "untied through data": lambda base: setattr(base[3].weight, "data", base[3].weight.data * 2),
    "unfrozen": lambda base: base[2].requires_grad_(True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_lost(tmp_path, change):
    model = Tuned()
    model.base[3].weight.data = model.base[0].weight.data
    assert_holds(tmp_path, train(tmp_path, 4, model, lambda model, step: step == 3 and CHANGES[change](model.base)))


def test_an_average_that_changes_at_each_step_stops_dragging_the_others_along(tmp_path):
    def average(model, step):
        for layer in model.base[1:3]:
            layer.weight.data.mul_(0.9)

    assert_holds(tmp_path, train(tmp_path, 4, change=average))
    assert layers_added(tmp_path) == [4, 4, 2, 2]


def test_weights_that_are_frozen_later_are_shared_from_then_on(tmp_path):
    model = Tuned().requires_grad_(True)
    assert_holds(tmp_path, train(tmp_path, 4, model, lambda model, step: model.base.requires_grad_(step < 2)))
    assert layers_added(tmp_path)[1:] == [4, 0, 0]


def spoil(checkpoint, damage):
    (path,) = checkpoint.glob("frozen-*")
    if damage == "removed":
        path.unlink()
        return
    size = path.stat().st_size
    with open(path, "r+b") as file:
        file.seek(size // 2 if damage == "flipped" else size - 4)
        file.truncate() if damage == "truncated" else file.write(b"\xff" * 4)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_repairs_a_shared_file_from_the_live_weights(tmp_path, capsys, damage):
    model = Tuned()
    model.register_buffer("count", torch.tensor(0))  # it is out of date in the file, and cannot be made again
    resumed = copy.deepcopy(model)
    states = train(tmp_path, 2, model, lambda model, _: model.count.add_(damage == "flipped"))
    spoil(last_of_each_step(tmp_path)[2], damage)
    later = train(tmp_path, 3, resumed)
    assert (list(later), capsys.readouterr().err.count("has been repaired")) == ([3], 1)
    assert_holds(tmp_path, states | later)


def test_other_weights_repair_nothing(tmp_path):
    train(tmp_path, 2)
    spoil(last_of_each_step(tmp_path)[2], "flipped")
    before, model = {each: each.read_bytes() for each in tmp_path.glob("*/*")}, Tuned()
    for each in model.base.parameters():
        each.mul_(2)
    with pytest.raises(ft.CheckpointError, match=r"no checkpoint in .* is valid.*frozen-00000"):
        train(tmp_path, 3, model)
    assert {each: each.read_bytes() for each in tmp_path.glob("*/*")} == before


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_written_anew(tmp_path, capsys, damage):
    states = train(tmp_path, 3, change=lambda _, step: step == 2 and spoil(tmp_path / "step-00000001", damage))
    assert ("does not match its checksum" in capsys.readouterr().err) == (damage == "flipped")
    assert layers_added(tmp_path)[1:] == [4, 0]
    shutil.rmtree(tmp_path / "step-00000001")
    assert_holds(tmp_path, states)


def test_they_are_written_each_time_where_there_are_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    assert_holds(tmp_path, train(tmp_path, 2))
    assert min(layers_added(tmp_path)) >= 4


def test_a_save_that_goes_on_from_one_that_was_cut_off_never_writes_to_a_linked_file(tmp_path, monkeypatch):
    def save(partial=""):
        snapshot = job.snapshot(0)
        snapshot.frozen, snapshot.infos[key]["shape"] = {key}, [256, 256]
        snapshot.shards[key] = [Piece((0, 0), torch.ones(256, 256))]
        snapshot.metadata["labels"] = {"is_named": True}
        return writer.write(Peers.alone(), snapshot, tmp_path, bool, partial=partial)

    job, key = Hsdp(0, 1), "model.lm_head.weight"
    (shared,) = save().glob("frozen-*")
    (scratch := folder.scratch_path(tmp_path, 7)).mkdir()
    for name in (shared.name, f"frozen-00000-{0:016x}.distcp"):
        os.link(shared, scratch / name)
    monkeypatch.setattr(writer, "_frozen_files_by_rank", lambda *_: [{}])
    second = save(scratch.name)
    assert shared.stat().st_nlink == 1
    assert set(os.listdir(second)) == {*Manifest.read(second).files, "manifest.json"}


def test_a_disk_with_no_room_for_a_second_copy_of_them_keeps_all_checkpoints(tmp_path, monkeypatch):
    real = os.statvfs(tmp_path)
    free = LAYER // real.f_frsize
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((*real[:3], free, free, *real[5:])))
    train(tmp_path, 4)
    assert layers_added(tmp_path) == [4, 0, 0, 0]
