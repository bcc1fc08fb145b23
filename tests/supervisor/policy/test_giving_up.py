"""When restarting is given up, and which exits are no fault."""

import functools
import signal

import pytest

from ft_supervisor.policy import restarts
from ft_supervisor.policy.attribution import (
    Evidence,
    RankError,
    attribute_failure,
)
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, RestartHistory, give_up

BUG = RankError("ValueError", "bad batch", "train.py:5", "", 2.0, 1)


def failed(status=1, step=None, progressed=False):
    return FailedAttempt(
        attribute_failure([Evidence(0, 10, status, BUG if status > 0 else None, step=step)], ()), progressed
    )


@pytest.mark.parametrize(
    ("history", "exit_code"),
    [
        ([failed()] * 2, None),
        ([failed()] * 3, 93),
        ([failed(), failed(), failed(progressed=True), failed()], None),
        ([failed(progressed=None)] * 10, None),
        ([failed(progressed=None)] * 11, 1),
        ([failed(-signal.SIGKILL, step=4)] * 10, None),
        ([failed(step=4, progressed=True)] * 3, 93),
        ([failed(step=step, progressed=True) for step in range(10)], None),
        ([failed(step=step % 50, progressed=True) for step in range(101)], 93),
        ([failed(93)], 93),
    ],
)
def test_when_restarting_is_given_up(history, exit_code):
    result = give_up(functools.reduce(RestartHistory.after, history, RestartHistory()), RestartBudget())
    assert (result and result.exit_code) == exit_code


def test_only_a_signal_that_asks_to_stop_is_no_fault():
    handled = {signal.SIGTERM, signal.SIGQUIT}
    statuses = (75, 143, -signal.SIGTERM, -signal.SIGQUIT, -signal.SIGKILL, 1)
    assert [restarts.stop_requested_by(each, handled) for each in statuses] == [signal.SIGTERM] * 3 + [None] * 3
