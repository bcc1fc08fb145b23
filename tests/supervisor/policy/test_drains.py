"""Which nodes may be drained, who takes their ranks, and when they may go."""

import random
import signal

import msgspec
import pytest

from ft_supervisor.errors import BadInput
from ft_supervisor.policy.analysis import AnalysisRules
from ft_supervisor.policy.assignment import JoinTimeouts, NodeReady, assign_ranks
from ft_supervisor.policy.drains import node_named, response_to_failures
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.updates import (
    AdmitNodes,
    Broadcast,
    DrainNode,
    KeepRunning,
    LeaveJob,
    NodeDesc,
    RemoveNodes,
    RunStarted,
)
from ft_worker.protocol import exit_codes
from support.job_log import running

NO_RESTARTS = AnalysisRules(RestartBudget(0))


def drain(log, node):
    log.write(DrainNode(node, "ftctl drain"))


def restart_under_run(log):
    answers = {each: NodeReady(1, uses_run=True) for each in log.job_state.participants}
    return log.write(assign_ranks(log.job_state, answers, JoinTimeouts(600.0), 0.0, 0.0))


def resume(log, step, attempt=None):
    started = RunStarted(log.job_state.attempt if attempt is None else attempt, "a", step, {})
    log.write(Broadcast("RunStarted", msgspec.to_builtins(started)))


def stages(log):
    return {node: each.stage for node, each in log.job_state.drains.items()}


def test_a_member_gives_its_group_rank_to_a_spare_at_a_boundary_and_goes_once_the_job_has_resumed():
    log = running("abcd", 3, 3)
    drain(log, "a")
    assert log.analyze(**{each: {"can_wrap_up": True} for each in "abc"}) == KeepRunning(reassignment="wrap_up")
    assert log.analyze(b={"status": exit_codes.STOPPED, "stop": (signal.SIGTERM, 1)}).why == "change"
    assert restart_under_run(log).members == ["d", "b", "c"]
    resume(log, 3, attempt=0)
    assert (stages(log), log.job_state.spares, log.job_state.pending_analysis) == ({"a": "draining"}, [], None)
    resume(log, 7)
    done = log.job_state.drains["a"]
    assert (done.stage, done.successor, done.step, list(log.job_state.nodes)) == ("drained", "d", 7, list("bcd"))


def test_of_drains_at_once_only_those_count_that_leave_enough_nodes():
    log = running("abcd", 2, 3)
    for node in "abbc":
        drain(log, node)
    assert "needs 2 nodes" in log.job_state.drain_refusal("c")
    assert (log.analyze().why, log.assign_ranks().members) == ("change", ["d", "c"])
    assert {node: each.successor for node, each in log.job_state.drains.items()} == {"a": "d", "b": ""}


def test_a_node_still_lends_its_state_if_another_drain_comes_before_the_job_has_resumed():
    log = running("abcd", 2, 2)
    for node in "ab":
        drain(log, node)
        log.analyze()
        restart_under_run(log)
    assert sorted(each.id for each in log.job_state.former_members) == ["a", "b"]
    resume(log, 7)
    assert list(log.job_state.nodes) == log.members == ["c", "d"]


def test_a_spare_goes_at_once_and_the_attempt_goes_on():
    log = running("abc", 2, 2)
    drain(log, "c")
    assert (stages(log), list(log.job_state.nodes), log.job_state.pending_analysis) == (
        {"c": "drained"},
        ["a", "b"],
        None,
    )


def test_the_stores_host_stays_and_never_runs_ranks_again():
    log = running("a", 1, 2)
    log.write(AdmitNodes([NodeDesc("host", "host", 1, hosts_store=True)], 1, []))
    drain(log, "host")
    assert ("host" in log.job_state.nodes, log.analyze(), log.job_state.is_reassignment_due) == (
        True,
        KeepRunning(),
        False,
    )
    log.write(RemoveNodes(["a"], [], []))
    assert log.assign_ranks() is None


@pytest.mark.parametrize("is_unhealthy", [False, True])
def test_a_healthy_node_keeps_its_ranks_if_the_spare_goes_first(is_unhealthy):
    log = running("abc", 2, 2)
    drain(log, "b")
    log.analyze()
    log.write(RemoveNodes(["c"], [], []))
    log.assign_ranks(unhealthy="b" * is_unhealthy)
    assert (log.job_state.is_running, stages(log)["b"]) == (
        (False, "draining") if is_unhealthy else (True, "called_off")
    )


@pytest.mark.parametrize(("status", "gives_up"), [(-9, False), (exit_codes.UNRECOVERABLE, True)])
def test_a_fault_in_a_drain_uses_no_restart_unless_it_is_fatal(status, gives_up):
    log = running("abc", 2, 2)
    drain(log, "b")
    result = log.analyze(rules=NO_RESTARTS, a={"status": status})
    assert (result.why, bool(result.give_up), len(log.job_state.history)) == ("fault", gives_up, 0)
    if not gives_up:
        restart_under_run(log)
        assert log.analyze(rules=NO_RESTARTS, a={"status": status}).give_up


def test_sigterm_to_a_node_stops_the_job_if_a_drain_has_taken_the_spare():
    log = running("abc", 2, 2)
    drain(log, "b")
    log.write(LeaveJob("a", signal.SIGTERM))
    assert log.analyze().why == "stop"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_no_drained_node_gets_ranks_and_all_nodes_agree(seed):
    rng, log = random.Random(seed), running("abcd", 2, 3)
    state = log.job_state
    for turn in range(200):
        node, event = rng.choice([*state.nodes]), rng.choice(["admit", "drain", "lose", "resume", "round", "round"])
        if event == "admit":
            log.admit(f"n{turn}")
        elif event == "drain":
            drain(log, node)
        elif event == "lose" and len(state.nodes) > 1:
            log.write(RemoveNodes([node], [], []))
        elif event == "resume" and state.is_running:
            resume(log, turn)
        elif event == "round" and state.pending_analysis:
            log.analyze()
        elif event == "round" and not state.is_running and restart_under_run(log):
            assert len(log.members) >= 2 and state.drained_or_draining.isdisjoint(log.members)
        assert set(state.draining) <= state.nodes.keys()
        assert state.pending_analysis or not (state.is_running and state.is_handing_over)
    assert "drained" in stages(log).values() and not state.history
    assert vars(log.copy()) == vars(state)


NODES = [
    NodeDesc("1f", "gpu-1.example.org", 8, address="10.0.0.1"),
    NodeDesc("2f", "gpu-10", 8, address="10.0.0.2"),
    NodeDesc("3f", "gpu-10#2", 8, address="10.0.0.2"),
]


@pytest.mark.parametrize(
    ("name", "found"),
    [("gpu-10", 1), ("gpu-10#2", 2), ("GPU-1", 0), ("10.0.0.1", 0), ("0", 1), ("1", 0), ("3f", 2)],
)
def test_a_node_is_found_by_its_name_host_address_or_node_rank(name, found):
    assert node_named(name, NODES, [NODES[1], NODES[0]]) == NODES[found]


@pytest.mark.parametrize("name", ["gpu", "2", "", "-1", "10.0.0.2", "gpu-10.example.org"])
def test_an_unknown_or_ambiguous_name_is_refused_with_the_choices(name):
    with pytest.raises(BadInput, match=r"(could be any of|The nodes are .*) gpu-10 \(node rank 1\), gpu-10#2$"):
        node_named(name, NODES, NODES[:2])


def test_one_failure_of_the_health_command_does_nothing_and_only_a_lasting_one_stops_a_job_that_can_save():
    def responses(has_room, can_save):
        return [response_to_failures(failures, failures > 3, has_room, can_save) for failures in (1, 2, 3, 4)]

    assert responses(True, True) == responses(True, False) == [None, "drain", "drain", "drain"]
    assert responses(False, True) == [None, "save", None, "stop"]
    assert responses(False, False) == [None, "save", None, None]
