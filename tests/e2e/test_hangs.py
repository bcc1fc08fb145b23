"""A rank that passes a timeout is restarted, and a healthy one never is."""

import signal
import time

import psutil
import pytest

LIMIT = 3
WATCHED = ("--ft-rank-heartbeat-timeout", LIMIT)
CLIENT = """
import os, time, ft_worker as ft
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
client = ft.RankMonitorClient()
"""


def faults(job):
    return [(each["cause"], each["timeout"] and each["timeout"]["kind"]) for each in job.events("fault")]


def test_a_frozen_rank_is_named_and_the_run_ends_exact(job, clean_outcome):
    job.train(*WATCHED, at={"before_backward": "if (rank, attempt, step) == (1, 0, 7): die(signal.SIGSTOP)"})
    assert job.finish().outcome == clean_outcome()
    assert [each["rank"] for each in job.events("fault")] == [1]
    assert "hung in step 7: frozen for 3.0 s, at " in job.stderr and " in die. Rank 0 waited for it." in job.stderr


@pytest.mark.parametrize(
    "phases", [("entered", "write"), pytest.param(("start", "after_batches"), marks=pytest.mark.long)]
)
def test_long_phases_have_their_own_limits_and_a_stalled_step_is_still_caught(job, clean_outcome, phases):
    slow = f"time.sleep({LIMIT + 1})"
    at = {
        "start": f"if attempt == 0: {slow}",
        "entered": f"with run.section('setup', timeout='1m'):\n  if attempt == 0: {slow}",
        "write": f"if (rank, attempt) == (0, 0) and 'slept' not in globals(): slept = {slow}",
        "after_batches": f"if (rank, attempt) == (0, 0):\n  with run.section('validate'): {slow}",
    }
    at = {point: at[point] for point in phases}
    at["after_backward"] = "if (rank, attempt, step) == (1, 0, 17): time.sleep(900)"
    sections = "--ft-rank-section-timeouts", f"validate:1m,checkpoint:1m,step:{LIMIT}"
    job.train(*WATCHED, *sections, "--ft-snapshot-budget", 100, at=at)
    assert job.finish().outcome == clean_outcome()
    assert faults(job) == [("hang", "section")]
    assert (job.events("fault")[0]["timeout"]["limit"], job.events("resumed")[0]["step"]) == (LIMIT, 16)


@pytest.mark.long
def test_a_rank_that_hangs_after_an_attempts_first_step_is_not_excused_by_the_others_snapshot(job):
    at = {"after_step": "if (rank, attempt) == (1, 0): time.sleep(900)"}
    assert faults(job.train(*WATCHED, at=at).finish()) == [("hang", "heartbeat")]


def test_a_kill_inside_a_save_causes_one_restart_and_its_late_messages_none(job, clean_outcome):
    late = """
if (rank, attempt, step) == (0, 1, 7):
    from ft_worker.protocol import client
    os.environ["FT_SUPERVISOR_ATTEMPT"] = "0"
    client.send({"kind": "stop", "signal": 15})
    os.environ["FT_SUPERVISOR_ATTEMPT"] = "1"
time.sleep(attempt * 3 * 2 / 19)
"""
    at = {"write": "if (rank, attempt) == (1, 0): die()", "after_step": late}
    at["before_backward"] = "if (attempt, step) == (0, 6):\n with run.section('checkpoint'): pause()"
    job.train("--ft-rank-section-timeouts", "checkpoint:2", at=at)
    assert job.finish().outcome == clean_outcome()
    assert (faults(job), len(job.events("attempt_started"))) == ([("signal", None)], 2)


def test_a_rank_that_has_finished_is_not_hung_while_another_writes_on(job):
    script = f"""{CLIENT}
client.init_workload_monitoring()
client.send_heartbeat()
if rank == 0:
    client.start_section("final")
    time.sleep({2 * LIMIT})
    print("written")
    client.end_section("final")
else:
    os._exit(0)
"""
    job.start(*WATCHED, "--ft-rank-section-timeouts", "final:1m", job.write("final.py", script)).finish()
    assert (job.stdout, faults(job)) == ("written\n", [])


@pytest.mark.parametrize(
    ("flag", "value", "before_hanging", "kind", "words"),
    [
        ("initial-rank-heartbeat-timeout", "0.5", "", "first_heartbeat", "no first heartbeat after 0.50 s"),
        ("rank-heartbeat-timeout", "500ms", "client.send_heartbeat()", "heartbeat", "silent for 0.50 s"),
        (
            "rank-section-timeouts",
            "load:0.5",
            "client.start_section('load')",
            "section",
            "in section 'load' for 0.50 s",
        ),
        ("rank-out-of-section-timeout", "0.5s", "", "out_of_section", "outside all sections for 0.50 s"),
    ],
)
def test_each_timeout_restarts_the_job(job, flag, value, before_hanging, kind, words):
    script = f"{CLIENT}\nif (rank, attempt) == (1, 0):\n client.init_workload_monitoring()\n"
    script += f" {before_hanging}\n time.sleep(900)"
    job.start(f"--ft-{flag}", value, job.write("hangs.py", script)).finish()
    assert faults(job) == [("hang", kind)]
    assert f"hung: {words}, at {job.folder}/hangs.py:9 in <module>." in job.stderr


def test_a_calculated_timeout_comes_from_the_slowest_rank_and_outlasts_a_restart(job):
    script = f"""{CLIENT}
import json, torch.distributed as dist
dist.init_process_group("gloo")
client.init_workload_monitoring()
if attempt == 0:
    for _ in range(3):
        client.send_heartbeat()
        time.sleep(0.3 * rank)
    client.calculate_and_set_hb_timeouts()
    with open(f"timeouts{{rank}}.json", "w") as file:
        json.dump(client.state_dict(), file)
    dist.barrier()
    os._exit(1)
if attempt == 1:
    client.load_state_dict(json.load(open("timeouts0.json")))
    client.send_heartbeat()
    time.sleep(900)
"""
    job.start("--ft-safety-factor", 10, job.write("learns.py", script)).finish()
    assert (job.folder / "timeouts0.json").read_text() == (job.folder / "timeouts1.json").read_text()
    assert faults(job) == [("exit", None), ("hang", "heartbeat")]
    assert job.events("fault")[1]["timeout"]["limit"] >= 3


def test_the_yaml_file_reaches_the_ranks_and_flags_win(job):
    job.write("ft.yaml", "trainer:\n  fault_tolerance:\n    rank_heartbeat_timeout: 10m\n    safety_factor: 7\n")
    script = (
        f"{CLIENT}\nclient.init_workload_monitoring()\nprint(client.hb_timeouts.subsequent, client.cfg.safety_factor)"
    )
    job.start(
        "--ft-cfg-path", "ft.yaml", "--ft-rank-heartbeat-timeout", "1h30m", job.write("shows.py", script), ranks=1
    )
    assert job.finish().stdout == "5400.0 7.0\n"


@pytest.mark.parametrize("how", ["Ctrl-Z", pytest.param("every process", marks=pytest.mark.long)])
def test_time_in_which_the_whole_job_is_suspended_does_not_count(job, how):
    script = f"{CLIENT}\nclient.init_workload_monitoring()\nos.write(1, b'.')\n"
    script += "while not os.path.exists('go'):\n client.send_heartbeat()\n time.sleep(0.01)"
    job.start(*WATCHED, job.write("beats.py", script)).wait_for(lambda: job.stdout == "..")
    if how == "Ctrl-Z":
        job.process.send_signal(signal.SIGTSTP)
    else:
        job.signal_everything(signal.SIGSTOP)
    job.wait_for(lambda: {psutil.Process(pid).status() for pid in (job.process.pid, job.pid_of(0))} == {"stopped"})
    time.sleep(LIMIT + 1)  # the suspension itself
    if how == "Ctrl-Z":
        job.process.send_signal(signal.SIGCONT)
    else:
        job.signal_everything(signal.SIGCONT)
    assert faults(job.go_on().finish()) == []
