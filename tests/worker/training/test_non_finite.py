"""The decisions after a step has made the state non-finite."""

import pytest

from ft_worker.checkpoint.rollbacks import Rollback
from ft_worker.training.non_finite import origin_of, skips_made, verdict_on


def replay(step):
    return Rollback("non_finite", step, step - 1)


def skip(step):
    return Rollback("non_finite", step, step - 1, 4)


@pytest.mark.parametrize(
    ("step", "rollbacks", "verdict"),
    [
        (13, [], "new"),
        (13, [replay(13)], "repeated"),
        (12, [replay(13)], "new"),
        (13, [replay(13), skip(13)], "new"),  # of the batch after the skipped one
        (13, [replay(13), Rollback("manual", 20, 5)], "new"),
        (10, [replay(13), replay(11), replay(12)], "futile"),
        (14, [replay(13), replay(11), replay(12)], "new"),
        (35, [replay(10), replay(20), replay(30), replay(40)], "new"),
    ],
)
def test_only_the_same_step_again_is_the_datas_fault(step, rollbacks, verdict):
    assert verdict_on(step, rollbacks) == verdict


@pytest.mark.parametrize(
    ("step", "bad_steps", "origin"),
    [
        (13, [[], [13]], (13, [1])),
        (15, [[14, 15], [13, 14, 15]], (13, [1])),  # a GPU's result comes late
        (13, [[13], [13]], (13, [0, 1])),
        (13, [[3, 12], [13]], (13, [1])),  # a GradScaler has skipped those of rank 0
        (13, [[3], []], (13, [])),
    ],
)
def test_a_rank_is_named_by_the_first_step_that_is_bad_anywhere(step, bad_steps, origin):
    assert origin_of(step, bad_steps) == origin


def test_a_skip_that_a_rollback_has_cancelled_is_free_again():
    rollbacks = [replay(5), skip(5), Rollback("spike", 9, 7, 2), replay(13), skip(13)]
    assert (skips_made(rollbacks), skips_made([*rollbacks, Rollback("manual", 20, 8)])) == (2, 1)
