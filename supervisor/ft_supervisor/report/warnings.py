"""What went wrong and is no fault: a failed save, a damaged checkpoint, a rank that spins."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass

from ft_supervisor.events.faults import describe_stall
from ft_supervisor.events.log import Event
from ft_supervisor.report.history import MALFORMED

KINDS = ("warning", "stall", "stop_requested")
_MOST_TEXTS = 1000


@dataclass
class WarningEntry:
    time: float  # of the first with this text
    node: str
    text: str
    count: int = 1


def warning_in(event: Event) -> WarningEntry | None:
    if not event.get("is_echo"):
        with contextlib.suppress(*MALFORMED, StopIteration):
            if text := _text(event):
                return WarningEntry(event["time"], event["node"], text)
    return None


def grouped(warnings: Iterable[WarningEntry], since: float) -> tuple[list[WarningEntry], int]:
    """Return an entry for each of the latest texts, and the number of entries before them."""
    found, earlier = dict[str, WarningEntry](), 0
    for each in (each for each in warnings if each.time >= since):
        if (first := found.setdefault(each.text, each)) is not each:
            first.count += 1
        elif len(found) > _MOST_TEXTS:
            del found[next(iter(found))]
            earlier += 1
    return list(found.values()), earlier


def _text(event: Event) -> str:
    if event["kind"] == "stop_requested":
        return "" if event["rank"] is None else f"rank {event['rank']} got {event['signal']}, which stops the job."
    return describe_stall(event) if event["kind"] == "stall" else str(event["text"])
