"""Naming the rank that holds the others up."""

import random

import pytest

from ft_supervisor.policy.stragglers import WINDOW, StragglerTracker, step_stats


def stats(busy, steps=100, queued=None):
    """`busy` gives each rank's time in one step. All then wait for the slowest, and 3 ms for the collective."""
    window = [busy() for _ in range(WINDOW)]
    times = [[(max(each) + 0.003, max(each) + 0.003 - own) for own in each] for each in window]
    return {
        rank: step_stats(steps, each, (queued or {}).get(rank, 0.0))
        for rank, each in enumerate(zip(*times, strict=True))
    }


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_rank_that_is_a_fifth_slower_is_reported_once_and_cleared_when_it_has_kept_up(ranks):
    tracker, slow, even = (
        StragglerTracker(0.1),
        stats(lambda: [0.1] * (ranks - 1) + [0.12]),
        stats(lambda: [0.1] * ranks),
    )
    assert [each.rank for each in tracker.update(slow, 0)[0]] == [ranks - 1]
    assert tracker.update(slow, 1) == tracker.update(even, 2) == ([], [])
    assert tracker.update(even, 40) == ([], [ranks - 1])


def test_uneven_batches_report_nobody():
    tracker, rng = StragglerTracker(0.1), random.Random(0)
    for now in range(300):
        assert tracker.update(stats(lambda: [rng.gauss(0.1, 0.01) for _ in range(4)], 30 * now), now) == ([], [])


def test_a_node_that_reports_longer_steps_sooner_than_another_is_not_reported():
    before, after = stats(lambda: [0.1, 0.1]), stats(lambda: [0.2, 0.2])
    assert StragglerTracker(0.1).update({0: before[0], 1: after[1]}, 0) == ([], [])


def test_a_rank_that_lacks_a_cpu_is_reported_only_if_that_lasts():
    tracker = StragglerTracker(0.1)
    named = [now for now in range(200) if tracker.update(stats(lambda: [0.1, 0.2], 5 * now, {1: 0.1}), now)[0]]
    assert named == [120]
