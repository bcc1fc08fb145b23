"""The restart budget refills as the job gets further, and outlasts an outage."""

import functools
import signal

import pytest

from ft_supervisor.policy.attribution import Evidence, Fault, RankError
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, RestartHistory, give_up, is_outage
from jobs.census import size_of

DEFAULT = RestartBudget(is_given=False)


def failure(step, progressed=True, kind="ValueError", optimizer_steps=None):
    error = RankError(kind, "", "train.py:5", "", 1.0, 1, is_outage=kind == "OSError")
    return Fault("exception", Evidence(0, 1, 1, error, step=step, optimizer_steps=optimizer_steps)), progressed


def kill(step, progressed=True):
    return Fault("signal", Evidence(0, 1, -signal.SIGKILL, step=step), is_from_outside=True), progressed


def play(faults, budget=DEFAULT):
    """Return the delays of the restarts, and the exit code if the job ends."""
    history, delays = RestartHistory(), []
    for fault, progressed in faults:
        failed = FailedAttempt(fault, progressed, seconds=1 + sum(delays[-1:]))
        history = history.after(failed, found := is_outage(history, failed, budget))
        if ending := give_up(history, budget, found):
            return delays, ending.exit_code
        delays.append(history.outage.delay(budget.outage_limit) if found else 0)
    return delays, None


@pytest.mark.parametrize(
    ("faults", "restarts", "exit_code"),
    [
        ([kill(step) for step in range(99)], 99, None),
        ([kill(None)] * 99, 99, None),
        ([kill(5)] * 99, 10, 1),
        ([kill(5 - step % 3) for step in range(99)], 10, 1),  # steps that are redone
        ([kill(5, progressed=False)] * 99, 10, 1),
        ([failure(5)] * 99, 2, 93),
        ([failure(None, optimizer_steps=7)] * 99, 10, 1),
        ([failure(None, optimizer_steps=count) for count in range(99)], 99, None),
        ([failure(0, False, "OSError")] * 99, 2, 93),  # a wrong path
    ],
)
def test_the_default_budget_refills_only_when_the_job_gets_further(faults, restarts, exit_code):
    assert play(faults) == ([0] * restarts, exit_code)


@pytest.mark.parametrize("redoes_steps", [False, True])
def test_an_outage_is_tried_for_ten_minutes_and_the_next_begins_afresh(redoes_steps):
    def outage(step, tries):
        return [failure(step, True, "OSError"), *[failure(step, redoes_steps, "OSError")] * tries]

    delays, exit_code = play(outage(20, 99))
    assert (delays[:8], max(delays), exit_code) == ([0, 1, 2, 4, 8, 16, 32, 60], 60, 93)
    assert sum(delays) + len(delays) == pytest.approx(600, abs=1)
    assert play([*outage(20, 12), *outage(21, 12)]) == (delays[:13] * 2, None)
    assert play(outage(20, 99), RestartBudget(4)) == ([0, 1, 2, 4], 1)
    assert play(outage(20, 99), RestartBudget(is_given=False, outage_limit=0)) == ([0, 0], 93)


def test_a_given_budget_is_a_total():
    assert play([kill(step) for step in range(99)], RestartBudget(12)) == ([0] * 12, 1)


def test_a_hang_may_be_an_outage_and_a_mismatch_is_none():
    passed, rank = Deadline(0, "heartbeat", 0.0, 1.0), Evidence(0, 1)
    assert Fault("hang", rank, deadline=passed).may_be_outage
    assert not Fault("hang", rank, deadline=passed, finding="mismatch").may_be_outage


def test_the_history_of_faults_is_no_larger_after_many():
    def size_after(count):
        faults = (Fault("exit", Evidence(0, 1, 1, step=step)) for step in range(count))
        return size_of(
            functools.reduce(RestartHistory.after, (FailedAttempt(each, True) for each in faults), RestartHistory())
        )

    assert size_after(200) == size_after(1000)
