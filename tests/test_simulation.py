"""The decisions under random orders of exits, late messages, signals and jumps of the clock."""

import functools
import signal
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from ft_supervisor.policy import hangs
from ft_supervisor.policy.blame import Error, Evidence, Fault
from ft_supervisor.policy.ledger import Ledger
from ft_supervisor.policy.orders import Admit, Call, Card, Found, LookAgain, Seating, Stop, Terms
from ft_supervisor.policy.restarts import Budget, FailedAttempt, History, give_up
from ft_supervisor.policy.review import Report, Review, Rules
from ft_supervisor.policy.stalls import Ailing, Limits, Sample, StallClock
from ft_worker.protocol.slot import OpenSection, Reading

BUG = Error("ValueError", "bad batch", "train.py:5", "", 0.0, 1)
LOST_PEER = Error("RuntimeError", "Connection closed by peer", "train.py:9", "", 0.0, 1)
CAUSES = [
    (-signal.SIGKILL, None, "signal"),
    (-signal.SIGSEGV, None, "signal"),
    (1, BUG, "exception"),
    (3, None, "exit"),
]
moments = st.floats(0, 1.5)


def running_job(nodes):
    cards = [Card(f"n{number}", f"n{number}", 2) for number in range(nodes)]
    ledger = Ledger(Found(Terms(1, "", nodes, nodes), cards[0]), 1)
    for order in (Admit(cards[1:], nodes, []), Seating([each.id for each in cards], 1), Call("failure")):
        ledger.apply(order)
    return ledger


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
        heard = error if error and error.at <= now else None
        ending = {"status": status, "ended_at": ended_at} if has_ended else {}
        by_node.setdefault(node, []).append(Evidence(rank, 100 + rank, error=heard, node=node, **ending))
    states = {node: "failed" if any(each.status for each in own) else "running" for node, own in by_node.items()}
    return {node: Report(own, states[node], noticed_at, now) for node, own in by_node.items()}


def verdict_on(ranks, stop_at=float("inf")):
    ledger, before = running_job(len(ranks) // 2), None
    now = noticed_at = min(ended_at for status, _, ended_at in ranks if status)
    for _ in range(30):
        if now >= stop_at:
            ledger.apply(Stop("n0", signal.SIGTERM))
        outcome = Review(ledger, reports_at(now, noticed_at, ranks), before, Rules(), now).outcome()
        ledger.apply(outcome)
        if not isinstance(outcome, LookAgain):
            return outcome, ledger, now
        now, before = now + outcome.pause + 0.001, outcome
    raise AssertionError("the review does not end")


@given(fates())
def test_the_cause_is_blamed_once_in_any_order_of_exits(fate):
    ranks, culprit, cause = fate
    verdict, ledger, _ = verdict_on(ranks)
    assert (verdict.fault.culprit.rank, verdict.fault.cause, verdict.node) == (culprit, cause, f"n{culprit // 2}")
    assert len(ledger.history) == 1


@given(fates(), moments)
def test_a_stop_that_comes_before_the_verdict_ends_the_job_and_uses_no_restart(fate, stop_at):
    verdict, ledger, decided_at = verdict_on(fate[0], stop_at)
    is_stop = stop_at <= decided_at
    assert (verdict.why, ledger.is_ending, len(ledger.history)) == (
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
            [hangs.Watched(*each) for each in enumerate([one] for one in readings)], awake_since, 3.0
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
def test_a_job_that_shows_life_is_never_killed_for_a_stall_and_a_dead_one_is(acts):
    now, clock, longest = 1.0, StallClock(Limits(10, 60, 600, 60, 10), {}, 1.0), 0.0
    for act, part in acts:
        now += part * (1e6 if act == "suspension" else 59)
        if act == "suspension":
            clock.rest_until(now)
        assert clock.deadlines([Ailing(0)], has_timeout=False)[0].at > now
        if act == "step":
            longest = max(longest, now - clock.progress_at)
            clock.note_progress(now, ["step"])
        clock.note_sample(now, Sample(has_life=True))
    assert longest <= 59 * len(acts)  # so no suspension has been learned as a gap
    assert clock.deadlines([Ailing(0)], has_timeout=False)[-1].at <= now + max(600, 10 * longest)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from([True, False, None])), min_size=1), st.integers(0, 5))
def test_kills_from_outside_use_up_exactly_the_budget_and_are_never_hopeless(kills, budget):
    history = [
        FailedAttempt(Fault("signal", Evidence(0, 1, -signal.SIGKILL, step=step), is_from_outside=True), progressed)
        for step, progressed in kills
    ]
    ending = give_up(functools.reduce(History.after, history, History()), Budget(budget))
    assert (ending and ending.exit_code) == (1 if len(kills) > budget else None)
