"""Finds the memory cgroups that this process is in, of version 1 or 2."""

import math
from pathlib import Path

ROOT = Path("/sys/fs/cgroup")
# By version: the files with the limit and the use, and the key in `memory.stat` of the cache that can be dropped.
_NAMES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def memory_groups() -> list[tuple[Path, int]]:
    """Return the folders of this process's cgroup and of its ancestors, innermost first, each with its version.

    Some may not exist, since a container can have its own cgroup mounted as the root.
    """
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    found = []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            mount, version = (ROOT / "memory", 1) if controllers else (ROOT, 2)
            own = mount / path.lstrip("/")
            found += [(each, version) for each in (own, *own.parents) if each.is_relative_to(mount)]
    return found


def free_bytes() -> float:
    """Return how much more memory the cgroups allow this process, which is infinite if none sets a limit."""
    return min((_free_in(folder, *_NAMES[version]) for folder, version in memory_groups()), default=math.inf)


def _free_in(folder: Path, limit: str, used: str, cache: str) -> float:
    try:
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return int((folder / limit).read_text()) - int((folder / used).read_text()) + int(statistics.get(cache, 0))
    except (OSError, ValueError):  # there is no such group, or the limit is "max"
        return math.inf
