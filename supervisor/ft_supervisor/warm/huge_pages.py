"""Has glibc ask for transparent huge pages in the template, and so in warm ranks.

A restart fills gigabytes of new memory, and the kernel frees as much. In pages of 4 kB that is most of its time.
glibc reads the variable only as a program starts, so the script need not see it, and its programs do not get it.
"""

import os
from collections.abc import Mapping

_VARIABLE, _TUNABLE = "GLIBC_TUNABLES", "glibc.malloc.hugetlb"
_ON = f"{_TUNABLE}=1"  # by madvise. 2 would take the pages that the administrator has set aside


def with_huge_pages(environment: Mapping[str, str]) -> Mapping[str, str]:
    """A choice that the user has made in the variable stays."""
    if _TUNABLE in (given := environment.get(_VARIABLE, "")):
        return environment
    return {**environment, _VARIABLE: f"{given}:{_ON}" if _VARIABLE in environment else _ON}


def restore_environment() -> None:
    """Take out of the template's variables what `with_huge_pages` has added."""
    if (found := os.environ.pop(_VARIABLE)) != _ON:
        os.environ[_VARIABLE] = found.removesuffix(f":{_ON}")
