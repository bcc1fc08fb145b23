"""A section whose own timeout stands in for those of a step."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from ft_worker.monitor.client import RankMonitorClient


@contextlib.contextmanager
def own_timeout(monitor: RankMonitorClient, name: str, limit: float | None = None) -> Iterator[None]:
    """Without `limit`, the launcher's setting for a section of this name applies. Without that, there is no limit."""
    limit = monitor.section_limit(name) or math.inf if limit is None else limit
    pulse = monitor.heartbeat_writer
    while name in pulse.open_sections:
        name += "+"
    pulse.open(name, limit)
    try:
        yield
    finally:
        pulse.close(name)


def in_checkpoint_section(monitor: RankMonitorClient, plain: Callable[[], Any]) -> Any:
    """Make a framework's own save or load, which may also come while nothing is watched."""
    with own_timeout(monitor, "checkpoint") if monitor.is_initialized else contextlib.nullcontext():
        return plain()
