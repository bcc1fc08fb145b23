"""Sections as `Run` and the adapters use them, on top of a `RankMonitorClient`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from ft_worker.monitor.client import RankMonitorClient

T = TypeVar("T")


@contextlib.contextmanager
def own_timeout(monitor: RankMonitorClient, name: str, limit: float | None = None) -> Iterator[None]:
    """Open a section whose timeout replaces those of a step. It may be nested in one of the same name.

    Without `limit`, the launcher's setting for a section of this name applies. Without that, there is no limit.
    """
    limit = monitor.section_limit(name) or math.inf if limit is None else limit
    writer = monitor.heartbeat_writer
    while name in writer.open_sections:
        name += "+"
    writer.open(name, limit)
    try:
        yield
    finally:
        writer.close(name)


def in_checkpoint_section(monitor: RankMonitorClient, save_or_load: Callable[[], T]) -> T:
    """Make a framework's own save or load, which may also come while nothing is monitored."""
    with own_timeout(monitor, "checkpoint") if monitor.is_initialized else contextlib.nullcontext():
        return save_or_load()


def is_open(monitor: RankMonitorClient, name: str) -> bool:
    return monitor.is_initialized and name in monitor.heartbeat_writer.open_sections


def end_if_open(monitor: RankMonitorClient, name: str) -> None:
    if is_open(monitor, name):
        monitor.end_section(name)
