"""A checkpoint is whole or absent, a damaged one is never used, and one folder has one live job."""

import errno
import json
import os
import pickle
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ft_worker as ft
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import FORMAT_VERSION, Manifest, record_of
from support.harness import DISK_ONLY, ROOT, TORCHRUN, TOY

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


def test_a_kill_at_each_write_point_of_each_rank_ends_exact(job, clean_outcome):
    # Attempt 2n kills rank 0 at its nth change to the folder, and attempt 2n + 1 kills rank 1 there.
    kill = "saves = len([each for each in points if each.endswith('.distcp')]); note('killed', saves=saves); die()"
    at = {
        "start": "points = []",
        "write": f"points.append(path)\nif attempt < 34 and (rank, len(points)) == (attempt % 2, attempt // 2 + 1):"
        f" {kill}",
    }
    job.train(*DISK_ONLY, "--max-restarts", 34, at=at, save_every=1, keep=1, epochs=8)
    assert job.finish().outcome == clean_outcome(epochs=8)
    assert {note["rank"] for note in job.notes("killed", saves=2)} == {0, 1}, "not every point was reached"
    assert len(job.events("fault")) == 34
    assert "skipped" not in job.stderr
    assert len(job.events("began")) < 20, "the one checkpoint that is kept was lost"
    assert [name.partition(".1")[0] for name in sorted(os.listdir(job.checkpoints))] == [".ft-lock", "step-00000096"]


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


def test_all_ranks_fall_back_together_and_stop_when_nothing_is_valid(job, clean_outcome):
    job.train("--max-restarts", 0, at={"before_backward": "if step == 16: run._session._keeper.wait(); die()"}).finish(
        1
    )
    DAMAGE["flipped"](job.checkpoints / "step-00000015" / "rank-00001.pt")
    DAMAGE["truncated"](job.checkpoints / "step-00000010" / "__0_0.distcp")
    assert job.train().finish().outcome == clean_outcome()
    assert [note["step"] for note in job.notes("entered")] == [0, 0, 5, 5]

    for manifest in job.checkpoints.glob("*/manifest.json"):
        DAMAGE["emptied"](manifest)
    before = sorted(os.listdir(job.checkpoints))
    assert "no checkpoint in" in job.train().finish(93).stderr
    assert (len(job.events("attempt_started")), len(job.notes("entered"))) == (1, 4)
    assert sorted(os.listdir(job.checkpoints)) == before


def test_a_second_live_job_is_refused_and_a_dead_jobs_lock_is_no_obstacle(job, make_job):
    job.train(
        at={
            "after_step": "if step == 7 and rank == 0: run._session._keeper.wait(); die()",
            "start": "if attempt: pause()",
        }
    ).wait_for_pause(2)
    second = make_job("second").train(folder=str(job.checkpoints)).finish(93)  # between two attempts of the first
    assert "is in use by another live job" in second.stderr
    job.signal_everything(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    assert "resumed from step 5 " in second.train(folder=str(job.checkpoints)).finish().stderr


def test_a_failed_save_is_reported_and_tried_again_and_only_the_last_fails_the_job(job):
    fail = "saves += path.endswith('.distcp')\n"
    fail += "if rank == 1 and saves in (2, 5) and 'distcp' in path: raise OSError(5, 'Input/output error')"
    job.train("--max-restarts", 0, at={"start": "saves = 0", "write": fail}).finish(1)
    assert "step 10 was not saved" in job.stderr
    assert "step 24 was not saved" in job.stderr
    saves = [(event["step"], "is_from_launcher" in event) for event in job.events("saved")]
    assert saves == [(5, False), (15, False), (20, False), (24, True)]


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


def test_training_goes_on_beside_a_slow_shard_and_one_commit_follows_it(job, clean_outcome):
    at = {"write": "if rank == 1 and path.endswith('.distcp'): pause()", "after_step": "if step == 9: pause()"}
    job.train(at=at).wait_for_pause(3)
    job.wait_for(lambda: list(job.checkpoints.glob("*/rank-00000.pt")))
    assert list(job.checkpoints.glob("step-*")) == []
    assert job.go_on().finish().outcome == clean_outcome()
    assert [event["step"] for event in job.events("saved")] == [5, 10, 15, 20, 24]


def test_the_save_after_a_failed_one_that_was_for_good_stays_in_its_place(tmp_path, monkeypatch):
    def commit(scratch, step, plain=folder.commit):
        if step == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(scratch, step)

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


def test_an_error_that_may_pass_is_not_taken_for_damage(tmp_path, monkeypatch):
    def stale(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    save_steps(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        patch.setattr("ft_worker.checkpoint.manifest.record_of", stale)
        save_steps(tmp_path)
    assert save_steps(tmp_path) == (2, 2)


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


def test_the_same_script_resumes_under_torchrun_and_plain_python(make_job, clean_outcome):
    at = {"after_step": "if step == 7: die(signal.SIGTERM)"}
    job, flags = make_job("torchrun"), ("--standalone", "--local-addr", "127.0.0.1")
    job.train(*flags, at=at, launcher=TORCHRUN).finish(1)
    assert job.train(*flags, launcher=TORCHRUN).finish().outcome == clean_outcome()
    assert len(job.notes("step")) == 2 * 24

    job = make_job("python")
    job.env["OMP_NUM_THREADS"] = "1"
    assert (
        "at step 7. The same command resumes"
        in job.execute(sys.executable, TOY, json.dumps({"at": at})).finish(75).stderr
    )
    assert job.execute(sys.executable, TOY, '{"at": {}}').finish().outcome == clean_outcome(ranks=1)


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
    with pytest.raises(ft.CheckpointError, match=r"format_version 99.*up to 3"):
        save_steps(tmp_path)
    assert newest.exists()


def test_torchs_own_tools_read_a_checkpoint(tmp_path):
    save_steps(tmp_path)
    dcp_to_torch_save(tmp_path / "step-00000002", tmp_path / "plain.pt")
    assert torch.load(tmp_path / "plain.pt")["state"]["total"].tolist() == [2] * 100


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_opens_and_resumes(job, clean_outcome, version):
    """`jobs/toy.py` wrote them on two ranks, in mid-epoch."""
    fixture = ROOT / "tests" / "data" / f"format-{version}"
    assert Manifest.read(fixture / "step-00000015").format_version == version
    state = ft.load_checkpoint(fixture)
    assert (state["model"]["1.num_batches_tracked"], state["scheduler"]["last_epoch"]) == (15, 1)
    assert state["optimizer"]["state"][0]["step"] == 15
    shutil.copytree(fixture, job.checkpoints)
    # Only the samples: the weights depend on the CPU that trained the first fifteen steps.
    assert job.train().finish().outcome[1] == {key: ids for key, ids in clean_outcome()[1].items() if key[1] > 15}
