"""Whether there is room for a buffer. To find out by using the memory would be a SIGBUS, or the OOM killer."""

import contextlib
import math
import os
from pathlib import Path

import psutil

# Where cgroups of version 2 and 1 keep the limit and the use, and their name for cache that can be dropped.
_CGROUPS = [
    ("", "", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
_TRIFLE = 1 << 24


class NoRoom(Exception):
    """The text says what is short."""


def grow(fd: int, size: int) -> None:
    """Give the file `size` bytes of real memory, or raise NoRoom. Half of what there is stays for the script."""
    growth, disk = size - os.fstat(fd).st_size, os.fstatvfs(fd)
    if growth <= 0:
        return
    total, free = disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize
    if total and free - growth < total / 2:
        raise NoRoom(f"/dev/shm is too small: it has {total >> 20} MB, of which snapshots may fill half")
    if growth > _TRIFLE and growth * int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > _available() / 2:
        raise NoRoom("this job has too little free memory")
    try:
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        raise NoRoom(f"shared memory cannot be had: {error.strerror}") from error


def _available() -> float:
    least: float = psutil.virtual_memory().available
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, mount, *files in _CGROUPS:
            group = Path(groups.get(controller, "/"))
            folders = (Path("/sys/fs/cgroup", mount, *each.parts[1:]) for each in (group, *group.parents))
            least = min(least, *(_left_in(folder, *files) for folder in folders))
    return least


def _left_in(folder: Path, limit: str, used: str, cache: str) -> float:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(statistics.get(cache, 0))
    except (OSError, ValueError):  # no such group, or the limit is "max"
        return math.inf
