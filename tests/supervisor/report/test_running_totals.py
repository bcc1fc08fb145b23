"""The totals that a launcher and its sidecar keep as events come. Objects are counted, not bytes."""

import random

import pytest

from ft_supervisor.events.reader import upgrade
from ft_supervisor.report import phrases
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.summary import RunningTotals
from ft_supervisor.sidecar.metrics import Metrics
from jobs.census import size_of


def launch(attempts, seed, stretches=4, counted_by="run", furthest_back=3):
    """Yield a launcher's events. Some attempts make no step, and some end with no fault, or on other nodes."""
    chance, now, step = random.Random(seed), 0.0, 0

    def event(kind, after, **fields):
        nonlocal now
        now += after
        return {"time": now, "run": "r", "node": "a", "attempt": attempt, "kind": kind, **fields}

    attempt = 0
    yield event("job_started", 0)
    for attempt in range(attempts):
        if chance.random() < 0.03:
            continue
        yield event("attempt_started", chance.random(), pids=[1, 2], restart=attempt, max_restarts=attempts)
        step = max(step - chance.randint(0, furthest_back), 0)
        if chance.random() < 0.8:
            yield event("resumed", chance.random(), step=step)
        for index in range(chance.choice([0, 1, stretches, stretches])):
            count, paused = (chance.randint(1, 5), chance.choice([0, 2])) if index else (1, 0)
            step += count
            times = {"seconds": count + paused if index else None, "median": 1, "longest": 1, "paused": paused}
            yield event("steps", count + paused, step=step, count=count, counted_by=counted_by, ago=0, **times)
        if chance.random() < 0.1:
            yield event("restart_requested", 5 * chance.random())
        if attempt % 7 == 3:
            yield event("rolled_back", 0, cause="spike", from_step=step, to_step=max(step - 1, 0))
        if chance.random() < 0.9:
            yield event("fault", 2 * chance.random(), cause="exit", diagnosis="exit", rank=chance.randrange(2))
    yield event("job_ended", 1, exit_code=0, summary="finished.")


def running_totals(events):
    running = RunningTotals(upgrade(events[0]))
    for each in events:
        running.add(upgrade(each))
    return running.totals()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "shape",
    [
        {"attempts": 300},
        {"attempts": 30, "counted_by": "attempt"},
        {"attempts": 6, "stretches": 1000, "furthest_back": 2000},
    ],
    ids=["many attempts", "no count of steps", "long attempts"],
)
def test_running_totals_are_those_of_the_whole_log(shape, seed):
    whole = list(launch(seed=seed, **shape))
    for events in (whole, whole[: len(whole) // 2], whole[:1]):
        found, expected = running_totals(events), build_report(events).totals
        assert found.seconds == pytest.approx(expected.seconds)
        assert phrases.summary(found) == phrases.summary(expected)


@pytest.mark.parametrize("shape", [{"attempts": 2000}, {"attempts": 8, "stretches": 1000}], ids=["attempts", "steps"])
@pytest.mark.slow
def test_the_metrics_keep_no_more_after_many(shape):
    metrics, sizes = Metrics(), []
    for number, event in enumerate(launch(seed=0, **shape)):
        metrics.handle(event)
        if number % 100 == 0:
            sizes.append(size_of(metrics))
    assert max(sizes) < 1.25 * max(sizes[: len(sizes) // 2])  # it rises and falls, and would else double
