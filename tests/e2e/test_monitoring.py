"""Stragglers, metrics and the event command in real jobs, and the files in deploy/monitoring with a real Prometheus."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest

from support.ftctl import ftctl
from support.prometheus import MONITORING, get, needs_prometheus, prometheus
from support.runner import ask_each, wait_until

RUN = 'a "run\\{'
FAILS_ONCE = """
    import os
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("$(touch owned) `touch owned`")
"""


@needs_prometheus
def test_a_slow_rank_is_named_and_prometheus_sees_it_the_fault_and_all_that_the_dashboard_asks_for(job):
    code = """
if (attempt, rank, step) == (0, 0, 3): die()
if rank == 1 and attempt: time.sleep(0.1)
if rank == 0 and os.path.exists('go'): die(signal.SIGTERM)
"""
    flags = "--ft-metrics-port", 0, "--ft-run-id", RUN, "--ft-stragglers", "replace"
    job.train(*flags, at={"after_step": code}, epochs=10_000, save_every=25)
    served = job.wait_for_event("serving_metrics")
    assert served["address"] == "127.0.0.1"
    with prometheus(job.folder, [f"127.0.0.1:{served['port']}"]) as ask:
        assert job.wait_for_event("straggler")["rank"] == 1
        job.wait_for_event("saved")
        (alert,) = job.wait_for(lambda: ask('ALERTS{alertname="FtStraggler"}'))
        assert (alert["metric"]["rank"], alert["metric"]["run"]) == ("1", RUN)
        assert job.wait_for(lambda: ask('ft_faults_total{cause="signal"} == 1'))
        for panel in json.loads((MONITORING / "grafana.json").read_text())["panels"]:
            if panel["title"] != "Exit code":
                job.wait_for(lambda panel=panel: ask(panel["targets"][0]["expr"].replace('"$run"', json.dumps(RUN))))
    text = get(f"http://127.0.0.1:{served['port']}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    job.go_on().wait_for_event("job_ended")
    job.process.send_signal(signal.SIGINT)  # no last scrape will come
    job.finish(75)
    assert re.search(r"ft: rank 1 \(.*\) holds the others up", job.stderr)
    wait_until(lambda: not job.processes())
    report = json.loads(ftctl("report", job.folder / "logs", "--json").stdout)
    assert [(each["rank"], each["attempt"]) for each in report["stragglers"]] == [(1, 1)]


def test_the_event_command_gets_events_in_order_as_json_and_one_that_hangs_holds_up_no_restart(job):
    command = "until [ -e go ]; do sleep 0.05; done; cat >> heard; echo said; exit 3"
    script = job.write("train.py", FAILS_ONCE + "    import time\n    time.sleep(1000)\n")
    job.start("--max-restarts", 10, "--ft-event-command", command, "--ft-event-command-timeout", "1h", script, ranks=1)
    job.wait_for_event("attempt_started", attempt=1)
    heard = job.go_on().folder / "heard"
    job.wait_for(lambda: heard.exists() and heard.read_text().count('"attempt_started"') == 2)
    lines = heard.read_text().splitlines()[:-1]
    assert lines == (job.folder / "logs" / "events.jsonl").read_text().splitlines()[: len(lines)]
    assert any("$(touch owned)" in line for line in lines) and not (job.folder / "owned").exists()
    job.process.send_signal(signal.SIGTERM)
    assert job.finish(75).last_line.startswith("ft: stopped by SIGTERM")
    assert job.stderr.count("the event command for") == 1 and "has died" not in job.stderr
    assert "said" in (job.folder / "logs" / "event-command.log").read_text()
    wait_until(lambda: not job.processes())


def test_a_command_that_overruns_is_killed_and_none_outlives_a_killed_launcher(job):
    script = job.write("train.py", "import time; time.sleep(1000)")
    job.start(
        "--max-restarts",
        10,
        "--ft-event-command",
        "sleep 1000 & sleep 1000",
        "--ft-event-command-timeout",
        "300ms",
        script,
        ranks=1,
    )
    job.wait_for(lambda: "for job_started was killed after 0.3 s" in job.stderr)
    job.process.send_signal(signal.SIGKILL)
    wait_until(lambda: not job.processes())


@pytest.mark.parametrize("is_input_open", [False, True])
def test_a_sidecar_that_dies_is_reported_once(job, is_input_open):
    """Its input stays open for a moment in its other threads, or in a command that it has just forked."""
    job.start("--ft-event-command", "true", job.write("train.py", "import time; time.sleep(1000)"), ranks=1)
    job.wait_for_event("attempt_started")
    commands = ask_each(job.processes(), lambda each: " ".join(each.cmdline()))
    sidecar = min((each for each in commands if "sidecar.main" in commands[each]), key=lambda each: each.create_time())
    with open(f"/proc/{sidecar.pid}/fd/0" if is_input_open else os.devnull):
        sidecar.kill()
        wait_until(lambda: sidecar not in job.processes())
        job.process.send_signal(signal.SIGTERM)
        assert job.finish(75).stderr.count("runs the event command has died") == 1
    assert job.last_line.startswith("ft: stopped by SIGTERM")


def test_a_port_that_is_taken_or_malformed_is_refused(job):
    script = job.write("train.py", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in job.start("--ft-metrics-port", taken.getsockname()[1], script).finish(2).last_line
    assert "above 65535" in job.start("--ft-metrics-port", 70000, script).finish(2).last_line
