import os
import random

import pytest

from ft_worker.checkpoint import synced_file
from ft_worker.faults import actions

CONTENT = random.Random(0).randbytes(3_000_000)


@pytest.mark.parametrize(
    "left",
    [None, b"", CONTENT[:1_500_000], CONTENT, CONTENT + b"more", CONTENT[:2_000_000] + bytes(2_000_000), b"other"],
    ids=["none", "empty", "half", "whole", "longer", "differs later", "differs at once"],
)
def test_the_file_has_what_was_written_whatever_was_left_there(tmp_path, left):
    path, counts = tmp_path / "file", []
    if left is not None:
        path.write_bytes(left)
    with synced_file.synced(path, counts.append) as file:
        for part in (CONTENT[:10], CONTENT[10:2_500_000], CONTENT[2_500_000:]):
            file.write(part)
        assert file.tell() == len(CONTENT)
    assert (path.read_bytes() == CONTENT, sum(counts)) == (True, len(CONTENT))


def test_an_injected_fault_can_name_the_file_cut_it_short_and_write_it_again(tmp_path):
    with synced_file.synced(path := tmp_path / "file", bool) as file:
        file.write(CONTENT)
        actions.truncate_save(file, 1000)
        assert (actions.path_of(file), path.stat().st_size) == (str(path), (1000 + len(CONTENT)) // 2)
        file.write(CONTENT[1000:])
    assert path.read_bytes() == CONTENT


def test_a_large_file_is_synced_on_the_way(tmp_path, monkeypatch):
    sizes = []
    monkeypatch.setattr(synced_file, "_SYNC_BYTES", 1 << 20)
    monkeypatch.setattr(os, "fsync", lambda fd: sizes.append(os.fstat(fd).st_size))
    with synced_file.synced(tmp_path / "file", bool) as file:
        file.write(CONTENT)
    assert sizes == [1 << 20, 2 << 20, len(CONTENT)]


def test_a_file_whose_sync_has_failed_leaves_nothing_to_go_on_from(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(OSError, match="Bad file"), synced_file.synced(tmp_path / "file", bool) as file:
        file.write(CONTENT)
    assert (tmp_path / "file").read_bytes() == b""
