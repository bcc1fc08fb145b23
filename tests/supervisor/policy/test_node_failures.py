"""Which nodes count as lost, from their keep-alives."""

import random

import pytest

from ft_supervisor.policy.node_failures import KeepAlive, NodeFailureDetector


def test_a_node_is_late_and_then_silent_once_its_keep_alive_stands_still():
    detector, states = NodeFailureDetector(5.0), []
    for count in range(11):
        detector.note(
            {"lives": KeepAlive(count), "died": KeepAlive(7), "left": KeepAlive(7, is_gone=True)}, 100 + count / 2
        )
        states.append((detector.is_late("died"), detector.is_silent("died")))
    assert states == [(False, False)] * 2 + [(True, False)] * 8 + [(True, True)]
    assert not detector.is_late("lives")
    assert detector.is_gone("left") and not detector.is_silent("left")


@pytest.mark.parametrize("seed", range(10))
def test_silence_takes_a_whole_timeout_and_several_readings_however_long_the_reader_was_away(seed):
    rng, detector, now, count, alike = random.Random(seed), NodeFailureDetector(5.0), 0.0, 0, []
    for _ in range(200):
        now += rng.choice([0.05, 0.5, 0.5, 1.0, 3600.0])
        if rng.random() < 0.1:
            count, alike = count + 1, []
        detector.note({"a": KeepAlive(count)}, now)
        alike.append(now)
        assert not detector.is_silent("a") or (len(alike) > 5 and now - alike[0] >= 5.0 - 1e-6)
