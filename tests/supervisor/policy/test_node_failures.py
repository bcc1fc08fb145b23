"""Which nodes count as lost, from their keep-alives."""

import random

import pytest

from ft_supervisor.policy.node_failures import KeepAlive, NodeFailureDetector, time_to_live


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


@pytest.mark.parametrize("timeout", [5.0, 10.0, 20.0, 600.0])
def test_on_etcd_a_node_is_silent_at_the_timeout_counted_from_its_last_renewal(timeout):
    detector, period = NodeFailureDetector(timeout), timeout / 10
    for reading in range(11):
        detector.note({"a": KeepAlive(1, is_renewed=reading * period < time_to_live(timeout))}, reading * period)
        assert detector.is_silent("a") == (reading == 10)
        assert not detector.has_seen_life  # a dead node's lease lasts that long too


def test_on_etcd_a_lease_that_lasts_shows_life_and_one_that_was_made_again_ends_the_silence():
    detector = NodeFailureDetector(5.0)
    for reading in range(20):
        readings = {"lives": KeepAlive(1, is_renewed=True), "was back": KeepAlive(reading // 5, is_renewed=False)}
        detector.note(readings, reading / 2)
        assert not any(map(detector.is_silent, readings))
    assert detector.has_seen_life
