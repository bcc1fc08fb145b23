"""A probe that is blind or has ended is reported once, and never reads as health. The test stands in for the probe."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ft_supervisor.events.log import EventLog
from ft_supervisor.processes.loop import Loop
from ft_supervisor.ranks.probe_client import ProbeClient
from ft_worker import distributed, torch_private
from ft_worker.protocol import ipc
from support.harness import read_lines

SAMPLE = {"kind": "sample", "thread": 1, "threads": [], "forwards": 0, "has_torch": False, "group_size": 2}
SAMPLE |= {"uses_nccl": False, "collectives": 7, "pending": [], "recorder_error": ""}
SAMPLE |= {"calls": 0, "is_blocked": False, "uses_cuda_graphs": False, "nccl_error": None, "groups": {}}
SAMPLE |= {"group_timeout": 0.0}


@pytest.fixture
def answered_with(tmp_path):
    """Return a function that makes a client, whose probe answers its requests with these messages."""
    with ThreadPoolExecutor(1) as pool:
        loop = pool.submit(Loop).result()  # the main thread's would take pytest's signals and children
    log, sockets = EventLog(str(tmp_path), "run"), []

    def make(*answers):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        sockets.extend([ours, theirs])
        client = ProbeClient(ours, loop, log.warn_once)
        for answer in answers:
            assert client.request_sample(is_thorough=False)
            ipc.send(theirs, answer)
            assert loop.until(lambda: not (client.is_awaited and client.is_open), 60)
        return client

    yield make
    for each in sockets:
        each.close()


def warnings_in(folder):
    return [each["text"] for each in read_lines(folder / "events.jsonl")]


def test_a_blind_flight_recorder_is_reported_once_and_its_count_is_no_progress(answered_with, tmp_path):
    blind = SAMPLE | {"collectives": 0, "recorder_error": "KeyError('pg_status')"}
    assert [answered_with(SAMPLE, blind, blind).stack_sample.collectives for _ in range(2)] == [7, 7]
    (warning,) = warnings_in(tmp_path)
    assert "flight recorder cannot be read (KeyError('pg_status'))" in warning


@pytest.mark.parametrize(
    ("last", "reason"),
    [({"kind": "probe_failed", "reason": "MemoryError()"}, "MemoryError()"), (SAMPLE | {"pending": 1}, "pending")],
)
def test_a_probe_that_has_ended_is_reported_once_and_excuses_no_stall(answered_with, tmp_path, last, reason):
    assert not answered_with(SAMPLE).may_train
    for client in [answered_with(SAMPLE, last) for _ in range(2)]:
        assert (client.is_open, client.stack_sample, client.may_train) == (False, None, True)
    (warning,) = warnings_in(tmp_path)
    assert "probe has ended" in warning and reason in warning


def test_our_own_frames_are_known_by_the_files_of_their_modules(answered_with):
    frames = [("train.py", 1, "main"), (distributed.__file__, 2, "gather"), (torch_private.__file__, 3, "wait")]
    sample = answered_with(SAMPLE | {"threads": [{"name": "MainThread", "frames": frames}]}).stack_sample
    assert (sample.main, sample.waits_in) == (tuple(frames[:2]), "gather")
