import math

import pytest

from ft_supervisor.policy import stops
from ft_supervisor.policy.stops import Pace

HOURS = 4 * 3600


@pytest.mark.parametrize(
    ("limit", "pace", "has_trained", "expected"),
    [
        (HOURS, Pace(), True, 60),
        (HOURS, Pace(save=60), True, 180),
        (HOURS, Pace(save=60, step=500), True, 680),
        (HOURS, Pace(bytes_in_memory=10**10), True, 260),
        (HOURS, Pace(save=1, bytes_in_memory=10**10), True, 62),
        (120, Pace(step=500), True, 60),
        (120, Pace(save=60), False, 60),
        (120, Pace(save=60), True, 72),
        (math.inf, Pace(), False, 60),
    ],
)
def test_the_margin_has_room_for_a_step_and_two_saves_and_leaves_time_to_train(limit, pace, has_trained, expected):
    assert stops.margin(30, limit, pace, has_trained) == expected


def test_the_time_that_is_kept_for_saving_grows_with_the_state_up_to_half_of_the_grace_period():
    known = [(100, 0), (10**10, 0), (10**10, 5), (10**12, 0), (0, 0)]
    kept = [stops.time_to_save(600, Pace(save, bytes_in_memory=size), is_final=True) for size, save in known]
    assert kept == pytest.approx([3, 103, 13, 300, 300], abs=0.01)


def test_more_than_half_is_kept_only_where_no_more_time_will_come_and_it_makes_the_save_fit():
    kept = [stops.time_to_save(30, Pace(save), is_final) for save, is_final in [(20, True), (20, False), (40, True)]]
    assert kept == [23, 15, 15]


@pytest.mark.parametrize(
    ("seconds", "done", "last_save", "time_left", "expected"),
    [
        pytest.param(6, 0.1, 0, math.inf, True, id="just begun"),
        pytest.param(1, 0, 0, math.inf, True, id="nothing written yet"),
        pytest.param(6, 1, 60, math.inf, True, id="only in the page cache"),
        pytest.param(54, 0.9, 60, math.inf, False, id="nearly done"),
        pytest.param(15, 0.375, 40, math.inf, False, id="it alone fits the usual grace period"),
        pytest.param(36, 0.6, 60, 80, True, id="time for one save but not for both"),
        pytest.param(36, 0.6, 60, 200, False, id="time for both"),
        pytest.param(12, 0.2, 60, 50, False, id="no time for a new one"),
        pytest.param(12, 0.2, 10, 50, False, id="saves have got slower"),
    ],
)
def test_a_stop_abandons_an_earlier_save_only_if_that_is_the_better_way(seconds, done, last_save, time_left, expected):
    assert stops.should_abandon(seconds, done, Pace(last_save), time_left, 30) == expected
