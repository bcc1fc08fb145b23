"""`ftctl report` and the launcher's summary."""

import json
import os
import re
import shutil
import signal
import subprocess
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ft_supervisor.events.reader import read_events
from ft_supervisor.report import page, words
from ft_supervisor.report.accounts import accounts_of
from harness import DISK_ONLY, FTCTL, ROOT

HOSTILE = "<script>document.title='run'</script><img src=x> [red]\x1b[2J \udcff"
UNCHANGED = """
    import os, torch
    attempt, net = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), torch.nn.Linear(1, 1)
    optimizers = [torch.optim.Adam([each]) for each in net.parameters()]
    for optimizer, state in zip(optimizers, torch.load("saved") if attempt else ()):
        optimizer.load_state_dict(state)
    for step in range(301 if attempt else 1, 401):
        net(torch.ones(1)).backward()
        for optimizer in optimizers:
            optimizer.step()
        if step == 300:
            torch.save([each.state_dict() for each in optimizers], "saved")
        if step == 307 and not attempt:
            os._exit(3)
    os._exit(0)
"""


def ftctl_report(job, *arguments, exit_code=0):
    return job.execute(*FTCTL, "report", *arguments).finish(exit_code)


def report_of(job, *arguments):
    report = json.loads(ftctl_report(job, "--json", *arguments).stdout)
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_time"])
    return report


def event(time, kind, node="a", attempt=0, **fields):
    return {"v": 1, "time": time, "run": "r", "node": node, "file": node, "attempt": attempt, "kind": kind, **fields}


def steps(time, step, count, *where):
    fields = {"seconds": count if count > 1 else None, "median": 1.0, "longest": 1.0, "paused": 0.0, "ago": 0.0}
    return event(time, "steps", *where, step=step, count=count, counted_by="run", **fields)


def started(time, first_rank, *where):
    return event(time, "attempt_started", *where, pids=[1, 2], first_rank=first_rank)


LOSS = {"cause": "node_lost", "rank": None, "culprit_node": "a", "lost_nodes": ["a"], "lost_ranks": [0, 1]}
# Steps take 1 s. The chair is lost in step 21, a spare takes its seat from step 15, and the job is requeued elsewhere.
THREE_NODES = [
    *(event(0, "job_started", node) for node in "ab"),
    *(started(5, 0, "a"), started(5, 2, "b"), steps(11, 1, 1, "a"), steps(11, 1, 1, "b"), steps(15, 5, 4, "a")),
    *(event(16, "job_started", "c"), steps(20, 10, 5, "a"), event(40, "node_lost", "b", limit=10)),
    *(event(40, "fault", "b", **LOSS), steps(30, 20, 19, "b") | {"time": 41, "ago": 11}),
    *(started(42, 0, "c", 1), started(42, 2, "b", 1), steps(44, 16, 1, "b", 1), steps(58, 30, 14, "b", 1)),
    *(event(60, "job_ended", node, 1, exit_code=75, summary="stopped.") for node in "bc"),
    *(event(80, "job_started", "d"), started(82, 0, "d"), steps(85, 31, 1, "d"), steps(99, 45, 14, "d")),
    event(100, "job_ended", "d", exit_code=0, summary="finished."),
]


def test_the_report_covers_all_nodes_and_launches():
    report = accounts_of(THREE_NODES).report
    assert (report.launches, report.attempts, report.nodes, report.step) == (2, 3, list("abcd"), 45)
    assert {use: seconds for use, seconds in report.seconds.items() if seconds} == {
        "kept": 45,
        "redone": 5,
        "detection": 10,
        "restart": 3,
        "start_up": 14,
        "shutdown": 3,
        "between_launches": 20,
    }
    (fault,) = report.faults
    assert (fault.node, fault.rank, fault.cost, fault.steps_redone, fault.recovery) == ("a", None, 18, 5, 14)
    assert report.goodput == 0.45


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_a_log_with_any_events_missing_or_spoilt_still_adds_up(data):
    junk = st.sampled_from([None, -1, 0, 10**30, float("nan"), "text", [], {}])
    events = [dict(each) for each in THREE_NODES if data.draw(st.integers(0, 5)) < 5]
    for each in data.draw(st.lists(st.sampled_from(events), max_size=4)) if events else ():
        each[data.draw(st.sampled_from([*list(each)[7:], "timeout", "error"]))] = data.draw(junk)
    if accounts := accounts_of(events):
        assert sum(accounts.report.seconds.values()) == pytest.approx(accounts.report.wall_time)
        assert "nan" not in re.findall(r"\w+", "".join(re.findall(r'="[^"]*"', page.render(accounts, False))))
        words.summary(accounts.report)


def test_faults_are_named_and_costed_live_and_after_a_requeue_and_their_text_stays_text(job, make_job):
    fail = f"raise ValueError({HOSTILE!a})"
    code = f"""
if (attempt, rank, step) == (0, 1, 8): die()
if (attempt, rank, step) == (1, 1, 14): {fail}
if (attempt, step) == (2, 17): pause()
"""
    flags, at = (*DISK_ONLY, "--ft-run-id", "mine"), {"before_backward": code}
    job.train(*flags, at=at, save_every=1000).wait_for_pause(2)
    live = report_of(make_job("other"), job.folder / "logs")
    assert live["is_running"] and live["exit_code"] is None and len(live["faults"]) == 2
    os.kill(job.process.pid, signal.SIGTERM)
    job.wait_for_event("stop_requested")
    job.go_on().finish(75)
    assert "\x1b" not in "".join(line for line in job.stderr.splitlines() if line.startswith("ft: "))
    (job.folder / "logs" / "events.jsonl").rename(job.folder / "logs" / "events-earlier.jsonl")
    cost, goodput, last = job.train(*flags, at=at, save_every=1000).finish().stderr.splitlines()[-3:]
    assert cost.startswith("ft: 2 faults cost") and cost.endswith("again: rank 1 in 2 of 2 faults.")
    assert goodput.startswith("ft: goodput") and last == "ft: finished."

    report = report_of(job, "logs")
    assert (report["launches"], report["attempts"], report["step"], report["is_running"]) == (2, 4, 24, False)
    found = [(each["rank"], each["diagnosis"], each["step"], each["steps_redone"]) for each in report["faults"]]
    assert found == [(1, "signal", 7, 7), (1, "exception", 13, 13)]
    assert "toy.py" in report["faults"][1]["stack"]
    lost = sum(report["seconds"][use] for use in ("detection", "restart", "redone"))
    assert sum(each["cost"] for each in report["faults"]) == pytest.approx(lost)
    text = ftctl_report(job, "logs").stdout
    assert r"[red]\x1b[2J \udcff" in text and "\x1b" not in text

    ftctl_report(job, "logs", "--html", "page.html")
    shown = shown_by_chromium(job.folder / "page.html")
    assert not {"script", "img", "link"} & set(shown.tags)
    assert {"timeline", "step-times", "fault-1", "fault-2"} <= shown.ids and shown.tags.count("circle") >= 1
    assert "<script>document.title='run'</script><img src=x>" in shown.text


def shown_by_chromium(path):
    if not (chromium := shutil.which("chromium-headless-shell") or shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    flags = "--headless", "--no-sandbox", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"
    command = [chromium, *flags, f"--user-data-dir={path.parent}/chromium", path.as_uri()]

    class Shown(HTMLParser):
        tags, ids, text = list[str](), set[str](), ""

        def handle_starttag(self, tag, attributes):
            self.tags.append(tag)
            self.ids.add(dict(attributes).get("id"))

        def handle_data(self, data):
            self.text += data

    shown = Shown()
    shown.feed(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return shown


def test_an_unchanged_scripts_redone_steps_are_told_from_its_optimizers(job):
    job.start(job.write("train.py", UNCHANGED), ranks=1).finish()
    report = report_of(job, "logs")
    assert [(each["cause"], each["step"], each["steps_redone"]) for each in report["faults"]] == [("exit", 307, 7)]
    assert report["step"] == 400 and 0 < report["goodput"] < 1
    assert len(job.events("steps")) <= 4 + 4 * report["wall_time"]


def test_an_earlier_releases_log_opens_with_torn_lines_and_unknown_kinds(job):
    folder = shutil.copytree(ROOT / "tests" / "data" / "events-1", job.folder / "ft_logs" / "old")
    whole = read_events(folder)
    with open(folder / "events.jsonl", "ab") as file:
        file.write(json.dumps(whole[-1] | {"kind": "from_the_future"}).encode() + b'\n[]\n\xff\n{"v": 1, "time": 17')
    assert len(read_events(folder)) == len(whole) + 1
    report = report_of(job)
    assert [(each["rank"], each["cause"], each["steps_redone"]) for each in report["faults"]] == [(1, "signal", 2)]
    assert report["goodput"] is None and report["faults"][0]["restart"] > 0
    assert "Goodput is unknown" in ftctl_report(job, "old").stdout
    assert (
        ftctl_report(job, "odl", exit_code=2).stderr
        == "ftctl: there is no run 'odl'. The runs under ft_logs/ are old\n"
    )
