"""Ranks that ask for memory at the same time together stay within half of what there is."""

import contextlib
import os
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ft_worker import cgroup
from ft_worker.protocol.messages import BUFFERS_PER_RANK
from ft_worker.snapshot.room import NoRoom, Room

RANKS, MB = 8, 1 << 20


@pytest.fixture
def make_files(tmp_path):
    """Return each rank's buffers, on a tmpfs of that size."""
    with contextlib.ExitStack() as stack:

        def make(size):
            if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", tmp_path]).returncode:
                pytest.skip("this user cannot mount a tmpfs")
            stack.callback(subprocess.run, ["umount", "--lazy", tmp_path], check=True)
            new = lambda: stack.enter_context(tempfile.TemporaryFile(dir=tmp_path)).fileno()  # noqa: E731
            return [[new() for _ in range(BUFFERS_PER_RANK)] for _ in range(RANKS)]

        yield make


def held(files):
    return sum(os.fstat(fd).st_blocks * 512 for some in files for fd in some)


def allocate_at_once(files, slot, size):
    """Return how many ranks got it. None fills its file before all have decided, as when that takes seconds."""
    barrier, fallocate, room = threading.Barrier(RANKS), os.posix_fallocate, Room(lambda: files)

    def allocate(own):
        try:
            room.allocate(own[slot], size)
        except NoRoom:
            barrier.wait()
            return False
        return True

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(RANKS) as threads:
        patch.setattr(os, "posix_fallocate", lambda *arguments: (barrier.wait(), fallocate(*arguments)))
        return sum(threads.map(allocate, files))


def test_dev_shm_is_never_more_than_half_full(make_files):
    allocate_at_once(files := make_files(64 * MB), 0, 7 * MB)
    assert held(files) <= 32 * MB


def test_a_further_buffer_goes_to_all_ranks_or_to_none(make_files):
    files = make_files(100 * MB)
    assert [allocate_at_once(files, slot, 2 * MB + 1) for slot in range(3)] == [RANKS] * 3
    for some in files:
        for fd in some:
            os.ftruncate(fd, 0)
    assert [allocate_at_once(files, slot, 4 * MB) for slot in range(2)] == [RANKS, 0]
    assert held(files) == 32 * MB


def test_all_buffers_together_take_half_of_the_free_memory(make_files, monkeypatch):
    files = make_files(1000 * MB)
    monkeypatch.setattr(cgroup, "free_bytes", lambda: 100 * MB - held(files))
    assert [allocate_at_once(files, slot, 3 * MB) for slot in range(3)] == [RANKS, RANKS, 0]
