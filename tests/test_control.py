"""`ftctl status`, `save`, `stop` and `inject`, on a running job."""

import json
import os
import socket
import stat
import time
from types import SimpleNamespace

import pytest

from ft_supervisor.control.actions import is_saved
from ft_supervisor.control.client import ControlClient, status
from ft_worker.protocol import ipc
from jobs.ports import free_ports
from support.harness import FTCTL

SECTION = "\x1b[2J[red]\n"
ODD_SECTION = f"""
if (step, attempt) == (3, 0):
    with run.section({SECTION!r}, timeout="1h"): pause()
time.sleep(0.02)
"""
UNCHANGED = """
    import os, time, torch
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])
    for _ in range(3 if os.environ["WORLD_SIZE"] == "2" else 5):
        optimizer.step()
    time.sleep(1000)
"""


def status_once(node, is_ready):
    remote = ControlClient(node.folder / "logs")
    return node.wait_for(lambda: is_ready(now := status(remote)) and now)


def meeting_of(nodes):
    return "--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_ports(1)[0]}"


@pytest.fixture
def ftctl(make_job, job):
    terminal = make_job("terminal")
    return lambda *arguments, code=0: terminal.execute(*FTCTL, *arguments, job.folder / "logs").finish(code)


def test_a_job_is_watched_saved_broken_and_stopped(job, ftctl):
    job.train("--ft-rank-heartbeat-timeout", "10m", at={"after_step": ODD_SECTION}, epochs=10**4, save_every=None)
    job.wait_for_pause(2)
    now = json.loads(ftctl("status", "--json").stdout)
    assert [now[key] for key in ("state", "attempt", "step", "total_steps")] == ["running", 0, 2, 120000]
    assert [(each["rank"], each["pid"]) for each in now["ranks"]] == [(rank, job.pid_of(rank)) for rank in (0, 1)]
    assert {(each["section"], each["section_limit"], each["heartbeat_limit"]) for each in now["ranks"]} == {
        (SECTION, 3600, 600)
    }
    page = ftctl("status").stdout
    assert "step 2 of 120000" in page
    assert "newest checkpoint: none yet" in page
    assert page.count(r"\x1b[2J[red]\n (") == 2

    for arguments, line in {
        ("kill", "--rank", "2"): "there is no rank 2. The ranks are 0, 1",
        ("kill", "--node", "x"): f"there is no node 'x'. The nodes are {now['ranks'][0]['node']}",
        ("kill", "--step", "1"): "the job has finished step 2 already",
        ("kil",): "did you mean kill?",
    }.items():
        assert line in ftctl("inject", *arguments, code=2).stderr
    check_the_socket(job.wait_for_event("listening")["socket"])

    status_once(job.go_on(), lambda now: now["seconds_left"])
    line, saved = ftctl("save").stdout, job.events("saved")[-1]
    assert line == f"saved step {saved['step']} to {saved['path']}\n"
    assert status_once(job, bool)["checkpoint"]["step"] == saved["step"]

    ftctl("inject", "--rank", 1, "damaged-checkpoint")
    path = job.wait_for_event("injected", fault="damaged-checkpoint", rank=1)["path"]
    verify = [*FTCTL, "checkpoints", "verify", job.checkpoints]
    terminal = ftctl("status")
    job.wait_for(lambda: terminal.execute(*verify).process.wait() == 1)
    assert os.path.basename(path) in terminal.stdout

    assert "injected segfault into rank 1" in ftctl("inject", "segfault", "--rank", 1).stdout
    assert (job.wait_for_event("fault")["rank"], job.wait_for_event("resumed")["attempt"]) == (1, 1)
    assert "stopped by ftctl stop. To resume from step" in ftctl("stop").stdout
    assert "stopped by ftctl stop" in job.finish(75).last_line

    assert "ended, attempt 1, exit code 75" in ftctl("status", "--watch").stdout
    assert "has ended, with exit code 75" in ftctl("save", code=2).stderr


def check_the_socket(path):
    assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
    for request in (b"", b"\xff", b"[]", b'{"kind": "x"}', b'{"kind": "inject", "fault": 1, "fields": []}'):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.connect(path)
            connection.send(request)
            if request:
                (fd,) = ipc.receive(connection)[1]
                with open(fd) as answer:
                    assert json.load(answer)["refusal"]


def test_a_save_is_not_answered_with_a_checkpoint_that_the_job_has_left_behind():
    def seen(saved, *steps):
        return {"checkpoint": {"step": saved, "path": str(saved)}, "ranks": [{"step": each} for each in steps]}

    assert not is_saved(seen(40, 52, 40), seen(40, 53, 40), 9)
    assert not is_saved(seen(40, 40, 40), seen(40, 40, 40), 0.1)  # both may be late
    assert not is_saved(seen(40, 52, 40), seen(50, 53, 53), 9)
    assert is_saved(seen(40, 52, 40), seen(54, 55, 55), 0.1)
    assert is_saved(seen(40, 40, 40), seen(40, 40, 40), 9)


def test_a_node_is_unheard_only_after_its_own_timeout():
    common = {"time": time.time() - 60, "state": "running", "attempt": 0, "world_size": 2, "total_steps": 0}
    common |= {"restarts": 0, "max_restarts": 1, "uses_run": True, "checkpoint": (0, None), "failed_save": (0, None)}
    row = {"state": "running", "step": 1, "step_time": 1.0}
    nodes = {
        str(rank): common | {"node_timeout": limit, "ranks": [row | {"rank": rank}]}
        for rank, limit in enumerate((5, 3600))
    }
    now = status(SimpleNamespace(run="r", ask=lambda _: {"nodes": nodes}))
    assert [each["state"] for each in now["ranks"]] == ["unheard", "running"]


def test_a_run_whose_launcher_is_elsewhere_or_gone_is_read_from_its_log(job, ftctl):
    common = {"time": 1, "run": "r", "node": "far", "attempt": 0}
    events = [{"kind": "saved", "step": 5, "path": "p"}, {"kind": "new"}, {"kind": "listening", "host": "far"}]
    lines = [json.dumps(common | {"socket": str(job.folder / "none")} | each) for each in events]
    job.write("logs/events.jsonl", "\n".join([*lines, '{"torn']))
    now = json.loads(ftctl("status", "--json").stdout)
    assert (now["state"], now["checkpoint"]["step"]) == ("elsewhere", 5)
    assert ftctl("stop", code=2).stderr == "ftctl: run r has no launcher on this machine. Run this on far\n"
    job.write("logs/events.jsonl", lines[0])
    assert ftctl("status").stdout.startswith("run r: gone")


@pytest.mark.long
def test_any_node_steers_the_job_a_slow_node_gives_way_and_the_report_joins_their_logs(make_job, tmp_path):
    flags = *meeting_of(2), "--ft-stragglers", "replace", "--ft-straggler-threshold", 100
    pace = "time.sleep(0.15 if os.getcwd().endswith('slow') else 0.03)"
    settings = {"at": {"after_step": pace}, "epochs": 10**4, "folder": str(tmp_path / "checkpoints")}
    terminal, copies = make_job("terminal"), tmp_path / "copies"

    def start(name, event):  # with a log folder of its own, so that `ftctl` finds no other launcher
        node = make_job(name).train(*flags, ranks=1, save_every=None, **settings)
        node.wait_for_event(event)
        (copies / name).symlink_to(node.folder / "logs")
        return node

    def ftctl(node, *arguments):
        return terminal.execute(*FTCTL, *arguments, node.folder / "logs").finish().stdout

    copies.mkdir()
    first, slow, spare = start("first", "waiting"), start("slow", "began"), start("spare", "resumed")
    now = status_once(slow, lambda now: now["attempt"] and now["step"] and len(now["ranks"]) == 2 and now["idle_nodes"])
    assert [each["pid"] for each in now["ranks"]] == [first.pid_of(0), spare.pid_of(0)]
    (slows_name,), spares_name = now["idle_nodes"], now["ranks"][1]["node"]
    assert ftctl(spare, "save").startswith(f"saved step {first.events('saved')[-1]['step']} to")

    assert "injected lost-node" in ftctl(first, "inject", "lost-node", "--node", spares_name)
    assert spare.finish(137).events("injected")[0]["rank"] == 1
    slow.wait_for_event("resumed")
    ftctl(slow, "stop")
    assert all("stopped by ftctl stop" in node.finish(75).last_line for node in (first, slow))

    report = json.loads(terminal.execute(*FTCTL, "report", "--json", copies).finish().stdout)
    assert [report[key] for key in ("launches", "attempts", "exit_code", "unread_nodes")] == [1, 3, 75, []]
    assert [(each["cause"], each["node"], each["attempt"]) for each in report["faults"]] == [
        ("node_lost", spares_name, 1)
    ]
    assert [(each["rank"], each["node"]) for each in report["stragglers"] if not each["attempt"]] == [(1, slows_name)]
    moves = [(each["went"], each["came"], each["cost"] is None) for each in report["changes"]]
    assert moves == [([slows_name], [spares_name], False), ([spares_name], [slows_name], True)]


def test_a_node_that_joins_an_unchanged_script_counts_the_steps_that_it_has_missed(make_job):
    flags = *meeting_of("1:2"), "--rdzv-conf", "last_call_timeout=0", "--ft-inject", "sleep:rank=1:step=7:seconds=1ms"
    first, late = make_job("first"), make_job("late")
    first.start(*flags, first.write("train.py", UNCHANGED), ranks=1).wait_for_event("attempt_started")
    status_once(first, lambda now: now["step"] == 5)
    late.start(*flags, late.write("train.py", UNCHANGED), ranks=1).wait_for_event("attempt_started")
    now = status_once(late, lambda now: now["attempt"] == 1 and [each["step"] for each in now["ranks"]] == [8, 8])
    assert (now["step"], late.events("injected")[0]["step"]) == (8, 7)
