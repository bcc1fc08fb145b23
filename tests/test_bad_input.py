"""Bad input gets one line that names the cause, exit code 2, and nothing is started."""

import socket

import pytest

from support.harness import LAUNCHER

CASES = [
    ("--ft-rank-heartbeat-timout 2 train.py", "did you mean --ft-rank-heartbeat-timeout?"),
    ("--nproc-per-nod3 2 train.py", "did you mean --nproc-per-node?"),
    ("--ft-rank-heartbeat-timeout -2 train.py", "'-2' is negative"),
    ("--ft-rank-heartbeat-timeout soon train.py", "is not a duration"),
    ("--ft-rank-heartbeat-timeout nan train.py", "is not a duration"),
    ("--ft-rank-section-timeouts step train.py", "is not name:duration"),
    ("--ft-warm-start=of train.py", "did you mean off?"),
    ("--ft-snapshot-budget 200% train.py", "above 100"),
    ("--max-restarts 1.5 train.py", "not a whole number"),
    ("--max-restarts", "needs a value"),
    ("--nproc-per-node 0 train.py", "below 1"),
    ("--signals-to-handle SIGKILL train.py", "cannot be used to stop"),
    ("--nnodes 2 --standalone train.py", "--standalone runs one node"),
    ("--nnodes 2 --node-rank 2 train.py", "needs more nodes than --nnodes 2"),
    ("--standalone", "no script was given"),
    ("trian.py", "did you mean train.py?"),
    ("-m trian", "no module 'trian'"),
    ("--no-python train.py", "not a program that can be run"),
    ("--log-dir train.py train.py", "it is a file"),
    ("--log-dir /proc/logs train.py", "cannot write to the log folder /proc/logs"),
    ("--ft-run-id ../up train.py", "cannot be the name of a folder"),
    ("--ft-cfg-path none.yaml train.py", "cannot read the configuration none.yaml"),
    ("--ft-cfg-path bad.yaml train.py", "line 2: unknown key 'safty_factor'; did you mean safety_factor?"),
    ("--logs-specs nothing train.py", "no torchrun.logs_specs plug-in"),
    ("--event-log-handler nothing train.py", "no handler 'nothing'"),
    ("--numa-binding node train.py", "cannot find the CPUs near GPU 0"),
    ("--nproc-per-node gpu train.py", "no such device"),
    ("--nproc-per-node 2 --virtual-local-rank train.py", "needs 2 GPUs"),
    ("--master-port {busy} train.py", "Address already in use"),
]


@pytest.mark.parametrize(("arguments", "cause"), CASES)
def test_bad_input_gets_one_line_and_starts_nothing(job, arguments, cause):
    job.write("train.py", "open('started', 'w')")
    job.write("bad.yaml", "fault_tolerance:\n  safty_factor: 2\n")
    job.env["CUDA_VISIBLE_DEVICES"] = ""
    with socket.create_server(("127.0.0.1", 0)) as busy:
        job.execute(*LAUNCHER, *arguments.format(busy=busy.getsockname()[1]).split()).finish(2)
    assert job.stderr.count("\n") == 1
    assert cause in job.stderr
    assert sorted(path.name for path in job.folder.iterdir()) == ["bad.yaml", "stderr", "stdout", "train.py"]


def test_help_names_the_flags(job):
    assert "--ft-rank-heartbeat-timeout DURATION" in job.execute(*LAUNCHER, "--help").finish().stdout


def test_no_message_from_a_rank_ends_the_launcher(job):
    script = r"""
        import json, mmap, os, socket, stat
        from ft_worker.protocol import client as link, ipc as messages
        path = os.environ["FT_SUPERVISOR_SOCKET"]
        assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
        def send(data, fds=()):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            connection.connect(path)
            if data is not None:
                socket.send_fds(connection, [data], fds)
            return connection
        for data in (b"", b"\xff\x00", b"[]", b"{}", b'{"kind": 1}', b"[" * 100_000, b"1" * 200_000, b"\x80\x04K\x01."):
            send(data, [0, 1]).close()
        odd = {
            str: ["", "\0", "\ud800", "x" * 5000], int: [-1, 0, 10**400], float: [float("nan"), -1e308],
            dict: [{"": ""}, {"A": 1}, {"A": "\ud800"}], list: [[], [None], [[-1]]], bool: [True],
        }
        for kind, fields in {**messages.FROM_RANK, "unknown": {}}.items():
            for turn in range(4) if kind not in ("needs_fresh_import", "lock") else ():
                content = {name: odd[type][turn % len(odd[type])] for name, type in fields.items()}
                for extra in ({}, {"rank": 7}, {"rank": -1}, {"attempt": None}, dict.fromkeys(fields, [])):
                    send(json.dumps({"kind": kind, "attempt": 0, "rank": 0, **content, **extra}).encode()).close()
        for folder in odd[str][1:]:
            send(json.dumps({"kind": "lock", "attempt": 0, "rank": 0, "folder": folder}).encode()).close()
        silent = [send(None) for _ in range(400)]
        _, (fd,) = link.ask("attach")
        with mmap.mmap(fd, 0) as slot:
            slot[:] = b"\xff" * len(slot)
        link.ask("attach")
        __import__("time").sleep(1)  # a few rounds of reading the slot, and of preloading what was named
    """
    job.start(job.write("rude.py", script), ranks=1).finish()
    assert job.stderr.count("dropped a message from a rank") == 1
    assert job.events("fault") == []
