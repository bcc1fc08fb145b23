"""A disk that fails condemns no checkpoint, and one that cannot hold checkpoints is refused at the start."""

import errno
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

import ft_worker as ft
from ft_supervisor.ctl import checkpoints
from ft_worker.checkpoint import disk as disk_errors
from ft_worker.checkpoint import folder, lock, retention
from ft_worker.checkpoint.manager import CheckpointManager
from ft_worker.errors import DiskError
from support.disks import Disk
from support.harness import DATA
from support.runner import wait_until
from support.simulated_ranks import Ranks

FILES = ["manifest.json", ".metadata", "__0_0.distcp", "rank-00000.pt"]
ALL_THERE = [".ft-lock", "step-00000001", "step-00000002"]


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(disk_errors, "PATIENCE", 0.05)


def train(path, steps=2, **options):
    """Return the step at which it began."""
    state = {"total": torch.zeros(100)}
    with ft.Run(path, {"state": state}, save_every=1, **options) as run:
        began = run.step
        for _ in run.steps(steps):
            state["total"] += 1
    assert state["total"][0] == steps
    return began


def names_in(path):
    return sorted(os.listdir(path))


@pytest.mark.parametrize(
    "number", [errno.EIO, *(pytest.param(each, marks=pytest.mark.long) for each in (errno.ESTALE, errno.ETIMEDOUT))]
)
@pytest.mark.slow
def test_a_failure_that_passes_costs_a_resume_nothing(disk, number):
    train(disk.path)
    for operation in ("lookup", "getattr", "open", "read", "opendir", "readdir", "mkdir", "fsync"):
        for pattern in (".", ".ft-*", "step-00000002", *(f"step-00000002/{each}" for each in FILES)):
            disk.fail(number, operation, pattern=pattern, times=1)
    folder._read.cache_clear()
    assert train(disk.path) == 2
    assert disk.failures > 20 and names_in(disk.backing) == ALL_THERE


@pytest.mark.parametrize("file", FILES)
def test_a_lasting_failure_changes_nothing_and_the_error_names_a_way_on(disk, impatient, capsys, file):
    train(disk.path)
    folder._read.cache_clear()
    disk.fail(errno.EIO, "read", pattern=f"step-00000002/{file}")
    with pytest.raises(DiskError, match=r"Input/output error.* move \S*/step-00000002 out of the folder"):
        train(disk.path)
    with pytest.raises(DiskError, match="step-00000002"):
        ft.load_checkpoint(disk.path)
    if file != "manifest.json":
        assert checkpoints.show(disk.path, verify=True, as_json=True) == 1
        assert "the disk keeps failing on" in capsys.readouterr().out
    assert names_in(disk.backing) == ALL_THERE
    (disk.path / "step-00000002").rename(disk.path / "lost")
    assert train(disk.path, 1) == 1


@pytest.mark.parametrize(("operation", "pattern"), [("readdir", "."), ("lookup", "step-*"), ("read", ".ft-lock")])
def test_a_folder_that_cannot_be_read_is_not_taken_for_an_empty_one(disk, impatient, operation, pattern):
    train(disk.path)
    disk.fail(errno.EIO, operation, pattern=pattern)
    with pytest.raises(DiskError):
        train(disk.path)
    disk.heal()
    assert train(disk.path) == 2


def test_an_old_checkpoint_that_cannot_be_read_stays_and_holds_nothing_up(disk, impatient, capsys):
    train(disk.path)
    folder._read.cache_clear()
    disk.fail(errno.EIO, "read", pattern="step-00000001/*")
    assert train(disk.path, 5, keep=2) == 2
    assert names_in(disk.backing) == [".ft-lock", "step-00000001", "step-00000004", "step-00000005"]
    assert "step-00000001: Input/output error" in capsys.readouterr().err


def test_a_checkpoint_of_an_old_format_is_not_judged_without_being_read(disk, impatient):
    shutil.copytree(next(DATA.glob("*2/step-*")), disk.backing / "step-00000001")
    found = folder.entries(disk.path)
    disk.fail(errno.EIO, "read", pattern="*.pt")
    with pytest.raises(DiskError):
        retention.choose_lineage(disk.path, found)


def test_damage_that_only_one_rank_sees_condemns_nothing(tmp_path):
    def first_valid(peers):
        manager = CheckpointManager(peers, tmp_path / ("wrong", "right")[peers.rank])
        manager._found = folder.entries(manager.root)
        return next(manager.valid(None, lambda *_: ""))

    train(tmp_path / "right")
    shutil.copytree(tmp_path / "right", tmp_path / "wrong")
    (tmp_path / "wrong" / "step-00000002" / "__0_0.distcp").unlink()
    for outcome in Ranks(2).run(first_valid):
        assert isinstance(outcome, DiskError) and "rank 1 finds it whole" in str(outcome)


@pytest.mark.parametrize(
    ("number", "operation", "named"),
    [
        (errno.EMFILE, "rename", "rename a directory"),  # gcsfuse
        (errno.EPERM, "rename", "rename a directory"),  # Mountpoint
        (errno.EINVAL, "create", "open a file for both reading and writing"),
        (errno.EBADF, "read", "write over a file and read it back"),
        (errno.EOPNOTSUPP, "fsync", "sync a file"),
        (errno.EINVAL, "fsyncdir", "sync a directory"),
    ],
)
def test_a_file_system_that_lacks_an_operation_is_refused_at_the_start(disk, number, operation, named):
    disk.fail(number, operation)
    with pytest.raises(ft.CheckpointError, match=rf"\(fuse.test\) cannot {named} .* gcsfuse, Mountpoint or blobfuse"):
        train(disk.path)
    assert names_in(disk.backing) == []


@pytest.mark.parametrize(("kind", "source"), [("fuse.gcsfuse", "bucket"), ("fuse", "blobfuse2")])
def test_a_mounted_bucket_that_can_rename_is_used_with_a_warning(tmp_path, capsys, kind, source):
    with Disk(tmp_path / "a bucket", kind=kind, source=source) as bucket:
        train(bucket.path / "run")
        assert ft.load_checkpoint(bucket.path / "run")
    assert re.search(r"mounted with (gcsfuse|blobfuse2)\. .* not atomic", capsys.readouterr().err)


HOLD = "import sys, pathlib; from ft_worker.checkpoint.lock import FolderLock; FolderLock(pathlib.Path(sys.argv[1]))"


@pytest.mark.slow
def test_without_shared_locks_a_live_job_keeps_its_folder_and_a_dead_one_does_not(disk, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_this_machine", lambda: "another")
    train(disk.path)
    command = [sys.executable, "-c", f"{HOLD}; print(flush=True); sys.stdin.read()", disk.path]
    with Disk(tmp_path / "other", disk.backing) as other:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            holder.stdout.readline()
            os.utime(disk.backing / ".ft-lock", (1, 1))
            wait_until(lambda: (disk.backing / ".ft-lock").stat().st_mtime > 1)
            with monkeypatch.context() as patch, pytest.raises(ft.CheckpointError, match=f"live job .pid {holder.pid}"):
                patch.setattr(disk_errors, "PATIENCE", 0.05)
                train(other.path, 5, keep=1)
            assert names_in(disk.backing) == ALL_THERE
        monkeypatch.setattr(lock, "STALE_AFTER", 0.3)
        assert train(other.path, 3) == 2


def test_a_job_that_was_taken_for_dead_neither_saves_nor_removes(disk, tmp_path):
    with (
        Disk(tmp_path / "other", disk.backing) as other,
        pytest.raises(OSError, match=r"was not saved.*in use by another live job"),
        ft.Run(disk.path, {}, save_every=1, keep=2) as run,
    ):
        list(run.steps(2))
        run._session._saver.wait()
        (other.path / ".ft-lock").write_bytes(bytes(lock._Holder("pid 1 on b", "token", "b", "1")))
        list(run.steps(3))
    assert names_in(disk.backing) == ALL_THERE
