"""`ftctl drill`, short of whole drills: its diagnoses are tested on traces of processes that have no launcher."""

import sys

import pytest

from ft_supervisor.drill.comparison import Trace, first_difference
from ft_supervisor.drill.plan import plan
from support.ftctl import ftctl
from support.harness import JOBS

BY_HAND = JOBS / "by_hand.py"
TRACED = f"""
    import runpy
    from ft_worker.faults import trace
    trace.install()
    runpy.run_path({str(BY_HAND)!r})
"""


def traced(job, name, *arguments, attempts=((),)):
    folder = job.folder / name
    (folder / "trace").mkdir(parents=True)
    for attempt, more in enumerate(attempts):
        job.env |= {"FT_DRILL_FOLDER": str(folder), "FT_SUPERVISOR_ATTEMPT": str(attempt), "FT_SUPERVISOR_RANK": "0"}
        job.run_unsupervised(job.write("traced.py", TRACED), "--out", folder, *arguments, *more, ranks=1)
    return Trace(folder)


def test_each_forgotten_part_is_named_with_the_first_step_that_differs(job):
    clean, broken_off = traced(job, "clean"), [("--leave-after", 6), ()]
    assert first_difference(clean, traced(job, "whole", attempts=broken_off)) is None
    expected = {
        "optimizer": (5, ["optimizer state"]),
        "scheduler": (8, ["the scheduler"]),
        "position": (5, ["data order"]),
        "precision": (7, ["the parameters"]),
    }
    for part, (step, causes) in expected.items():
        found = first_difference(clean, traced(job, part, "--forget", part, attempts=broken_off))
        assert (found.step, [each.partition(".")[0] for each in found.causes]) == (step, causes)


def test_a_job_that_is_not_seeded_differs_from_itself(job):
    for part, advice in {"init-seed": "before the model is made", "dropout-seed": "Seed it on every rank"}.items():
        found = first_difference(*(traced(job, f"{part}-{number}", "--forget", part) for number in range(2)))
        assert (found.step, found.resumed_from) == (1, None)
        assert advice in found.causes[0]


def test_a_save_outside_the_drills_folder_is_refused(job):
    with pytest.raises(AssertionError, match="a drill saves only inside its own folders"):
        traced(job, "clean", "--out", job.folder)
    assert not list(job.folder.glob("saved*"))


def test_every_plan_has_a_kill_in_the_second_half_and_depends_only_on_its_seed():
    for seed in range(200):
        count, steps = 1 + seed % 7, 7 + seed % 5
        faults = plan(count, seed, steps, [0, 1], [4], can_freeze=False)
        assert faults == plan(count, seed, steps, [0, 1], [4], can_freeze=False)
        assert len(faults) == count
        assert any(each.kind == "kill" and not each.during_save and each.step > steps / 2 for each in faults)
        assert all(1 <= each.step <= steps and each.kind != "freeze" for each in faults)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "no job was given"),
        (["--faults", "0", "--", BY_HAND], "--faults: '0' is below 1"),
        (["--", BY_HAND], "put {dir} in the script's arguments"),
        (["--", "missing.py", "{dir}"], "missing.py does not exist"),
        (["--", "--nnodes", "2", BY_HAND, "{dir}"], "a drill runs on one node"),
        (["--folder", sys.executable, "--", BY_HAND, "{dir}"], "Choose another with --folder"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (line,) = ftctl("drill", *arguments, exit_code=2).stderr.splitlines()
    assert cause in line
    assert not (tmp_path / "ft_drills").exists()
