"""A slow disk is read by several threads, each byte once, and a rank checks the files that it will load."""

import errno
import os
import threading

import pytest

from ft_worker.checkpoint import archives, manifest, parallel_read
from ft_worker.checkpoint.manifest import Manifest, data_file, rank_file, record_of
from ft_worker.errors import DamagedCheckpoint

MB = 1 << 20


@pytest.fixture
def content(tmp_path, monkeypatch):
    """That of the file "data", on a disk that counts as slow."""
    monkeypatch.setattr(parallel_read, "_SLOW_BYTES_A_SECOND", float("inf"))
    (tmp_path / "data").write_bytes(data := os.urandom(11 * MB + 5))
    return data


def read(folder, position, size):
    (files := archives.Files(folder)).read("data", position, memoryview(memory := bytearray(size)))
    files.close()
    return memory


def test_eight_requests_are_under_way_at_once_and_no_byte_is_asked_for_twice(tmp_path, monkeypatch, content):
    preadv, together, counts = os.preadv, threading.Barrier(8, timeout=60), []

    def waiting_for_the_others(*arguments):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        counts.append(count := preadv(*arguments))
        return count

    monkeypatch.setattr(os, "preadv", waiting_for_the_others)
    assert read(tmp_path, 3, 11 * MB) == content[3:-2]
    assert (len(counts), sum(counts)) == (9, 11 * MB)


def test_short_reads_and_a_failure_on_one_thread_change_nothing(tmp_path, monkeypatch, content):
    preadv, failures, expected = os.preadv, [], record_of(tmp_path / "data")

    def unreliable(fd, buffers, position):
        if position > 5 * MB and failures:
            raise failures.pop()
        return preadv(fd, [buffers[0][: MB // 3 if position else MB]], position)

    monkeypatch.setattr(os, "preadv", unreliable)
    failures.append(OSError(errno.EIO, "Input/output error"))
    assert (read(tmp_path, 0, len(content)), failures) == (content, [])
    assert record_of(tmp_path / "data", 9 * MB) == expected


def test_a_file_that_ends_within_a_part_is_damaged(tmp_path, content):
    with pytest.raises(DamagedCheckpoint, match="ends too soon"):
        read(tmp_path, 0, 20 * MB)


def test_it_reads_where_no_thread_can_be_started(tmp_path, monkeypatch, content):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert read(tmp_path, 0, len(content)) == content


@pytest.mark.parametrize("ranks", [1, 5, 12, 16])
def test_each_file_is_checked_once_and_by_its_own_rank_where_there_is_one(tmp_path, monkeypatch, ranks):
    names = [".metadata", *map(data_file, range(12)), *map(rank_file, range(12))]
    record, checked = manifest.FileRecord(0, ""), []
    monkeypatch.setattr(manifest, "record_of", lambda path, _: checked.append((path.name, rank)) or record)
    for rank in range(ranks):
        Manifest(1, 12, 0.0, dict.fromkeys(names, record)).verify(tmp_path, rank, ranks)
    assert sorted(name for name, _ in checked) == sorted(names)
    assert {(name(each), each) for each in range(min(ranks, 12)) for name in (data_file, rank_file)} <= set(checked)
