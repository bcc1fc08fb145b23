"""The decisions under random orders of exits, late messages, signals and jumps of the clock."""

import functools
import signal
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.policy import hangs
from ft_supervisor.policy.analysis import AnalysisRules, FaultAnalysis, NodeReport
from ft_supervisor.policy.attribution import Evidence, Fault, RankError
from ft_supervisor.policy.job_state import JobState
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, RestartHistory, give_up
from ft_supervisor.policy.stalls import RankSymptoms, StallClock, StallLimits
from ft_supervisor.policy.updates import (
    AdmitNodes,
    Assignment,
    CollectEvidence,
    CreateJob,
    JobTerms,
    NodeDesc,
    RequestAnalysis,
    StopJob,
)
from ft_worker.protocol.slot import OpenSection, Reading

BUG = RankError("ValueError", "bad batch", "train.py:5", "", 0.0, 1)
LOST_PEER = RankError("RuntimeError", "Connection closed by peer", "train.py:9", "", 0.0, 1)
CAUSES = [
    (-signal.SIGKILL, None, "signal"),
    (-signal.SIGSEGV, None, "signal"),
    (1, BUG, "exception"),
    (3, None, "exit"),
]
moments = st.floats(0, 1.5)


def running_job(nodes):
    descs = [NodeDesc(f"n{number}", f"n{number}", 2) for number in range(nodes)]
    job_state = JobState(CreateJob(JobTerms(1, "", nodes, nodes), descs[0]), 1)
    for update in (
        AdmitNodes(descs[1:], nodes, []),
        Assignment([each.id for each in descs], 1),
        RequestAnalysis("failure"),
    ):
        job_state.apply(update)
    return job_state


@st.composite
def fates(draw):
    """One rank fails at time 0 and closes its connections, but may be the last to exit. Its victims fail later."""
    size = 2 * draw(st.integers(1, 3))
    culprit, (status, error, cause) = draw(st.integers(0, size - 1)), draw(st.sampled_from(CAUSES))
    ranks = []
    for rank in range(size):
        ending = draw(st.sampled_from([(1, LOST_PEER), (-signal.SIGABRT, LOST_PEER), (None, None)]))
        ending, raised_at = ((status, error), 0.0) if rank == culprit else (ending, draw(moments))
        ended_at = draw(moments) if rank == culprit else raised_at + draw(moments)
        ranks.append((ending[0], ending[1] and replace(ending[1], at=raised_at), ended_at))
    return ranks, culprit, cause


def reports_at(now, noticed_at, ranks):
    by_node = {}
    for rank, (status, error, ended_at) in enumerate(ranks):
        has_ended, node = status is not None and ended_at <= now, f"n{rank // 2}"
        reported = error if error and error.at <= now else None
        ending = {"status": status, "ended_at": ended_at} if has_ended else {}
        by_node.setdefault(node, []).append(Evidence(rank, 100 + rank, error=reported, node=node, **ending))
    states = {node: "failed" if any(each.status for each in own) else "running" for node, own in by_node.items()}
    return {node: NodeReport(own, states[node], noticed_at, now) for node, own in by_node.items()}


def result_of(ranks, stop_at=float("inf")):
    job_state, before = running_job(len(ranks) // 2), None
    now = noticed_at = min(ended_at for status, _, ended_at in ranks if status)
    for _ in range(30):
        if now >= stop_at:
            job_state.apply(StopJob("n0", signal.SIGTERM))
        outcome = FaultAnalysis(job_state, reports_at(now, noticed_at, ranks), before, AnalysisRules(), now).outcome()
        job_state.apply(outcome)
        if not isinstance(outcome, CollectEvidence):
            return outcome, job_state, now
        now, before = now + outcome.pause + 0.001, outcome
    raise AssertionError("the analysis does not end")


@given(fates())
def test_the_cause_is_found_once_in_any_order_of_exits(fate):
    ranks, culprit, cause = fate
    result, job_state, _ = result_of(ranks)
    assert (result.fault.culprit.rank, result.fault.cause, result.node) == (culprit, cause, f"n{culprit // 2}")
    assert len(job_state.history) == 1


@given(fates(), moments)
def test_a_stop_that_comes_before_the_result_ends_the_job_and_uses_no_restart(fate, stop_at):
    result, job_state, decided_at = result_of(fate[0], stop_at)
    is_stop = stop_at <= decided_at
    assert (result.why, job_state.is_ending, len(job_state.history)) == (
        ("stop", True, 0) if is_stop else ("fault", False, 1)
    )


# What a healthy job does next, and for which part of the limit on that.
acts = st.lists(st.tuples(st.sampled_from(["step", "section", "suspension"]), st.floats(0, 0.49)), max_size=30)


@given(acts, st.integers(0, 2))
def test_a_job_within_its_limits_is_never_overdue_however_the_clock_jumps_and_a_silent_one_is(acts, slow):
    now = awake_since = 1.0
    readings = [Reading(attached_at=now, last_heartbeat=now, heartbeat_limit=3.0, step=0)] * 3

    def first_deadline():
        return hangs.deadlines(
            [hangs.MonitoredRank(*each) for each in enumerate([one] for one in readings)], awake_since, 3.0
        )[0]

    for act, part in acts:
        if act == "section":
            readings[slow] = replace(readings[slow], sections=(OpenSection("validate", now, 600.0),))
        now += part * {"step": 3, "section": 600, "suspension": 1e6}[act]
        awake_since = now if act == "suspension" else awake_since
        assert first_deadline().at > now
        if act == "section":
            readings[slow] = replace(readings[slow], sections=(), excused_until=now)
        elif act == "step":
            readings = [replace(each, last_heartbeat=now) for each in readings]
    assert first_deadline().at <= now + 3


@given(st.lists(st.tuples(st.sampled_from(["step", "busy", "suspension"]), st.floats(0, 1)), max_size=40))
def test_a_job_that_shows_activity_is_never_killed_for_a_stall_and_a_dead_one_is(acts):
    now, clock, longest = 1.0, StallClock(StallLimits(10, 60, 600, 60, 10), {}, 1.0), 0.0
    for act, part in acts:
        now += part * (1e6 if act == "suspension" else 59)
        if act == "suspension":
            clock.ignore_time_before(now)
        assert clock.deadlines([RankSymptoms(0)], has_timeout=False)[0].at > now
        if act == "step":
            longest = max(longest, now - clock.progress_at)
            clock.note_progress(now, ["step"])
        clock.note_sample(now, is_active=True)
    assert longest <= 59 * len(acts)  # so no suspension has been learned as a gap
    assert clock.deadlines([RankSymptoms(0)], has_timeout=False)[-1].at <= now + max(600, 10 * longest)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([True, False, None])), min_size=1), st.integers(0, 5))
def test_kills_from_outside_use_up_exactly_the_budget_and_are_never_hopeless(kills, budget):
    history = [
        FailedAttempt(Fault("signal", Evidence(0, 1, -signal.SIGKILL, step=step), is_from_outside=True), progressed)
        for step, progressed in kills
    ]
    ending = give_up(functools.reduce(RestartHistory.after, history, RestartHistory()), RestartBudget(budget))
    assert (ending and ending.exit_code) == (1 if len(kills) > budget else None)
