"""Lets a standby take its page faults while it waits, instead of during the restart.

A fork shares the template's memory and copies each page when it first writes to it, which is a third of a warm
rank's time to its first step. A running rank has the same layout, so its page table shows which pages those will be.
Nothing here changes what the memory holds, and where the kernel refuses (before Linux 5.14) only the time is lost.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Callable

_POPULATE_READ, _POPULATE_WRITE = 22, 23
# The top byte of an entry in /proc/pid/pagemap: 0x80 is "present", 0x20 "of a file", 0x01 "this process's alone".
_READ, _WRITTEN = re.compile(b"[\xa0\xa1]+"), re.compile(b"\x81+")
_LARGEST_MAPPING = 1 << 31


def follow(rank_pid: int, is_needed: Callable[[], object]) -> None:
    """Touch the pages that the rank has touched, and break off as soon as this process `is_needed`."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    with contextlib.suppress(OSError), open(f"/proc/{rank_pid}/pagemap", "rb", buffering=0) as table:
        for start, end, is_writable in _private_mappings():
            if is_needed():
                return
            flags = os.pread(table.fileno(), (end - start) // mmap.PAGESIZE * 8, start // mmap.PAGESIZE * 8)[7::8]
            for pattern, advice in ((_READ, _POPULATE_READ), (_WRITTEN, _POPULATE_WRITE))[: 1 + is_writable]:
                for run in pattern.finditer(flags):
                    madvise(start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE, advice)


def _private_mappings() -> list[tuple[int, int, bool]]:
    with open("/proc/self/maps", "rb") as file:
        found = re.findall(rb"^(\w+)-(\w+) r(.).p", file.read(), re.MULTILINE)
    mappings = [(int(start, 16), int(end, 16), access == b"w") for start, end, access in found]
    return [each for each in mappings if each[1] - each[0] < _LARGEST_MAPPING and each[1] < 1 << 56]
