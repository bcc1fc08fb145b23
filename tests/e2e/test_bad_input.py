"""Bad input gets one line that names the cause, exit code 2, and nothing is started."""

import socket

import pytest

from support.harness import LAUNCHER

# `job_spec` refuses the first two, as it does the cases in `supervisor/config/test_refusals.py`.
CASES = [
    ("--ft-rank-heartbeat-timout 2 train.py", "did you mean --ft-rank-heartbeat-timeout?"),
    ("--log-dir train.py train.py", "it is a file"),
    ("--log-dir /proc/logs train.py", "cannot write to the log folder /proc/logs"),
    ("--ft-cfg-path bad.yaml train.py", "line 2: unknown key 'safty_factor'; did you mean safety_factor?"),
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
        import json, mmap, os, socket, stat, typing
        from ft_worker.protocol import client, messages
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
            list[int]: [[], [None], [[-1]], [-1]], bool: [True], int | None: [None, -1, 10**400],
            list[float | None]: [[], [None], [float("nan")], [-1e308] * 3],
            messages.Rollback: (rollbacks := [["manual", -1, 10**400, -1, "\ud800", -1], ["spike", 0, 0]]),
            list[messages.Rollback]: [[], rollbacks],
        }
        def fields_of(kind, turn):
            def value(hint):
                if typing.is_typeddict(hint):
                    return fields_of(hint, turn)
                values = typing.get_args(hint) if typing.get_origin(hint) is typing.Literal else odd[hint]
                return values[turn % len(values)]
            fields = {name: value(hint) for name, hint in kind.__annotations__.items() if name != "kind"}
            return fields | {"address": "127.0.0.1"} if "address" in fields else fields
        types = typing.get_args(messages.RankMessage)
        kinds = {kind: each for each in types for kind in typing.get_args(each.__annotations__["kind"])}
        for kind, each in {**kinds, "unknown": messages.Attach}.items():
            for turn in range(4) if kind != "lock_folder" else ():
                content = fields_of(each, turn)
                as_it_is = [{}] * (kind not in ("stop_job", "rolled_back"))  # which end the attempt
                for extra in (*as_it_is, {"rank": 7}, {"rank": -1}, {"attempt": None}, dict.fromkeys(content, [])):
                    send(json.dumps({"kind": kind, "attempt": 0, "rank": 0, **content, **extra}).encode()).close()
        for folder in odd[str][1:]:
            send(json.dumps({"kind": "lock_folder", "attempt": 0, "rank": 0, "folder": folder}).encode()).close()
        silent = [send(None) for _ in range(400)]
        _, (fd,) = client.request({"kind": "attach"})
        with mmap.mmap(fd, 0) as slot:
            slot[:] = b"\xff" * len(slot)
        client.request({"kind": "attach"})
        __import__("time").sleep(1)  # a few rounds of reading the slot
    """
    job.start(job.write("rude.py", script), ranks=1).finish()
    assert job.stderr.count("dropped a message from a rank") == 1
    assert job.events("fault") == []
