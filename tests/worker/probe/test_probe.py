"""A probe that cannot do its work says so. The test stands in for the launcher."""

import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

from ft_worker.probe.stacks import FlightRecorder
from ft_worker.protocol import env_vars, ipc, messages

RANK = "from ft_worker.probe import probe; probe.attach(); input()"
COUNTS = {"0": {"last_completed_collective": "3", "last_enqueued_collective": "4"}}


def test_a_probe_that_fails_says_why_and_ends_its_connection_while_the_rank_lives_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = os.environ | {env_vars.SOCKET: "socket", env_vars.ATTEMPT: "0", env_vars.RANK: "0"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("socket")
        listener.listen()
        with subprocess.Popen([sys.executable, "-c", RANK], env=env, stdin=subprocess.PIPE) as rank:
            with listener.accept()[0] as connection:
                assert ipc.receive(connection)[0]["kind"] == "attach_probe"
                assert ipc.peer_credentials(connection)[:2] == (rank.pid, os.geteuid())
                ipc.send(connection, {"kind": "take_sample", "is_thorough": False})
                assert msgspec.convert(ipc.receive(connection)[0], messages.ProbeSample)["recorder_error"] == ""
                ipc.send(connection, {"kind": "slot"})  # with no descriptor
                assert "IndexError" in msgspec.convert(ipc.receive(connection)[0], messages.ProbeFailed)["reason"]
                with pytest.raises(EOFError):
                    ipc.receive(connection)
            rank.communicate(b"\n")
    assert rank.returncode == 0


@pytest.mark.parametrize(
    ("records", "sizes", "error"),
    [
        ({"gloo": {"pg_status": COUNTS}}, [2], ""),
        ({}, [2, 2], "reports no counts"),
        ({"gloo": {"renamed": COUNTS}}, [2, 2], "reports no counts"),
        ({"gloo": {"pg_status": {"0": {"renamed": "3"}}}}, [2, 2], "last_completed_collective"),
        ({"gloo": {"pg_status": {}, "pg_config": {}, "begun": {"0": 9}}}, [2, 2], "no record of gloo's"),
        ({"gloo": {"pg_status": {}}, "nccl2": {"begun": {"0": 9}}}, [2, 2], "no record of nccl2's"),
        ({"gloo": {"pg_status": {}, "pg_config": {"0": {}}, "begun": {"0": 9}}}, [2, 2], ""),  # it has only sent
        ({}, [2, 0], ""),  # the script has just destroyed its group
    ],
)
def test_a_flight_recorder_that_cannot_be_read_does_not_read_as_no_collectives(monkeypatch, records, sizes, error):
    torch_private = SimpleNamespace(group_size=iter(sizes).__next__, flight_records=lambda with_entries: records)
    monkeypatch.setattr(FlightRecorder, "torch_private", torch_private)
    found = FlightRecorder().read(is_thorough=False)
    assert error in found.error if error else not found.error
    assert (found.finished, len(found.pending)) == ((3, 1) if sizes == [2] else (0, 0))


def entry(name, number, is_retired, group="pp"):
    is_p2p = not name.startswith("all_")
    found = {"profiling_name": f"nccl:{name}", "process_group": [group, ""], "retired": is_retired, "is_p2p": is_p2p}
    found |= {"collective_seq_id": 0 if is_p2p else number, "p2p_seq_id": number if is_p2p else 0}
    return found | {"state": "scheduled", "input_sizes": [], "timeout_ms": 30_000, "time_created_ns": number}


def test_the_parts_of_a_finished_batch_are_not_pending_and_a_peer_is_named_by_its_rank_in_the_job(monkeypatch):
    entries = [entry("send 0->1", 1, False), entry("coalesced", 1, True), entry("all_reduce", 2, True, "dp")]
    entries += [entry("recv 0<-1", 3, False), entry("coalesced", 3, False), entry("all_reduce", 4, False, "dp")]
    record = {"pg_status": COUNTS, "pg_config": {"pp": {"ranks": json.dumps([2, 6])}}, "entries": entries}
    records = {"nccl": record | {"begun": {"pp": 0, "dp": 4, "0": 0}}}
    torch_private = SimpleNamespace(group_size=lambda: 8, flight_records=lambda with_entries: records)
    monkeypatch.setattr(FlightRecorder, "torch_private", torch_private)
    found = FlightRecorder().read(is_thorough=True)
    assert [(each["name"], each["number"], each["peer"], each["timeout"]) for each in found.pending] == [
        ("nccl:recv 0<-1", 3, 6, 30),
        ("nccl:coalesced", 3, None, 30),
        ("nccl:all_reduce", 4, None, 30),
    ]
    assert found.groups == {"nccl:pp": 0, "nccl:dp": 2, "nccl:0": 0}
