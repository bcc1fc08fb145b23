"""A save looks at few checkpoints, and still keeps what a look at all of them would."""

import os
import random
import shutil

import pytest

import ft_worker as ft
from ft_worker.checkpoint import folder, listing, retention
from ft_worker.checkpoint.manifest import Manifest
from ft_worker.checkpoint.retention import Retention


def save(root, remembered, rule, step, **labels):
    """Return what the rule keeps of all that the folder has held."""
    remembered.begin(root, "ours", rule, step)
    (scratch := folder.scratch_path(root, step)).mkdir()
    Manifest(step, 1, 0.0, {}, lineage="ours", **labels).write(scratch)
    remembered.commit(scratch, step)
    found = retention.removable(root, "ours")
    later = {each.path for each in found if each.step > step}
    expected = later | rule.kept([each for each in found if each.step <= step])
    remembered.prune(root, "ours", rule, step)
    return expected


@pytest.mark.parametrize("rule", [Retention(1), Retention(2, 2), Retention(7), Retention(9, 3, "max"), Retention(99)])
def test_it_keeps_what_a_look_at_the_whole_folder_would(tmp_path, monkeypatch, rule):
    monkeypatch.setattr(os, "fsync", bool)
    monkeypatch.setattr(listing, "_MOST_WATCHED", 2)
    draw, remembered, step = random.Random(0), listing.Listing(), 0
    for count in range(100):
        if count == 60:  # a resume from an early step
            remembered, step = listing.Listing(), step // 2
        step += draw.choice([0, 1, 1, 5])
        labels = {"is_permanent": step % 6 == 0, "is_named": draw.random() < 0.3, "metric": draw.random()}
        assert save(tmp_path, remembered, rule, step, **labels) == set(tmp_path.iterdir())


@pytest.mark.parametrize("keep", [1, 5])
def test_two_more_are_kept_so_that_a_spike_can_always_go_back(tmp_path, monkeypatch, keep):
    monkeypatch.setattr(os, "fsync", bool)
    monkeypatch.setattr(listing, "_MOST_WATCHED", 2)
    remembered = listing.Listing()
    for step in range(0, 90, 2):
        save(tmp_path, remembered, Retention(keep, back=20), step)
        steps = [each.step for each in folder.entries(tmp_path)]
        assert len(steps) <= keep + 2 and step - 42 <= min(steps) <= max(step - 20, 0)


def test_a_checkpoint_that_the_user_has_removed_is_not_counted(tmp_path):
    remembered = listing.Listing()
    for step in range(5):
        save(tmp_path, remembered, Retention(2), step)
    shutil.rmtree(tmp_path / "step-00000004")
    save(tmp_path, remembered, Retention(2), 5)
    assert sorted(os.listdir(tmp_path)) == ["step-00000003", "step-00000005"]


@pytest.mark.parametrize("keeping", [{"keep_every": 1}, {"keep": 30}, {"keep": 1000}])
def test_a_save_does_not_list_the_folder_or_look_at_more_as_it_fills(tmp_path, monkeypatch, keeping):
    def counting(name, plain):
        return lambda path, **more: calls.append((name, str(path))) or plain(path, **more)

    calls, counts = [], []
    for name in ("listdir", "scandir", "stat", "lstat"):
        monkeypatch.setattr(os, name, counting(name, getattr(os, name)))
    monkeypatch.setattr(os, "fsync", bool)
    with ft.Run(tmp_path, {}, save_every=None, **keeping) as run:
        for step in run.steps(50):
            calls.clear()
            run.save(wait=True)
            counts.append(sum(path.startswith(str(tmp_path)) for _, path in calls))
            assert step == 0 or {("listdir", str(tmp_path)), ("scandir", str(tmp_path))}.isdisjoint(calls)
    assert counts[-1] == counts[35] > 0


def test_a_save_does_not_look_at_the_checkpoints_of_later_steps(tmp_path, monkeypatch):
    for step in range(10, 20):
        save(tmp_path, listing.Listing(), Retention(99), step)
    save(tmp_path, remembered := listing.Listing(), Retention(99), 1)
    looked_at, scan = set(), folder.scan
    monkeypatch.setattr(folder, "scan", lambda root, names=None: looked_at.update(names or ()) or scan(root, names))
    save(tmp_path, remembered, Retention(99), 2)
    assert looked_at == {"step-00000001", "step-00000002"}
