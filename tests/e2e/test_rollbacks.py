"""Going back: a rollback that a rank asks for, and `ftctl rollback`."""

import pytest

from ft_worker.checkpoint import rollbacks
from support.harness import DISK_ONLY, TORCHRUN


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
    dies = "import ft_worker.active_session as each; each.divergence_listeners.append(die)"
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
