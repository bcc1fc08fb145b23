"""`--ft-notify`, and what is told of a launcher's own death."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from support.ftctl import ftctl
from support.runner import kill_together, wait_until
from support.webhook import TOKEN, WebhookServer

SLEEPS = "import time; time.sleep(1000)"
FAILS_ONCE = """
    import os, time
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], os.environ["RANK"]) == ("0", os.environ["CULPRIT"]):
        raise ValueError("<!channel> " + open("quoted").read())
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def kill(job, which):
    guard = psutil.Process(job.process.pid)
    (launcher,) = [each for each in guard.children() if each.name() == "ft_supervisor"]
    kill_together({"guard": [guard], "launcher": [launcher], "both": [guard, launcher]}[which])


def test_a_fault_and_the_end_are_posted_and_the_url_is_shown_nowhere(job):
    with WebhookServer(429) as server:
        job.write("quoted", f"{server.url} or /services/{TOKEN}")
        job.env |= {"CULPRIT": "0", "WEBHOOK_URL": server.url}
        job.start("--max-restarts=1", "--ft-notify", server.url, job.write("train.py", FAILS_ONCE), ranks=1)
        job.wait_for(lambda: server.texts and job.events("attempt_started", attempt=1))
        shown = ftctl("status", job.folder / "logs", "--json").stdout + ftctl("stop", job.folder / "logs").stdout
        job.finish(75)
        wait_until(lambda: not job.processes())
    fault, end = server.texts
    assert "train.py:4 in &lt;module&gt;: &lt;!channel&gt; *** or ***." in fault
    assert "has ended, with exit code 75: stopped by ftctl stop." in end
    shown += ftctl("report", job.folder / "logs", "--json").stdout + job.last_line + fault + end
    assert TOKEN not in shown + "".join(each.read_text() for each in job.folder.glob("logs/*.*"))
    words = subprocess.check_output(["sh", "-c", f"echo {job.last_line.partition('run: ')[2]}"], env=job.env, text=True)
    assert f" --ft-notify {server.url} " in words


@pytest.mark.long
def test_a_server_that_never_answers_holds_up_no_restart_and_changes_no_exit_code(job):
    with WebhookServer(None, None) as server:
        job.write("quoted", "")
        job.env["CULPRIT"] = "0"
        job.write("ft.yaml", f"fault_tolerance: {{notify: '{server.url}'}}")
        job.start("--max-restarts=1", "--ft-cfg-path=ft.yaml", job.write("train.py", FAILS_ONCE), ranks=1)
        job.wait_for(lambda: server.asked and job.events("attempt_started", attempt=1))
        assert job.go_on().finish().last_line == "ft: finished after 1 restart."
        wait_until(lambda: not job.processes())
    assert len(server.asked) == 2 and job.stderr.count("cannot post to the webhook") == 1 and TOKEN not in job.stderr


@pytest.mark.parametrize(
    "which", ["both", *(pytest.param(each, marks=pytest.mark.long) for each in ("guard", "launcher"))]
)
def test_a_killed_launcher_is_told_to_the_webhook_and_the_command(job, which):
    with WebhookServer() as server:
        flags = "--ft-notify", server.url, "--ft-event-command", "cat >> heard", "--ft-metrics-port=0"
        started = job.start(*flags, job.write("train.py", SLEEPS), ranks=1).wait_for_event("attempt_started")
        kill(job, which)
        wait_until(lambda: not job.processes())
    summary = f"the launcher on {started['node']} was killed, and the job with it."
    assert server.texts == [f"run {started['run']}: {summary}"]
    end = json.loads((job.folder / "heard").read_text().splitlines()[-1])
    told = {
        "v": 1,
        "kind": "job_ended",
        "run": started["run"],
        "exit_code": 137,
        "summary": summary,
        "closes_job": True,
    }
    assert told.items() <= end.items()


@pytest.mark.long
def test_a_command_that_hangs_does_not_keep_the_death_from_being_told(job):
    command = "grep job_ended >> heard || sleep 1000"
    job.start("--ft-event-command", command, "--ft-event-command-timeout=1h", job.write("train.py", SLEEPS), ranks=1)
    job.wait_for_event("attempt_started")
    kill(job, "guard")
    wait_until(lambda: not job.processes())
    assert "was killed" in json.loads((job.folder / "heard").read_text())["summary"]


def start_three(nodes, server, script, *flags):
    nodes.will_run("--nnodes=3", "--max-restarts=1", "--ft-notify", server.url, *flags, "train.py")
    for node in (started := [nodes.new(name) for name in "abc"]):
        node.write("train.py", script)
        node.write("quoted", "")
        node.env["CULPRIT"] = "2"
        nodes.start(node)
    for node in started:
        node.wait_for_event("attempt_started")
    return started


@pytest.mark.long
def test_a_job_of_three_nodes_posts_each_thing_once(nodes):
    with WebhookServer() as server:
        started = start_three(nodes, server, FAILS_ONCE)
        started[0].wait_for(lambda: server.texts)
        (nodes.shared / "go").touch()
        for node in started:
            wait_until(lambda node=node: node.finish() and not node.processes())
    fault, end = server.texts
    assert ("rank 2" in fault, end) == (True, "run job has ended, with exit code 0: finished after 1 restart.")


@pytest.mark.long
def test_the_death_of_all_launchers_is_posted_once(nodes):
    with WebhookServer() as server:
        started = start_three(nodes, server, SLEEPS, "--ft-node-timeout=60s")
        for node in started:
            os.kill(node.process.pid, signal.SIGKILL)
        wait_until(lambda: not any(node.processes() for node in started))
    (text,) = server.texts
    assert text.endswith("was killed, and its ranks with it.")


@pytest.mark.long
def test_the_loss_of_the_machine_that_has_the_store_is_posted_once(nodes):
    with WebhookServer() as server:
        host, *others = start_three(nodes, server, SLEEPS, "--rdzv-conf=read_timeout=3")
        kill_together(host.processes())
        for node in others:
            wait_until(lambda node=node: node.finish(75) and not node.processes())
    (text,) = server.texts
    assert "with exit code 75: the store at" in text
