"""A checkpoint is whole or absent, a damaged one is never used, and one folder has one live job."""

import json
import os
import pickle
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ft_worker as ft
from ft_worker.checkpoint.manifest import Manifest, record_of
from harness import ROOT, TORCHRUN, TOY

FORMAT_1 = ROOT / "tests" / "data" / "format-1"
DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": lambda path: path.write_bytes(flip(path.read_bytes())),
    "removed": os.unlink,
}


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def save_steps(folder, steps=2):
    state = {"total": torch.zeros(100)}
    with ft.Run(folder, {"state": state}, save_every=1) as run:
        resumed_at = run.step
        for _ in run.steps(steps):
            state["total"] += 1
    return resumed_at, int(state["total"][0])


def test_a_kill_at_each_write_point_of_each_rank_ends_exact(job, clean_outcome):
    # Attempt 2n kills rank 0 at its nth change to the folder, and attempt 2n + 1 kills rank 1 there.
    at = {
        "start": "points = []",
        "write": "points.append(step)\nif rank == attempt % 2 and len(points) == attempt // 2 + 1 and attempt < 36:"
        " note('killed', is_past=step > points[0]); die()",
    }
    job.train("--max-restarts", 36, at=at, save_every=1, keep=1, epochs=8)
    assert job.finish().outcome == clean_outcome(epochs=8)
    assert {note["rank"] for note in job.notes("killed", is_past=True)} == {0, 1}, "not every point was reached"
    assert len(job.events("fault")) == 36
    assert "skipped" not in job.stderr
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
    job.train("--max-restarts", 0, at={"after_step": "if step == 17: die()"}).finish(1)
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
    job.train(at={"after_step": "if step == 7 and rank == 0: die()", "start": "if attempt: pause()"}).wait_for_pause(2)
    second = make_job("second").train(folder=str(job.checkpoints)).finish(93)  # between two attempts of the first
    assert "is in use by another live job" in second.stderr
    job.signal_everything(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    assert "resumed from step 5 " in second.train(folder=str(job.checkpoints)).finish().stderr


def test_a_failed_save_is_reported_and_only_the_last_fails_the_job(job):
    full = "if rank == 1 and step in {steps}: raise OSError(28, 'No space left on device')"
    job.train("--max-restarts", 0, at={"write": full.format(steps=(10, 24))}).finish(1)
    assert "step 10 was not saved" in job.stderr
    assert "step 24 was not saved" in job.stderr
    assert [event["step"] for event in job.events("saved")] == [5, 15, 20]


def test_the_same_script_resumes_under_torchrun_and_plain_python(make_job, clean_outcome):
    at = {"after_step": "if step == 7: die(signal.SIGTERM)"}
    job, flags = make_job("torchrun"), ("--standalone", "--local-addr", "127.0.0.1")
    job.train(*flags, at=at, launcher=TORCHRUN).finish(1)
    assert job.train(*flags, launcher=TORCHRUN).finish().outcome == clean_outcome()
    assert len(job.notes("step")) == 2 * 24

    job = make_job("python")
    assert (
        "at step 7. The same command resumes"
        in job.execute(sys.executable, TOY, json.dumps({"at": at})).finish(75).stderr
    )
    assert job.execute(sys.executable, TOY, '{"at": {}}').finish().outcome == clean_outcome(ranks=1)


def test_fsdp_resumes_exact_and_loads_whole_in_one_process(job):
    script = """
        import os, sys, torch, torch.distributed as dist, ft_worker as ft
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
        optimizer = torch.optim.Adam(model.parameters())
        torch.manual_seed(dist.get_rank())
        for folder in ("clean", "killed"):
            with ft.Run(folder, {"model": model, "optimizer": optimizer}, save_every=2) as run:
                if run.step == 0 and folder == "clean":
                    first = run.save()
                    os.system(f"mkdir -p killed; cp -rn {first} killed/") if dist.get_rank() == 0 else None
                for step in run.steps(6):
                    optimizer.zero_grad()
                    model(torch.randn(4, 5)).square().sum().backward()
                    optimizer.step()
                    if (folder, step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("killed", 4, "0"):
                        os.kill(os.getpid(), 9)
        dist.destroy_process_group()
    """
    assert len(job.start(job.write("fsdp.py", script)).finish().events("fault")) == 1
    clean, killed = (ft.load_checkpoint(job.folder / name) for name in ("clean", "killed"))
    assert clean["model"]["0.weight"].shape == (7, 5)
    torch.testing.assert_close(killed["model"], clean["model"], rtol=0, atol=0)
    torch.testing.assert_close(killed["optimizer"]["state"], clean["optimizer"]["state"], rtol=0, atol=0)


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
    with pytest.raises(ft.CheckpointError, match="Upgrade"):
        save_steps(tmp_path)
    assert newest.exists()


def test_torchs_own_tools_read_a_checkpoint(tmp_path):
    save_steps(tmp_path)
    dcp_to_torch_save(tmp_path / "step-00000002", tmp_path / "plain.pt")
    assert torch.load(tmp_path / "plain.pt")["state"]["total"].tolist() == [2] * 100


def test_a_checkpoint_of_format_1_opens_and_resumes(job):
    """`jobs/toy.py` wrote it on two ranks, in mid-epoch."""
    state = ft.load_checkpoint(FORMAT_1)
    assert (state["model"]["1.num_batches_tracked"], state["scheduler"]["last_epoch"]) == (15, 1)
    assert state["optimizer"]["state"][0]["step"] == 15
    shutil.copytree(FORMAT_1, job.checkpoints)
    assert [note["step"] for note in job.train().finish().notes("step", rank=1)] == list(range(16, 25))
