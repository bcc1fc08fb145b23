"""Whether the kernel has just killed a process for lack of memory. SIGKILL alone is no evidence of that."""

import contextlib
import math
import re
import time
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
_TIME_TO_DIE = 20.0  # a process with much memory is counted long before its exit is seen
_COUNT = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class OomKills:
    """Make one when an attempt starts, and `look` now and then."""

    def __init__(self) -> None:
        self._counter = next((each for each in _counters() if _read(each) is not None), None)
        self._count, self._rose_at = _read(self._counter), -math.inf

    def look(self) -> None:
        if (count := _read(self._counter)) is not None and count != self._count:
            self._count, self._rose_at = count, time.monotonic()

    def is_recent(self) -> bool:
        self.look()
        return time.monotonic() - self._rose_at < _TIME_TO_DIE


def _counters() -> list[Path]:
    """Return where this cgroup's count may be, in version 1 or 2. A container may have its own cgroup for a root."""
    found = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("memory", ""):
                root, name = CGROUPS / controllers, "memory.oom_control" if controllers else "memory.events"
                own = root / path.lstrip("/")
                found += [each / name for each in (own, *own.parents) if each.is_relative_to(root)]
    return found


def _read(counter: Path | None) -> int | None:
    with contextlib.suppress(OSError):
        if counter and (match := _COUNT.search(counter.read_text())):
            return int(match[1])
    return None
