"""Stragglers, metrics and the event command in real jobs, and the files in deploy/monitoring with a real Prometheus."""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.parse
import urllib.request

import pytest
import yaml

from ft_supervisor.sidecar.metrics import Metrics
from support.harness import FTCTL, ROOT, wait_until

DEPLOY = ROOT / "deploy" / "monitoring"
RUN = 'a "run\\{'
FAILS_ONCE = """
    import os
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        raise ValueError("$(touch owned) `touch owned`")
"""
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=100) as answer:
        return answer.read().decode()


@contextlib.contextmanager
def prometheus(folder, port):
    """Yield a function that asks a Prometheus, which has the shipped configuration but for the port and the pace."""
    config = (DEPLOY / "prometheus.yml").read_text().replace("9464", str(port)).replace("15s", "1s")
    (folder / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "alerts.yml", folder)
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with open(log := folder / "prometheus.log", "w") as output:
        process = subprocess.Popen([*command, "--web.listen-address=127.0.0.1:0"], cwd=folder, stderr=output)
    try:
        wait_until(lambda: "Server is ready" in log.read_text(), log.read_text, lambda: process.poll() is not None)
        address = wait_until(lambda: re.search(r'"Listening on" address=(127\.0\.0\.1:\d+)', log.read_text()))[1]
        url = f"http://{address}/api/v1/query?query="

        def ask(query):
            if not (result := json.loads(get(url + urllib.parse.quote(query)))["data"]["result"]):
                time.sleep(0.2)  # the caller will ask again, and it scrapes only once a second
            return result

        yield ask
    finally:
        process.kill()
        process.wait()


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
    with prometheus(job.folder, served["port"]) as ask:
        assert job.wait_for_event("straggler")["rank"] == 1
        job.wait_for_event("saved")
        (alert,) = job.wait_for(lambda: ask('ALERTS{alertname="FtStraggler"}'))
        assert (alert["metric"]["rank"], alert["metric"]["run"]) == ("1", RUN)
        assert job.wait_for(lambda: ask('ft_faults_total{cause="signal"} == 1'))
        for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]:
            job.wait_for(lambda panel=panel: ask(panel["targets"][0]["expr"].replace('"$run"', json.dumps(RUN))))
    text = get(f"http://127.0.0.1:{served['port']}/metrics")
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
    assert set(re.findall(r"\bft_\w+", (DEPLOY / "alerts.yml").read_text())) - {"ft_launcher"} <= set(text.split())
    job.go_on().finish(75)
    assert re.search(r"ft: rank 1 \(.*\) holds the others up", job.stderr)
    wait_until(lambda: not job.processes())
    report = json.loads(job.execute(*FTCTL, "report", "logs", "--json").finish().stdout)
    assert [(each["rank"], each["attempt"]) for each in report["stragglers"]] == [(1, 1)]


@needs_prometheus
def test_each_alert_fires_for_a_sick_run_and_none_for_a_healthy_one(tmp_path):
    values = {  # by the minute: healthy, sick
        "ft_start_timestamp_seconds": ("0x300", "0x300"),
        "ft_step_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_checkpoint_timestamp_seconds": ("0+60x300", "0x300"),
        "ft_restarts": ("1x300", "0x280 9x20"),
        "ft_max_restarts": ("10x300", "10x300"),
        "ft_faults_total": ("1x300", "0x280 9x20"),
        "ft_straggler": ("1x3", "1x300"),
        "ft_goodput_ratio": ("0.1x10 0.95x290", "0.5x300"),
    }
    series = [
        {"series": f'{name}{{run="{run}",node="{node}"}}', "values": each}
        for name, both in values.items()
        for run, each in zip(("healthy", "sick"), both, strict=True)
        for node in "abc"
    ]
    rules = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
    expected = [{"labels": '{run="sick"}', "value": len(rules)}]
    check = {"expr": 'count by (run) (ALERTS{alertstate="firing"})', "eval_time": "299m", "exp_samples": expected}
    test = {
        "rule_files": [str(DEPLOY / "alerts.yml")],
        "tests": [{"input_series": series, "promql_expr_test": [check]}],
    }
    test["tests"][0]["interval"] = "1m"
    (tmp_path / "test.yml").write_text(yaml.safe_dump(test))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_a_node_that_has_given_up_its_seat_shows_nothing_of_the_job():
    metrics = Metrics()

    def hear(time, kind, attempt=0, **fields):
        metrics.handle({"time": time, "run": "r", "node": "b", "attempt": attempt, "kind": kind, **fields})
        return {sample.name: sample.value for family in metrics.collect() for sample in family.samples}

    idle = hear(0, "job_started")
    assert idle == {"ft_start_timestamp_seconds": 0, "ft_ranks": 0, "ft_stalls_total": 0}
    hear(1, "membership", members=["a", "b"], ranks=2)
    hear(1, "attempt_started", pids=[7], first_rank=1, restart=0, max_restarts=1)
    hear(2, "vitals", step=1, step_time=1.0, at=2, busy={1: 0.5})
    seated = hear(3, "straggler", rank=1, culprit_node="b")
    assert [seated[name] for name in ("ft_straggler", "ft_ranks", "ft_step")] == [1, 1, 1]
    assert hear(4, "membership", 1, members=["a", "c"], ranks=2) == idle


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
    assert job.stderr.count("the event command for") == 1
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


def test_a_port_that_is_taken_or_malformed_is_refused(job):
    script = job.write("train.py", "")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in job.start("--ft-metrics-port", taken.getsockname()[1], script).finish(2).last_line
    assert "above 65535" in job.start("--ft-metrics-port", 70000, script).finish(2).last_line
