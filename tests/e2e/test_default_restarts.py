"""With no --max-restarts, only what can resume is restarted. Its budget refills, and it outlasts an outage."""

import pytest

from ft_supervisor.control.client import ControlClient, status

HEADER = """
import os, sys, time, ft_worker as ft
from ft_worker.monitor.client import AdapterClient
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def watched(kind, steps=None):
    client = kind()
    client.init_workload_monitoring()
    if steps is not None:
        client.heartbeat_writer.set_step_count(steps)  # as a session does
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
        ("watched(AdapterClient, 3).heartbeat_writer.mark_as_unresumable()", False),
        pytest.param(
            "watched(AdapterClient, 3).shutdown_workload_monitoring(); watched(AdapterClient)",
            False,
            marks=pytest.mark.long,
        ),
        pytest.param(
            "watched(AdapterClient).shutdown_workload_monitoring(); watched(AdapterClient, 3)",
            True,
            marks=pytest.mark.long,
        ),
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
    assert status(ControlClient(job.folder / "logs")).state == "restarting"
    job.process.terminate()
    assert "To resume from step 14," in job.finish(75).last_line
    assert [each["seconds"] for each in job.events("backing_off")] == [1, 2, 4]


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
