"""With no --max-restarts, only what can resume is restarted. Its budget refills, and it outlasts an outage."""

import concurrent.futures
import errno
import json
import signal
import subprocess
import urllib.error

import pytest
import torch
from torch._utils import ExceptionWrapper

from ft_supervisor.control.client import ControlClient, status
from ft_supervisor.policy.attribution import Evidence, Fault, RankError
from ft_supervisor.policy.hangs import Deadline
from ft_supervisor.policy.restarts import FailedAttempt, RestartBudget, RestartHistory, give_up, is_outage
from ft_worker.protocol import exceptions

DEFAULT = RestartBudget(is_given=False)
HEADER = """
import os, sys, time, ft_worker as ft
from ft_worker.monitor.client import AdapterClient
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def watched(kind, steps=None):
    client = kind()
    client.init_workload_monitoring()
    if steps is not None:
        client._pulse.count_steps(steps)  # as a session does
    client.send_heartbeat()
    return client
"""


@pytest.mark.parametrize(
    ("code", "is_restarted"),
    [
        ("pass", False),
        ("watched(ft.RankMonitorClient)", True),
        ("watched(AdapterClient)", False),
        ("watched(AdapterClient, 3)", True),
        ("watched(AdapterClient, 3)._pulse.mark_as_unresumable()", False),
        ("watched(AdapterClient, 3).shutdown_workload_monitoring(); watched(AdapterClient)", False),
        ("watched(AdapterClient).shutdown_workload_monitoring(); watched(AdapterClient, 3)", True),
    ],
)
def test_only_a_job_that_can_resume_is_restarted_unasked(job, code, is_restarted):
    # The second attempt fails before it has shown anything.
    script = job.write("train.py", f"{HEADER}if attempt == 0: {code}\nsys.exit(3 * (attempt < 2))")
    job.start(script, ranks=1).finish(0 if is_restarted else 1)
    assert len(job.events("attempt_started")) == (3 if is_restarted else 1)
    assert is_restarted or ("rank 0" in job.last_line and "add --max-restarts" in job.last_line)


def test_a_fault_after_run_is_restarted_unless_the_script_has_trained_on_outside_it(job):
    job.train(at={"end": "if attempt: optimizer.step()\ndie()"}, epochs=1, ranks=1).finish(1)
    assert (len(job.events("fault")), "add --max-restarts" in job.last_line) == (2, True)


def test_progress_refills_the_budget_and_an_outage_is_outlasted_until_a_stop_saves(job):
    code = """
if step == attempt + 2 and attempt < 11: die()
if step == 15 and attempt < 15: raise OSError(5, "Input/output error")
"""
    job.train(at={"before_backward": code}, save_every=None, ranks=1)
    assert job.wait_for_event("backing_off", seconds=4)["attempt"] == 14
    assert status(ControlClient(job.folder / "logs"))["state"] == "restarting"
    job.process.terminate()
    assert "To resume from step 14," in job.finish(75).last_line
    assert [each["seconds"] for each in job.events("backing_off")] == [1, 2, 4]


def failure(step, progressed=True, kind="ValueError", optimizer_steps=None):
    error = RankError(kind, "", "train.py:5", "", 1.0, 1, is_outage=kind == "OSError")
    return Fault("exception", Evidence(0, 1, 1, error, step=step, optimizer_steps=optimizer_steps)), progressed


def kill(step, progressed=True):
    return Fault("signal", Evidence(0, 1, -signal.SIGKILL, step=step), is_from_outside=True), progressed


def play(faults, budget=DEFAULT):
    """Return the delays of the restarts, and the exit code if the job ends."""
    history, delays = RestartHistory(), []
    for fault, progressed in faults:
        failed = FailedAttempt(fault, progressed, seconds=1 + sum(delays[-1:]))
        history = history.after(failed, found := is_outage(history, failed, budget))
        if ending := give_up(history, budget, found):
            return delays, ending.exit_code
        delays.append(history.outage.delay(budget.outage_limit) if found else 0)
    return delays, None


@pytest.mark.parametrize(
    ("faults", "restarts", "exit_code"),
    [
        ([kill(step) for step in range(99)], 99, None),
        ([kill(None)] * 99, 99, None),
        ([kill(5)] * 99, 10, 1),
        ([kill(5 - step % 3) for step in range(99)], 10, 1),  # steps that are redone
        ([kill(5, progressed=False)] * 99, 10, 1),
        ([failure(5)] * 99, 2, 93),
        ([failure(None, optimizer_steps=7)] * 99, 10, 1),
        ([failure(None, optimizer_steps=count) for count in range(99)], 99, None),
        ([failure(0, False, "OSError")] * 99, 2, 93),  # a wrong path
    ],
)
def test_the_default_budget_refills_only_when_the_job_gets_further(faults, restarts, exit_code):
    assert play(faults) == ([0] * restarts, exit_code)


@pytest.mark.parametrize("redoes_steps", [False, True])
def test_an_outage_is_tried_for_ten_minutes_and_the_next_begins_afresh(redoes_steps):
    def outage(step, tries):
        return [failure(step, True, "OSError"), *[failure(step, redoes_steps, "OSError")] * tries]

    delays, exit_code = play(outage(20, 99))
    assert (delays[:8], max(delays), exit_code) == ([0, 1, 2, 4, 8, 16, 32, 60], 60, 93)
    assert sum(delays) + len(delays) == pytest.approx(600, abs=1)
    assert play([*outage(20, 12), *outage(21, 12)]) == (delays[:13] * 2, None)
    assert play(outage(20, 99), RestartBudget(4)) == ([0, 1, 2, 4], 1)
    assert play(outage(20, 99), RestartBudget(is_given=False, outage_limit=0)) == ([0, 0], 93)


def test_a_given_budget_is_a_total():
    assert play([kill(step) for step in range(99)], RestartBudget(12)) == ([0] * 12, 1)


def test_a_hang_may_be_an_outage_and_a_mismatch_is_none():
    passed, rank = Deadline(0, "heartbeat", 0.0, 1.0), Evidence(0, 1)
    assert Fault("hang", rank, deadline=passed).may_be_outage
    assert not Fault("hang", rank, deadline=passed, finding="mismatch").may_be_outage


class StorageError(OSError):
    def __init__(self, bucket, key):
        super().__init__(errno.EIO, f"{bucket}/{key}")


def caused_by(error, cause):
    error.__cause__ = cause
    return error


def from_a_worker(error):
    try:
        raise error
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises(Exception, match="Caught") as caught:
        wrapper.reraise()
    return caught.value


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (urllib.error.URLError("down"), True),
        (concurrent.futures.TimeoutError(), True),
        (subprocess.TimeoutExpired("rsync", 1), True),
        (RuntimeError("DataLoader timed out after 5 seconds"), True),
        (caused_by(ValueError("no data"), caused_by(KeyError(1), OSError())), True),
        (from_a_worker(StorageError("bucket", "key")), True),
        (torch.multiprocessing.ProcessRaisedException("Traceback\n  File x\nFileNotFoundError: shard", 0, 1), True),
        (from_a_worker(json.JSONDecodeError("bad", "", 0)), False),
        (ValueError("timeout must be positive"), False),
        (FloatingPointError("the weights are not finite"), False),
        (RuntimeError("Connection closed by peer"), False),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_oserror_or_timeout_is_known_however_it_is_wrapped(error, expected):
    assert exceptions.is_outage(error) == expected


def test_nodes_back_off_together_and_one_ranks_heartbeats_speak_for_all(nodes):
    code = """
if os.environ["RANK"] == "0":
    watched(ft.RankMonitorClient)
    open(str(attempt), "w").close()
    time.sleep(900 * (attempt < 2))
elif attempt < 2:
    while not os.path.exists(str(attempt)): time.sleep(0.01)
    raise TimeoutError
"""
    pair = [nodes.new("a"), nodes.new("b")]
    script = pair[0].write("train.py", f"{HEADER}os.chdir({str(pair[0].folder)!r}){code}")
    nodes.will_run("--nnodes=2", pair[0].folder / script)
    for node in pair:
        nodes.start(node)
    for node in pair:
        assert [each["seconds"] for each in node.finish().events("backing_off")] == [1]


def test_a_folder_that_fails_its_health_check_in_an_outage_is_waited_for(job):
    code = "watched(ft.RankMonitorClient)\nif not attempt: os.rmdir('data'); os.listdir('data')"
    (job.folder / "data").mkdir()
    flags = "--ft-storage-healthcheck-path", "data", "--ft-health-timeout", 0.5
    job.start(*flags, job.write("train.py", HEADER + code), ranks=1).wait_for_event("health", verdict="unhealthy")
    (job.folder / "data").mkdir()
    assert len(job.finish().events("attempt_started")) == 2
