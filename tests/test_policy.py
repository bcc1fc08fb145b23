"""The decisions, which need no clock or process."""

import functools
import signal

import pytest

from ft_supervisor.policy import restarts, stalls
from ft_supervisor.policy.attribution import (
    Collective,
    Evidence,
    RankError,
    StackSample,
    attribute_failure,
    attribute_hang,
    attribute_timeout,
    has_timed_out,
)
from ft_supervisor.policy.hangs import Deadline, MonitoredRank, deadlines
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, RestartHistory, give_up
from ft_supervisor.policy.stalls import ActivitySample, RankSymptoms, StallClock, StallLimits, UsageDelta
from ft_worker.protocol.slot import OpenSection, Reading

LOST_PEER = RankError("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
BUG = RankError("ValueError", "bad batch", "train.py:5", "", 2.0, 1)


def beating(rank, last, **fields):
    return MonitoredRank(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])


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
        first(
            MonitoredRank(0, []),
            MonitoredRank(1, [Reading(attached_at=1.0)]),
            MonitoredRank(2, [Reading(heartbeat_limit=1.0)]),
        )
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
    fault = attribute_failure([Evidence(0, 10, 1, LOST_PEER), other], ())
    assert (fault.culprit.rank, fault.cause) == (1, cause)


def test_a_frozen_rank_is_blamed_although_another_is_overdue_first():
    running = deadlines([beating(0, 9.0), beating(1, 9.1)], 0.0, None)
    assert attribute_hang([Evidence(0, 10), Evidence(1, 11, is_stopped=True)], running[0], running).culprit.rank == 1
    assert not attribute_hang([Evidence(0, 10), Evidence(1, 11)], running[0], running).is_certain


def waiting(rank, name="nccl:all_reduce", **fields):
    return Evidence(rank, 10 + rank, stack_sample=StackSample(pending=(Collective(name, "0", 7, ""),)), **fields)


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([waiting(0), Evidence(1, 11), waiting(2)], (1, "hang", True)),
        ([waiting(0), Evidence(1, 11), Evidence(2, 12)], (1, "hang", False)),
        ([waiting(0), waiting(1), waiting(2, "nccl:broadcast")], (2, "mismatch", True)),
        ([waiting(0), waiting(1, "nccl:broadcast")], (0, "mismatch", False)),
        ([waiting(0), waiting(1)], (0, "hang", False)),
        ([waiting(0), Evidence(1, 11, status=0)], (1, "hang", True)),
        (
            [waiting(0, is_spawned=True), Evidence(1, 11, is_spawned=True), Evidence(0, 9, is_host=True)],
            (1, "hang", True),
        ),
    ],
)
def test_the_rank_that_the_others_wait_for_is_blamed(ranks, verdict):
    passed = Deadline(0, "collective", 0.0, 60.0)
    fault = attribute_hang(ranks, passed, [passed])
    assert (fault.culprit.rank, fault.diagnosis, fault.is_certain) == verdict


def test_a_rank_that_nccls_watchdog_aborts_is_the_victim_of_the_one_that_never_came():
    ranks = [waiting(0, status=-signal.SIGABRT), waiting(1), Evidence(2, 12)]
    assert has_timed_out(ranks[0]) and not has_timed_out(Evidence(0, 10, -signal.SIGABRT))
    assert attribute_timeout(ranks, Deadline(0, "gave_up", 0.0, 600.0)).culprit.rank == 2


def test_of_two_killed_ranks_the_first_is_blamed():
    ranks = [Evidence(0, 10, -signal.SIGKILL, ended_at=9.0), Evidence(1, 11, -signal.SIGKILL, ended_at=4.0)]
    assert attribute_failure(ranks, ()).culprit.rank == 1


DEFAULTS = StallLimits(freeze=10, collective=60, idle=600, warning=60, gap_factor=10)


def due(clock, has_timeout=False):
    return {each.kind: each.at for each in clock.deadlines([RankSymptoms(0)], has_timeout)}


def test_limits_stretch_with_the_longest_gap_of_their_own_phase_in_any_attempt():
    clock = StallClock(DEFAULTS, gaps := {}, 0.0)
    assert due(clock) == {"collective": 60, "idle": 600}
    clock.note_progress(100.0, ["step"])
    assert due(clock) == {"collective": 160, "idle": 700}
    clock.note_progress(120.0, ["step"])
    assert due(clock) == {"collective": 320, "idle": 720}
    assert due(StallClock(DEFAULTS, gaps, 0.0)) == {"collective": 1000, "idle": 1000}


def test_life_puts_the_idle_limit_off_and_a_users_timeout_replaces_it():
    clock = StallClock(DEFAULTS, {}, 0.0)
    clock.note_sample(50.0, ActivitySample(is_active=True, is_deadlocked=True))
    assert (due(clock), due(clock, has_timeout=True)) == ({"collective": 60, "idle": 650}, {"collective": 60})


def test_a_rest_is_neither_counted_nor_learned():
    clock = StallClock(DEFAULTS, gaps := {}, 0.0)
    clock.ignore_time_before(5000.0)
    assert clock.deadlines([RankSymptoms(1, stopped_since=1.0)], False)[0].at == 5010
    clock.note_progress(5001.0, ["step"])
    assert gaps == {"start-up": 1.0}


def test_a_stall_is_warned_of_once_and_a_busy_program_that_cannot_show_progress_never():
    clock = StallClock(DEFAULTS, {}, 0.0)
    clock.note_sample(70.0, ActivitySample())
    assert [clock.take_warning(70.0, shows, False) for shows in (False, True, True)] == [False, True, False]


def test_a_rank_that_spins_for_nccl_and_a_telemetry_process_are_no_life():
    spinning = UsageDelta(cpu=2.0, net_bytes=700)
    assert stalls.is_active(spinning, 2.0, uses_nccl=True) and stalls.is_working(spinning, 2.0, spins=False)
    assert not stalls.is_active(spinning, 2.0, uses_nccl=True, spins=True) and not stalls.is_working(
        spinning, 2.0, spins=True
    )
    assert not stalls.is_active(UsageDelta("wandb-core", cpu=0.5, io_bytes=10**5), 2.0)
    assert stalls.is_active(UsageDelta("wandb-core", net_bytes=10**6), 2.0)
    assert stalls.is_active(UsageDelta("wandb_train.sh", cpu=0.5), 2.0)


def test_a_process_that_waits_for_a_core_is_alive_and_one_that_polls_on_a_crowded_machine_is_not():
    starved = stalls.Usage(cpu=5.01, queued=4.9).since(stalls.Usage(cpu=5.0, queued=3.0))
    assert stalls.is_active(starved, 2.0) and stalls.is_working(starved, 2.0, spins=False)
    assert not stalls.is_active(starved, 2.0, spins=True)
    assert not stalls.is_active(UsageDelta(cpu=0.01, queued=0.4), 2.0)


def test_a_save_in_the_background_is_work_that_a_collective_may_wait_for():
    assert stalls.is_working(UsageDelta(io_bytes=10**6), 2.0, spins=True) and not stalls.is_working(
        UsageDelta(io_bytes=1000), 2.0, spins=False
    )


@pytest.mark.parametrize(
    ("child", "raised", "at", "is_childs"),
    [
        ({"status": -signal.SIGTERM}, "ValueError", 2.1, False),
        ({"status": -signal.SIGTERM}, "SystemExit", 2.1, False),
        ({"status": -signal.SIGTERM}, "ProcessExitedException", 2.1, True),
        ({"status": 1, "error": BUG}, "ProcessRaisedException", 30.0, True),
        ({"status": 1, "error": BUG}, "RuntimeError", 2.1, True),
        ({"status": 1, "error": BUG}, "RuntimeError", 5.0, False),
    ],
)
def test_a_parents_failure_is_blamed_on_its_child_only_if_it_follows_from_that(child, raised, at, is_childs):
    parent = Evidence(0, 9, 1, RankError(raised, "", "train.py:20", "", at, 1), is_host=True)
    assert (
        attribute_failure([Evidence(0, 10, is_spawned=True, ended_at=2.0, **child), parent], ()).culprit.is_spawned
        == is_childs
    )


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
    verdict = give_up(functools.reduce(RestartHistory.after, history, RestartHistory()), RestartBudget())
    assert (verdict and verdict.exit_code) == exit_code


def test_only_a_signal_that_asks_to_stop_is_no_fault():
    handled = {signal.SIGTERM, signal.SIGQUIT}
    statuses = (75, 143, -signal.SIGTERM, -signal.SIGQUIT, -signal.SIGKILL, 1)
    assert [restarts.stop_requested_by(each, handled) for each in statuses] == [signal.SIGTERM] * 3 + [None] * 3
