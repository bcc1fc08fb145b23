"""The decisions, which need no clock or process."""

import signal

import pytest

from ft_supervisor.policy import stops
from ft_supervisor.policy.blame import Error, Evidence, blame_failure, blame_hang
from ft_supervisor.policy.hangs import Watched, deadlines
from ft_supervisor.policy.restarts import FailedAttempt, give_up
from ft_worker.protocol.slot import OpenSection, Reading

LOST_PEER = Error("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
BUG = Error("ValueError", "bad batch", "train.py:5", "", 2.0, 1)


def beating(rank, last, **fields):
    return Watched(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])


def first(*ranks, awake_since=0.0):
    found = deadlines(ranks, awake_since, None)
    return (found[0].rank, found[0].kind, found[0].at) if found else None


def test_the_rank_that_has_been_silent_longest_is_due_first():
    assert first(beating(0, 10.0), beating(1, 9.0)) == (1, "heartbeat", 12.0)


def test_a_section_with_a_limit_stands_in_for_every_ranks_heartbeat():
    saving = beating(0, 10.0, sections=(OpenSection("save", 10.0, 60.0),))
    assert first(saving, beating(1, 10.0)) == (0, "section", 70.0)
    assert first(beating(0, 10.0, excused_until=50.0), beating(1, 10.0))[2] == 53.0


def test_under_run_such_a_section_also_stands_in_for_the_step_and_out_of_section_limits():
    validating = beating(0, 10.0, step=4, sections=(OpenSection("step", 9.0, 1.0), OpenSection("validate", 10.0, 60.0)))
    waiting = [
        beating(1, 10.0, step=4, sections=(OpenSection("step", 10.0, 1.0),)),
        beating(2, 10.0, step=4, outside_limit=1.0),
    ]
    assert first(validating, *waiting) == (0, "section", 70.0)
    assert first(beating(0, 10.0, step=4, excused_until=50.0), *waiting)[2] == 51.0


def test_a_section_with_no_limit_excuses_nothing():
    assert first(beating(0, 10.0, sections=(OpenSection("step", 10.0, None),))) == (0, "heartbeat", 13.0)


def test_time_before_a_suspension_ended_does_not_count():
    assert first(beating(0, 10.0), awake_since=100.0)[2] == 103.0


def test_a_rank_with_no_client_or_no_limit_is_never_due():
    assert (
        first(Watched(0, []), Watched(1, [Reading(attached_at=1.0)]), Watched(2, [Reading(heartbeat_limit=1.0)]))
        is None
    )


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (Evidence(1, 11, -signal.SIGKILL), "signal"),
        (Evidence(1, 11, -signal.SIGSEGV), "signal"),
        (Evidence(1, 11, None, BUG), "exception"),
        (Evidence(1, 11, 7), "exit"),
    ],
)
def test_a_rank_that_lost_its_peer_is_a_victim_although_it_failed_first(other, cause):
    fault = blame_failure([Evidence(0, 10, 1, LOST_PEER), other], ())
    assert (fault.culprit.rank, fault.cause) == (1, cause)


def test_a_frozen_rank_is_blamed_although_another_is_overdue_first():
    running = deadlines([beating(0, 9.0), beating(1, 9.1)], 0.0, None)
    assert blame_hang([Evidence(0, 10), Evidence(1, 11, is_stopped=True)], running[0], running).culprit.rank == 1
    assert not blame_hang([Evidence(0, 10), Evidence(1, 11)], running[0], running).is_certain


def failed(status=1, step=None, progressed=False):
    return FailedAttempt(
        blame_failure([Evidence(0, 10, status, BUG if status > 0 else None, step=step)], ()), progressed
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
        ([failed(93)], 93),
    ],
)
def test_when_restarting_is_given_up(history, exit_code):
    verdict = give_up(history, max_restarts=10, futile_limit=3)
    assert (verdict and verdict.exit_code) == exit_code


def test_only_a_signal_that_asks_to_stop_is_no_fault():
    handled = {signal.SIGTERM, signal.SIGQUIT}
    statuses = (75, 143, -signal.SIGTERM, -signal.SIGQUIT, -signal.SIGKILL, 1)
    assert [stops.stop_requested_by(each, handled) for each in statuses] == [signal.SIGTERM] * 3 + [None] * 3
