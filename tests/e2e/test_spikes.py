"""The loss of each step is logged, and `--ft-on-spike` goes back and skips batches where it jumps."""

import json

import pytest

from support.harness import JOBS


def logged_losses(job):
    return {
        step: mean for each in job.events("losses") for step, mean in zip(each["steps"], each["means"], strict=True)
    }


def test_the_event_log_has_the_loss_of_each_step(job):
    job.train(at={"after_backward": "note('loss', loss=loss.item())"}, accumulate=2).finish()
    noted = {step: sum(each["loss"] for each in job.notes("loss", rank=0, step=step)) for step in range(1, 13)}
    assert logged_losses(job) == pytest.approx(noted, rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("script", ["unchanged_lightning.py", "unchanged_trainer.py"])
def test_a_frameworks_losses_are_logged(job, script):
    job.start(JOBS / script, json.dumps({})).finish()
    assert list(losses := logged_losses(job)) == list(range(1, 25))
    assert all(0 < each < 10 for each in losses.values())
