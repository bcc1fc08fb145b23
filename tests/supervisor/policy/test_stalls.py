"""When a job with no heartbeats counts as hung, and what counts as activity."""

from dataclasses import replace

from ft_supervisor.policy import stalls
from ft_supervisor.policy.stalls import RankSymptoms, StallClock, StallLimits, UsageDelta, Waiting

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


def test_activity_puts_the_idle_limit_off_and_a_users_timeout_replaces_it():
    clock = StallClock(DEFAULTS, {}, 0.0)
    clock.note_sample(50.0, is_active=True, is_deadlocked=True)
    assert (due(clock), due(clock, has_timeout=True)) == ({"collective": 60, "idle": 650}, {"collective": 60})


def in_setup_until(then, gaps, limits=DEFAULTS, **waiting):
    clock = StallClock(limits, gaps, 0.0)
    clock.note_sample(then, is_active=False, is_deadlocked=True, waiting=Waiting(is_in_setup=True, **waiting))
    return due(clock, has_timeout=True)


def test_a_setup_has_longer_than_a_collective_and_longer_still_in_a_large_job_however_slow_the_start():
    assert in_setup_until(2.0, {"start-up": 300.0}) == {"collective": 180}
    assert in_setup_until(2.0, {}, replace(DEFAULTS, world_size=4096)) == {"collective": 660}
    assert in_setup_until(2.0, {}, spinning=0) == {"collective": 180, "setup": 1800}


def test_an_idle_peer_has_as_long_as_the_script_has_given_its_group():
    assert in_setup_until(2.0, {}, spinning=0, group_timeout=7200.0) == {"collective": 180, "setup": 7200}
    assert in_setup_until(2.0, {}, replace(DEFAULTS, collective=6), spinning=0, group_timeout=1800.0)["setup"] == 180


def test_a_setup_that_has_run_out_of_time_gets_twice_as_much_until_one_is_quick_again():
    gaps = {}
    assert [in_setup_until(then, gaps)["collective"] for then in (180.0, 360.0, 5.0, 5.0)] == [180, 360, 720, 180]


def test_an_error_of_nccl_counts_from_the_first_sample_with_it_until_there_is_progress():
    clock = StallClock(DEFAULTS, {}, 0.0)
    for now, failed in (2.0, None), (4.0, 0), (6.0, 0):
        clock.note_sample(now, waiting=Waiting(failed=failed))
    assert due(clock)["nccl_error"] == 6
    clock.note_progress(7.0, ["step"])
    assert "nccl_error" not in due(clock)


def test_a_suspension_is_neither_counted_nor_learned():
    clock = StallClock(DEFAULTS, gaps := {}, 0.0)
    clock.ignore_time_before(5000.0)
    assert clock.deadlines([RankSymptoms(1, stopped_since=1.0)], False)[0].at == 5010
    clock.note_progress(5001.0, ["step"])
    assert gaps == {"start-up": 1.0}


def test_a_stall_is_warned_of_once_and_a_busy_program_that_cannot_show_progress_never():
    clock = StallClock(DEFAULTS, {}, 0.0)
    clock.note_sample(70.0)
    assert [clock.take_warning(70.0, shows, False) for shows in (False, True, True)] == [False, True, False]


def test_a_rank_that_spins_for_nccl_and_a_telemetry_process_are_not_active():
    spinning = UsageDelta(cpu=2.0, net_bytes=700)
    assert stalls.is_active(spinning, 2.0, uses_nccl=True) and stalls.is_working(spinning, 2.0, spins=False)
    assert not stalls.is_active(spinning, 2.0, uses_nccl=True, spins=True) and not stalls.is_working(
        spinning, 2.0, spins=True
    )
    assert not stalls.is_active(UsageDelta("wandb-core", cpu=0.5, io_bytes=10**5), 2.0)
    assert stalls.is_active(UsageDelta("wandb-core", net_bytes=10**6), 2.0)
    assert stalls.is_active(UsageDelta("wandb_train.sh", cpu=0.5), 2.0)


def test_a_process_that_waits_for_a_core_is_active_and_one_that_polls_on_a_crowded_machine_is_not():
    starved = stalls.Usage(cpu=5.01, queued=4.9).since(stalls.Usage(cpu=5.0, queued=3.0))
    assert stalls.is_active(starved, 2.0) and stalls.is_working(starved, 2.0, spins=False)
    assert not stalls.is_active(starved, 2.0, spins=True)
    assert not stalls.is_active(UsageDelta(cpu=0.01, queued=0.4), 2.0)


def test_a_save_in_the_background_is_work_that_a_collective_may_wait_for():
    assert stalls.is_working(UsageDelta(io_bytes=10**6), 2.0, spins=True) and not stalls.is_working(
        UsageDelta(io_bytes=1000), 2.0, spins=False
    )
