"""The memory that the cgroups leave is read from either version's files."""

import math

import pytest

from ft_worker import cgroup

FILES = {
    1: {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 50"},
    2: {"memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 50"},
}


def test_the_outermost_groups_limit_counts_too(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    if not (groups := cgroup.memory_groups()):
        pytest.skip("this process is in no memory cgroup")
    assert cgroup.free_bytes() == math.inf
    folder, version = groups[-1]
    folder.mkdir(exist_ok=True)
    for name, text in FILES[version].items():
        (folder / name).write_text(text)
    assert cgroup.free_bytes() == 350
