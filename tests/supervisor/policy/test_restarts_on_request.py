"""When a restart that was asked for ends the attempt, and what it leaves of the budget."""

from ft_supervisor.policy.analysis import AnalysisRules
from ft_supervisor.policy.restarts import RestartBudget
from ft_supervisor.policy.updates import KeepRunning, RestartAttempt
from support.job_log import running

ABLE, STUCK = {"can_wrap_up": True}, {"is_stuck": True}


def waiting_for_a_boundary():
    (log := running("ab", 2, 2)).write(RestartAttempt(0))
    assert log.analyze(a=ABLE, b=ABLE) == KeepRunning(reassignment="wrap_up")
    return log


def test_it_waits_until_all_nodes_are_stuck_and_one_has_state():
    log, empty = waiting_for_a_boundary(), STUCK | {"lacks_state": True}
    assert log.analyze(a=STUCK) == log.analyze(a=empty, b=empty) == KeepRunning()
    assert log.analyze(a=STUCK, b=empty).why == "restart"


def test_force_ends_the_wait_also_if_it_comes_during_another_round():
    (log := waiting_for_a_boundary()).write(RestartAttempt(0, is_forced=True))
    log.write(KeepRunning())
    assert log.job_state.pending_analysis and log.analyze().why == "restart"


def test_neither_a_late_request_nor_a_free_fault_reaches_the_next_attempt():
    log, no_restarts = waiting_for_a_boundary(), AnalysisRules(RestartBudget(0))
    assert log.analyze(rules=no_restarts, b={"status": -9}).give_up is None
    log.assign_ranks()
    log.write(RestartAttempt(0, is_forced=True))
    assert (len(log.copy().history), log.copy().pending_analysis) == (0, None)
    assert log.analyze(rules=no_restarts, b={"status": -9}).give_up
