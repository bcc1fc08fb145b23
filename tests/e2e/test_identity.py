"""A job that is relaunched with another number of ranks is still the same training."""

import pytest


def test_a_rate_that_the_script_scales_by_the_number_of_ranks_follows_it(job):
    scaled = "optimizer = torch.optim.AdamW(model.parameters(), {} * dist.get_world_size())\n"
    scaled += "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)"

    def start(rate, ranks, **at):
        noted = {"optimizer": scaled.format(rate), "entered": "note('rate', rate=optimizer.param_groups[0]['lr'])"}
        return job.train(at=noted | at, ranks=ranks, samples=48)

    start(0.01, 2, after_step="if step == 8: die(signal.SIGTERM)").finish(75)
    assert "the learning rate is 0.03, and was 0.02" in start(0.03, 1).finish(93).stderr
    start(0.01, 1).finish()
    assert job.notes("rate")[-1]["rate"] == pytest.approx(0.01 * 0.9)
