"""The alerts, with a real Prometheus and real launchers, and the last scrape for which a launcher waits."""

import json
import re
import signal

import pytest

from support.ftctl import ftctl
from support.harness import loopback_addresses
from support.prometheus import MONITORING, get, needs_prometheus, prometheus
from support.runner import wait_until

AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "10"}
FULL_DISK = {"write": "raise OSError(28, 'No space left on device')", "after_step": "time.sleep(0.2)"}


def waiting(then):
    return "--no-python", "sh", "-c", f"until [ -e go ]; do sleep 0.1; done; {then}"


def hurried(rules):
    """The long durations are tested with promtool."""
    return re.sub(r"for: \w+", "for: 0s", rules).replace("1800", "8").replace("4 * 3600", "8")


class Watch:
    """Hands out the ports of a Prometheus, and asks it."""

    def __init__(self, ask, targets):
        self.ask, self._targets = ask, iter(targets)

    def flags(self, run):
        return "--ft-run-id", run, "--ft-metrics-port", next(self._targets)

    def by_run(self, query, label):
        return sorted((each["metric"]["run"], each["metric"][label]) for each in self.ask(query))

    def wait_for(self, query, label, expected):
        wait_until(lambda: self.by_run(query, label) == sorted(expected), lambda: self.by_run(query, label))

    def wait_for_count(self, query, count):
        wait_until(lambda: len(self.ask(query)) == count, lambda: self.ask(query))


@pytest.fixture
def watch(tmp_path):
    targets = [f"{each}:9464" for each in loopback_addresses(8)]
    with prometheus(tmp_path, targets, "2s", hurried) as ask:
        yield Watch(ask, targets)


@needs_prometheus
def test_a_job_that_vanishes_fails_hangs_or_cannot_save_alerts_and_one_that_ends_well_does_not(make_job, watch):
    scripts = {"finished": "exit 0", "failed": "exit 93", "stopped": "", "killed": "", "hung": ""}
    jobs = {name: make_job(name).start(*watch.flags(name), *waiting(then), ranks=1) for name, then in scripts.items()}
    make_job("full").train(*watch.flags("full"), at=FULL_DISK, ranks=1, epochs=10**6)
    watch.wait_for_count("ft_attempt", 6)
    jobs["stopped"].process.terminate()
    jobs["killed"].signal_everything(signal.SIGKILL)
    for name, code in {"finished": 0, "failed": 93, "stopped": 75}.items():
        (jobs[name] if name == "stopped" else jobs[name].go_on()).finish(code)
    watch.wait_for_count("ft_attempt", 2)
    ends = [(name, name) for name in ("finished", "failed", "stopped")]
    watch.wait_for("run:ft_end_timestamp_seconds:latest", "outcome", ends)
    alerts = [("failed", "FtJobFailed"), ("killed", "FtLauncherVanished"), ("hung", "FtNoSteps")]
    watch.wait_for("ALERTS", "alertname", [*alerts, ("full", "FtSavesFailing"), ("full", "FtOldCheckpoint")])
    (panel,) = [
        each for each in json.loads((MONITORING / "grafana.json").read_text())["panels"] if each["title"] == "Exit code"
    ]
    assert watch.ask(panel["targets"][0]["expr"].replace("$run", "failed"))[0]["value"][1] == "93"


@needs_prometheus
@pytest.mark.long
def test_spares_and_nodes_that_leave_raise_no_alert_and_hide_none(nodes, watch):
    own_saves = """
        import time, torch
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
        while True:
            optimizer.step(), torch.save(optimizer.state_dict(), "own.pt"), time.sleep(0.1)
    """
    nodes.will_run("--nnodes=2", "--max-restarts=10", "train.py")
    for name in "abcde":
        (node := nodes.new(name)).write("train.py", own_saves)
        nodes.start(node, *watch.flags("job"))
    first, second, third, fourth, _ = nodes.all
    watch.wait_for_count("ft_ranks", 5)
    watch.wait_for_count("ft_step", 2)
    second.process.terminate()
    second.finish(75)
    third.wait_for_event("attempt_started")
    ftctl("drain", third.events("attempt_started")[0]["node"], first.folder / "logs")
    third.finish(69)
    fourth.wait_for_event("steps")
    watch.wait_for_count("ft_ranks", 3)
    watch.wait_for_count("time() - ft_membership_timestamp_seconds > 12", 2)
    watch.wait_for("ALERTS", "alertname", [])
    for node in reversed(nodes.all):
        node.signal_everything(signal.SIGKILL)
    watch.wait_for("ALERTS", "alertname", [("job", "FtLauncherVanished")])


@pytest.mark.parametrize("how", ["not scraped", "scraped", "interrupted", "out of grace"])
def test_a_launcher_waits_for_a_last_scrape_only_if_one_is_due_and_there_is_time(job, how):
    job.start("--ft-metrics-port", 0, "--shutdown-timeout", 2, *waiting("exit 3"), ranks=1)
    url = f"http://127.0.0.1:{job.wait_for_event('serving_metrics')['port']}/metrics"
    job.wait_for(lambda: "ft_attempt{" in get(url, **({} if how == "not scraped" else AS_PROMETHEUS)))
    job.process.terminate() if how == "out of grace" else job.go_on()
    job.wait_for_event("job_ended")
    if how in ("scraped", "interrupted"):
        job.wait_for(lambda: "ft: the job failed" in job.stderr)
        job.wait_for(lambda: re.search(r"^ft_exit_code.* 1.0$", get(url), re.MULTILINE))
        get(url, **AS_PROMETHEUS) if how == "scraped" else job.process.send_signal(signal.SIGINT)
    wait_until(job.has_ended, timeout=40)  # and so before the longest scrape interval is over
    job.finish(75 if how == "out of grace" else 1)
    wait_until(lambda: not job.processes())
