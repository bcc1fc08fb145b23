"""Going back: a rollback that a rank asks for, and `ftctl rollback`."""

import json

import pytest

from ft_worker.checkpoint import rollbacks
from support.ftctl import ftctl
from support.harness import DISK_ONLY, JOBS, RESCUE_ONLY, TORCHRUN
from support.nodes import SHARDED


def asking(to_step, in_step=13, then=""):
    """Rank 1 alone spoils its state, and asks to go back."""
    return f"""
if (rank, step) == (1, {in_step}) and not run._session.rollbacks:
    from ft_worker.checkpoint.rollbacks import Rollback
    net[1].running_mean += 1
    run._session.ask_to_roll_back(Rollback("spike", step, {to_step}, detail="a test has asked", rank=rank))
    {then}
"""


def names(job):
    return sorted(each.name.removeprefix("step-000000") for each in job.checkpoints.glob("step-*"))


@pytest.mark.long
def test_a_rank_has_the_job_go_back_with_no_fault_and_no_checkpoint_lost(job, clean_outcome):
    job.train("--max-restarts=0", *DISK_ONLY, at={"after_step": asking(7, 16)}, keep=4).finish()
    assert job.outcome == clean_outcome()
    assert "ft: going back from step 16 to step 7: a test has asked.\n" in job.stderr
    assert [each["step"] for each in job.events("resumed")] == [5] and not job.events("fault")
    assert names(job) == ["10", "10.abandoned-1", "15", "15.abandoned-1", "20", "24"]


@pytest.mark.long
@pytest.mark.parametrize("step", [13, 15, 24])
def test_the_state_of_a_rank_that_has_asked_is_never_saved(job, clean_outcome, step):
    job.train(at={"after_step": asking(step - 1, step)}).finish()
    assert job.outcome == clean_outcome()
    assert [each["origin"] for each in job.events("resumed")] == ["snapshot"]
    assert not any("abandoned" in each for each in names(job))


@pytest.mark.long
def test_a_training_with_no_state_left_keeps_its_rollbacks(job, clean_outcome):
    job.train(at={"after_step": asking(0)}).finish()
    assert job.outcome == clean_outcome()
    assert len(job.events("began")) == 2 and len(rollbacks.read(job.checkpoints).rollbacks) == 1


@pytest.mark.long
def test_a_stop_that_comes_with_a_rollback_saves_nothing_that_is_abandoned(job, clean_outcome):
    at = {"after_step": asking(7, then="die(signal.SIGTERM)")}
    job.train(at=at).finish(75)
    assert "To resume from step 5" in job.last_line and "13" not in names(job)
    assert job.train(at=at).finish().outcome == clean_outcome()
    assert job.events("resumed")[0]["step"] == 5


@pytest.mark.long
def test_a_kill_after_the_rollback_is_noted_does_not_undo_it(job, clean_outcome):
    dies = "from ft_worker.training import exits; exits.after_rollback = lambda *_: die()"
    job.train(at={"after_step": asking(7, then=dies)}).finish()
    assert job.outcome == clean_outcome() and job.events("resumed")[0]["step"] == 5


@pytest.mark.long
def test_under_torchrun_the_same_command_goes_on(job, clean_outcome):
    at = {"after_step": asking(7)}
    assert "The same command goes on from there" in job.train(at=at, launcher=TORCHRUN).finish(1).stderr
    assert "resumed from step 5" in job.train(at=at, launcher=TORCHRUN).finish().stderr
    assert job.outcome == clean_outcome()


@pytest.mark.long
@pytest.mark.parametrize(("to_step", "resumed"), [(7, 5), (12, 12)])
def test_two_nodes_go_back_together(nodes, clean_outcome, to_step, resumed):
    nodes.will_train("--nnodes=2", "--max-restarts=0", at={"after_step": asking(to_step)})
    first, second = nodes.begin("first", "second")
    assert first.finish().outcome == clean_outcome()
    assert to_step - 2 <= first.events("resumed")[0]["step"] <= resumed
    assert [each.get("is_echo") for node in (first, second.finish()) for each in node.events("rolled_back")] == [
        None,
        True,
    ]


def roll_back(where, *flags, exit_code=0):
    done = ftctl("rollback", where, *flags, exit_code=exit_code)
    return done.stdout + done.stderr


def held_in(step):
    """The job must still be there for `ftctl` to see from where it has resumed."""
    return {"before_backward": f"if (attempt, step) == (0, {step}): pause()", "before_leaving": "pause()"}


def batches(job):
    return [ids for (rank, _), ids in sorted(job.outcome[1].items()) if rank == 0]


def test_a_running_job_goes_back_and_skips(job, clean_outcome):
    job.train("--max-restarts=0", at=held_in(18)).wait_for_pause(2)
    job.wait_for_event("saved", step=15)
    logs = job.folder / "logs"
    assert "is at step 17, so it cannot go back to step 18" in roll_back(logs, "--to=18", exit_code=2)
    assert "no checkpoint up to step 4. Its checkpoints are of the steps 5, 10, 15" in roll_back(
        logs, "--to=4", exit_code=2
    )
    assert "in use by another live job" in roll_back(job.checkpoints, "--to=7", exit_code=2)
    assert roll_back(logs, "--to=7", "--skip=2") == (
        "rolled back from step 17 to step 7. "
        f"The job has resumed from step 5 (checkpoint {job.checkpoints}/step-00000005). "
        "It skips 2 batches after step 7.\n"
    )
    assert job.go_on().finish().last_line == "ft: finished."
    clean = [ids for (rank, _), ids in sorted(clean_outcome()[1].items()) if rank == 0]
    assert batches(job) == clean[:7] + clean[9:]
    listed = json.loads(ftctl("checkpoints", "verify", logs, "--json").stdout)
    assert [each["step"] for each in listed if each["is_abandoned"]] == [15, 10]


@pytest.mark.long
def test_a_finished_job_goes_back_twice_and_an_abandoned_checkpoint_comes_back(job, clean_outcome):
    job.train(keep=9).finish()
    assert "must be a count" in roll_back(job.checkpoints, "--to=-1", exit_code=2)
    assert "is one checkpoint" in roll_back(job.checkpoints / "step-00000010", "--to=10", exit_code=2)
    assert "resumes from step 15 (checkpoint" in roll_back(job.checkpoints, "--to=17", "--skip=1")
    assert "cannot go back to step 20" in roll_back(job.folder / "logs", "--to=20", exit_code=2)
    (job.checkpoints / "step-00000010" / "rank-00001.pt").write_text("damaged")
    assert "resumes from step 5 (checkpoint" in roll_back(job.folder / "logs", "--to=12")
    job.train(keep=9).finish()
    assert [each["to_step"] for each in job.events("rolled_back")] == [17, 12]
    assert job.events("resumed")[0]["step"] == 5 and job.outcome == clean_outcome()
    assert not job.train(keep=9).finish().events("rolled_back")
    job.checkpoints.rename(aside := job.folder / "aside")
    job.checkpoints.mkdir()
    (aside / "step-00000020.abandoned-1").rename(job.checkpoints / "step-00000020")
    assert job.train().finish().events("resumed")[0]["step"] == 20


@pytest.mark.long
def test_with_no_checkpoint_a_job_begins_again_only_by_force_and_keeps_its_skip(job):
    job.train(*DISK_ONLY, at=held_in(9), save_every=None).wait_for_pause(2)
    assert "With --force" in roll_back(job.folder / "logs", "--to=3", "--skip=1", exit_code=2)
    assert "has resumed from its start" in roll_back(job.folder / "logs", "--to=3", "--skip=1", "--force")
    assert job.go_on().finish().notes("done")[0]["step"] == 23


@pytest.mark.long
def test_a_job_that_hangs_on_a_batch_skips_it_from_memory(job):
    at = {"before_backward": "if (attempt, rank, step) == (0, 1, 9):\n note('paused')\n while True: pass"}
    job.train(*RESCUE_ONLY, at=at | {"before_leaving": "pause()"}, save_every=None).wait_for_pause()
    job.wait_for(lambda: json.loads(ftctl("status", "--json", job.folder / "logs").stdout)["step"] == 8)
    assert "has resumed from step 8 (rescued" in roll_back(job.folder / "logs", "--to=8", "--skip=1")
    assert job.go_on().finish().notes("done")[0]["step"] == 23


@pytest.mark.long
def test_a_spare_rolls_a_sharded_job_of_two_nodes_back(nodes, clean_outcome):
    nodes.will_train("--nnodes=2", "--max-restarts=0", at=SHARDED | held_in(18))
    first, _, spare = nodes.begin("first", "second", "spare")
    first.wait_for_pause(2)
    first.wait_for_event("saved", step=15)
    spare.wait_for(lambda: json.loads(ftctl("status", "--json", spare.folder / "logs").stdout)["step"] == 17)
    said = roll_back(spare.folder / "logs", "--to=12")
    assert "rolled back from step 17 to step 12" in said
    assert first.wait_for_event("resumed")["step"] == 10 and "resumed from step 10" in said
    (nodes.shared / "go").touch()
    assert first.finish().outcome == clean_outcome(at=SHARDED)


@pytest.mark.long
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_frameworks_own_checkpoints_are_neither_resumed_nor_lost(job, framework):
    def start():
        job.env["PYTHONPATH"] = str(JOBS.parent)
        return job.start("--ft-run-id=one", JOBS / "own_checkpoints.py", framework, ranks=1)

    def weights():
        return (job.finish().folder / "weights.json").read_text()

    def abandoned(number):
        return sorted(each.name for each in job.folder.glob(f"own/_abandoned-{number}/*"))

    later = {"lightning": ["last.ckpt", "step=10.ckpt", "step=12.ckpt"], "trainer": ["checkpoint-10", "checkpoint-12"]}
    start()
    clean = weights()
    assert "with --ft-run-id one, resumes from step 4" in roll_back(job.folder / "logs", "--to=8")
    assert abandoned(1) == later[framework]
    job.env["CKPT_PATH"] = "own/last.ckpt"
    (job.folder / "hold-11").touch()
    start().wait_for(lambda: (job.folder / "held-11").exists())
    assert job.events("resumed")[0]["step"] == 4
    assert "has resumed from step 4" in roll_back(job.folder / "logs", "--to=5")
    (job.folder / "hold-11").unlink()
    assert weights() == clean and abandoned(1) == later[framework] and abandoned(2)
    if framework == "lightning":
        rows = [each.read_text().splitlines()[1:] for each in job.folder.glob("csv/*/*/metrics.csv")]
        assert [len(each) for each in rows] == [12]
        job.env["CKPT_PATH"] = "last"
    assert "resumes from its start" in roll_back(job.folder / "logs", "--to=0")
    start()
    assert weights() == clean and job.events("began")
