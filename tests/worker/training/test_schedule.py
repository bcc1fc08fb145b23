"""Snapshots come as often as they can be afforded."""

import pytest

from ft_worker.training.schedule import IntervalTuner, SnapshotInterval, SnapshotSize


@pytest.mark.parametrize(
    ("size", "budget", "expected"),
    [
        (SnapshotSize(10**6, 10**3, 20, True), 0.01, SnapshotInterval(1, False)),
        (SnapshotSize(10**9, 10**3, 20, True), 0.01, SnapshotInterval(50, True)),
        (SnapshotSize(10**9, 10**9, 20, True), 0.01, SnapshotInterval(50, False)),
        (SnapshotSize(10**6, 10**3, 20, False), 0.05, SnapshotInterval(10, True)),
        (SnapshotSize(10**6, 10**3, 20, True), 0.0, SnapshotInterval(0, True)),
    ],
)
def test_snapshots_come_as_often_as_the_budget_allows(size, budget, expected):
    tuner = IntervalTuner(budget)
    tuner.steps.append(0.5)
    tuner.snapshots.append(0.25)
    assert tuner.interval(size, SnapshotInterval(), may_rescue=True) == expected


@pytest.mark.parametrize(
    ("step", "tail", "interval"), [(0.025, 0.001, 2), (0.025, 0.003, 1), (0.1, 0.001, 1), (0.004, 0.0001, 1)]
)
def test_a_small_state_skips_every_second_snapshot_only_if_it_is_costly_and_few_faults_would_redo_two_steps(
    step, tail, interval
):
    tuner = IntervalTuner(0.01)
    tuner.steps.append(step)
    tuner.snapshots.append(0.0005)
    tuner.tails.extend([tail] * 9)
    assert tuner.interval(
        SnapshotSize(10**6, 10**3, 20, True), SnapshotInterval(1), may_rescue=True
    ) == SnapshotInterval(interval, False)


@pytest.mark.parametrize(
    ("snapshot_bytes", "is_first_attempt", "may_rescue", "expected"),
    [
        (10**8, True, True, SnapshotInterval(20, True)),
        (10**10, True, True, SnapshotInterval(60, True)),  # a minute
        (10**7, True, True, SnapshotInterval(0, True)),
        (10**8, False, True, SnapshotInterval(0, True)),
        (10**8, True, False, SnapshotInterval(0, False)),
    ],
)
def test_records_begin_at_once_and_only_they_can_put_off_a_large_first_snapshot(
    snapshot_bytes, is_first_attempt, may_rescue, expected
):
    tuner = IntervalTuner(0.01, is_first_attempt)
    assert tuner.interval(SnapshotSize(snapshot_bytes, 10**4, 300, True), SnapshotInterval(), may_rescue) == expected


def test_a_first_snapshot_is_put_off_no_longer_once_records_prove_too_costly():
    tuner = IntervalTuner(0.01, is_first_attempt=True)
    tuner.steps.append(0.1)
    tuner.records.append(0.05)
    interval = tuner.interval(SnapshotSize(10**9, 10**4, 300, True), SnapshotInterval(600, True), may_rescue=True)
    assert interval == SnapshotInterval(1, False)
