"""`Run(new_folder, state, start_from=checkpoint)`."""

import shutil

import pytest
import torch

import ft_worker as ft
from support.ftctl import ftctl
from support.harness import DISK_ONLY
from support.nodes import SHARDED


def branching(source, **options):
    return {"run": f"import functools; ft.Run = functools.partial(ft.Run, start_from={source!r}, **{options!r})"}


def contents(folder):
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.rglob("*") if each.is_file()}


def train(folder, steps, rate=0.1, width=2, **options):
    torch.manual_seed(len(folder.name))
    model = torch.nn.Linear(width, 1)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    with ft.Run(folder, {"model": model, "optimizer": optimizer}, save_every=2, **options) as run:
        began = run.step, model.weight.tolist(), len(optimizer.state), optimizer.param_groups[0]["lr"]
        for _ in run.steps(steps):
            optimizer.zero_grad()
            model(torch.randn(width)).square().sum().backward()
            optimizer.step()
    return began, model.weight.tolist()


def test_a_branch_ends_on_its_parents_bits_and_leaves_it_alone(tmp_path):
    _, end = train(parent := tmp_path / "parent", 6)
    before = contents(parent)
    began, own_end = train(tmp_path / "a-branch", 6, start_from=parent / "step-00000002")
    assert (began[0], own_end) == (2, end) and contents(parent) == before
    assert train(tmp_path / "b", 6, start_from=parent)[0][:2] == (6, end)
    shutil.rmtree(parent)
    assert train(tmp_path / "a-branch", 8, start_from=parent / "step-00000002")[0][0] == 6


def test_a_new_learning_rate_holds_in_a_branch(tmp_path):
    train(tmp_path / "parent", 4)
    began, _ = train(tmp_path / "b", 6, rate=0.5, start_from=tmp_path / "parent")
    assert (began[0], began[3]) == (4, 0.5)


@pytest.mark.parametrize(("parts", "moments"), [(["model"], 0), (["model", "optimizer"], 2)])
def test_named_parts_begin_at_step_0_with_the_scripts_settings(tmp_path, parts, moments):
    _, end = train(tmp_path / "parent", 4)
    began, _ = train(tmp_path / "b", 2, rate=0.5, start_from=tmp_path / "parent", start_parts=parts)
    assert began == (0, end, moments, 0.5)


def test_a_bad_start_is_refused_and_can_be_put_right(tmp_path):
    train(parent := tmp_path / "parent", 4)
    before, branch = contents(parent), tmp_path / "branch"
    for source in (parent, parent / "step-00000002"):
        with pytest.raises(ft.CheckpointError, match="Give the branch a new folder"):
            train(parent, 6, start_from=source)
    with pytest.raises(ft.CheckpointError, match=r"cannot start from .*step-2: .*No such file"):
        train(branch, 6, start_from=parent / "step-2")
    with pytest.raises(ft.CheckpointError, match=r"cannot start from .*size mismatch"):
        train(branch, 6, width=3, start_from=parent)
    with pytest.raises(ValueError, match="must name some of the state"):
        train(branch, 6, start_from=parent, start_parts=["net"])
    assert contents(parent) == before
    assert train(branch, 6, start_from=parent / "step-00000002")[0][0] == 2


@pytest.mark.long
@pytest.mark.parametrize("layout", [{}, SHARDED], ids=["ddp", "fsdp2"])
def test_a_branch_has_its_parents_later_skips_and_outlives_its_source(job, layout):
    job.train(at=layout, keep=9).finish()
    ftctl("rollback", job.checkpoints, "--to=14", "--skip=2")
    job.train(at=layout, keep=9).finish()
    parent = job.outcome[0]
    (job.folder / "notes.jsonl").unlink()
    fault = "if (attempt, rank, step) == (0, 1, 12): import shutil; shutil.rmtree('checkpoints'); die()"
    at = layout | branching("checkpoints/step-00000010") | {"after_step": fault}
    job.train(*DISK_ONLY, at=at, folder="branch").finish()
    assert [each["step"] for each in job.events("resumed")] == [10, 10] and job.outcome[0] == parent
    assert "begins at step 10" in ftctl("rollback", job.folder / "branch", "--to=9", exit_code=2).stderr
    assert "step 10 (the branch's start)" in ftctl("rollback", job.folder / "branch", "--to=10").stdout
    assert job.train(at=layout, folder="branch").finish().events("resumed")[0]["step"] == 10


@pytest.mark.long
def test_a_restart_before_the_first_checkpoint_does_not_load_the_parts_again(job):
    job.train().finish()
    at = branching("checkpoints", start_parts=["model"])
    clean = job.train(at=at, folder="clean", save_every=None).finish().outcome
    fault = {"after_step": "if (attempt, rank, step) == (0, 1, 7): die()"}
    assert job.train(at=at | fault, folder="branch", save_every=None).finish().outcome == clean
    assert job.events("resumed")[0]["step"] >= 5


@pytest.mark.long
def test_one_script_trains_a_parent_to_its_break_and_then_a_branch_with_another_rate(job):
    script = """
        import torch, ft_worker as ft

        for folder, rate, steps, start in ("parent", 0.1, 4, None), ("branch", 0.5, 7, "parent"):
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), rate)
            with ft.Run(folder, {"model": model, "optimizer": optimizer}, start_from=start) as run:
                began = run.step
                for _ in run.steps(100):
                    model(torch.ones(2)).sum().backward()
                    optimizer.step()
                    if run.step >= steps:
                        break
            print(began, run.step, optimizer.param_groups[0]["lr"])
    """
    assert job.start(job.write("train.py", script), ranks=1).finish().stdout == "0 4 0.1\n4 7 0.5\n"
