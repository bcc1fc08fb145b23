"""Which rank caused a fault."""

import signal

import pytest

from ft_supervisor.policy.attribution import (
    Evidence,
    RankError,
    attribute_failure,
    attribute_hang,
    attribute_timeout,
    has_timed_out,
)
from ft_supervisor.policy.hangs import Deadline, MonitoredRank, deadlines
from ft_supervisor.policy.samples import Collective, StackSample
from ft_worker.protocol.slot import Reading

LOST_PEER = RankError("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
BUG = RankError("ValueError", "bad batch", "train.py:5", "", 2.0, 1)


def heartbeat_at(rank, last, **fields):
    return MonitoredRank(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])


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


def test_a_frozen_rank_is_the_culprit_although_another_is_overdue_first():
    running = deadlines([heartbeat_at(0, 9.0), heartbeat_at(1, 9.1)], 0.0, None)
    assert attribute_hang([Evidence(0, 10), Evidence(1, 11, is_stopped=True)], running[0], running).culprit.rank == 1
    assert not attribute_hang([Evidence(0, 10), Evidence(1, 11)], running[0], running).is_certain


def waiting(rank, name="nccl:all_reduce", **fields):
    return Evidence(rank, 10 + rank, stack_sample=StackSample(pending=(Collective(name, "0", 7, ""),)), **fields)


@pytest.mark.parametrize(
    ("ranks", "expected"),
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
def test_the_rank_that_the_others_wait_for_is_the_culprit(ranks, expected):
    passed = Deadline(0, "collective", 0.0, 60.0)
    fault = attribute_hang(ranks, passed, [passed])
    assert (fault.culprit.rank, fault.diagnosis, fault.is_certain) == expected


def test_a_rank_that_nccls_watchdog_aborts_is_the_victim_of_the_one_that_never_came():
    ranks = [waiting(0, status=-signal.SIGABRT), waiting(1), Evidence(2, 12)]
    assert has_timed_out(ranks[0]) and not has_timed_out(Evidence(0, 10, -signal.SIGABRT))
    assert attribute_timeout(ranks, Deadline(0, "gave_up", 0.0, 600.0)).culprit.rank == 2


def test_of_two_killed_ranks_the_first_is_the_culprit():
    ranks = [Evidence(0, 10, -signal.SIGKILL, ended_at=9.0), Evidence(1, 11, -signal.SIGKILL, ended_at=4.0)]
    assert attribute_failure(ranks, ()).culprit.rank == 1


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
def test_a_parents_failure_is_attributed_to_its_child_only_if_it_follows_from_that(child, raised, at, is_childs):
    parent = Evidence(0, 9, 1, RankError(raised, "", "train.py:20", "", at, 1), is_host=True)
    assert (
        attribute_failure([Evidence(0, 10, is_spawned=True, ended_at=2.0, **child), parent], ()).culprit.is_spawned
        == is_childs
    )
