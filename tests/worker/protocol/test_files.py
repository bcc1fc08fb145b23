"""The small files and the digests that the launcher and the ranks share."""

import stat

import pytest

from ft_worker.protocol import files


def test_a_file_is_replaced_whole_is_private_and_a_failure_leaves_nothing_behind(tmp_path):
    path = tmp_path / "folder" / "file"
    files.write_atomically(path, "old", make_folder=True)
    files.write_atomically(path, b"new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)
    with pytest.raises(IsADirectoryError):
        files.write_atomically(path.parent, "text")
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_digests_stay_those_that_earlier_releases_have_stored():
    assert files.digest(b"123456789") == files.digest(123456789) == "cbf43926"
    assert files.digest(["\xe9"]) == files.digest(b"['\\xe9']")
