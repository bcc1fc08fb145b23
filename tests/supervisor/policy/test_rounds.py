"""The decisions of the rounds between nodes: who runs an attempt, and what ends it."""

import random
import signal

import pytest

from ft_supervisor.policy.analysis import AnalysisRules, NodeTimers
from ft_supervisor.policy.assignment import JoinTimeouts
from ft_supervisor.policy.attribution import RankError
from ft_supervisor.policy.hangs import Deadline, MonitoredRank
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.samples import Collective, StackSample
from ft_supervisor.policy.updates import (
    AdmitNodes,
    CordonNode,
    JobEnd,
    KeepRunning,
    LeaveJob,
    NodeDesc,
    RemoveNodes,
    RequestAnalysis,
)
from ft_worker.protocol import exit_codes
from ft_worker.protocol.slot import OpenSection, Reading
from support.job_log import Log, running

LOST_PEER = RankError("RuntimeError", "Connection closed by peer", "train.py:9", "", 1.0, 1)
WAITING = StackSample(pending=(Collective("gloo:all_reduce", "0", 7, ""),))


def heartbeat_at(rank, last, **fields):
    return NodeTimers(
        [MonitoredRank(rank, [Reading(attached_at=1.0, last_heartbeat=last, heartbeat_limit=3.0, **fields)])], [], 0
    )


def test_only_the_first_start_waits_out_a_last_call():
    log, timeouts = Log(1, 3), JoinTimeouts(join=600.0, last_call=30.0)
    log.admit("b")
    assert log.assign_ranks(timeouts, waited=29.0) is None
    assert log.assign_ranks(timeouts, waited=30.0).members == ["a", "b"]
    log.write(RemoveNodes(["b"], [], []))
    assert log.analyze().why == "lost"
    assert log.assign_ranks(timeouts).members == ["a"]


@pytest.mark.parametrize(("unhealthy", "exit_code"), [("", exit_codes.STOPPED), ("a", exit_codes.UNRECOVERABLE)])
def test_a_job_with_too_few_healthy_nodes_waits_and_then_ends(unhealthy, exit_code):
    log = Log(2, 2)
    assert log.assign_ranks(waited=599.0, unhealthy=unhealthy) is None
    assert log.assign_ranks(waited=600.0, unhealthy=unhealthy).exit_code == exit_code


def test_a_spare_takes_the_lost_leaders_group_rank_and_nobody_else_moves():
    log = running("abcd", 3, 3)
    assert (log.job_state.spares, log.job_state.pending_analysis) == (["d"], None)
    log.write(RemoveNodes(["a"], [], []))
    assert (log.job_state.leader, log.analyze().why) == ("b", "lost")
    assert log.assign_ranks().members == ["d", "b", "c"]


def test_a_node_that_is_the_culprit_again_and_again_is_replaced_by_a_spare():
    log, members = running("abc", 2, 2), []
    for _ in range(3):
        log.analyze(a={"status": -9})
        members.append(log.assign_ranks().members)
    assert (members, log.job_state.spares) == ([None, None, ["c", "b"]], ["a"])


@pytest.mark.parametrize(("min_nodes", "why"), [(1, "change"), (2, "stop")])
def test_a_node_leaves_alone_only_if_enough_remain(min_nodes, why):
    log = running("ab", min_nodes, 2)
    log.write(LeaveJob("b", signal.SIGTERM))
    assert log.analyze().why == why
    assert isinstance(log.assign_ranks(), JobEnd) == (why == "stop")


def test_static_nodes_are_ordered_by_their_numbers_and_two_with_one_number_are_refused():
    def outcome(*numbers):
        log = Log(3, 3)
        log.write(AdmitNodes([NodeDesc(f"n{n}", f"n{n}", 1, node_rank=each) for n, each in enumerate(numbers)], 2, []))
        return log.assign_ranks(JoinTimeouts(join=600.0, duplicate_rank=10.0), waited=10.0)

    assert outcome(2, 1).members == ["a", "n1", "n0"]
    assert "n0 and n1 both have --node-rank 1" in outcome(1, 1).summary


def test_a_newcomer_waits_for_a_step_boundary_where_all_nodes_can_save():
    log = running("a", 1, 2)
    log.admit("b")
    assert log.analyze(a={"can_wrap_up": True}) == KeepRunning(reassignment="wrap_up")
    assert log.analyze(a={"status": exit_codes.STOPPED, "stop": (signal.SIGTERM, 0)}).why == "change"
    assert log.assign_ranks().members == ["a", "b"]


def test_a_rank_that_lost_its_peer_is_not_the_culprit_before_the_other_nodes_have_reported():
    log, victim = running("abc", 3, 3), {"status": 1, "error": LOST_PEER}
    again = log.analyze(a=victim)
    assert again.pause > 0
    result = log.analyze(again, a=victim, c={"status": -9})
    assert (result.node, result.fault.culprit.rank, result.others) == ("c", 2, [(0, 1)])


def test_ranks_that_fail_with_a_lost_node_cost_no_restart():
    log = running("ab", 1, 2)
    log.write(RemoveNodes(["b"], [], []))
    assert log.analyze(a={"status": 1, "error": LOST_PEER}).why == "lost"
    assert not log.job_state.history


def test_all_nodes_draw_on_one_restart_budget():
    log, rules = running("abc", 3, 3), AnalysisRules(RestartBudget(2))
    for node in "abc":
        log.analyze(rules=rules, **{node: {"status": -9}})
        outcome = log.assign_ranks()
    assert (outcome.exit_code, log.job_state.attempt) == (exit_codes.OUT_OF_RESTARTS, 2)


def test_a_hang_is_attributed_to_the_node_that_the_overdue_one_waits_for():
    log, reports = running("ab", 2, 2), {"a": {"timers": heartbeat_at(0, 5.0)}, "b": {"timers": heartbeat_at(1, 6.0)}}
    again = log.analyze(**reports)
    assert again.is_thorough
    result = log.analyze(again, a={**reports["a"], "stack_sample": WAITING}, b=reports["b"])
    assert (result.node, result.fault.cause, result.fault.is_certain) == ("b", "hang", True)


def test_a_long_section_on_one_node_excuses_the_silence_of_another():
    saving = heartbeat_at(1, 5.0, sections=(OpenSection("save", 5.0, 60.0),))
    assert running("ab", 2, 2).analyze(a={"timers": heartbeat_at(0, 5.0)}, b={"timers": saving}) == KeepRunning(
        quiet_for=55.0
    )


def test_a_job_is_idle_only_once_every_node_is():
    a, b = (
        {"timers": NodeTimers([], [Deadline(rank, "idle", since, 5.0)], 0)} for rank, since in enumerate([1.0, 9.0])
    )
    assert running("ab", 2, 2).analyze(a=a, b=b) == KeepRunning(quiet_for=4.0)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_happens_to_a_job_its_members_and_restarts_stay_right(seed):
    rng, kills = random.Random(seed), 0
    min_nodes = rng.randint(1, 3)
    log = Log(min_nodes, max_nodes := min_nodes + rng.randint(0, 3))
    job_state = log.job_state
    for turn in range(150):
        node, staying = (
            rng.choice([*job_state.nodes]),
            job_state.nodes.keys() - {*job_state.leaving, *job_state.unhealthy},
        )
        event = rng.choice(["admit", "admit", "lose", "leave", "cordon", "analysis", "round", "round", "round"])
        if event == "admit":
            log.admit(f"n{turn}")
        elif (
            event == "lose"
            and len(job_state.nodes) > 1
            and (not job_state.leaving or len(staying - {node}) >= min_nodes)
        ):
            log.write(RemoveNodes([node], [], []))
        elif event == "leave" and len(staying) > min_nodes:
            log.write(LeaveJob(node, signal.SIGTERM))
        elif event in ("cordon", "analysis"):
            log.write(RequestAnalysis("failure") if event == "analysis" else CordonNode(node, "it is slow"))
        elif event == "round" and job_state.pending_analysis:
            is_killed = job_state.pending_analysis == "failure" and not job_state.lost and not job_state.leaving
            log.analyze(**{rng.choice(job_state.participants): {"status": -9}} if is_killed else {})
            kills += is_killed
        elif event == "round" and not job_state.is_running:
            before, unhealthy = log.members, [node] * (rng.random() < 0.2)
            healthy = job_state.nodes.keys() - {*job_state.leaving, *unhealthy}
            kept = [each for each in before if each in healthy and each not in job_state.cordoned]
            assert bool(log.assign_ranks(unhealthy=unhealthy)) == (len(healthy) >= min_nodes)
            if job_state.is_running:
                assert len(log.members) == len(healthy.intersection(log.members)) == min(len(healthy), max_nodes)
                assert [each for each in log.members if each in kept] == kept
                assert len(log.members) < len(before) or all(
                    log.members.index(each) == before.index(each) for each in kept
                )
        assert len(job_state.history) == kills
        assert job_state.leader == next(iter(job_state.participants), None)
    assert job_state.attempt > 0 and not job_state.is_ending
    assert vars(log.copy()) == vars(job_state)
