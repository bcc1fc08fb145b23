"""Old and new releases of the frameworks, through a kill and a stop. It writes the table in `docs/tested.md`."""

import fcntl
import json
import re
import sys

import pytest

from support.environments import launcher_with, python_with
from support.harness import JOBS, LAUNCHER, ROOT

FAULTS = {"1 7": "SIGKILL", "0 13": "SIGTERM"}
WITH_PKG_RESOURCES = "setuptools<80"
ROWS = {
    "transformers 4.57": ("trainer", ["transformers==4.57.*"], {}),
    "The newest transformers": ("trainer", None, {}),
    "Lightning 1.6": ("lightning", ["pytorch-lightning==1.6.*", WITH_PKG_RESOURCES, "numpy<2", "wandb<0.16"], {}),
    "Lightning 1.9": ("lightning", ["pytorch-lightning==1.9.*", WITH_PKG_RESOURCES], {}),
    "Lightning 2.3": ("lightning", ["lightning==2.3.*", WITH_PKG_RESOURCES], {"package": "lightning.pytorch"}),
    "The newest Lightning": ("lightning", None, {}),
}
LOWER_CEILINGS = """
    from ft_worker.startup.import_callbacks import when_imported

    def lower(private):
        private.RELEASES = private.RELEASES._replace(newest=private.RELEASES.oldest)

    for name in "lightning", "transformers":
        when_imported(f"ft_worker.adapters.{name}.private", lower)
"""


def start(job, framework, *flags, launcher=LAUNCHER, ranks=2, **settings):
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    script = JOBS / f"unchanged_{framework}.py"
    return job.start("--ft-run-id", "one", *flags, script, json.dumps(settings), launcher=launcher, ranks=ranks)


def kill_and_stop(make_job, framework, **options):
    """Return where the job has resumed after each, and whether it has ended on the bits of one that is left alone."""
    clean = start(make_job("clean"), framework, "--ft-adapters", "none", **options).finish().notes("done")[0]
    job = start(make_job("job"), framework, faults=FAULTS, **options).finish(75)
    (after_kill,), said = job.events("resumed"), job.stderr
    stopped_at = job.notes("step", rank=0)[-1]["step"]
    (after_stop,) = start(job, framework, faults=FAULTS, **options).finish().events("resumed")
    assert (0 < after_kill["step"] < 7, after_stop["step"], stopped_at >= 13) == (True, stopped_at, True)
    done = job.notes("done")[0]
    assert done | {"weights": ""} == clean | {"weights": ""}
    is_own = "own checkpoint" in after_stop["origin"]
    assert (said.count("own checkpoints, and not exactly"), said.count("bit for bit")) == (is_own, not is_own)
    return is_own, done == clean


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("row", ROWS)
def test_each_release_resumes_after_a_kill_and_a_stop(make_job, row):
    framework, requirements, settings = ROWS[row]
    launcher = launcher_with(*requirements) if requirements else LAUNCHER
    is_own, has_same_bits = kill_and_stop(make_job, framework, launcher=launcher, **settings)
    assert (is_own, is_own or has_same_bits) == (bool(requirements), True)
    cells = ["Its own checkpoint", "Its own checkpoint, with no step lost"] if is_own else ["Exact", "Exact"]
    with open(ROOT / "docs" / "tested.md", "r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)
        line = f"| {' | '.join([row, *cells, 'Yes' if has_same_bits else 'No'])} |"
        text, count = re.subn(rf"^\| {re.escape(row)} \|.*", line, page.read(), flags=re.MULTILINE)
        assert count == 1
        page.seek(0)
        page.write(text)
        page.truncate()


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_release_above_the_newest_that_is_known_still_resumes_exactly(make_job, framework):
    def make_lowered(name):
        (job := make_job(name)).customize_ranks(LOWER_CEILINGS)
        return job

    assert kill_and_stop(make_lowered, framework) == (False, True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "row",
    [pytest.param(each, marks=[pytest.mark.long] * bool(ROWS[each][1])) for each in ROWS if "Lightning" in each],
)
def test_lightnings_own_resume_keeps_the_schedule_wherever_the_fit_stops(job, row):
    _, requirements, settings = ROWS[row]
    python = python_with(*requirements) if requirements else sys.executable
    job.execute(python, JOBS / "lightning_stops.py", settings.get("package", "pytorch_lightning")).finish()
    assert (json.loads(job.stdout), "resumed from step 5" in job.stderr) == ({}, True)


def test_a_set_up_with_no_exact_resume_goes_on_from_trainers_own_checkpoints(job):
    arguments = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 5, "save_total_limit": 2}
    start(job, "trainer", faults=FAULTS, arguments=arguments).finish(75)
    assert [each["step"] for each in job.events("resumed")] in ([5], [6])
    assert job.events("saved")[-1]["step"] == job.notes("step", rank=0)[-1]["step"]
    assert f"To resume from step {job.events('saved')[-1]['step']}," in job.stderr
    assert sorted(each.name for each in job.folder.glob("out/*")) == ["checkpoint-10", "checkpoint-5"]


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_go_on_from_its_own_checkpoints(job, strategy):
    options = {"ranks": 1, "faults": FAULTS, "has_iterator": True, "arguments": {"devices": 2, "strategy": strategy}}
    assert start(job, "lightning", **options).finish(75).events("resumed")[0]["step"] > 0
    stopped_at = job.notes("step", rank=0)[-1]["step"]
    (resumed,) = start(job, "lightning", **options).finish().events("resumed")
    assert (resumed["step"], "Lightning's own" in resumed["origin"]) == (stopped_at, True)
    assert len(list(job.folder.glob("out/*/version_*"))) == 1


@pytest.mark.long
@pytest.mark.timeout(900)
def test_fits_that_had_ended_leave_the_script_what_they_did_the_first_time(make_job):
    def start_fits(job, *arguments):
        job.env["CUDA_VISIBLE_DEVICES"] = ""
        return job.start("--ft-run-id", "one", JOBS / "lightning_fits.py", *arguments, ranks=1)

    clean = start_fits(make_job("clean"), "0.1").finish().stdout.splitlines()
    job = start_fits(make_job("job"), "0.1", "end-2", "after-2", "after-4", "end-6", "after-6").finish()
    assert ([line.split()[0] for line in clean], set(job.stdout.splitlines())) == (["2", "4", "6"], set(clean))
    assert (job.stderr.count("own checkpoint /") >= 5, job.stderr.count("from step 0")) == (True, 3)
    assert "the learning rate is 0.2, and was 0.1" in start_fits(job, "0.2").finish(93).stderr


@pytest.mark.long
@pytest.mark.timeout(900)
def test_trainers_own_checkpoints_keep_the_patience_of_an_early_stop(job):
    arguments = {"auto_find_batch_size": True, "learning_rate": 0.0, "metric_for_best_model": "loss"}
    arguments |= {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 3}
    start(job, "trainer", faults={"0 8": "SIGTERM"}, arguments=arguments, patience=3).finish(75)
    start(job, "trainer", faults={"0 8": "SIGTERM"}, arguments=arguments, patience=3).finish()
    assert job.notes("step", rank=0)[-1]["step"] == 12
