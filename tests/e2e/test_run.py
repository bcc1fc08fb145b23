"""`Run` under the launcher: its folders, a `break`, and ranks that do not all do the same."""

import pytest

import ft_worker as ft

FOLDS = """
    import os, sys, time, torch, ft_worker as ft

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    for fold in (1, 2):
        if {skips} and os.path.exists(f"done-{{fold}}"):
            continue
        state = {{"seen": []}}
        with ft.Run(f"{folder}", {{"state": state}}) as run:
            print("fold", fold, "begins at", run.step)
            for step in run.steps(6):
                if (attempt, fold, step) == (0, 2, 3):
                    os.kill(os.getpid(), 9)
                state["seen"].append(fold)
        assert state["seen"] == [fold] * 6
        open(f"done-{{fold}}", "w").close()
"""


def folds(job, folder, skips=False):
    return job.start(job.write("folds.py", FOLDS.format(folder=folder, skips=skips)), ranks=1)


def test_a_second_run_on_a_finished_folder_is_refused(job):
    assert "Give each Run a folder of its own" in folds(job, "checkpoints").finish(93).stderr


@pytest.mark.parametrize("skips", [False, True])
def test_a_folder_that_is_named_after_the_time_goes_on_in_the_first(job, skips):
    folds(job, "outputs/{time.time_ns()}/fold-{fold}", skips).finish()
    assert job.stdout.splitlines()[2:] == ["fold 1 begins at 6"] * (not skips) + ["fold 2 begins at 3"]
    assert len({each.resolve() for each in job.folder.glob("outputs/*/fold-2")}) == 1


def test_a_restart_that_names_any_other_folder_is_refused_with_the_state_saved(job):
    assert "unfinished training in" in folds(job, "version-{attempt}/fold-{fold}", skips=True).finish(93).stderr
    assert ft.load_checkpoint(job.folder / "version-0" / "fold-2") == {"state": {"seen": [2, 2, 2]}}


def test_a_validation_that_only_rank_0_runs_and_breaks_off_does_not_part_the_ranks(job):
    at = {
        "before_backward": "optimizer.zero_grad()",
        "after_step": "loss = model(x).sum().backward()\nif step == 15: die(signal.SIGTERM)",
        "after_batches": "for _ in run.batches(loader) if rank == 0 else (): break",
    }
    assert "To resume from step 15," in job.train("--shutdown-timeout", "1h", at=at).finish(75).last_line


def test_a_break_after_a_save_is_not_missed_by_a_restart_from_memory(job):
    script = """
        import os, torch, ft_worker as ft
        with ft.Run("checkpoints", {}) as run:
            for _ in run.steps(50):
                if run.step == 19:
                    run.save(wait=True)
                    break
            if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
            print(run.step)
    """
    assert job.start(job.write("early.py", script), ranks=1).finish().stdout == "20\n"


@pytest.mark.parametrize(
    "at",
    [
        {"after_step": "if step == 3 and rank == 0: run.save()"},
        {"after_step": "if step == 3:\n if rank == 0: run.save()\n dist.barrier()"},
        pytest.param({"before_leaving": "if rank == 0: run.save()"}, marks=pytest.mark.long),
    ],
    ids=["in a step", "before a barrier", "at the end"],
)
def test_a_save_on_one_rank_alone_is_refused(job, at):
    assert "run.save() was called on rank 0, and not on rank 1" in job.train(at=at).finish(93).stderr
    assert len(job.events("attempt_started")) == 1
