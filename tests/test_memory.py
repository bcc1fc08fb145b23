"""What a launcher and its sidecar keep does not grow with attempts or steps. Objects are counted, not bytes."""

import functools
import random
import sys

import pytest

from ft_supervisor.policy.attribution import Evidence, Fault
from ft_supervisor.policy.restarts import FailedAttempt, RestartHistory
from ft_supervisor.report import phrases
from ft_supervisor.report.builder import build_report
from ft_supervisor.report.model import Totals
from ft_supervisor.report.summary import RunningTotals
from ft_supervisor.sidecar.metrics import Metrics
from jobs.census import size_of
from support.harness import ROOT

CENSUS = [sys.executable, ROOT / "tests" / "jobs" / "census.py"]
EARLY, LATE = 2, 17
# In two attempts it waits for the launcher's census. The child joins the roster, as one of `mp.spawn` would.
CRASHING = f"""
    import os, time
    import ft_worker as ft
    from ft_worker.protocol import client as link

    attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    if not (child := os.fork()):
        link.tell("is_rank", number=0, group="")
        ft.RankMonitorClient().init_workload_monitoring()  # returns once the launcher has heard of both
        os._exit(0)
    os.waitpid(child, 0)
    if attempt in ({EARLY}, {LATE}):
        open(f"ready-{{attempt}}", "w").close()
        while not os.path.exists(f"counted-{{attempt}}"):
            time.sleep(0.01)
    if attempt < {LATE}:
        raise ValueError(attempt)
"""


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
        if chance.random() < 0.9:
            yield event("fault", 2 * chance.random(), cause="exit", diagnosis="exit", rank=chance.randrange(2))
    yield event("job_ended", 1, exit_code=0, summary="finished.")


def tally_of(events):
    tally = RunningTotals(events[0])
    for each in events:
        tally.add(each)
    return tally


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
        found, expected = tally_of(events).totals(), Totals.of(build_report(events).report)
        assert found.seconds == pytest.approx(expected.seconds)
        assert phrases.summary(found) == phrases.summary(expected)


@pytest.mark.parametrize("shape", [{"attempts": 2000}, {"attempts": 8, "stretches": 1000}], ids=["attempts", "steps"])
def test_the_metrics_keep_no_more_after_many(shape):
    metrics, sizes = Metrics(), []
    for number, event in enumerate(launch(seed=0, **shape)):
        metrics.handle(event)
        if number % 100 == 0:
            sizes.append(size_of(metrics))
    assert max(sizes) < 1.25 * max(sizes[: len(sizes) // 2])  # it rises and falls, and would else double


def test_the_history_of_faults_is_no_larger_after_many():
    def size_after(count):
        faults = (Fault("exit", Evidence(0, 1, 1, step=step)) for step in range(count))
        return size_of(
            functools.reduce(RestartHistory.after, (FailedAttempt(each, True) for each in faults), RestartHistory())
        )

    assert size_after(200) == size_after(1000)


def test_a_launcher_holds_no_more_after_more_restarts(job):
    job.start(
        "--max-restarts",
        LATE,
        "--ft-max-no-progress-cycles",
        0,
        job.write("train.py", CRASHING),
        ranks=1,
        launcher=CENSUS,
    ).finish()
    early, late = (int((job.folder / f"counted-{each}").read_text()) for each in (EARLY, LATE))
    assert late - early < LATE - EARLY  # less than one reference for each
