"""A job stays one wandb run, and separate runs stay separate. wandb is offline throughout."""

import psutil
import pytest

from support.runner import ask_each

HEADER = """
import json, os, sys, uuid, wandb
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def note(kind, run):
    with open("notes.jsonl", "a") as file:
        file.write(json.dumps({"kind": kind, "rank": rank, "id": run.id, "resume": run.settings.resume}) + "\\n")
"""
ONE_RUN_FOR_EACH_RANK = f"""{HEADER}
import time
run = wandb.init(name=str(uuid.uuid4()), config={{"rate": 0.1, "folder": str(uuid.uuid4())}})
os.makedirs(f"output/{{wandb.run.id}}", exist_ok=True)
if attempt:
    wandb.config.folder = "as a server may have another value"
wandb.log({{"loss": 1}})
note("run", run)
while not os.path.exists("go"):
    time.sleep(0.01)
"""
# wandb's disabled mode makes the same choice of an id, and starts no service.
MANY_RUNS = f"""{HEADER}
def start(kind, variables={{}}, **options):
    wandb.teardown()
    os.environ.update(variables)
    with wandb.init(group=kind, mode="disabled", **options) as run:
        note(kind, run)
    for key in variables:
        del os.environ[key]

for fold in range(attempt, 3):  # a restart skips the first
    start(f"fold {{fold}}", config={{"fold": fold}})
for _ in "12":
    start("twins")
start("argument", id=f"argument{{attempt}}")
start("settings", settings=wandb.Settings(run_id=f"settings{{attempt}}"))
start("dict", settings={{"run_id": f"dict{{attempt}}"}})
start("variable", {{"WANDB_RUN_ID": f"variable{{attempt}}"}})
start("allow", resume="allow")  # as Lightning's logger passes
start("never", resume="never")
start("never by variable", {{"WANDB_RESUME": "never"}})
start("sweep", {{"WANDB_SWEEP_ID": "sweep"}})
os._exit(attempt == 0)
"""
LIGHTNING = f"""{HEADER}
from lightning.pytorch.loggers import WandbLogger
note("run", WandbLogger(offline=True).experiment)
attempt or os.kill(os.getpid(), 9)
"""


def ids(job, kind, **fields):
    return [note["id"] for note in job.notes(kind, **fields)]


@pytest.mark.real_template
def test_a_warm_restart_continues_each_ranks_run_and_a_finished_script_that_runs_again_does_not(job):
    script = job.write("train.py", ONE_RUN_FOR_EACH_RANK)
    job.start("--max-restarts", 10, "--ft-run-id", "first", script).wait_for_note("run", 2)
    services = [each for each, name in ask_each(job.processes(), psutil.Process.name).items() if name == "wandb-core"]
    job.signal_rank(0)
    job.wait_for_note("run", 4)
    assert (len(services), [each for each in services if each.is_running()]) == (2, [])
    job.go_on().finish()
    assert ([each["is_warm"] for each in job.events("attempt_started")], job.events("not_preloaded")) == (
        [True] * 2,
        [],
    )
    assert (job.processes(), job.leftover_files()) == ([], [])
    assert [note["resume"] for note in job.notes("run", rank=0)] == [None, "allow"]
    assert [len(set(ids(job, "run", rank=rank))) for rank in (0, 1)] == [1, 1]
    assert len(list(job.folder.glob("output/*"))) == 2

    job.start("--ft-run-id", "first", script, ranks=1).finish()
    first, _, rerun = ids(job, "run", rank=0)
    assert first != rerun
    assert len(list(job.folder.glob(f"wandb/offline-run-*-{first}*"))) == 2


def test_separate_runs_stay_separate_and_the_users_choice_stands(job):
    job.start("--max-restarts", 1, job.write("train.py", MANY_RUNS), ranks=1).finish()
    folds = [set(ids(job, f"fold {fold}")) for fold in range(3)]
    assert ([len(each) for each in folds], len(set.union(*folds)), len(ids(job, "fold 1"))) == ([1, 1, 1], 3, 2)
    assert len(set(ids(job, "twins"))) == 4
    assert ids(job, "allow") == ids(job, "allow")[:1] * 2
    assert job.stderr.count("several earlier wandb runs have the same name and config") == 1
    for kind in ("argument", "settings", "dict", "variable"):
        assert ids(job, kind) == [f"{kind}0", f"{kind}1"]
    for kind in ("never", "never by variable", "sweep"):
        assert ids(job, kind) == ids(job, kind)[:1] * 2


def test_a_launch_that_only_reuses_the_run_id_begins_a_run_of_its_own(job):
    script = job.write("train.py", f"{HEADER}\nnote('run', wandb.init(mode='disabled'))\nos._exit(1)")
    for flags in [], [], ["--ft-run-id", 1]:
        job.start("--rdzv-id", 1, *flags, script, ranks=1).finish(1)
    first, second, asked = ids(job, "run")
    assert asked == first != second


def test_lightnings_logger_continues_its_run(job):
    first, second = ids(job.start("--max-restarts", 1, job.write("train.py", LIGHTNING), ranks=1).finish(), "run")
    assert first == second


def test_a_run_folder_that_cannot_be_written_costs_one_line_and_media_can_still_be_logged(job):
    job.write("logs/state", "a file")
    script = f"{HEADER}\nnote('run', wandb.init())\nwandb.log({{'page': wandb.Html('hello')}})"
    job.start(job.write("train.py", script), ranks=1).finish()
    assert job.stderr.count("a restart will begin a new wandb run: NotADirectoryError") == 1
    assert (len(list(job.folder.glob("wandb/offline-*/files/media/html/*"))), job.leftover_files()) == (1, [])
