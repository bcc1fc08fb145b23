"""`ftctl report` and the launcher's summary, of real jobs."""

import json
import os
import shutil
import signal
import subprocess
from html.parser import HTMLParser

import pytest

from support.ftctl import ftctl
from support.harness import DISK_ONLY, FTCTL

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


def report_of(job):
    report = json.loads(ftctl("report", "--json", job.folder / "logs").stdout)
    assert sum(report["seconds"].values()) == pytest.approx(report["wall_time"])
    return report


def test_faults_are_named_and_costed_live_and_after_a_requeue_and_their_text_stays_text(job):
    fail = f"raise ValueError({HOSTILE!a})"
    code = f"""
if (attempt, rank, step) == (0, 1, 8): die()
if (attempt, rank, step) == (1, 1, 14): {fail}
if (attempt, step) == (2, 17): pause()
"""
    flags, at = (*DISK_ONLY, "--ft-run-id", "mine"), {"before_backward": code}
    job.train(*flags, at=at, save_every=1000).wait_for_pause(2)
    live = report_of(job)
    assert live["is_running"] and live["exit_code"] is None and len(live["faults"]) == 2
    os.kill(job.process.pid, signal.SIGTERM)
    job.wait_for_event("stop_requested")
    job.go_on().finish(75)
    assert "\x1b" not in "".join(line for line in job.stderr.splitlines() if line.startswith("ft: "))
    (job.folder / "logs" / "events.jsonl").rename(job.folder / "logs" / "events-earlier.jsonl")
    cost, goodput, last = job.train(*flags, at=at, save_every=1000).finish().stderr.splitlines()[-3:]
    assert cost.startswith("ft: 2 faults cost") and cost.endswith("again: rank 1 in 2 of 2 faults.")
    assert goodput.startswith("ft: goodput") and last == "ft: finished."

    report = report_of(job)
    assert (report["launches"], report["attempts"], report["step"], report["is_running"]) == (2, 4, 24, False)
    found = [(each["rank"], each["diagnosis"], each["step"], each["steps_redone"]) for each in report["faults"]]
    assert found == [(1, "signal", 7, 7), (1, "exception", 13, 13)]
    assert "toy.py" in report["faults"][1]["stack"]
    lost = sum(report["seconds"][use] for use in ("detection", "restart", "redone"))
    assert sum(each["cost"] for each in report["faults"]) == pytest.approx(lost)
    text = job.execute(*FTCTL, "report", "logs").finish().stdout
    assert r"[red]\x1b[2J \udcff" in text and "\x1b" not in text

    ftctl("report", job.folder / "logs", "--html", job.folder / "page.html")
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
    job.start("--max-restarts", 10, job.write("train.py", UNCHANGED), ranks=1).finish()
    report = report_of(job)
    assert [(each["cause"], each["step"], each["steps_redone"]) for each in report["faults"]] == [("exit", 307, 7)]
    assert report["step"] == 400 and 0 < report["goodput"] < 1
    assert len(job.events("steps")) <= 4 + 4 * report["wall_time"]


SLOW_PLACES = """
    import os, time, torch, torch.distributed as dist
    import ft_worker as ft

    def read_data(key):
        time.sleep(0.8)

    def main():
        time.sleep(0.2)  # set-up
        dist.init_process_group("gloo")
        read_data(key="hunter2") if dist.get_rank() == 1 else None  # or hunter3
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        optimizer = torch.optim.SGD(model.parameters())
        {enter}
            for step in {steps}:
                time.sleep(0.2 * (step < 2))
                model(torch.ones(1)).backward()
                optimizer.step()
                while step == 1 and not os.path.exists("go"):
                    time.sleep(0.01)

    main()
    os._exit(0)
"""
UNDER_RUN = {
    "enter": "with ft.Run('saved', {'model': model, 'optimizer': optimizer}) as run:",
    "steps": "run.batches([0, 1, 2])",
}


@pytest.mark.parametrize("is_managed", [True, False], ids=["Run", "unchanged"])
def test_a_restart_is_split_into_stages_and_lines_and_what_to_move_is_named(job, is_managed):
    script = SLOW_PLACES.format(**UNDER_RUN if is_managed else {"enter": "if True:", "steps": "range(3)"})
    job.start("--max-restarts=1", job.write("train.py", script)).wait_for_event("start_timed", attempt=0)
    job.signal_rank(0)
    job.wait_for_event("start_timed", attempt=1)
    job.go_on().finish()
    first, restart = report_of(job)["starts"]
    assert [(each["is_restart"], each["is_managed"]) for each in (first, restart)] == [
        (False, is_managed),
        (True, is_managed),
    ]
    assert {(each["line"], each["stage"]) for each in first["lines"]} >= {
        (9, "setup"),
        (11, "model"),
        (16, "first_step"),
    }
    assert (restart["rank"], restart["setup_end"]["line"]) == (1, 10)
    assert restart["total"] == pytest.approx(sum(restart["seconds"].values())) and restart["seconds"]["launcher"] > 0
    assert (restart["seconds"]["load"] > 0) == is_managed
    moved = [(each["line"], each["code"]) for each in restart["lines"] if each["can_move"]]
    assert (11, 'read_data(key="...") if dist.get_rank() == 1 else None') in moved and 12 not in dict(moved)
    assert "hunter" not in (job.folder / "logs" / "events.jsonl").read_text()
