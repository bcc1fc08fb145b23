"""The sampler of a rank's start."""

from ft_worker.probe.start_sampler import StartSampler


def test_code_with_a_constant_that_cannot_be_hashed_is_sampled():
    def step():
        sampler.end_step()

    sampler = StartSampler()
    step.__code__ = step.__code__.replace(co_consts=(*step.__code__.co_consts, {}))  # as torch.compile makes them
    step()
    assert sampler.step_end[-1][2] == "step"
