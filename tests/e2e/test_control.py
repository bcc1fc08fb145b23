"""`ftctl status`, `save`, `stop` and `inject`, on a running job."""

import json
import os
import socket
import stat

import msgspec

from ft_supervisor.control.client import ControlClient, status
from ft_worker.protocol import ipc
from jobs.ports import free_ports
from support.ftctl import ftctl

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
    client = ControlClient(node.folder / "logs")
    return node.wait_for(lambda: is_ready(now := msgspec.to_builtins(status(client))) and now)


def steer(node, *arguments, code=0):
    return ftctl(*arguments, node.folder / "logs", exit_code=code)


def rendezvous_flags(nodes):
    return "--nnodes", nodes, "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_ports(1)[0]}"


def test_a_job_is_watched_saved_broken_and_stopped(job):
    job.train("--ft-rank-heartbeat-timeout", "10m", at={"after_step": ODD_SECTION}, epochs=10**4, save_every=None)
    job.wait_for_pause(2)
    now = json.loads(steer(job, "status", "--json").stdout)
    assert [now[key] for key in ("state", "attempt", "step", "total_steps")] == ["running", 0, 2, 120000]
    assert [(each["rank"], each["pid"]) for each in now["ranks"]] == [(rank, job.pid_of(rank)) for rank in (0, 1)]
    assert {(each["section"], each["section_limit"], each["heartbeat_limit"]) for each in now["ranks"]} == {
        (SECTION, 3600, 600)
    }
    page = steer(job, "status").stdout
    assert "step 2 of 120000" in page
    assert "newest checkpoint: none yet" in page
    assert page.count(r"\x1b[2J[red]\n (") == 2

    for arguments, line in {
        ("kill", "--rank", "2"): "there is no rank 2. The ranks are 0, 1",
        ("kill", "--node", "x"): f"there is no node 'x'. The nodes are {now['ranks'][0]['node']}",
        ("kill", "--step", "1"): "the job has finished step 2 already",
        ("kil",): "did you mean kill?",
    }.items():
        assert line in steer(job, "inject", *arguments, code=2).stderr
    check_the_socket(job.wait_for_event("listening")["socket"])

    status_once(job.go_on(), lambda now: now["seconds_left"])
    line, saved = steer(job, "save").stdout, job.events("saved")[-1]
    assert line == f"saved step {saved['step']} to {saved['path']}\n"
    assert status_once(job, bool)["checkpoint"]["step"] == saved["step"]

    steer(job, "inject", "--rank", 1, "damaged-checkpoint")
    path = job.wait_for_event("injected", fault="damaged-checkpoint", rank=1)["path"]
    verify = "checkpoints", "verify", job.checkpoints
    job.wait_for(lambda: ftctl(*verify, exit_code=None).exit_code == 1)
    assert os.path.basename(path) in ftctl(*verify, exit_code=1).stdout

    assert "injected segfault into rank 1" in steer(job, "inject", "segfault", "--rank", 1).stdout
    assert (job.wait_for_event("fault")["rank"], job.wait_for_event("resumed")["attempt"]) == (1, 1)
    assert "stopped by ftctl stop. To resume from step" in steer(job, "stop").stdout
    assert "stopped by ftctl stop" in job.finish(75).last_line

    assert "ended, attempt 1, exit code 75" in steer(job, "status", "--watch").stdout
    assert "has ended, with exit code 75" in steer(job, "save", code=2).stderr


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


def test_any_node_steers_the_job_a_slow_node_gives_way_and_the_report_joins_their_logs(make_job, tmp_path):
    flags = *rendezvous_flags(2), "--ft-stragglers", "replace", "--ft-straggler-threshold", 100
    pace = "time.sleep(0.15 if os.getcwd().endswith('slow') else 0.03)"
    settings = {"at": {"after_step": pace}, "epochs": 10**4, "folder": str(tmp_path / "checkpoints")}
    copies = tmp_path / "copies"

    def start(name, event):  # with a log folder of its own, so that `ftctl` finds no other launcher
        node = make_job(name).train(*flags, ranks=1, save_every=None, **settings)
        node.wait_for_event(event)
        (copies / name).symlink_to(node.folder / "logs")
        return node

    copies.mkdir()
    first, slow, spare = start("first", "waiting"), start("slow", "began"), start("spare", "resumed")
    now = status_once(slow, lambda now: now["attempt"] and now["step"] and len(now["ranks"]) == 2 and now["idle_nodes"])
    assert [each["pid"] for each in now["ranks"]] == [first.pid_of(0), spare.pid_of(0)]
    (slows_name,), spares_name = now["idle_nodes"], now["ranks"][1]["node"]
    assert steer(spare, "save").stdout.startswith(f"saved step {first.events('saved')[-1]['step']} to")

    assert "injected lost-node" in steer(first, "inject", "lost-node", "--node", spares_name).stdout
    assert spare.finish(137).events("injected")[0]["rank"] == 1
    slow.wait_for_event("resumed")
    steer(slow, "stop")
    assert all("stopped by ftctl stop" in node.finish(75).last_line for node in (first, slow))

    report = json.loads(ftctl("report", "--json", copies).stdout)
    assert [report[key] for key in ("launches", "attempts", "exit_code", "unread_nodes")] == [1, 3, 75, []]
    assert [(each["cause"], each["node"], each["attempt"]) for each in report["faults"]] == [
        ("node_lost", spares_name, 1)
    ]
    assert [(each["rank"], each["node"]) for each in report["stragglers"] if not each["attempt"]] == [(1, slows_name)]
    moves = [(each["went"], each["came"], each["cost"] is None) for each in report["changes"]]
    assert moves == [([slows_name], [spares_name], False), ([spares_name], [slows_name], True)]


def test_a_node_that_joins_an_unchanged_script_counts_the_steps_that_it_has_missed(make_job):
    flags = (
        *rendezvous_flags("1:2"),
        "--rdzv-conf",
        "last_call_timeout=0",
        "--ft-inject",
        "sleep:rank=1:step=7:seconds=1ms",
    )
    first, late = make_job("first"), make_job("late")
    first.start(*flags, first.write("train.py", UNCHANGED), ranks=1).wait_for_event("attempt_started")
    status_once(first, lambda now: now["step"] == 5)
    late.start(*flags, late.write("train.py", UNCHANGED), ranks=1).wait_for_event("attempt_started")
    now = status_once(late, lambda now: now["attempt"] == 1 and [each["step"] for each in now["ranks"]] == [8, 8])
    assert (now["step"], late.events("injected")[0]["step"]) == (8, 7)
