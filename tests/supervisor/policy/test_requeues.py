"""Which stops of a Slurm job are followed by a requeue."""

import signal

import pytest

from ft_supervisor.policy import requeues

RUNNING = requeues.SlurmJobState("RUNNING", "None", 7200, 9000, False, restarts=0, is_batch=True, allows_requeue=True)


@pytest.mark.parametrize(
    ("number", "changes", "is_requeued"),
    [
        (signal.SIGUSR1, {}, True),
        (signal.SIGUSR1, {"state": "COMPLETING"}, False),
        (signal.SIGUSR1, {"restarts": 1}, False),
        (signal.SIGUSR1, {"is_batch": False}, False),
        (signal.SIGUSR1, {"allows_requeue": False}, False),
        (signal.SIGTERM, {}, False),
        (signal.SIGTERM, {"time_left": 300}, True),
        (signal.SIGTERM, {"is_preempted": True}, True),
        (signal.SIGTERM, {"is_preempted": True, "state": "COMPLETING"}, False),
        (signal.SIGTERM, {"state": "COMPLETING", "reason": "TimeLimit"}, True),
    ],
)
def test_which_stops_are_requeued(number, changes, is_requeued):
    assert requeues.decide(number, RUNNING._replace(**changes), 0, 100, 60).is_requeued == is_requeued


def test_requeues_run_out():
    assert not requeues.decide(signal.SIGUSR1, RUNNING._replace(restarts=5), 5, 5, 60).is_requeued
