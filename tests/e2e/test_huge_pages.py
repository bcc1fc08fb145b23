"""Warm ranks get huge pages, and the script sees no sign of it in its variables."""

import json
import platform
from pathlib import Path

import pytest

from ft_supervisor.warm.huge_pages import restore_environment, with_huge_pages

MODE = Path("/sys/kernel/mm/transparent_hugepage/enabled")
LOOKS = """
import json, os
large = bytearray(64 << 20)
flags = [line.split() for line in open("/proc/self/smaps") if line.startswith("VmFlags")]
print(json.dumps([any("hg" in each for each in flags), os.environ.get("GLIBC_TUNABLES")]))
"""


@pytest.mark.real_template
@pytest.mark.parametrize(("switch", "is_advised"), [("on", True), ("off", False)])
def test_a_warm_ranks_large_allocations_ask_for_huge_pages(job, switch, is_advised):
    name, version = platform.libc_ver()
    if not (MODE.exists() and "[madvise]" in MODE.read_text() and name == "glibc" and version >= "2.35"):
        pytest.skip("this needs glibc 2.35, and a kernel that gives huge pages on request")
    job.env["GLIBC_TUNABLES"] = given = "glibc.malloc.arena_max=4"
    job.start("--ft-huge-pages", switch, job.write("looks.py", LOOKS), ranks=1).finish()
    assert json.loads(job.stdout) == [is_advised, given]


@pytest.mark.parametrize("given", [{}, {"GLIBC_TUNABLES": ""}, {"GLIBC_TUNABLES": "glibc.malloc.check=1"}])
def test_the_variables_are_put_back_as_they_were(monkeypatch, given):
    monkeypatch.setattr("os.environ", environment := with_huge_pages(given))
    assert environment["GLIBC_TUNABLES"].endswith("hugetlb=1")
    restore_environment()
    assert environment == given


def test_the_users_own_choice_stays():
    assert with_huge_pages(given := {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=0"}) == given
