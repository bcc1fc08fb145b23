"""A job that is relaunched with another number of ranks or another learning rate is still the same training."""

import pytest

from support.ftctl import ftctl


def test_a_rate_that_the_script_scales_by_the_number_of_ranks_follows_it(job):
    scaled = "optimizer = torch.optim.AdamW(model.parameters(), {} * dist.get_world_size())\n"
    scaled += "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"

    def start(rate, ranks, **at):
        noted = {"optimizer": scaled.format(rate), "entered": "note('rate', rate=optimizer.param_groups[0]['lr'])"}
        return job.train(at=noted | at, ranks=ranks, samples=48)

    start(0.01, 2, after_step="if step == 8: die(signal.SIGTERM)").finish(75)
    start(0.01, 1).finish()
    assert job.notes("rate")[-1]["rate"] == pytest.approx(0.01 * 0.9)


def retuned(job, *flags, rate=0.002, **at):
    script = f"optimizer = torch.optim.AdamW(model.parameters(), {rate})\n"
    script += "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"
    at = {"optimizer": script, "entered": "note('rate', rate=optimizer.param_groups[0]['lr'])"} | at
    return job.train("--ft-run-id", "one", *flags, at=at, batches=4, epochs=3)


@pytest.mark.long
def test_a_new_rate_holds_from_the_resumed_step_with_or_without_kills_and_is_reported(make_job):
    jobs = [make_job("calm"), make_job("killed")]
    for job, flags in zip(jobs, ([], ["--ft-inject", "kill:rank=1:step=7,kill:rank=0:step=10"]), strict=True):
        retuned(job, rate=0.01, after_step="if step == 6: die(signal.SIGTERM)").finish(75)
        retuned(job, *flags).finish()
    calm, killed = jobs
    assert killed.outcome == calm.outcome
    assert calm.notes("rate")[-1]["rate"] == 0.002 * 0.9
    step, text = calm.events("resumed")[-1]["step"], "the learning rate is 0.002, and was 0.01"
    assert [(each["step"], each["text"]) for each in calm.events("retuned")] == [(step, text)]
    assert calm.stderr.count(f"new hyperparameters hold from step {step} on: {text}.") == 1
    assert ftctl("report", killed.folder / "logs").stdout.count(f"from step {step} on, {text}.") == 1
