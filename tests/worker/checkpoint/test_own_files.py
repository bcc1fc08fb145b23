"""A job removes and renames only what it has written, and goes on saving when its folder fills up or disappears."""

import errno
import os
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ft_worker as ft
from ft_worker.checkpoint import folder, writer
from ft_worker.checkpoint.manifest import FORMAT_VERSION, Manifest
from support.harness import DATA


def train(path, steps, by=1, during=lambda run: None, **options):
    """Return the step that it resumed from, and what it has added up."""
    state = {"total": torch.zeros(3)}
    with ft.Run(path, {"state": state}, **{"save_every": 1, "keep": 2} | options) as run:
        resumed_at = run.step
        for _ in run.steps(steps):
            during(run)
            state["total"] += by
    return resumed_at, int(state["total"][0])


def steps_in(path):
    return sorted(each.step for each in folder.entries(path))


def as_format_2(checkpoint):
    fields = vars(Manifest.read(checkpoint)) | {"format_version": 2, "lineage": "", "folder": []}
    Manifest(**fields).write(checkpoint)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Checkpoints of other trainings: with the same state but other values, and of each format."""
    train(path := tmp_path_factory.mktemp("other"), 14, by=1000, keep=14)
    fixtures = [DATA / f"format-{each + 1}" / "step-00000015" for each in range(FORMAT_VERSION)]
    return [*sorted(path.glob("step-*")), *fixtures]


class ForeignFiles:
    """Puts things into a job's folder that are not the job's, and remembers them."""

    def __init__(self, root, outside, others, generator):
        self._root, self._outside, self._others, self._generator = root, outside, others, generator
        self._left = {}
        self.copies = set()

    def add(self, step):
        generator, near = self._generator, self._generator.randrange(step + 4)
        names = f"step-{near:08d}", f"step-{near:08d}.1", f"step-{near}", "step-99999999", f"step-{near}.damaged-abc"
        path = self._root / generator.choice(
            [*names, f".ft-partial-{generator.getrandbits(48):012x}", ".ft-partial-mine"]
        )
        ours = [each.path for each in folder.entries(self._root) if each.path not in self.copies]
        kind = generator.choice(
            ["files", "files", "file", "link", "another's", "link to another's", "backup", "inside"]
        )
        if kind == "inside" and ours:
            self._write(generator.choice(ours) / generator.choice(["notes.txt", "export/model.pt", "rank-00007.pt"]))
        elif kind == "backup" and ours and not os.path.lexists(path := self._root / f"step-{step}"):
            self._copy(ours[0], path)
        elif os.path.lexists(path):
            return
        elif kind == "files":
            for name in generator.sample(["model.pt", "manifest.json", ".metadata", "__0_0.distcp", "a/b"], 3):
                self._write(path / name)
        elif kind == "file":
            self._write(path)
        elif kind == "link":
            self._write(self._outside / path.name / "manifest.json")
            self._link(path, generator.choice([self._outside / path.name, self._outside / "nothing", path]))
        elif kind == "another's":
            source = generator.choice(self._others)
            self._copy(source, path if os.path.lexists(self._root / source.name) else self._root / source.name)
        elif kind == "link to another's":
            self._link(path, generator.choice(self._others[:-FORMAT_VERSION]))

    def assert_is_untouched(self):
        assert {path: self._content(path) for path in self._left} == self._left

    def _write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._generator.choice(['{"step": 3}', "[]", "text", ""]))
        self._left[path] = self._content(path)

    def _link(self, path, target):
        path.symlink_to(target)
        self.copies.add(path)
        self._left |= {each: self._content(each) for each in (path, *(target.iterdir() if target.is_dir() else ()))}

    def _copy(self, source, path):
        self.copies.add(shutil.copytree(source, path))
        self._left |= {each: self._content(each) for each in path.rglob("*") if each.is_file()}

    @staticmethod
    def _content(path):
        return path.readlink() if path.is_symlink() else path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(each, marks=pytest.mark.long) for each in range(6, 25))])
def test_nothing_but_the_jobs_own_is_ever_removed_renamed_or_resumed(tmp_path, others, seed):
    generator, root = random.Random(seed), tmp_path / "checkpoints"
    foreign, keep = ForeignFiles(root, tmp_path / "outside", others, generator), generator.randint(2, 3)

    def during(run):
        run._session._saver.wait()
        for _ in range(generator.randrange(4)):
            foreign.add(run.step)

    def own():
        return [each for each in folder.entries(root) if each.path not in foreign.copies]

    train(root, step := 2, keep=keep)
    for until in (5, 8, 11):
        is_damaged = generator.random() < 0.4
        if is_damaged:
            os.truncate(own()[0].path / generator.choice(["__0_0.distcp", "manifest.json"]), 10)
        assert train(root, until, during=during, keep=keep) == (step - is_damaged, until)
        foreign.assert_is_untouched()
        assert [each.step for each in own()] == list(range(until, until - keep, -1))
        step = until
    assert ft.load_checkpoint(root)["state"]["total"][0] == 11


def test_checkpoints_of_format_2_are_resumed_and_pruned_unless_of_another_model_or_added_later(tmp_path, others):
    with ft.Run(tmp_path / "other", {"model": torch.nn.Linear(1, 1)}):
        pass
    train(root := tmp_path / "checkpoints", 3)
    for each in root.glob("step-*"):
        as_format_2(each)
    as_format_2(shutil.copytree(tmp_path / "other" / "step-00000000", root / "step-00000000"))
    assert train(root, 4) == (3, 4)
    as_format_2(shutil.copytree(others[0], root / "step-00000001"))
    assert train(root, 6) == (4, 6)
    assert steps_in(root) == [0, 1, 5, 6]


@pytest.mark.filterwarnings("ignore::UserWarning")  # of DCP, that it writes over a checkpoint
def test_what_the_script_has_written_over_a_checkpoints_files_stays(tmp_path):
    def during(run):
        if run.step == 1:
            run._session._saver.wait()
            dcp.save({"own": torch.ones(2)}, checkpoint_id=tmp_path / "step-00000001", no_dist=True)

    train(tmp_path, 4, during=during)
    assert sorted(os.listdir(tmp_path / "step-00000001")) == [".metadata", "__0_0.distcp"]
    assert steps_in(tmp_path) == [3, 4]


def test_a_renamed_folder_is_pruned_and_a_copied_checkpoint_is_only_resumed(tmp_path):
    train(tmp_path / "first", 3)
    assert train((tmp_path / "first").rename(tmp_path / "second"), 6) == (3, 6)
    shutil.copytree(tmp_path / "second" / "step-00000005", tmp_path / "third" / "step-00000005")
    assert train(tmp_path / "third", 9) == (5, 9)
    assert (steps_in(tmp_path / "second"), steps_in(tmp_path / "third")) == ([5, 6], [5, 8, 9])


@pytest.mark.parametrize("is_newest_damaged", [False, True])
def test_a_full_disk_never_costs_the_last_good_checkpoint_or_one_that_is_for_good(
    tmp_path, monkeypatch, is_newest_damaged
):
    def refuse(*_):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    def during(run):
        if run.step == 5:
            run._session._saver.wait()
            monkeypatch.setattr(writer, "_write_own_files", refuse)
            if is_newest_damaged:
                os.truncate(tmp_path / "step-00000005" / ".metadata", 1)

    with pytest.raises(OSError, match="quota"):
        train(tmp_path, 6, during=during, keep=9, keep_every=3)
    assert steps_in(tmp_path) == ([3, 4, 5] if is_newest_damaged else [3, 5])


def test_a_disk_that_is_nearly_full_loses_its_oldest_checkpoints_before_a_write_can_fail(tmp_path, monkeypatch, capsys):
    def room_for_two(path):
        free = 10**9 * (len(steps_in(path)) < 2)
        return SimpleNamespace(f_blocks=10**9, f_bfree=free, f_bavail=free, f_frsize=1)

    monkeypatch.setattr(os, "statvfs", room_for_two)
    train(tmp_path, 6, keep=3)
    assert steps_in(tmp_path) == [5, 6]
    assert "the oldest go sooner" in capsys.readouterr().err


@pytest.mark.parametrize("step", [2, 4])
def test_a_folder_that_is_removed_is_made_again_also_after_the_last_step_was_saved(tmp_path, step):
    with ft.Run(root := tmp_path / "a" / "checkpoints", {}, save_every=1) as run:
        for until in (step, 4 - step):
            list(run.steps(until))
            if until == step:
                run._session._saver.wait()
                shutil.rmtree(tmp_path / "a")
    assert steps_in(root)[-1] == 4
    assert (root / ".ft-lock").exists()
