"""The benchmark's arithmetic on a job's steps."""

import pytest

from benchmarks.steps import Step, goodput, steps_redone


def steps_of(pid, began, numbers, size=2):
    """One step in a second."""
    return [Step(began + at, pid, 0, 0, size, number) for at, number in enumerate(numbers)]


def test_goodput_leaves_out_the_pause_and_the_steps_that_are_redone():
    before, after = steps_of(1, 0, range(11)), steps_of(2, 14, range(8, 15))
    assert steps_redone(before + after, after[0], {(1, 0)}) == 3
    assert goodput(before + after, 0, 20, 2) == pytest.approx(14 / 20)


def test_a_step_on_half_the_ranks_counts_half():
    steps = steps_of(1, 0, range(7)) + steps_of(2, 7, range(7, 11), size=1)
    assert steps_redone(steps, steps[7], {(1, 0)}) == 0
    assert goodput(steps, 0, 10, 2) == pytest.approx(8 / 10)
