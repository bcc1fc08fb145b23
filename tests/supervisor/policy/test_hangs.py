"""When a rank that sends heartbeats or opens sections counts as hung."""

from ft_supervisor.policy.hangs import MonitoredRank, deadlines
from ft_worker.protocol.slot import OpenSection, Reading


def heartbeat_at(rank, last, **fields):
    return MonitoredRank(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])


def first(*ranks, awake_since=0.0):
    found = deadlines(ranks, awake_since, None)
    return (found[0].rank, found[0].kind, found[0].at) if found else None


def test_the_rank_that_has_been_silent_longest_is_due_first():
    assert first(heartbeat_at(0, 10.0), heartbeat_at(1, 9.0)) == (1, "heartbeat", 12.0)


def test_a_section_with_a_limit_replaces_every_ranks_heartbeat():
    saving = heartbeat_at(0, 10.0, sections=(OpenSection("save", 10.0, 60.0),))
    assert first(saving, heartbeat_at(1, 10.0)) == (0, "section", 70.0)
    assert first(heartbeat_at(0, 10.0, excused_until=50.0), heartbeat_at(1, 10.0))[2] == 53.0


def test_a_section_with_no_limit_excuses_nothing():
    assert first(heartbeat_at(0, 10.0, sections=(OpenSection("step", 10.0, None),))) == (0, "heartbeat", 13.0)


def test_under_run_such_a_section_also_replaces_the_step_and_out_of_section_limits():
    validating = heartbeat_at(
        0, 10.0, step=4, sections=(OpenSection("step", 9.0, 1.0), OpenSection("validate", 10.0, 60.0))
    )
    waiting = [
        heartbeat_at(1, 10.0, step=4, sections=(OpenSection("step", 10.0, 1.0),)),
        heartbeat_at(2, 10.0, step=4, outside_limit=1.0),
    ]
    assert first(validating, *waiting) == (0, "section", 70.0)
    assert first(heartbeat_at(0, 10.0, step=4, excused_until=50.0), *waiting)[2] == 51.0


def test_time_before_a_suspension_ended_does_not_count():
    assert first(heartbeat_at(0, 10.0), awake_since=100.0)[2] == 103.0


def test_a_rank_with_no_client_or_no_limit_is_never_due():
    assert (
        first(
            MonitoredRank(0, []),
            MonitoredRank(1, [Reading(attached_at=1.0)]),
            MonitoredRank(2, [Reading(heartbeat_limit=1.0)]),
        )
        is None
    )
