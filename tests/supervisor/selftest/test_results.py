"""The verdict on two nodes' reports, each of which has come through the store's encoding."""

import pytest

from ft_supervisor.events import schema
from ft_supervisor.events.reader import upgrade
from ft_supervisor.rendezvous import codec
from ft_supervisor.selftest import drills
from ft_supervisor.selftest.leftovers import Left
from ft_supervisor.selftest.orders import Message, Report
from ft_supervisor.selftest.results import Departure, LaunchResult, judge
from ft_worker.protocol.messages import Injection

PLANNED = [Injection("cuda-error", 1, step=8), Injection("sigterm", 0, step=16)]


def event(kind, attempt=0, time=0.0, **fields):
    made = upgrade({"kind": kind, "node": "a", "attempt": attempt, "time": time, **fields})
    assert type(made) is not schema.Event
    return made


def launch(codes, *own, shared=(), steps=(), gpu=0, departure=None):
    """`own` has each node's events. The second node's clock is an hour ahead."""
    reports = []
    for number, (code, events) in enumerate(zip(codes, own or ([], []), strict=True)):
        first_steps = [(attempt, time + 3600 * number) for attempt, time in steps]
        left = [Left({}, gpu * number), *[Left({}, 0)] * (len(steps) - 1)]
        report = Report(code, [*shared, *events], 0.0, 0.0, first_steps, left, f"node-{number}", [])
        reports.append(codec.decode(codec.encode(Message(report)), Message).body)
    return LaunchResult(reports, departure)


def verdict(blamed=1, is_certain=True, restored=7, saved=16, codes=(75, 75), end=(0, 0), extra=(), **first):
    shared = [
        event("fault", rank=blamed, is_certain=is_certain, cause="exception"),
        event("resumed", 1, step=restored, origin="rescued from rank 0"),
        event("stop_requested", 1, rank=0),
        *extra,
    ]
    stop = [event("injected", 1, 20.0, fault="sigterm", rank=0, step=16), event("job_ended", 1, 23.0)]
    assertion = [event("injected", 0, 3605.0, fault="cuda-error", rank=1, step=8)]
    launches = [
        launch(codes, stop, assertion, shared=shared, steps=[(0, 1.0), (1, 7.0)], **first),
        launch(end, shared=[event("resumed", step=saved, origin="checkpoint /a")], steps=[(0, 30.0)]),
    ]
    return judge(PLANNED, launch((0, 0), steps=[(0, 0.0)]), launches)


def test_seconds_come_from_one_nodes_clock():
    results = verdict()
    assert (results.problems, results.failed) == ([], None)
    assert [(each.name, each.seconds, each.resumed_from) for each in results.rows[1:]] == [
        ("device-side assert", 2.0, "step 7, rescued"),
        ("stop", 3.0, "step 16, checkpoint"),
    ]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"blamed": 0}, "device-side assert: the culprit was rank 1, and the launcher named rank 0"),
        ({"is_certain": False}, "device-side assert: the culprit was rank 1, and the launcher was not sure"),
        ({"restored": 0}, "device-side assert: the job went back to step 0"),
        ({"saved": 15}, "stop: the job went back to step 15"),
        ({"codes": (75, None)}, "stop: the job did not stop with exit code 75, and the launch ran out of time"),
        ({"end": (0, 1)}, "the job did not finish: the launcher exited with 1"),
        ({"gpu": 600}, "device-side assert: it left 600 MB in use on the GPUs"),
        ({"departure": Departure(0, "x")}, "the run differs from the clean one before any fault"),
        ({"extra": [event("fault", 2, cause="hang")]}, "there was a fault that was not planned: hang"),
    ],
)
def test_each_thing_that_is_wrong_fails_the_test_by_itself(changes, problem):
    (found,) = verdict(**changes).problems
    assert found.startswith(problem)


@pytest.mark.parametrize(("backend", "kind"), [("nccl", "cuda-error"), ("gloo", "exception")])
def test_only_nccl_gets_a_real_assert(backend, kind):
    assert [each.kind for each in drills.plan(2, backend)] == ["kill", "freeze", kind, "sigterm", "setup-hang"]
