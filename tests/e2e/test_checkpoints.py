"""In whole jobs, a checkpoint is whole or absent, a damaged one is never used, and one folder has one live job."""

import errno
import json
import os
import shutil
import signal
import sys

import pytest

import ft_worker as ft
from ft_worker.checkpoint import folder
from ft_worker.checkpoint.manifest import FORMAT_VERSION, Manifest
from support.disks import Disk
from support.harness import DATA, DISK_ONLY, TORCHRUN, TOY, with_tmpfs_at
from support.nodes import ENDLESS, freeze_node


def steps_in(path):
    return sorted(each.step for each in folder.entries(path))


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


def test_all_ranks_fall_back_together_and_stop_when_nothing_is_valid(job, clean_outcome):
    job.train("--max-restarts", 0, at={"before_backward": "if step == 16: run._session._saver.wait(); die()"}).finish(1)
    data = bytearray((flipped := job.checkpoints / "step-00000015" / "rank-00001.pt").read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    os.truncate(job.checkpoints / "step-00000010" / "__0_0.distcp", 1000)
    assert job.train().finish().outcome == clean_outcome()
    assert [note["step"] for note in job.notes("entered")] == [0, 0, 5, 5]

    for manifest in job.checkpoints.glob("*/manifest.json"):
        os.truncate(manifest, 0)
    before = sorted(os.listdir(job.checkpoints))
    assert "no checkpoint in" in job.train().finish(93).stderr
    assert (len(job.events("attempt_started")), len(job.notes("entered"))) == (1, 4)
    assert sorted(os.listdir(job.checkpoints)) == before


def test_a_second_live_job_is_refused_and_a_dead_jobs_lock_is_no_obstacle(job, make_job):
    job.train(
        at={
            "after_step": "if step == 7 and rank == 0: run._session._saver.wait(); die()",
            "start": "if attempt: pause()",
        }
    ).wait_for_pause(2)
    second = make_job("second").train(folder=str(job.checkpoints)).finish(93)  # between two attempts of the first
    assert "is in use by another live job" in second.stderr
    job.signal_everything(signal.SIGKILL)
    job.finish(-signal.SIGKILL)
    assert "resumed from step 5 " in second.train(folder=str(job.checkpoints)).finish().stderr


def test_a_failed_save_is_reported_and_tried_again_and_only_the_last_fails_the_job(job):
    fail = "if path.endswith('.distcp'): saves.add(path)\n"
    fail += "if rank == 1 and len(saves) in (2, 5) and 'distcp' in path: raise OSError(5, 'Input/output error')"
    job.train("--max-restarts", 0, at={"start": "saves = set()", "write": fail}).finish(1)
    assert "step 10 was not saved" in job.stderr
    assert "step 24 was not saved" in job.stderr
    assert {10, 24} <= {each["step"] for each in job.events("save_failed")}
    saves = [(event["step"], "is_from_launcher" in event) for event in job.events("saved")]
    assert saves == [(5, False), (15, False), (20, False), (24, True)]


def test_training_goes_on_beside_a_slow_shard_and_one_commit_follows_it(job, clean_outcome):
    at = {"write": "if rank == 1 and path.endswith('.distcp'): pause()", "after_step": "if step == 9: pause()"}
    job.train(at=at).wait_for_pause(3)
    job.wait_for(lambda: list(job.checkpoints.glob("*/rank-00000.pt")))
    assert list(job.checkpoints.glob("step-*")) == []
    assert job.go_on().finish().outcome == clean_outcome()
    assert [event["step"] for event in job.events("saved")] == [5, 10, 15, 20, 24]


@pytest.mark.parametrize("resumes_under_torchrun", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_same_script_stops_and_resumes_without_our_launcher(job, clean_outcome, resumes_under_torchrun):
    flags = "--standalone", "--local-addr", "127.0.0.1"
    job.train(*flags, at={"after_step": "if step == 7: die(signal.SIGTERM)"}, launcher=TORCHRUN).finish(1)
    if resumes_under_torchrun:
        job.train(*flags, launcher=TORCHRUN).finish()
    else:
        job.run_unsupervised(TOY, '{"at": {}}')
    assert job.outcome == clean_outcome()
    assert len(job.notes("step")) == 2 * 24


def test_the_same_script_stops_and_resumes_under_plain_python(job, clean_outcome):
    at = {"after_step": "if step == 7: die(signal.SIGTERM)"}
    job.env["OMP_NUM_THREADS"] = "1"
    assert (
        "at step 7. The same command resumes"
        in job.execute(sys.executable, TOY, json.dumps({"at": at})).finish(75).stderr
    )
    assert job.execute(sys.executable, TOY, '{"at": {}}').finish().outcome == clean_outcome(ranks=1)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_opens_and_resumes(job, clean_outcome, version):
    """`jobs/toy.py` wrote them on two ranks, in mid-epoch."""
    fixture = DATA / f"format-{version}"
    assert Manifest.read(fixture / "step-00000015").format_version == version
    state = ft.load_checkpoint(fixture)
    assert (state["model"]["1.num_batches_tracked"], state["scheduler"]["last_epoch"]) == (15, 1)
    assert state["optimizer"]["state"][0]["step"] == 15
    shutil.copytree(fixture, job.checkpoints)
    # Only the samples: the weights depend on the CPU that trained the first fifteen steps.
    assert job.train().finish().outcome[1] == {key: ids for key, ids in clean_outcome()[1].items() if key[1] > 15}


@pytest.mark.long
def test_a_disk_with_room_for_two_checkpoints_keeps_the_job_saving(job):
    script = """
        import os, torch, ft_worker as ft
        with ft.Run("small/checkpoints", {"state": {"large": torch.ones(100_000)}}, save_every=1) as run:
            list(run.steps(6))
        print(*sorted(os.listdir("small/checkpoints")))
    """
    (job.folder / "small").mkdir()
    job.start(job.write("train.py", script), ranks=1, launcher=with_tmpfs_at(job.folder / "small", "1100k")).finish()
    assert [each["step"] for each in job.events("saved")] == [1, 2, 3, 4, 5, 6]
    assert job.stdout.split() == [".ft-lock", "step-00000005", "step-00000006"]


def test_the_state_in_memory_outlives_the_folder_and_a_purged_lock_comes_back(job, make_job, clean_outcome):
    at = {
        "start": "import shutil",
        "before_backward": "if (rank, attempt, step) == (0, 0, 8): run._session._saver.wait(); pause()\n"
        "if (rank, attempt, step) in [(0, 0, 9), (0, 1, 13)]:\n"
        "    run._session._saver.wait(); shutil.rmtree('checkpoints'); die()",
    }
    job.train("--max-restarts", 1, at=at).wait_for_pause()
    (lock := job.checkpoints / ".ft-lock").unlink()
    job.wait_for(lambda: lock.exists() and lock.read_text())
    with pytest.raises(ft.CheckpointError, match="in use by another live job"), ft.Run(job.checkpoints, {}):
        pass
    job.go_on().finish(1)
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"]
    assert steps_in(job.checkpoints) in ([11], [12])  # from the launcher
    assert job.train().finish().outcome == clean_outcome()


def test_a_frozen_node_keeps_no_later_job_out_and_changes_nothing_once_it_continues(nodes, make_job):
    at = {"write": "if rank == 0 and attempt == 0 and step > 3 and path.endswith('.distcp'): pause()"}
    nodes.start_separate_store()
    nodes.will_train("--nnodes=1:2", "--ft-node-timeout=3", at=at, **ENDLESS | {"save_every": 2})
    frozen, survivor = nodes.begin("frozen", "survivor")
    frozen.wait_for_pause()
    freeze_node(frozen)
    frozen.go_on()
    survivor.wait_for(lambda: [each for each in survivor.events("resumed") if each["attempt"]])
    survivor.process.send_signal(signal.SIGTERM)
    survivor.finish(75)

    later = nodes.new("later")
    later.train(ranks=1, at={"entered": "die(signal.SIGTERM)"}, **ENDLESS).finish(75)
    assert later.events("resumed")
    before = {each: each.stat().st_mtime_ns for each in nodes.checkpoints.glob("step-*/*")}
    frozen.signal_everything(signal.SIGCONT)
    frozen.wait_for(lambda: frozen.events("job_ended") or "took this one for lost" in frozen.stderr)
    assert {each: each.stat().st_mtime_ns for each in nodes.checkpoints.glob("step-*/*")} == before


def use_disk(job, disk):
    job.checkpoints.unlink(missing_ok=True)
    job.checkpoints.symlink_to(disk.path)
    return job


IMPATIENT = {"start": "import ft_worker.checkpoint.disk as disk; disk.PATIENCE = 0.3"}


def test_a_job_waits_out_io_errors_and_ends_with_advice_if_they_last(job, tmp_path, clean_outcome):
    with Disk(tmp_path / "disk") as disk:
        use_disk(job, disk).train(at={"after_step": "if step == 12: die(signal.SIGTERM)"}).finish(75)
        newest, *_ = before = folder.entries(disk.backing)
        disk.fail(errno.EIO, "read", pattern=f"{newest.path.name}/rank-00001.pt")
        assert f"{newest.path.name} out of the folder" in job.train(at=IMPATIENT).finish(93).stderr
        assert folder.entries(disk.backing) == before and len(job.notes("entered")) == 2
        disk.heal()
        for pattern in (".ft-lock", "*/manifest.json", "*.distcp", "*.pt"):
            disk.fail(errno.EIO, "read", pattern=pattern, times=3)
        assert job.train().finish().outcome == clean_outcome()
        assert [each["step"] for each in job.events("resumed")] == [newest.step] and not job.events("fault")


@pytest.mark.parametrize("sick", [1, pytest.param(0, marks=pytest.mark.long)])
@pytest.mark.parametrize("pattern", ["step-*/*", pytest.param("*", marks=pytest.mark.long)])
def test_a_node_whose_mount_keeps_failing_leaves_and_a_spare_resumes(nodes, tmp_path, clean_outcome, sick, pattern):
    nodes.new("earlier").train(at={"after_step": "if step == 12: die(signal.SIGTERM)"}).finish(75)
    newest = steps_in(nodes.checkpoints)[-1]
    nodes.start_separate_store()
    nodes.will_train("--nnodes=2", at={"start": f"{IMPATIENT['start']}; pause()"})
    with Disk(tmp_path / "disk", nodes.checkpoints) as disk:
        three = [nodes.new(name) for name in ("first", "second", "spare")]
        use_disk(three[sick], disk)
        for each in three:
            nodes.start(each)
        disk.fail(errno.EIO, pattern=pattern)
        leaver = three.pop(sick).go_on()
        for each in three:
            assert [event["step"] for event in each.finish().events("resumed")] == [newest]
        assert "which another node can read" in leaver.stderr
    assert three[0].outcome == clean_outcome()
    assert folder.set_aside_in(nodes.checkpoints) == []


@pytest.mark.long
def test_a_second_job_is_refused_although_each_node_has_its_own_locks(job, make_job, tmp_path):
    with Disk(tmp_path / "here") as here, Disk(tmp_path / "there", here.backing) as there:
        use_disk(job, here).train(at={"after_step": "if step == 12: run._session._saver.wait(); pause()"})
        job.wait_for_pause(2)
        assert "is in use by another live job" in use_disk(make_job("second"), there).train(keep=1).finish(93).stderr
        assert steps_in(here.backing) == [5, 10]
        job.go_on().finish()


def test_a_folder_that_the_ranks_do_not_share_is_refused_under_any_launcher(job):
    job.train(at={"run": "settings['folder'] = f'own-{rank}'"}, launcher=TORCHRUN).finish(1)
    assert "the nodes do not share" in job.stderr and job.notes("entered") == []
